import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def pytest_sessionstart(session):
    # A skip here would hide every comparison with real torch.
    for package in ("torch", "matplotlib"):
        if find_spec(package) is None:
            pytest.exit(f"the tests need {package}: run them with `make test`", returncode=1)


# A spec follows today's torch, and older releases differ in these. docs/models.md lists them.
_NEED_TODAYS_TORCH = (
    "test_a_power_pool_with_an_infinite_norm",
    "BatchNorm1d(4, eps=0)",
    "Conv1d(1, 1, 3, dilation=2**62, padding=2**62)",
    *(f"integers_pass[LPPool{rank}d(float('inf')" for rank in (1, 2, 3)),
    "integers_pass[Unfold",
    "integers_pass[Fold",
    "right_or_marked[padded attention]",
    "right_or_marked[no padding]",
    "test_a_mixture_of_experts",  # there is no grouped_mm
    "test_an_integer_input_is_refused_where_torch_rejects_it[dtype3]",  # Unfold of bools
)
# Later releases hold less memory in these, as docs/memory.md says, or take strides that we refuse.
_NEED_TORCH_2_14_OR_EARLIER = (
    "in_each_dtype[Unfold(3) Fold",
    *(f"right_or_marked[{name}]" for name in ("folded patches", "a loss", "one head of keys")),
    *(f"right_or_marked[{name}]" for name in ("attention to few keys", "a causal mask of its own")),
    "conv:k1,p4611686018427387800",
    "stride=4025277750",
)


def pytest_collection_modifyitems(items):
    release = tuple(map(int, version("torch").split(".")[:2]))
    differing = _NEED_TODAYS_TORCH * (release < (2, 13))
    differing += _NEED_TORCH_2_14_OR_EARLIER * (release > (2, 14))
    for item in items:
        if any(part in item.name for part in differing):
            item.add_marker(pytest.mark.skip("this release of torch has another rule"))


@pytest.fixture
def cli():
    """Runs the real command line, from the project's root unless told otherwise."""

    def run(*arguments, stdin=None, cwd=ROOT, env=None):
        return subprocess.run(
            [sys.executable, "-m", "convcalc", *map(str, arguments)],
            input=stdin,
            cwd=cwd,
            env={**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1", **(env or {})},
            capture_output=True,
            encoding="utf-8",
            timeout=300,
        )

    return run

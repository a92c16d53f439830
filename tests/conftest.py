import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def pytest_sessionstart(session):
    # A skip here would hide every comparison with real torch.
    for package in ("torch", "matplotlib"):
        if find_spec(package) is None:
            pytest.exit(f"the tests need {package}: run them with `make test`", returncode=1)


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

"""Input past a limit is refused, within a memory cap; input within it is not."""

import gc
import json
import resource
import subprocess
import sys

import pytest

import convcalc
from convcalc import limits
from tests.conftest import ROOT

HEAD = "input: [1, 1, 8]\n"


def capped(text, *arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))

    return subprocess.run(
        [sys.executable, "-m", "convcalc", "-", *arguments],
        input=text,
        capture_output=True,
        encoding="utf-8",
        cwd=ROOT,
        preexec_fn=cap,
        timeout=120,
    )


def doubling(first, pair):
    return [first, *(pair.format(this=i + 1, last=i) for i in range(40))]


PAST = {
    "file size": HEAD + "#" * 2**24,
    "values": HEAD + "layers: [" + "relu," * 1_600_000 + "]",
    "nesting": HEAD + "layers: " + "[" * 100_000 + "]" * 100_000,
    "repeat": HEAD + "layers: [{type: relu, repeat: 10**12}]",
    "nested repeats": HEAD + "layers: [{repeat: 10000, layers: [{type: relu, repeat: 10000}]}]",
    "nested loops": HEAD
    + "layers: [{for: {i: range(9999)}, layers: [{type: relu, for: {j: range(9999)}}]}]",
    "empty loops": HEAD + "layers: [{repeat: 99999, layers: [{layers: [], repeat: 99999}]}]",
    "aliases": HEAD
    + "layers:\n"
    + "\n".join(doubling("- &a0 [relu]", "- &a{this} [*a{last}, *a{last}]")),
    "blocks": HEAD
    + "layers: [b40]\nblocks:\n"
    + "\n".join(doubling("  b0: [relu]", "  b{this}: [b{last}, b{last}]")),
    "variables": HEAD
    + "layers: [relu]\nvars:\n"
    + "\n".join(doubling("  v0: 3", "  v{this}: v{last}*v{last}")),
    "recursion": HEAD + "blocks: {a: [b], b: [a]}\nlayers: [a]",
    "power": HEAD + "layers:\n- conv:k9**9**9**9",
    "digits": HEAD + "layers:\n- conv:k" + "9" * 100_000,
    "input size": "input: [1, 1, 99999999999999999999]\nlayers: [relu]",
    "rank": "input: [" + "1," * 100 + "]\nlayers: [relu]",
    "growth": HEAD + "layers: [{type: 'upsample:1000', repeat: 100}]",
    "jump": HEAD + "layers: [{type: 'conv:k1,s1000000', repeat: 1000}]",
    "recurrent depth": HEAD + "layers:\n- lstm:4,num_layers=10**9",
    "period": HEAD + "layers:\n- upsample:1000003 conv:k3",
}


@pytest.mark.parametrize("kind", PAST)
def test_past_a_limit_is_a_clear_refusal(kind):
    result = capped(PAST[kind], "--get", "rf")
    assert (result.returncode, result.stdout) == (2, "")
    assert ("too long to list" if kind == "period" else "past the limit") in result.stderr


def test_a_hundred_thousand_layers_are_within_the_limits():
    result = capped(HEAD + "layers: [{type: 'conv:k3,p1', repeat: 100000}]", "--format", "json")
    content = json.loads(result.stdout)
    assert (content["rf"], len(content["layers"])) == ([200_001], 100_000)


def test_the_input_may_be_huge():
    result = capped("input: [1, 1, 10**18]\nlayers:\n- conv:k3,d1/2/4 maxpool:2", "--get", "output")
    assert result.stdout == f"1,1,{(10**18 - 14) // 2}\n"


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_the_callers_collector_is_left_as_it_was(switch):
    switch()
    before = gc.isenabled(), gc.get_threshold()
    try:
        convcalc.analyze(["conv:k3"], (1, 1, 8)).to_dict()
        with pytest.raises(convcalc.SpecError):
            convcalc.analyze(["cnov:k3"], (1, 1, 8))
        assert (gc.isenabled(), gc.get_threshold()) == before
    finally:
        gc.enable()


def test_every_failure_is_listed_and_the_first_are_explained(tmp_path):
    layers = [{"type": "conv:k3,p1", "expect": "causal"}] * (limits.EXPLAINED + 5)
    (tmp_path / "net.json").write_text(json.dumps({"input": [1, 1, 64], "layers": layers}))
    problems = convcalc.check(tmp_path / "net.json").problems
    assert [bool(problem.fix) for problem in problems] == [True] * limits.EXPLAINED + [False] * 5

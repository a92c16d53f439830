"""The manual's commands, specs and code run as shown."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import yaml
from torch import nn

import convcalc
from convcalc import limits
from convcalc.keys import KEYS
from convcalc.output.reference import markdown
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, holding=""):
    """The fenced blocks in which the pattern `holding` is found."""
    found = []
    for path in PAGES:
        text = path.read_text(encoding="utf-8")
        for match in re.finditer(rf"^```{language}(\n.*?)^```", text, re.DOTALL | re.MULTILINE):
            line = text.count("\n", 0, match.start()) + 1
            if re.search(holding, match[1]):
                found.append(pytest.param(match[1][1:], id=f"{path.name}:{line}"))
    assert found
    return found


@pytest.fixture
def shell(tmp_path):
    """Runs a line in a scratch copy of the specs, with the installed `convcalc` on the path."""
    shutil.copytree(ROOT / "specs", tmp_path / "specs")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("MAKE")}

    def run(line):
        return subprocess.run(
            ["bash", "-c", line],
            cwd=tmp_path,
            env={**inherited, "PATH": path, "PYTHONUTF8": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )

    return run


def as_pattern(shown):
    """A line of three dots stands for any lines."""
    lines = shown.splitlines()
    return "".join(
        r"(?:.*\n)*" if line.strip() == "..." else re.escape(line) + r"\n" for line in lines
    )


@pytest.mark.parametrize("session", blocks("console"))
def test_commands_print_what_is_shown(shell, session):
    steps = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", session, re.MULTILINE)
    assert steps
    for command, shown in steps:
        printed = shell(command).stdout
        assert re.fullmatch(as_pattern(shown), printed), f"$ {command}\n{printed}"


@pytest.mark.parametrize("code", blocks("python"))
def test_code_runs(shell, tmp_path, code):
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    result = shell("python example.py")
    assert result.returncode == 0, result.stdout


class LanguageModel(nn.Module):
    """What the manual's contract describes."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50257, 4), nn.Linear(4, 50257)

    def forward(self, input_ids, attention_mask, use_cache):
        return {"logits": self.head(self.embed(input_ids) * attention_mask[..., None])}


@pytest.mark.parametrize("text", blocks("yaml", r"\ninputs?:"))
def test_specs_meet_their_expectations(tmp_path, text):
    (tmp_path / "net.yaml").write_text(text, encoding="utf-8")
    model = None if "layers" in yaml.safe_load(text) else LanguageModel()
    assert convcalc.check(tmp_path / "net.yaml", model=model).problems == []


@pytest.mark.parametrize("recipe", blocks("make"))
def test_the_makefile_recipe_works_and_stops_on_a_misfit(shell, tmp_path, recipe):
    (tmp_path / "Makefile").write_text(recipe)
    result = shell("make -s")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "python train.py --frames 49")
    result = shell("make -s SAMPLES=399")
    assert (result.returncode, "train.py" in result.stdout) == (2, False)


@pytest.mark.parametrize("text", blocks("yaml", "\njobs:"))
def test_the_ci_recipes_last_step_passes(shell, text):
    assert shell(yaml.safe_load(text)["jobs"]["shapes"]["steps"][-1]["run"]).returncode == 0


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def test_the_layer_reference_is_current():
    assert page("layers.md") == markdown(), "run `make docs`"


def test_every_key_is_documented():
    assert [key for key in KEYS if not re.search(rf"`{key}[`.]", page("cli.md"))] == []


MAIN_LIMITS = """LAYERS BLOCKS YAML_SEPARATORS CASES PERIOD RUNS LISTED_ARRAY LISTED_WORK COUNT_WORK
    MEASURE_RUN CONSTANT_ELEMENTS COMPUTED_ELEMENTS DRAWN_WEIGHTS SOLVE_SCAN SOLVE_RANGE"""


@pytest.mark.parametrize("name", MAIN_LIMITS.split())
def test_the_main_limits_are_stated(name):
    assert f"{getattr(limits, name):,}" in page("limits.md")


def test_every_path_in_the_architecture_exists():
    paths = re.findall(r"`([\w./]+(?:/|\.py|\.md))`", page("architecture.md"))
    assert paths
    roots = [ROOT, ROOT / "convcalc"]
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def prose(path):
    """A page without its fenced blocks, where a comment would look like a heading."""
    return re.sub(r"(?ms)^```.*?^```", "", path.read_text(encoding="utf-8"))


def anchors(path):
    """As GitHub names headings: lower case, no punctuation, and a number on a repeated one."""
    found, seen = set(), Counter()
    for heading in re.findall(r"(?m)^#+ +(.*)", prose(path)):
        text = re.sub(r"\]\([^)]*\)", "", heading).strip().lower()
        name = re.sub(r"[^\w -]", "", text).replace(" ", "-")
        found.add(f"{name}-{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return found


def broken_links(path):
    broken = []
    for link in re.findall(r"\]\(([^):]+)\)", prose(path)):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("path", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_links_lead_to_a_file_and_a_heading(path):
    assert broken_links(path) == []


def test_broken_links_are_noticed(tmp_path):
    good = ["b.md", "b.md#the---size-option", "b.md#keys-1", "#own", "https://example.com/#x"]
    bad = ["c.md", "b.md#own", "b.md#keys-2", "b.md#comment", "#keys"]
    links = " ".join(f"[text]({link})" for link in good + bad)
    (tmp_path / "a.md").write_text(f"# Own\n{links}\n")
    (tmp_path / "b.md").write_text("# The `--size` option\n## Keys\n## Keys\n```\n# comment\n```\n")
    assert broken_links(tmp_path / "a.md") == bad

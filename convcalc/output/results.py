"""The result of `convcalc check`, in each of its formats."""

from __future__ import annotations

import sys
from collections import Counter

from convcalc.checking import Checked, Result
from convcalc.output.problems import annotation, print_problem, problem_dict
from convcalc.output.text import print_json, say
from convcalc.words import counted, visible


def summary(result: Result) -> str:
    counts = result.counts()
    checked = f"{counted(counts['expectations'], 'expectation')} checked"
    scope = counted(counts["networks"], "network")
    if counts["files"]:
        scope += f" in {counted(counts['files'], 'file')}"
    found = [
        counted(counts[f"{noun}s"], noun)
        for noun in ("failure", "error", "warning")
        if counts[f"{noun}s"]
    ]
    verified = f", {counts['verified']:,} verified" if counts["verified"] else ""
    if partly := counts["partly_verified"]:
        verified += f", {partly:,} verified only in part"
    parts = [f"{checked} on {scope}{verified}", *found]
    return f"{'FAILED' if result.status else 'ok'}: {', '.join(parts)}"


def print_text(result: Result) -> None:
    for problem in result.problems:
        print_problem(problem, sys.stdout)
    say(summary(result))


def print_github(result: Result) -> None:
    for problem in result.problems:
        print(annotation(problem, result.strict))
    say(summary(result))


def print_as_json(result: Result) -> None:
    networks = [
        {
            "file": checked.file,
            "case": checked.case,
            "ok": not checked.verdict.status(result.strict),
            "expectations": len(checked.verdict.outcomes),
        }
        for checked in result.networks
    ]
    content = {"version": 1, "ok": not result.status, "summary": result.counts()}
    print_json(content | {"problems": [*map(problem_dict, result.problems)], "networks": networks})


def print_junit(result: Result) -> None:
    """A test case for each network."""
    from xml.etree import ElementTree as xml

    statuses = [checked.verdict.status(result.strict) for checked in result.networks]
    totals = {"tests": len(statuses), "failures": statuses.count(1), "errors": statuses.count(2)}
    root = xml.Element("testsuites", {key: str(count) for key, count in totals.items()})
    suite = xml.SubElement(root, "testsuite", root.attrib, name="convcalc")
    taken: Counter[str] = Counter()

    def add(checked: Checked, status: int) -> None:
        file, verdict = visible(checked.file), checked.verdict
        name = plain = f"{file}: {visible(checked.case)}" if checked.case else file
        # GitLab keeps only the first of the tests that have one name.
        while taken[name]:
            taken[plain] += 1
            name = f"{plain} ({taken[plain]})"
        taken[name] = 1
        case = xml.SubElement(suite, "testcase", classname=file, name=name, file=file)
        case.set("assertions", str(len(verdict.outcomes)))
        lines = [visible(f"{p.place}: {'; '.join(p.lines())}") for p in verdict.problems]
        if lines:
            element = xml.SubElement(case, ("system-out", "failure", "error")[status])
            element.text = "\n".join(lines)
            element.attrib = {"message": lines[0]} if status else {}

    for checked, status in zip(result.networks, statuses, strict=True):
        add(checked, status)
    xml.indent(root)
    print(xml.tostring(root, "us-ascii", xml_declaration=True).decode())


PRINTERS = {"text": print_text, "json": print_as_json, "github": print_github, "junit": print_junit}

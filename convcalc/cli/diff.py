"""`convcalc diff`."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from convcalc.cli import options
from convcalc.errors import SpecError

if TYPE_CHECKING:
    from convcalc.report.report import Report

_SIDES = ("old", "new")
_FOR_MODELS = ("model_args", "script_words", "forward")
_BY_KEY = ("variables", "model_args", "forward")
_read_settings = options.takes_settings(lambda settings: settings)
_SHARED = inspect.signature(_read_settings).parameters


def _flag(name: str) -> str:
    """The long spelling of a shared option, without its dashes."""
    option = get_args(_SHARED[name].annotation)[1]
    return "layers" if name == "lines" else str((option.default, *option.param_decls)[-1])[2:]


def _takes_sides(command: Callable[..., None]) -> Callable[..., None]:
    """The command with each shared option three times: plain, and as --old-NAME and --new-NAME."""
    own = inspect.signature(command).parameters
    parameters = [one for one in own.values() if one.kind != one.VAR_KEYWORD]
    for name, shared in _SHARED.items():
        parameters += [] if name in own else [shared]
        for side in _SIDES:
            option = typer.Option(f"--{side}-{_flag(name)}", hidden=True)
            annotation = Annotated[get_args(shared.annotation)[0], option]  # type: ignore[valid-type]
            parameters.append(shared.replace(name=f"{side}_{name}", annotation=annotation))
    command.__annotations__ = {one.name: one.annotation for one in parameters}
    command.__dict__["__signature__"] = inspect.Signature(parameters)
    return command


def _sides(files: list[str], models: list[str], given: dict[str, Any]) -> list[dict[str, Any]]:
    """For each side, the values of the shared options, and its `file`."""
    owns = [{n: value for n in _SHARED if (value := given[f"{side}_{n}"])} for side in _SIDES]
    sources = [*({"model": name} for name in models), *({"file": name} for name in files)]
    lacking = [own for own in owns if "model" not in own]
    if len(sources) > len(lacking):
        raise SpecError("diff takes two networks, and there are more")
    if len(sources) < 2 and not any(owns):
        raise SpecError(
            "diff needs two networks", fix="give both, or a setting as in --new-size 64"
        )
    for own, source in zip(lacking, sources * 2, strict=False):
        own |= source
    shared = {name: given.get(name) for name in _SHARED} | {"file": None}
    sides = []
    for own in owns:
        side = shared | own
        if own.keys() & {"inputs", "size"}:
            side |= {name: own.get(name) for name in ("inputs", "size")}
        if not side["model"] and any("model" in other for other in owns):
            side |= {name: own.get(name) for name in _FOR_MODELS}
        for name in own.keys() & _BY_KEY:
            both = [options.pairs(f"--{_flag(name)}", one[name]) for one in (shared, own)]
            side[name] = [f"{key}={value}" for key, value in (both[0] | both[1]).items()]
        sides.append(side)
    return sides


def _label(side: dict[str, Any], other: dict[str, Any]) -> str:
    """Its source, and the options in which it differs from the other side."""
    words = [side["file"] or side["model"] or ""]
    for name in _SHARED:
        if name != "model" and (value := side[name]) and value != other[name]:
            values = value if isinstance(value, list) else ["" if value is True else value]
            words += [f"--{_flag(name)} {one}".strip() for one in values]
    return " ".join(words).strip() or "the layers of -l"


@contextmanager
def _own_imports(model: str | None) -> Iterator[None]:
    """A model imports the files beside it, and never those of the same name on the other side."""
    path, known = list(sys.path), set(sys.modules)
    file = Path((model or "").rpartition(":")[0] or model or "").absolute()
    if file.is_file() and not file.with_name("__init__.py").exists():
        sys.path[:0] = [str(file.parent), os.getcwd()]
    yield
    folders = {Path.cwd(), *(Path(one) for one in sys.path if one not in path), file.parent}
    sys.path[:] = path
    imported = {name: sys.modules[name] for name in sys.modules.keys() - known}
    own = {name for name, one in imported.items() if "." not in name and _home(one) in folders}
    for name in imported:
        if model and name.partition(".")[0] in own:
            del sys.modules[name]


def _home(module: object) -> Path | None:
    """The folder in which a module or a package was found."""
    names = getattr(module, "__dict__", {})
    place = next(iter(names.get("__path__", ())), None) or names.get("__file__")
    return Path(place).absolute().parent if place else None


def _reports(sides: list[dict[str, Any]]) -> Iterator["Report"]:
    from functools import cache

    from convcalc.diffing.comparing import naming, report_for
    from convcalc.readers.opening import open_source

    opened = cache(open_source)  # a pipe can be read only once
    for name, side in zip(_SIDES, sides, strict=True):
        with naming(name), _own_imports(side["model"]):
            if not (side["file"] or side["model"] or side["lines"]):
                raise SpecError("there is no network", fix=f"give a file, or --{name}-layers")
            model, overrides = _read_settings(**{key: side[key] for key in _SHARED})
            report = report_for(model or opened(side["file"]), overrides.keywords())
        yield report


@_takes_sides
def diff(
    *,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OLD] [NEW]", help="Specs, examples' names, ONNX or pasted code."),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            metavar="FILE|MODULE:NAME",
            help="A torch model; repeat it for two. Beside a file, it is the old side.",
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option("--only", metavar="KEY|layers", help="Compare this alone. May be repeated."),
    ] = None,
    affected: Annotated[
        bool, typer.Option("--affected", help="Also list layers that differ only in figures.")
    ] = False,
    form: Annotated[str, options.format_option("table", "json", "markdown")] = "table",
    exit_code: Annotated[bool, typer.Option("--exit-code", help="Exit 1 on a difference.")] = False,
    **given: Any,
) -> None:
    """Show the layers and figures in which two networks differ.

    An option that describes a network is for both sides. For one side, put old- or new- before its
    long name, as in --old-model, --new-input or --new-layers (for -l).

    \b
      convcalc diff specs/unet.yaml specs/unet_padded.yaml
      convcalc diff <(git show main:net.yaml) net.yaml --format markdown
      convcalc diff --model nets.py:Net net.onnx -i 1,3,224,224
      convcalc diff resnet50 --new-size 320x320
    """
    from convcalc.diffing.comparing import Diff, known_keys
    from convcalc.output import difference
    from convcalc.output.problems import print_assumptions
    from convcalc.output.text import print_json

    keys = known_keys(only or ())
    old, new = _sides(files or [], model or [], given)
    before, after = _reports([old, new])
    result, labels = Diff(before, after, keys, affected), [_label(old, new), _label(new, old)]
    if form == "json":
        print_json(result.to_dict() | dict(zip(_SIDES, labels, strict=True)))
    else:
        (difference.print_diff if form == "table" else difference.print_markdown)(result, labels)
    print_assumptions(result.assumptions)
    # Equal layers have equal figures, so an unknown figure matters only if it is asked for.
    unproven = result.undecided_layers or (keys and result.undecided)
    if exit_code and unproven and not result.differs:
        raise SpecError(
            "not everything could be compared, so the networks may still differ",
            fix="name what matters, and can be compared, with --only",
        )
    raise typer.Exit(int(bool(result.misfits) or (exit_code and result.differs)))

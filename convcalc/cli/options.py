"""The options that every command with a network shares."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from convcalc.errors import Place, SpecError, quoted, unknown
from convcalc.readers.origin import Origin, Overrides

if TYPE_CHECKING:
    from convcalc.graph import Expectation
    from convcalc.report.report import Report
    from convcalc.verify import Verification

Layer = Annotated[
    str | None,
    typer.Option("--layer", metavar="NAME", help="A layer, block or output. Default: the last."),
]
Expect = Annotated[
    list[str] | None,
    typer.Option(
        "--expect", metavar="'KEY OP VALUE'", help="A condition to meet, such as 'rf>=96'."
    ),
]
Verify = Annotated[
    bool, typer.Option("--verify", help="Run it in torch or onnxruntime, and compare.")
]
Strict = Annotated[
    bool, typer.Option("--strict", help="Fail on warnings, and on anything unchecked.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")]
Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="FILE|MODULE:NAME",
        help="Run a script or a notebook up to its model, or load a torch class, factory or"
        " instance. Words after -- go to the script.",
    ),
]
ModelArgs = Annotated[
    list[str] | None,
    typer.Option("--arg", metavar="KEY=VALUE", help="An argument for the --model factory."),
]


def format_option(*formats: str) -> Any:
    """`--format`, with these choices."""

    def checked(value: str) -> str:
        if value.lower() not in formats:
            raise unknown("format", value, formats)
        return value.lower()

    return typer.Option(
        "--format",
        metavar="|".join(formats),
        help="How to print the result.",
        callback=checked,
        autocompletion=lambda incomplete: [name for name in formats if name.startswith(incomplete)],
    )


def get_option(example: str) -> Any:
    return typer.Option("--get", metavar="KEY", help=f"Print one bare value, such as {example}.")


def refuse_format_with_get(get: list[str] | None, form: str) -> None:
    if get and form != "table":
        raise SpecError("--get prints bare values, so it takes no --format")


def pairs(option: str, items: Iterable[str] | None) -> dict[str, str]:
    found = {}
    for item in items or ():
        key, equals, value = (part.strip() for part in item.partition("="))
        if not (key and equals and value) or key in found:
            raise SpecError(f"{option} takes KEY=VALUE, each key once, not {quoted(item)}")
        found[key] = value
    return found


def _by_input(option: str, items: list[str] | None) -> dict[str | int, str]:
    """The values of a repeated option, each under its NAME= or else under its position."""
    from convcalc.readers.spec.document import placed

    found: dict[str | int, str] = {}
    for position, item in enumerate(items or ()):
        named = re.fullmatch(r"\s*([\w.-]*)\s*=(?!=)(.*)", item, re.DOTALL)
        key, value = (placed(named[1], Place(option)), named[2]) if named else (position, item)
        if key in found or not value.strip():
            raise SpecError(f"{option} takes one value for each input, not {quoted(item)}")
        if not named and position and position - 1 not in found:
            problem = f"{option} {quoted(item)} has no name, but follows one that has"
            raise SpecError(problem, fix="give those that go by position first")
        found[key] = value
    return found


def _one_or_by_input(option: str, items: list[str] | None) -> Any:
    """As `_by_input`, but one value with no name is returned bare. It is for the input of --wrt."""
    found = _by_input(option, items)
    return found[0] if list(found) == [0] else found or None


class Settings(NamedTuple):
    model: Origin | None
    overrides: Overrides


class Request(NamedTuple):
    """The network that the command line names."""

    origin: Origin
    overrides: Overrides


def open_model(model: str | None, args: list[str] | None, words: list[str] | None) -> Origin | None:
    if model is None:
        if args:
            raise SpecError("--arg is for --model", fix="a spec's variables take --set")
        return None
    from convcalc.readers.torch import load_model

    return load_model(model, pairs("--arg", args), words or ())


def _settings(
    lines: Annotated[
        list[str] | None,
        typer.Option("-l", metavar="LAYERS", help="Layers in one line, after those of FILE."),
    ] = None,
    model: Model = None,
    model_args: ModelArgs = None,
    script_words: Annotated[list[str] | None, typer.Option("--script-word", hidden=True)] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "-i",
            "--input",
            metavar="[NAME=]SHAPE",
            help="An input, such as N,3,224,224 or ids=N,128:long. Repeat it for several.",
        ),
    ] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(
            "--size",
            metavar="[NAME=]SIZE",
            help="The input's size without batch and channels, such as 224x224.",
        ),
    ] = None,
    layout: Annotated[
        list[str] | None,
        typer.Option("--layout", metavar="[NAME=]LETTERS", help="An input's axes, such as NLC."),
    ] = None,
    forward: Annotated[
        list[str] | None,
        typer.Option(
            "--forward", metavar="KEY=VALUE", help="An argument of forward that is no tensor."
        ),
    ] = None,
    wrt: Annotated[
        str | None,
        typer.Option(
            "--wrt",
            metavar="NAME",
            help="Give the fields with respect to this input. Default: the first.",
        ),
    ] = None,
    variables: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="VAR=VALUE", help="Set a variable of the spec."),
    ] = None,
    train: Annotated[bool, typer.Option("--train", help="Use train mode, not eval mode.")] = False,
    dtype: Annotated[
        str | None,
        typer.Option("--dtype", metavar="DTYPE", help="The type of all floats, such as bfloat16."),
    ] = None,
    rate: Annotated[
        list[str] | None,
        typer.Option(
            "--rate", metavar="[NAME=]HZ", help="Time steps per second, to show milliseconds."
        ),
    ] = None,
) -> Settings:
    from convcalc.readers.spec.document import placed

    arguments = pairs("--forward", forward)
    overrides = Overrides(
        input=_by_input("-i", inputs) or None,
        size=_one_or_by_input("--size", size),
        layout=_one_or_by_input("--layout", layout),
        vars=pairs("--set", variables),
        train=train or None,
        rate=_one_or_by_input("--rate", rate),
        layers=lines or (),
        forward={key: placed(text, Place("--forward")) for key, text in arguments.items()},
        wrt=None if wrt is None else placed(wrt, Place("--wrt")),
        dtype=None if dtype is None else placed(dtype, Place("--dtype")),
    )
    return Settings(open_model(model, model_args, script_words), overrides)


def _supplied_by(supply: Callable[..., Any], command: Callable[..., None]) -> Callable[..., None]:
    """The command with the options of `supply` in place of its first parameter.

    Typer has no shared options, so the two signatures are joined into one that it can read.
    """
    shared = inspect.signature(supply).parameters
    _, *own = inspect.signature(command, eval_str=True).parameters.values()

    def run(**given: Any) -> Any:
        return command(supply(**{name: given.pop(name) for name in shared}), **given)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*shared.values(), *own)]
    run.__doc__ = command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__dict__["__signature__"] = inspect.Signature(parameters)
    return run


def takes_settings(command: Callable[..., Any]) -> Callable[..., Any]:
    """For a command whose first parameter is `Settings`."""
    return _supplied_by(_settings, command)


@takes_settings
def _request(
    settings: Settings,
    file: Annotated[
        str | None,
        typer.Argument(
            metavar="[FILE]",
            help="A spec, an example's name, an ONNX file or pasted torch code."
            " Give - to read standard input.",
        ),
    ] = None,
) -> Request:
    from convcalc.readers.opening import open_source

    model, overrides = settings
    if file is not None and model is not None:
        raise SpecError("give a file or --model, not both", fix="`convcalc check` takes both")
    if file is None and model is None and not overrides.layers:
        raise SpecError("there is no network", fix="give a spec file, layers after -l, or --model")
    return Request(model or open_source(file), overrides)


def takes_network(command: Callable[..., None]) -> Callable[..., None]:
    """For a command whose first parameter is a `Request`."""
    return _supplied_by(_request, command)


def expectations(lines: list[str] | None, layer: str | None) -> "list[Expectation]":
    from convcalc.readers.spec.expectations import expectations_of

    return expectations_of(lines, {}, layer, Place("--expect"))


def verifier(wanted: bool) -> "Callable[[Report], Verification] | None":
    def verify(report: "Report") -> "Verification":
        from convcalc.output.progress import progress_reporter

        with progress_reporter() as progress:
            return report.verify(progress)

    return verify if wanted else None

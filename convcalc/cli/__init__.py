"""The command line. Each command lives in the module of its name, and only parses and prints."""

from __future__ import annotations

import io
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from convcalc import __version__
from convcalc.errors import Error
from convcalc.output.text import print_error, say
from convcalc.readers.origin import NeedsRunning

COMMANDS = (
    "show",
    "check",
    "trace",
    "solve",
    "stream",
    "diff",
    "plot",
    "convert",
    "layers",
    "examples",
    "schema",
)
_OWN_OPTIONS = ("--help", "-h", "--version", "--install-completion", "--show-completion")
_HELP = """Shapes, receptive fields and causality of PyTorch networks, without importing torch.

`show` is the default command; `convcalc show --help` lists its options.

\b
  convcalc -i 1x3x224x224 -l 'conv:64,k7,s2,p3 relu maxpool:3,s2,p1'
  convcalc -i 16,3,32,32 -l 'Conv2d(3, 64, 3, padding=1)' --verify
  convcalc --size 47 -l conv:k3,d1/2/4,causal --get rf
  convcalc --model train.py
  convcalc --model torchvision.models:resnet50 -i 1,3,224,224
  convcalc examples unet | convcalc solve -
  convcalc stream -l conv:k3,d1/2/4,causal
  convcalc check specs/

Exit status: 0 fine, 1 the network is wrong, 2 the request is unusable.
"""


def _with_command(arguments: list[str]) -> list[str]:
    """With `show` in front if they name no command.

    A bare word that is no file or example counts as a command, so that a misspelt one gets a hint.
    """
    first = arguments[0] if arguments else COMMANDS[0]
    named = first in (*COMMANDS, *_OWN_OPTIONS) or (first.isalpha() and not _is_source(first))
    return arguments if named else ["show", *arguments]


def _is_source(word: str) -> bool:
    from convcalc import examples

    return os.path.exists(word) or word in examples.names()


def _with_script_words(arguments: list[str]) -> list[str]:
    """The words after `--` are for the script. A hidden option keeps them from being a FILE."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    if not any(word.partition("=")[0] == "--model" for word in arguments[:end]):
        return arguments
    words = (part for word in arguments[end + 1 :] for part in ("--script-word", word))
    return [*arguments[:end], *words]


class _ShowByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _with_command(_with_script_words(args)))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"convcalc {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Holds the options that come before a command."""


def _app(commands: tuple[str, ...]) -> typer.Typer:
    # Plain help: Rich's takes longer to import than an answer takes to compute.
    app = typer.Typer(
        cls=_ShowByDefault,
        help=_HELP,
        callback=_root,
        add_completion=len(commands) > 1,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in commands:
        app.command(name)(getattr(import_module(f"convcalc.cli.{name}"), name))
    return app


def _prepare_streams() -> None:
    # Python leaves a closed stream as None, and silently drops what is printed to it. With a
    # read-only file in place of standard output, printing a result fails, as it should.
    sys.stdout = sys.stdout or os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
    sys.stderr = sys.stderr or os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _run_command(arguments: list[str]) -> None:
    # Only the command that runs is loaded; help and completion need them all.
    command = _with_command(arguments)[0]
    try:
        _app((command,) if command in COMMANDS else COMMANDS)(arguments, prog_name="convcalc")
    except Error as error:
        if isinstance(error, NeedsRunning):
            error.name_command(arguments)
        print_error(error)
        sys.exit(error.exit_status)
    finally:
        sys.stdout.flush()


def run() -> None:
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    _prepare_streams()
    try:
        _run_command(sys.argv[1:] or ["--help"])
    except OSError as error:
        problem = str(error) if error.filename else f"cannot write the output: {error.strerror}"
        with suppress(OSError):
            say(problem, sys.stderr, "error")
        # Or Python would try the same writes again as it exits, and change the status.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(Error.exit_status)

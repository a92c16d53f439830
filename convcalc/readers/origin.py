"""What every source of networks offers, and what a request may change about one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from convcalc.errors import Place, SpecError
from convcalc.graph import Graph

STDIN = "<stdin>"


class NeedsRunning(SpecError):
    """Only running the file would show its network, and only `--model` ever runs one."""

    def __init__(self, problem: str, place: Place | None = None) -> None:
        super().__init__(problem, place)
        self.name_command([])

    def name_command(self, arguments: Sequence[str]) -> None:
        """Word the fix as the command line that was given, with the file after `--model`."""
        import shlex

        file = self.place.file if self.place else "FILE"
        file, words = "-" if file == STDIN else file, list(arguments)
        found = [i for i, word in enumerate(words) if word == file and words[i - 1 : i] != ["-o"]]
        if found and words[0] != "check":
            words.insert(found[0], "--model")
        else:
            words = ["--model", file]
        self.fix = f"if you trust it, run it: {shlex.join(['convcalc', *words])}"

    def at(self, place: Place | None, subject: str | None = None) -> NeedsRunning:
        super().at(place, subject)
        self.name_command([])
        return self


class Overrides(NamedTuple):
    """Values are as the user gave them: text, numbers or sequences."""

    # A shape or an example tensor, or several: a list, or a mapping by name or by position.
    # A sequence of ready `Input`s is taken as it is.
    input: Any = None
    size: Any = None  # this and `layout` and `rate`: a mapping by input, or one value for `wrt`
    layout: Any = None
    vars: Mapping[str, Any] = {}
    train: Any = None
    rate: Any = None
    layers: Sequence[str] = ()  # one-line layers to append
    forward: Mapping[str, Any] = {}  # the arguments of a model's forward that are no tensors
    wrt: Any = None  # the name or position of the input that fields are with respect to
    dtype: Any = None  # of the weights and of all other floats
    contract: Mapping[str, Any] = {}  # for a model, the keys of the spec that these override
    real_values: bool = False  # a model runs on real tensors, so that torch confirms each shape

    def keywords(self) -> dict[str, Any]:
        """As the library's `analyze`, `solve` and `convert` take them."""
        internal = ("contract", "real_values")
        return {key: value for key, value in self._asdict().items() if key not in internal}


class Origin(Protocol):
    """A network that has been read once, and can be lowered for any overrides."""

    def graph(self, overrides: Overrides) -> Graph:
        """Its `input.shape` is None if nothing gives one. `size` may be left to the caller."""

"""How a layer type is declared, and what its rule is given and returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from convcalc.errors import NeedsBatch, SpecError
from convcalc.indexing.steps import Route
from convcalc.layers.causes import Rank
from convcalc.layers.free_batch import kept_apart
from convcalc.layers.kinds import INTEGER, Kind, Misfit
from convcalc.layers.memory import Rule
from convcalc.shapes import Dim, Shape, shape_text

Args = SimpleNamespace
REQUIRED: Any = object()
INFERRED: Any = object()  # the rule takes it from the input unless the user gives it
INTEGER_DTYPES = ("int64", "int32", "int16", "int8", "uint8")


class Param(NamedTuple):
    name: str
    kind: Kind
    default: Any = REQUIRED
    letter: str = ""  # its abbreviation in the short form
    aliases: tuple[str, ...] = ()
    short_default: Any = None  # what the short form takes where torch requires a value
    keyword_only: bool = False
    variadic: bool = False  # takes all remaining positional values, as in permute(0, 2, 1)


DIM = Param("dim", INTEGER, aliases=("axis",))


class Order(NamedTuple):
    """A tensor's axes as they lie in memory, which decides whether torch can view it."""

    axes: tuple[int, ...]  # outermost first; empty where the order is lost
    overlaps: bool = False  # two axes share memory, so the order is lost if axes move again
    certain: bool = True  # false after a layer that probably, but not surely, keeps the order


class State(NamedTuple):
    shape: Shape
    route: Route


class Function(NamedTuple):
    """What a layer computes, as far as that decides what a mask hides.

    analysis/fields/listing/masks.py has the names that it knows. "copy" only moves values.
    """

    name: str = ""
    operands: tuple[float | None, ...] = ()  # numbers, and None for each input in turn


class Fit(NamedTuple):
    """What a layer makes of its inputs."""

    shape: Shape
    routes: Sequence[Route | None] = ((),)  # one per input; None where only its shape is used
    weights: Mapping[str, tuple[int, ...]] = {}
    macs: int = 0
    states: Mapping[str, State] = {}
    # How the layer reads its first input's axes: N batch, C channels, P position, S sequence
    # (a position that it runs along), ? no opinion. Shorter than the rank, it names the last axes.
    roles: str = ""
    scratch: int = 0  # elements that torch holds while it runs, beyond inputs and outputs
    macs_exact: bool = True  # false where the cost is unknown, so that `macs` is a lower bound
    order: Order | None = None  # of the output, where it is known for certain
    leak_cause: str = ""  # why it reads ahead, if an axis that it reads whole is time
    leaks_in_training: bool = False  # in train mode it would read all its positions at once
    # These replace the type's traits of the same name, where the arguments decide them.
    function: Function | None = None
    other_dtypes: tuple[str, ...] | None = None


class Call:
    """The inputs of one layer, with the checks that many rules share."""

    def __init__(
        self,
        layer: LayerType,
        shapes: Sequence[Shape],
        train: bool,
        time_axis: int | None,
        channel_axis: int | None = None,
        given: Mapping[str, Any] = {},
        order: Order | None = None,
    ) -> None:
        self.order = order  # of the first input in memory
        self.layer = layer
        self.given = given  # the arguments as written: torch may treat 3 and (3,) differently
        self.shapes = shapes
        self.shape: Shape = shapes[0] if shapes else ()
        self.train = train
        self.time_axis = time_axis  # of the first input, where it has one
        self.channel_axis = channel_axis  # where weights last put its channels
        self.inferred: dict[str, Any] = {}

    def on(self, *shapes: Shape) -> Call:
        """The same layer on other inputs, for a rule that is built from another rule."""
        return Call(self.layer, shapes, self.train, None)

    def infer(self, args: Args, name: str, value: Any) -> Any:
        """The argument as given, else `value`, which is then remembered for torch."""
        if getattr(args, name) is INFERRED:
            self.inferred[name] = value
            setattr(args, name, value)
        return getattr(args, name)

    def size(self, axis: int, shape: Shape | None = None) -> int:
        """The size of an axis that must be known."""
        size = (self.shape if shape is None else shape)[axis]
        if not isinstance(size, int):
            raise NeedsBatch()
        return size

    def axis(self, dim: int, name: str = "dim", extra: int = 0) -> int:
        """`dim` counted from the front, as torch wraps it."""
        rank = max(len(self.shape) + extra, 1)
        if not -rank <= dim < rank:
            raise Misfit(
                f"{name}={dim} is not an axis of {shape_text(self.shape)}, whose axes go from"
                f" {-rank} to {rank - 1}",
                {name: rank - 1 if dim > 0 else 0},
            )
        return dim % rank

    def axes(self, dims: int | Sequence[int] | None) -> list[int]:
        """Distinct axes in rising order; None is all of them."""
        if dims is None:
            return list(range(len(self.shape)))
        axes = sorted(self.axis(dim) for dim in ([dims] if isinstance(dims, int) else dims))
        if len(set(axes)) < len(axes):
            raise Misfit(f"dim names an axis twice: {dims}")
        return axes if self.shape else []

    def need_rank(self, *forms: str) -> None:
        """The input must look like one of `forms`, such as NCHW."""
        rank = len(self.shape)
        if any(rank == len(form) for form in forms):
            return
        wanted = " or ".join(shape_text(form) for form in forms)
        raise Misfit(f"got {shape_text(self.shape)}, needs {wanted}", Rank(forms))

    def need_axes(self, least: int) -> None:
        if len(self.shape) < least:
            raise Misfit(
                f"got {shape_text(self.shape)}, needs at least {least} "
                + ("axis" if least == 1 else "axes"),
                Rank(["?" * least]),
            )

    def spatial(self, rank: int, unbatched: bool = True) -> range:
        """The last `rank` axes of a channels-first input."""
        form = "NC" + POSITION_LETTERS[rank]
        self.need_rank(form, *([form[1:]] if unbatched else []))
        return range(len(self.shape) - rank, len(self.shape))

    def channels_first(self, rank: int | None = None) -> str:
        """`Fit.roles` for that many position axes; by default, all after the batch and channels."""
        return ("NC" + "P" * (len(self.shape) - 2 if rank is None else rank))[-len(self.shape) :]


class Backend(Protocol):
    """What runs a layer's torch form: real torch for `--verify`, a code writer for `convert`."""

    @property
    def torch(self) -> Any: ...
    @property
    def F(self) -> Any: ...
    @property
    def time_axis(self) -> int | None:
        """The first input's time axis, counted from the end, so negative."""

    @property
    def rank(self) -> int:
        """The number of axes of the first input."""

    @property
    def layer_rank(self) -> int:
        """The layer's own rank: 2 for Conv2d."""

    def module(self, *without: str, **changed: Any) -> Any:
        """The layer's torch.nn module, built from the user's arguments less `without`."""

    def sizes(self, shape: Sequence[Dim]) -> Any:
        """The shape with the real batch size in place of N."""

    def ones(self, shape: Sequence[Dim]) -> Any:
        """A tensor of ones with the type and device of the network's values."""

    def parameter(self, shape: Sequence[int]) -> Any: ...


def call_module(backend: Backend, args: Args, *inputs: Any) -> Any:
    return backend.module()(*inputs)


def cannot_rebuild(backend: Backend, args: Args, *inputs: Any) -> Any:
    """The torch form of an operation that is known only by the shapes it was seen with."""
    raise SpecError("an operation that has no rule cannot be rebuilt in torch")


class LayerType(NamedTuple):
    """Everything about one layer type. Parsing, help, the schema and the docs derive from it."""

    name: str
    summary: str
    params: tuple[Param, ...]
    rule: Callable[[Call, Args], Fit]
    # The layer in torch, from the arguments as the user gave them: (backend, args, *inputs). It
    # returns the output, or (output, *states), and never branches on a tensor or its sizes.
    torch_form: Callable[..., Any] = call_module
    rank: int = 0  # position axes; 0 where the input decides
    inputs: tuple[int, int | None] = (1, 1)  # least and most
    aliases: tuple[str, ...] = ()
    bare: tuple[str, ...] = ()  # what the short form's bare values fill, if not params in order
    hidden: tuple[str, ...] = ()  # what a Lazy type infers and takes no argument for
    eager_name: str = ""  # of a Lazy type: the type that it becomes once its sizes are known
    variants: Mapping[int, LayerType] = {}  # of a type without 1d/2d/3d, by rank
    unranked_name: str = ""  # of a type that comes in 1d, 2d and 3d: Conv for Conv2d
    states: tuple[str, ...] = ()  # the keys of `Fit.states`, in the order of its torch form
    # Traits. Code elsewhere asks for these, and never goes by a name or the help text.
    keeps_integers: bool = False  # given integers, it returns integers; other layers need floats
    other_dtypes: tuple[str, ...] | None = None  # all that torch takes besides floats; None is any
    looks_up_ids: bool = False  # its input is integer token ids
    strict_dtype: bool = False  # its weights decide the dtype that it takes or gives
    function: str = ""  # the name of its `Function`, if masks can pass through it or hide its reads
    marks_mask: bool = False  # it only says that a mask applies here
    starts_recurrence: bool = False  # it hands a given first state to a recurrent layer
    pointwise: bool = False  # each output element is a function of that input element alone
    view: bool = False  # its output is its first input's memory, seen in another way
    copies: bool = False  # its output is always new memory, which no gradient needs unchanged
    attends: bool = False  # its inputs are a query, a key and a value
    flat: bool = False  # its 1d form also takes a batch with no position axis
    memory: Rule | None = None  # what it keeps for backward, and holds as it runs; None if unknown

    def fit(self, call: Call, args: Args) -> Fit:
        """Run the rule. Raises NeedsBatch if the layer would mix the samples of a free batch."""
        fit = self.rule(call, args)
        shape = kept_apart(fit.shape, call.shapes, fit.routes)
        return fit if shape is fit.shape else fit._replace(shape=shape)

    def complete(self, given: Mapping[str, Any]) -> Args:
        """The arguments as given, with the defaults."""
        return Args(**{param.name: given.get(param.name, param.default) for param in self.params})

    def checked(self, given: Mapping[str, Any], rank: int) -> Args:
        values = dict.fromkeys(self.hidden, INFERRED)
        for param in self.params:
            name, kind, default = param[:3]
            if name in given:
                values[name] = kind.checked(name, given[name], rank)
            else:
                spread = kind.per_axis and type(default) is int
                values[name] = (default,) * rank if spread else default
        return Args(**values)


POSITION_LETTERS = {0: "", 1: "L", 2: "HW", 3: "DHW"}


def in_ranks(
    name: str,
    summary: str,
    params: tuple[Param, ...] | Callable[[int], tuple[Param, ...]],
    rule: Callable[[Call, Args], Fit],
    **options: Any,
) -> list[LayerType]:
    """The 1d, 2d and 3d forms of a type, and the one that takes its rank from the input."""
    aliases, eager = options.pop("aliases", ()), options.pop("eager_name", "")

    def variant(rank: int, suffix: str) -> LayerType:
        own = params(rank) if callable(params) else params
        names = tuple(alias + suffix for alias in aliases)
        layer = LayerType(name + suffix, summary, own, rule, rank=rank, aliases=names, **options)
        return layer._replace(unranked_name=name, eager_name=eager and eager + suffix)

    variants = {rank: variant(rank, f"{rank}d") for rank in (1, 2, 3)}
    return [variant(2, "")._replace(rank=0, variants=variants), *variants.values()]

"""The fix for a layer that does not fit: the edits that its causes suggest, likeliest first."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import isqrt

from convcalc.analysis.fixes import reshapes, resizing
from convcalc.analysis.fixes.edits import (
    After,
    Before,
    Fix,
    NewLayer,
    OtherInput,
    Retype,
    Set,
    fix,
    flatten,
    moving,
    reordering,
    unsqueeze,
)
from convcalc.analysis.fixes.trying import Trial, settled, takes, trials
from convcalc.analysis.fixes.wording import terms_of, words
from convcalc.analysis.shapes import Fitted, Rejection
from convcalc.graph import Graph
from convcalc.layers.causes import (
    Channels,
    Elements,
    Indivisible,
    LargerBatch,
    LongKernel,
    MemoryOrder,
    Rank,
    Wants,
)
from convcalc.layers.conv import spans
from convcalc.shapes import N, batch_axes, elements, per_sample

_CHANNELS_LAST = {"NLC": (0, 2, 1), "LNC": (2, 0, 1)}  # from NCL
_MISSING = "an axis is missing"


def fix_for(graph: Graph, fitted: Sequence[Fitted], rejection: Rejection) -> str | None:
    """The first edit with which the whole network fits, or else the first that mends the layer."""
    if not rejection.misfit.causes:
        return rejection.misfit.fix
    through = graph.nodes[rejection.index].name
    if isinstance(cause := rejection.misfit.causes[0], Elements):
        graph = reshapes.with_awaited_linear(graph, cause.sizes)
        through = reshapes.first_reader(graph, rejection.index)
    best: Trial | None = None
    for trial in trials(graph, _Suggestions(graph, fitted, rejection).fixes(), through):
        if trial.all_fit:
            return words(graph, trial.fix, rejection.index)
        best = best or trial
    return best and words(graph, best.fix, rejection.index)


class _Suggestions:
    def __init__(self, graph: Graph, fitted: Sequence[Fitted], rejection: Rejection) -> None:
        self.graph, self.rejection, self.call = graph, rejection, rejection.call
        self.node, self.layer = graph.nodes[rejection.index], rejection.call.layer
        self.name, self.shape, self.rank = self.node.name, self.call.shape, len(self.call.shape)
        self.made = self.call.channel_axis  # where a layer with weights last put the channels
        self.fitted, self.terms = fitted, terms_of(graph, rejection.index)

    def fixes(self) -> Iterator[Fix]:
        causes = self.rejection.misfit.causes
        for cause in causes:
            match cause:
                case Channels(name, wanted, axis):
                    yield from self.for_channels(name, wanted, axis)
                case Rank(forms):
                    yield from self.for_rank(forms)
                case Indivisible():
                    yield from self.setting(settled(self.rejection))
                case LongKernel():
                    yield from self.for_long_kernel()
                case Elements(sizes):
                    index = self.rejection.index
                    yield from reshapes.keeping_the_batch(self.graph, self.fitted, index, sizes)
                case MemoryOrder(start):
                    split = {"dim": start, "unflattened_size": self.shape[start:]}
                    undone = After(self.name, [NewLayer("Unflatten", split)])
                    yield fix(Before(self.name, [flatten(start)]), undone)
                case LargerBatch():
                    given = self.graph.input
                    yield fix(OtherInput(given.name, (2, *(given.shape or ())[1:])))
                case Mapping() if takes(self.rejection, cause):
                    yield fix(Set(self.name, cause))
        yield from self.for_shapes([cause for cause in causes if isinstance(cause, Wants)])

    def before(self, *news: NewLayer, reason: str = "") -> Fix:
        return fix(Before(self.name, news), reason=reason)

    def setting(self, args: Mapping[str, object]) -> list[Fix]:
        return [fix(Set(self.name, args))] if args and takes(self.rejection, args) else []

    def of_rank(self, rank: int, reason: str = "") -> list[Fix]:
        stem = self.layer.unranked_name
        exists = stem and rank in (1, 2, 3)
        return [fix(Retype(self.name, f"{stem}{rank}d"), reason=reason)] if exists else []

    def with_batch_axis(self) -> Iterator[Fix]:
        given = self.graph.input
        if not batch_axes(given.shape or ()):
            edit = OtherInput(given.name, (1, *(given.shape or ())))
            yield fix(edit, reason="the input has no batch axis")

    def for_channels(self, name: str, wanted: int, axis: int) -> Iterator[Fix]:
        shape, rank, made = self.shape, self.rank, self.made
        may_flatten = name == "in_features" and rank > 2
        if may_flatten and wanted == elements(shape[1:]):
            yield self.before(flatten())
        batched = shape[0] == N or wanted == 1 or made == 1 or (rank > 2 and shape[1] == wanted)
        if axis == 0 and self.layer.rank and made != 0 and batched:
            reason = f"{_MISSING}, so the batch was read as channels"
            if wanted != 1 and (shape[1] == wanted or made == 1):
                yield from self.of_rank(self.layer.rank - 1, reason)
                yield self.before(unsqueeze(2), reason=reason)
            yield self.before(unsqueeze(1), reason=reason)
        # Once a layer has made channels, an equal size on another axis is a coincidence.
        for other in (1, rank - 1) if made is None else (made,):
            if other < rank and shape[other] == wanted:
                reason = f"the {wanted} is on axis {other}"
                yield self.before(moving(other, axis, rank), reason=reason)
        if name == "in_features" and not batch_axes(shape) and wanted == elements(shape):
            yield from self.with_batch_axis()
        if may_flatten and (made not in (None, axis) or (made is None and rank > 3)):
            yield self.before(flatten())
        if made is not None and made != axis:
            yield self.before(moving(made, axis, rank))
        given = self.call.given
        if name == "in_channels" and given.get("groups") == given.get("out_channels") == wanted > 1:
            depthwise = dict.fromkeys((name, "out_channels", "groups"), shape[axis])
            yield from self.setting(depthwise)
        yield from self.setting(settled(self.rejection))

    def for_rank(self, forms: Sequence[str]) -> Iterator[Fix]:
        shape, rank, made = self.shape, self.rank, self.made
        least, most = min(map(len, forms)), max(map(len, forms))
        named = self.call.given.get("num_features")
        batched = 0 in batch_axes(shape) or made == 1
        batched |= rank > 1 and shape[0] != named == shape[1]
        if made == 0 and rank < least:
            yield from self.with_batch_axis()
        yield from self.for_flat_images(batched)
        if batched or rank > most:
            yield from self.of_rank(1 if rank == 2 and self.layer.flat else rank - 2)
        if rank > most:
            spare = [axis for axis in range(1, rank) if shape[axis] == 1 and axis != made]
            squeezed = spare and rank == most + 1
            news = [NewLayer("squeeze", {"dim": spare[-1]}) if squeezed else flatten(most - 1)]
            if made == 1 and forms[0] in _CHANNELS_LAST:
                news.append(reordering(_CHANNELS_LAST[forms[0]]))
            yield self.before(*news)
        elif batched and rank:
            first = rank if made == 1 and not forms[0].endswith("C") else 1
            missing = len(forms[0]) - rank
            yield self.before(*[unsqueeze(first)] * missing, reason=_MISSING)
        else:
            yield self.before(*[unsqueeze(0)] * (least - rank), reason=_MISSING)

    def for_flat_images(self, batched: bool) -> Iterator[Fix]:
        """For flat rows that reach a 2-D layer: reshape each row into a square image."""
        if (
            self.rank != 2
            or self.layer.rank != 2
            or (self.shape[0] == self.shape[1] and not batched)
        ):
            return
        channels, row = self.call.given.get("in_channels", 1), per_sample(self.shape)[1]
        side = isqrt(row // channels)
        if side > 1 and channels * side * side == row and self.layer.strict_dtype:
            sizes = (channels, side, side)
            new = NewLayer("reshape", {"shape": (self.shape[0], *sizes)})
            if self.terms == "sequential":
                new = NewLayer("Unflatten", {"dim": 1, "unflattened_size": sizes})
            yield self.before(new, reason=f"each row holds an image of {side}×{side}")

    def for_long_kernel(self) -> Iterator[Fix]:
        if not (self.layer.rank and takes(self.rejection, {"kernel_size": 1})):
            return
        args = self.layer.checked(self.node.args, self.layer.rank)
        sizes = per_sample(self.shape)[-self.layer.rank :]
        if self.layer.strict_dtype:  # a convolution keeps its weights
            yield from self.setting({"padding": tuple(span // 2 for span in spans(args))})
        yield from self.setting({"kernel_size": tuple(map(min, args.kernel_size, sizes))})

    def for_shapes(self, wants: Sequence[Wants]) -> Iterator[Fix]:
        """If channels differ, try a new layer first. If sizes do, try earlier settings first."""
        sources, settings, inserted = self.node.sources, list[Fix](), list[Fix]()
        new_channels = False
        for wanted, slot, like in sorted(wants, key=lambda one: sources[one.slot].node):
            tensor = resizing.tensor_of(self.fitted, sources[slot])
            if like is not None and tensor.channels is None:
                tensor = tensor._replace(channels=self.made)
            new_channels |= like is not None and resizing.changes_channels(tensor, wanted)
            other = None if like is None else sources[like]
            settings += resizing.earlier_settings(
                self.graph, self.fitted, sources[slot], wanted, other
            )
            named = self.graph.nodes[other.node].name if other and self.terms == "spec" else None
            for news in resizing.adapters(tensor, wanted, named):
                inserted.append(fix(Before(self.name, news, slot)))
        yield from (*inserted, *settings) if new_channels else (*settings, *inserted)

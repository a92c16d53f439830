"""What a tensor reads along one position axis of the input, and how such readings combine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from convcalc.analysis.fields.strands import Strand, Strands
from convcalc.indexing.maps import Blocks, IndexMap, Prefix, Stretch, Window
from convcalc.indexing.resampling import Resample

MIXED = "its reshape mixes positions with other axes"


class Doubt(NamedTuple):
    """Why the figures are only bounds from the layer at `node` on."""

    node: int
    reason: str


class Timing(NamedTuple):
    local: Strand
    full: Strand | None


class Track(NamedTuple):
    local: Strand | None  # with axis-wide layers as pointwise; None where nothing is known
    full: Strand | None  # for the last input read; None where that is unbounded
    global_from: int | None = None
    kept: Timing | None = None  # of the last layer that had the axis, once it has collapsed
    doubt: Doubt | None = None

    def timing(self) -> Timing | None:
        return self.kept or (Timing(self.local, self.full) if self.local else None)

    def collapsed(self) -> Track:
        return self._replace(kept=self.timing())

    def doubted(self, doubt: Doubt) -> Track:
        return self if self.doubt else self._replace(doubt=doubt)

    def lost(self, doubt: Doubt) -> Track:
        return Track(None, None, self.global_from, None, self.doubt or doubt)

    def mixed(self, node: int) -> Track:
        """After a layer that reads the whole axis."""
        first = node if self.global_from is None else self.global_from
        return self._replace(full=None, global_from=first)

    def untimed(self) -> Track:
        """With an unbounded lookahead, even though the axis has collapsed."""
        return self._replace(kept=self.kept and Timing(self.kept.local, None))

    def slid(self, index_map: IndexMap, strands: Strands) -> Track:
        local, full, global_from, kept, doubt = self
        if local is None:
            return self
        if type(index_map) is Prefix:
            if full and local.partial:
                doubt = doubt or Doubt(strands.node, "it runs over only a part of the input")
            full = full and strands.along(full, index_map)
            return self.mixed(strands.node)._replace(full=full, doubt=doubt)
        moved = strands.along(local, index_map)
        if (
            local.spliced
            and isinstance(index_map, Window)
            and min(index_map.left, index_map.right) < 0
        ):
            # Padding counts as more of the axis, which would bring back what is cropped here.
            doubt = doubt or Doubt(strands.node, "it crops positions that were joined end to end")
        recurrent = global_from is not None and full
        if recurrent and moved.partial > local.partial and not _keeps_the_end(index_map):
            doubt = doubt or Doubt(strands.node, "it keeps only early steps of a sequence")
        full = moved if full is local else full and strands.along(full, index_map)
        return Track(moved, full, global_from, kept, doubt)

    def read_whole(self, size: int, strands: Strands) -> Track:
        """After a layer whose `size` outputs each read all of the axis that it is given."""
        if self.local and self.full and self.local.partial:
            return self.slid(Blocks(self.local.size, size, 1), strands)
        return self.mixed(strands.node)

    def rebuilt(self, node: int) -> Track:
        """This summary spread over a new axis that holds positions again."""
        if self.kept and self._reads_to_the_end():
            return self.untimed()
        return self.lost(Doubt(node, "it lays out positions in an order that has no rule"))

    def framed(self, frames: Window, strands: Strands) -> Track:
        """Cut into frames, whose timing counts even if the axis lies flattened among others."""
        kept = self.kept and Track(*self.kept).slid(frames, strands).timing()
        return self.slid(frames, strands)._replace(kept=kept)

    def scrambled(self, doubt: Doubt, strands: Strands) -> Track:
        """In no known order, so that the channels of one output may lie a whole axis apart."""
        if self.local is None or not self.local.aligned:
            return self.lost(doubt)
        size = self.local.size
        return self.slid(Window(size, size, right=size - 1), strands).doubted(doubt).untimed()

    def stretched(self, size: int, strands: Strands) -> Track:
        """On an axis that an axis-wide layer has given another length."""
        if self.local is None or self.local.size == size:
            return self
        if self.doubt and not (size % self.local.size and self.local.size % size):
            # Behind a mask, outputs read their own stretch of the input, so the jump matters.
            return self.slid(Resample(self.local.size, size, "area"), strands)
        return self.slid(Stretch(self.local.size, right=size - self.local.size), strands)

    def resumed(self) -> Track:
        """On an axis of its own again."""
        return self._replace(kept=None)

    def is_dormant(self) -> bool:
        """Whether it has one position, and has lost its axis to nothing but a reshape."""
        if not (self.local and self.local.size == 1 and self.kept == (self.local, self.full)):
            return False
        # A stride may have left the one position, but not an axis-wide layer.
        strided = type(self.local.map) is Window and self.local.sources[0].size > 1
        return self.global_from is None or (strided and self.global_from < self.local.node)

    def broadcast(self, onto: Track, node: int) -> Track:
        """This summary spread back over the axis that `onto` still has."""
        if self.kept is None or onto.local is None:
            return self.lost(onto.doubt or Doubt(node, "an unknown field is broadcast"))
        local = self.kept.local
        track = self
        if not self._reads_to_the_end():
            track = self.doubted(Doubt(node, "one position is broadcast over its whole axis"))
        matching = local.aligned and local.jump == onto.local.jump
        return track.mixed(node)._replace(local=local if matching else onto.local, kept=None)

    def _reads_to_the_end(self) -> bool:
        """Whether this summary reads up to the input's end, however long the input is."""
        strand = self.local
        while strand and strand.size == 1 and strand.map and strand.map.size_in == 1:
            strand = strand.sources[0]
        if self.full is None:
            return True
        return bool(
            strand and strand.map and _keeps_the_end(strand.map) and not strand.sources[0].partial
        )


def _keeps_the_end(index_map: IndexMap) -> bool:
    if not isinstance(index_map, Window):
        return False
    return index_map.taps(index_map.size_out - 1)[-1] + index_map.stride >= index_map.size_in


def united(tracks: Sequence[Track], strands: Strands, aligned: bool | None) -> Track:
    """The track of a tensor that reads what any of `tracks` reads.

    `aligned` says whether their outputs line up; None where the tensor no longer holds the axis.
    """
    first = tracks[0]
    if tracks.count(first) == len(tracks):
        return first
    doubt = min([track.doubt for track in tracks if track.doubt], default=None)
    global_from = min([t.global_from for t in tracks if t.global_from is not None], default=None)
    current = [Timing(track.local, track.full) for track in tracks if track.local]
    if len(current) < len(tracks):
        return Track(None, None, global_from, None, doubt)
    if global_from is not None and not doubt and _patchy(tracks):
        doubt = Doubt(strands.node, "only some of its positions have a global field")
    kept = [track.kept for track in tracks if track.kept]
    kept_aligned = aligned
    if aligned is None:
        # Collapsed axes line up if they are single positions, or were stepping alike.
        aligned = len({local.size > 1 and local.jump for local, _ in current}) == 1
        kept_aligned = len({local.jump for local, _ in kept}) == 1
    timing = _joined(kept, strands, bool(kept_aligned)) if kept else None
    return Track(*_joined(current, strands, aligned), global_from, timing, doubt)


def _patchy(tracks: Sequence[Track]) -> bool:
    """Whether a later stride or crop could keep only outputs that are less global than the rest."""
    widest = max((track.full is None, track.global_from is not None) for track in tracks)
    alike = {t for t in tracks if (t.full is None, t.global_from is not None) == widest}
    others = {track.local for track in tracks if track not in alike} - {t.local for t in alike}
    return bool(others) and all(t.local and t.local.gaps and not t.kept for t in alike)


def _joined(timings: Sequence[Timing], strands: Strands, aligned: bool) -> Timing:
    locals_ = [local for local, _ in timings]
    fulls = [full for _, full in timings if full]
    # A stretched axis has no true jump, so where jumps differ the others say where outputs stand.
    jumps = {local.jump for local in locals_ if not local.stretched} if aligned else ()
    local = strands.join([one for one in locals_ if not jumps or one.jump in jumps], aligned)
    if len(fulls) < len(timings):
        return Timing(local, None)
    return Timing(local, local if fulls == locals_ else strands.join(fulls, aligned))

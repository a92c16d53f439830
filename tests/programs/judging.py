"""Holds what convcalc says of a program against the oracle. Each check yields its faults."""

import random
import re
from contextlib import suppress
from fractions import Fraction
from functools import cache, cached_property

import convcalc
from tests.programs.blocks import HUGE, IDLE, SCRAMBLES, SIZED, SUMMARY, WINDOW
from tests.programs.oracle import QUICK, THOROUGH, Oracle

# A multiple of every stride and window that is common, so that a longer input still fits.
STEP = 48


def judge(program, seed):
    """The faults, and the report under the stated layout. Without one it is judged again."""
    rng = random.Random(seed)
    oracles = cache(lambda port: Oracle(program, port))
    kinds = ["model", "spec"] if program.spec else ["model"]
    trials = [Trial(program, kind, stated, oracles) for stated in (True, False) for kind in kinds]
    # Verifying and solving cost the most, so one trial has each. Solving a model is slowest.
    verified, solved = rng.choice(trials), rng.choice(trials[: len(kinds)])
    if solved.kind == "model" and len(program.blocks) > 1 and rng.random() < 0.6:
        solved = None
    faults = []
    for trial in trials:
        found = trial.faults()
        if trial.report and program.output:
            found += trial.verification() if trial is verified else []
            found += trial.tiling() if trial is solved else []
        faults += [f"{trial}: {fault}" for fault in found]
    return faults, trials[0].report


def _fraction(jump):
    return Fraction(jump).limit_denominator(10**4)


class Trial:
    """One way to give a program to convcalc: as a model or a spec, with or without its layout."""

    def __init__(self, program, kind, stated, oracles):
        self.program, self.kind, self._oracles = program, kind, oracles
        self.layout = program.input.layout if stated else None
        self.draws = QUICK
        self.report = self.error = None
        try:
            self.report = self.analyze(program.input)
        except convcalc.Error as error:
            self.error = error

    def __str__(self):
        return f"{self.kind}, layout {self.layout}"

    @cached_property
    def source(self):
        return list(self.program.spec) if self.kind == "spec" else self.program.build()

    def analyze(self, port):
        return convcalc.analyze(self.source, port.shape, layout=self.layout)

    def oracle(self, port=None):
        oracle = self._oracles(port or self.program.input)
        oracle.draws = self.draws
        return oracle

    @cached_property
    def axes(self):
        """The real letters of the axes that the report takes for positions."""
        pairs = zip(self.program.input.layout, self.report.layout, strict=True)
        return [real for real, named in pairs if named not in "NC"]

    @cached_property
    def time(self):
        """The real letter of the axis that the report takes for time."""
        if "T" in self.report.layout:
            return self.program.input.layout[self.report.layout.index("T")]
        return next(iter(self.axes), None)

    @cached_property
    def output_sizes(self):
        """How many output positions the report counts along each of its axes."""
        with suppress(convcalc.Error):
            sizes = self.report.trace(input_at=[0] * len(self.axes)).to_dict()["size"]
            if len(sizes) == len(self.axes):
                return dict(zip(self.axes, sizes, strict=True))
        return {}

    def keeps_length(self, letter, oracle):
        output = oracle.output
        return letter in output.layout and output.size(letter) == oracle.input.size(letter) > 1

    def shares_positions(self, letter):
        """Whether an output index means the same to the report as to the program."""
        if not self.program.has(SCRAMBLES, SUMMARY) or self.keeps_length(letter, self.oracle()):
            return True
        output = self.program.output
        if letter in output.layout and output.size(letter) == 1:
            return False  # as much a summary as a position
        return self.output_sizes.get(letter) == output.size(letter)

    def faults(self):
        if (found := list(self.figures())) and self.program.output:
            # A read that a few draws missed must not be held against convcalc.
            self.draws = THOROUGH
            return list(self.figures())
        return found

    def figures(self):
        program, report = self.program, self.report
        if program.output is None:
            if report:
                yield "rejection: torch rejects it, but it was accepted"
            return
        if report is None:
            if isinstance(self.error, convcalc.ShapeError):
                yield f"rejection: torch accepts it, but: {self.error}"
            return
        if report.output != program.output.shape:
            yield f"shape: {report.output}, but torch gives {program.output.shape}"
            return
        yield from self.costs(report)
        yield from self.causality()
        if self.axes == program.input.positions and all(map(self.shares_positions, self.axes)):
            for letter in self.axes:
                yield from self.field(letter)
                yield from self.lookahead(letter)
                yield from self.jump(letter)
            yield from self.traces()

    def costs(self, report):
        oracle = self.oracle()
        params = sum(weight.numel() for weight in oracle.model.parameters())
        if report.params != params:
            yield f"params: {report.params}, but torch has {params}"
        exact = report.to_dict().get("macs_exact", True) and not self.program.has(IDLE)
        if report.macs > oracle.macs or (exact and report.macs != oracle.macs):
            yield f"macs: {report.macs}, but torch counts {oracle.macs}"

    def measured_lookahead(self, letter, oracle):
        """None where the outputs have no stamp, as new channels have none, or read nothing."""
        if self.keeps_length(letter, oracle):
            return oracle.lookahead(letter, Fraction(1))
        if letter == "C" or letter not in self.axes or letter not in oracle.output.layout:
            return None
        jump = self.report.jump[self.axes.index(letter)]
        if not jump or not self.shares_positions(letter):
            return None
        return oracle.lookahead(letter, _fraction(jump))

    def longer(self, letter, claim, room=0):
        """The oracle on a longer input, if the program takes one and the claim stays."""
        port = self.program.input
        port = port.resized(letter, port.size(letter) + STEP * min(1 + room // 24, 4))
        oracle = self.oracle(port)
        if oracle.output and self.keeps_length(letter, oracle) == self.keeps_length(
            letter, self.oracle()
        ):
            with suppress(convcalc.Error):
                report = self.analyze(port)
                if report.exact and claim(report) == claim(self.report):
                    return oracle
        return None

    def falls_short(self, letter, claim, measure, wanted):
        """Whether a measure stays below what is claimed, with no border to hide the rest."""

        def short(oracle):
            measured = measure(oracle)
            return measured is not None and measured < wanted

        if not short(self.oracle()):
            return False
        if not self.program.has(WINDOW):
            room = self.report.local_rf[self.axes.index(letter)] or 0
            if oracle := self.longer(letter, claim, room):
                return short(oracle)
        has_borders = re.search(
            "pad|Transpose|ool|interpolate|Upsample|Conv2d", self.program.source
        )
        return not has_borders and self.oracle().output.size(letter) > 4

    def stays_bounded(self, letter, claim, measure):
        """Whether a measure that is claimed to be unbounded is the same on a longer input."""
        measured = measure(self.oracle())
        if self.program.has(SUMMARY, WINDOW) or measured is None:
            return False
        if measured >= self.program.input.size(letter) - 1:
            return False
        oracle = self.longer(letter, claim)
        return oracle is not None and measure(oracle) == measured

    def causal(self, report):
        return report.causal

    def causality(self):
        causal, time, oracle = self.causal(self.report), self.time, self.oracle()
        if causal is None or time in (None, "N"):
            return
        if time == "C" and self.program.has(SCRAMBLES):
            time = "T"  # no axis of the output is the input's channels, but time must not leak
            if not causal:
                return
        if "T" not in self.program.output.layout:
            if causal and self.time == "T":
                yield from self.body_of_head()
            return

        def ahead(oracle):
            return self.measured_lookahead(time, oracle)

        if causal and (ahead(oracle) or 0) > 0:
            yield f"causal: true, but an output reads {ahead(oracle)} ahead along {time}"
        elif causal and time != "T" and (self.measured_lookahead("T", oracle) or 0) > 0:
            yield f"causal: true along {time}, which is a guess, and the real time axis leaks"
        elif not causal and time == "C" and self.is_plainly_causal():
            yield f"causal: false along {time}, which is a guess, and the real time axis is causal"
        elif not causal and self.falls_short(time, self.causal, ahead, 1):
            yield f"causal: false, but no output reads ahead along {time}"

    def is_plainly_causal(self):
        """Along the real time axis, on an input that is long enough to show a leak."""
        if self.program.has(SUMMARY, WINDOW) or self.program.input.size("T") < 8:
            return False
        return self.measured_lookahead("T", self.oracle()) == 0

    def body_of_head(self):
        """A head is causal if the last layer that has time is."""
        body, jump = self.program.before, self.report.jump[self.axes.index("T")]
        if jump and body.blocks and not body.has(SIZED):
            oracle = Oracle(body)
            ahead = oracle.lookahead("T", _fraction(jump)) or 0
            if self.keeps_length("T", oracle):
                ahead = min(ahead, oracle.lookahead("T", Fraction(1)) or 0)
            if ahead > 0:
                yield f"causal: true, but the body under the head reads {ahead} ahead"

    def field(self, letter):
        # Padding counts as more input, so `rf` leaves out the reads that wrap round.
        if "circular" in self.program.source:
            return
        index = self.axes.index(letter)
        yield from self.extent("rf", letter, index, lambda oracle: oracle.span(letter))

    def lookahead(self, letter):
        index = self.axes.index(letter)
        yield from self.extent(
            "lookahead", letter, index, lambda oracle: self.measured_lookahead(letter, oracle)
        )

    def extent(self, key, letter, index, measure):
        """No measure exceeds the figure, and an exact one is reached."""

        def claim(report):
            return getattr(report, key)[index]

        said, measured, exact = claim(self.report), measure(self.oracle()), self.report.exact
        if said is None:
            if exact and self.stays_bounded(letter, claim, measure):
                yield f"{key}: unbounded along {letter}, but it is {measured} at any length"
        elif measured is not None and measured > said:
            yield f"{key}: {said} along {letter}, but torch shows {measured}"
        elif exact and self.falls_short(letter, claim, measure, said):
            yield f"{key}: exactly {said} along {letter}, but torch shows only {measured}"

    def jump(self, letter):
        """In the long run, the output grows by one step for each jump of the input."""
        said, port = self.report.jump[self.axes.index(letter)], self.program.input
        if not said or not self.report.exact or self.program.has(SIZED):
            return
        if port.size(letter) == said * self.program.output.size(letter):
            return
        for more in (STEP, 12 * STEP):
            output = self.oracle(port.resized(letter, port.size(letter) + more)).output
            grown = output and output.size(letter) - self.program.output.size(letter)
            if not output or abs(grown * said / more - 1) < 0.1:
                return
        yield f"jump: {said} along {letter}, but {more} more inputs give {grown} more outputs"

    def traces(self):
        oracle, axes, rng = self.oracle(), self.axes, random.Random(0)
        sizes = [oracle.output.size(letter) for letter in axes]
        if "T" not in oracle.output.layout and set(self.output_sizes.values()) != {1}:
            return
        if self.program.has(SUMMARY) and oracle.span(axes[0]) is None:
            return  # a softmax or a norm of one repeated value is a constant

        def some(sizes):
            picks = [[0] * len(sizes), [size - 1 for size in sizes], [size // 2 for size in sizes]]
            return [*picks, [rng.randrange(size) for size in sizes]]

        for at in some(sizes):
            reads = [oracle.reads(letter, axes)[(slice(None), *at)] for letter in axes]
            if faults := list(self.trace({"at": at}, reads)):
                yield from faults
                return
        points = some([oracle.input.size(letter) for letter in axes])
        if len(axes) == 1:
            reached = [oracle.reads("T", axes)[[point[0] for point in points]]]
        else:
            places = [dict(zip(axes, point, strict=True)) for point in points]
            reached = [oracle.reached(places, [letter]) for letter in axes]
        for row, point in enumerate(points):
            if faults := list(self.trace({"input_at": point}, [rows[row] for rows in reached])):
                yield from faults
                return

    def trace(self, where, marks):
        try:
            trace = self.report.trace(**where)
        except convcalc.Error:
            return
        real = [mark.nonzero().flatten().tolist() for mark in marks]
        said = [list(positions) for positions in trace.positions]
        if trace.exact:
            wrong = said != real
        else:
            # A bound may count the outputs in its own way, and then an index says nothing.
            counted = [self.output_sizes.get(letter) for letter in self.axes]
            comparable = counted == [self.program.output.size(letter) for letter in self.axes]
            pairs = zip(real, said, strict=False)
            wrong = comparable and any(set(found) - set(bound) for found, bound in pairs)
        if wrong:
            mark = "" if trace.exact else "at most "
            yield f"trace: {where} gives {mark}{said}, but torch {real}"

    def verification(self):
        with suppress(convcalc.Error):
            result = self.report.verify()
            if not result.agrees:
                yield f"verify: {result.disagreements}"

    def tiling(self):
        report, program = self.report, self.program
        # Solving is slow, and a halo is at stake only where some field is finite.
        if not report.exact or not any(report.rf):
            return
        if re.search(r"\bfor \w+ in", program.source):
            return  # a loop is recorded anew, step by step, at every size
        try:
            solution = convcalc.solve(self.source, program.input.shape, layout=self.layout)
        except convcalc.Error:
            return
        if not solution.solved:
            yield f"solve: no size works, but this one does: {solution.error}"
            return
        if program.has(HUGE):
            yield from self.formula(solution)
        for index, letter in enumerate(self.axes):
            if letter in program.output.layout and solution.halo_before[index] is not None:
                yield from self.halo(solution, index, letter)

    def formula(self, solution):
        """One that is given for all sizes holds for a huge one."""
        formula, size = solution.formula[0], self.program.input.size("T") + 100 * STEP
        if formula and solution.sizes[0][-1]["to"] is None and not self.program.has(SUMMARY):
            output = self.oracle(self.program.input.resized("T", size)).output
            if output and eval(formula, {"T": size}) != output.size("T"):
                yield f"formula: {formula}, but {size} gives {output.size('T')}"

    def halo(self, solution, index, letter):
        before, after = solution.halo_before[index], solution.halo_after[index]
        align, history = solution.align[index], solution.history[index]
        smallest = max(solution.sizes[index][-1]["from"], before, after)
        tile = align * (smallest // align + 2)
        size = solution.tiled_size[index] + 3 * tile
        oracle = self.oracle(self.program.input.resized(letter, size))
        if oracle.output is None or not self.shares_positions(letter):
            return
        jump = _fraction(self.report.jump[index])
        if not oracle.tiles_agree(letter, jump, tile, before, after):
            yield f"halo: {before} and {after} along {letter} leave seams in tiles of {tile}"
        elif letter == self.time and after == 0 and history is None:
            yield f"history: none, but it streams with a history of {before}"
        elif history is not None and not oracle.tiles_agree(letter, jump, tile, history, after):
            yield f"history: {history} along {letter} is too short for chunks of {tile}"

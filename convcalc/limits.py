"""Every limit on input and on work. docs/limits.md states them for users."""

from collections.abc import Callable


class Budget:
    """A cap on work, counted in steps so that no answer depends on the machine."""

    def __init__(self, steps: int, exhausted: Callable[[], Exception]) -> None:
        self.left, self.exhausted = steps, exhausted

    def spend(self, steps: int = 1) -> None:
        """Raises what `exhausted` gives if that much is not left. Smaller work may still fit."""
        if steps > self.left:
            raise self.exhausted()
        self.left -= steps


class Exhausted(Exception):
    """A budget ran out in work that has a cheaper answer to fall back on."""


FILE_BYTES = 16 * 2**20
YAML_SEPARATORS = 2_000_000
NESTING = 64
LAYERS = 200_000
BLOCKS = 125_000
LAYER_INPUTS = 2_000_000
EXPRESSION_LENGTH = 2_000
NUMBER = 2**63 - 1
JUMP_BITS = 256
RANK = 16
RECURRENT_LAYERS = 1_000
INPUTS = 64
OUTPUTS = 1_000
CASES = 10_000
NAME_LENGTH = 200
EXPLAINED = 20  # failed expectations of one network that get a cause and a fix

# Past these, a field is reported as a bound.
PERIOD = 2**16
TABLE_WORK = 1_000_000
TABLE_WORK_PER_LAYER = 64
CHANNEL_PARTS = 64
CHANNEL_WIDTH = 2**13  # a wider axis of channels is not followed through strides and shuffles
BORDER_WORK = 300_000

# Past these, reads are not listed element by element: the entries of one array, and of all.
LISTED_ARRAY = 2**26
LISTED_WORK = 3 * 10**9

# Past this, a trace is refused.
RUNS = 1_000_000

# A captured model's larger constants are not allocated; past the second, real values are refused.
CONSTANT_ELEMENTS = 2**22
COMPUTED_ELEMENTS = 2**28
# From this size, a random weight is drawn only once it is read. Past the second, that is refused.
UNDRAWN_WEIGHT = 2**16
DRAWN_WEIGHTS = 2**33

# Past these, a trace is refused: separate stretches followed, then additions for path counts.
TRACE_WORK = 1_500_000
TRACE_WORK_PER_LAYER = 16
COUNT_WORK = 60_000_000
COUNT_BITS = 1_000

# Past this, the check for holes gives up with a note.
HOLE_WORK = 40_000
HOLE_WORK_PER_LAYER = 32

# Past these, `solve` tries sizes one by one and says which.
SOLVE_STEPS = 20_000  # forks and extra rule runs, beyond a few for each layer
SOLVE_RUNS = 20_000  # runs in one pattern of sizes
SOLVE_TERMS = 100  # terms in the formula of a size
SOLVE_COUPLED = 128  # values of one axis listed where axes are coupled
SOLVE_PRODUCT = 10**12  # positions that a Flatten must give
SOLVE_SCAN = 1_024  # sizes tried one by one
SOLVE_HINT_STEPS = 2_000  # all the work behind the sizes that an ordinary error names
# `solve --for` tries this many values unless given a range, and at most SOLVE_RANGE.
SOLVE_VALUES = 4_096
SOLVE_LAYERS = 16_000  # the work of a search with no range given, counted in layers built
SOLVE_RANGE = 100_000

# Past this, `stream` is refused: layers times steps scheduled, at about 64 bytes each.
STREAM_STEPS = 16_000_000

# The cost of a run, in MACs or their like. Past the first, `--verify` does not measure the field
# on that input. Up to the second in all, it looks at more outputs than the figures need.
MEASURE_RUN = 4 * 10**10
MEASURE_SPARE = 4 * 10**9

# On a longer axis a picture, drawn in floats, could not tell neighbouring positions apart.
PLOT_POSITIONS = 10**12

"""Every limit on input and on work. docs/limits.md states them for users."""

FILE_BYTES = 16 * 2**20
YAML_VALUES = 1_500_000
NESTING = 64
LAYERS = 200_000
LAYER_INPUTS = 2_000_000
EXPRESSION_LENGTH = 2_000
NUMBER = 2**63 - 1
JUMP_BITS = 256
RANK = 16
RECURRENT_LAYERS = 1_000
CASES = 10_000
NAME_LENGTH = 200

# Past these, a field is reported as a bound.
PERIOD = 2**16
TABLE_WORK = 1_000_000
TABLE_WORK_PER_LAYER = 64
CHANNEL_PARTS = 64

# Past this, a trace is refused.
RUNS = 1_000_000

# A captured model's larger constants are not allocated; past the second, real values are refused.
CONSTANT_ELEMENTS = 2**22
COMPUTED_ELEMENTS = 2**28

# Past these, a trace is refused: separate stretches followed, then additions for path counts.
TRACE_WORK = 4_000_000
TRACE_WORK_PER_LAYER = 64
COUNT_WORK = 60_000_000
COUNT_BITS = 1_000

# Past this, the check for holes gives up with a note.
HOLE_WORK = 40_000
HOLE_WORK_PER_LAYER = 32

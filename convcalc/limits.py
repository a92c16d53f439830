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

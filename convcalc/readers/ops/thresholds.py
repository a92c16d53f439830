"""When a constant counts as a mask. The readers of torch and ONNX must agree on it."""

HIDING = 1e4  # added or subtracted before a softmax, a value this large hides as infinity does
DIMMING = 90  # so does -100 beside entries near zero, even with a learned bias on top
CHANCE = 10_000  # among this many weights, one may be zero by chance

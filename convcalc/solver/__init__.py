"""Solving backwards: which input sizes work, which setting meets a target, and how to tile.

`solving` is the entry. It hands a search for a setting to `variables`. A question about sizes goes
to `proving`, which runs the layers' own rules on `symbols` (`shape_pass`) and reads the answer off
sets of sizes (`sizes`, `regions`, `conditions`) and formulas (`algebra`, `formulas`). Where that
fails, `scanning` tries sizes one by one. Both run the network at single sizes through `trials`.

`tiling` finds the halo from the index maps, and `listed_tiling` by comparing tiles (`matching`).
`following` lets a proof cover a model that sizes one tensor by another. `any_input` and `open_pass`
report on a network with no input shape, and `nearest` names the sizes in a shape error.
"""

ORDINARY = 256  # stands in for the size where none is given


class Undecided(Exception):
    """The solver cannot prove an answer in good time. The message says why, as a clause."""

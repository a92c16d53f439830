"""Torch modules as a source: record one run of `forward`, and lower it to a graph.

`runs` calls the model on stand-ins without storage (`tensors`). `dispatch` intercepts each operator
and hands it to one of the `*_rules`, which adds layers to a log (`readers.ops`), and `executor`
makes the stand-ins that the operator returns. `naming` then turns the log into a graph.

A tensor is *live* if it depends on an input. Any other is a constant, and is really computed.
"""

from convcalc.readers.torch.model import Model, load_model

__all__ = ["Model", "load_model"]

"""Torch modules as a source: record one run of `forward`, and lower it to a graph."""

from convcalc.readers.torch.loading import load_model
from convcalc.readers.torch.model import Model

__all__ = ["Model", "load_model"]

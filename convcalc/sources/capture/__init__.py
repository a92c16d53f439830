"""Torch modules as a source: record one run of `forward`, and lower it to a graph."""

from convcalc.sources.capture.loading import load_model
from convcalc.sources.capture.model import Model

__all__ = ["Model", "load_model"]

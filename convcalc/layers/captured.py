"""Operations that models call as functions."""

from convcalc.layers.declare import LayerType

TYPES: list[LayerType] = []

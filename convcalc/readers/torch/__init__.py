"""Torch modules as a source: record one run of `forward`, and lower it to a graph.

`runs` calls the model on stand-ins without storage (`tensors`). `dispatch` intercepts each operator
and hands it to one of the `*_rules`, which adds layers to a log (`readers.ops`), and `executor`
makes the stand-ins that the operator returns. `naming` then turns the log into a graph.

A tensor is *live* if it depends on an input. Any other is a constant, and is really computed.
"""

from collections.abc import Mapping, Sequence

from convcalc.errors import SpecError
from convcalc.readers.torch.model import Model

__all__ = ["Model", "load_model"]


def load_model(
    name: str, args: Mapping[str, str] | None = None, words: Sequence[str] = ()
) -> Model:
    """`name` is `script.py`, `file.py:Name` or `package.module:name`.

    `args` are those of a class or a factory, as text, and `words` the script's command line.
    """
    try:
        import torch  # noqa: F401
    except ImportError:
        raise SpecError("--model needs torch", fix="run `pip install torch`") from None
    from convcalc.readers.torch.loading import load

    return load(name, args or {}, words)

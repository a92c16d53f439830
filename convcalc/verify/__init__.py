"""Comparison with real torch or onnxruntime, which are imported only when a comparison runs."""

from __future__ import annotations

import warnings
from importlib.util import find_spec

from convcalc.analysis.network import Network
from convcalc.errors import SpecError
from convcalc.graph import Exported
from convcalc.verify import memory
from convcalc.verify.results import Measurement, Progress, Verification

__all__ = ["Verification", "verify"]


def verify(network: Network, progress: Progress | None = None, field: bool = True) -> Verification:
    """Run the real layers and, with `field`, measure what the whole network reads."""
    memory.check(network)
    if network.graph.exported:
        return _in_onnxruntime(network, network.graph.exported, progress, field)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            import torch
        except ImportError as error:
            raise SpecError(
                f"verifying needs torch: {error}",
                fix="run `pip install torch`, or `pip install '.[torch]'` in a clone",
            ) from None
        from convcalc.verify.comparison import compare
        from convcalc.verify.fields import measure

        # The caller's random state and default device are neither used nor disturbed.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            with torch.device("cpu"):
                verification = compare(network, progress)
            if field and verification.agrees and not network.rejection:
                return verification._replace(measurement=measure(network, progress))
            return verification


def _in_onnxruntime(
    network: Network, exported: Exported, progress: Progress | None, field: bool
) -> Verification:
    if find_spec("onnxruntime") is None:
        fix = "run `pip install onnxruntime`"
        raise SpecError("verifying an ONNX file needs onnxruntime", fix=fix)
    from convcalc.verify.exported import compare

    verification = compare(network, exported)
    if not field or not verification.agrees or network.rejection:
        return verification
    if find_spec("torch") is None:
        note = "the field was not measured: that needs torch as well"
        return verification._replace(measurement=Measurement([], [], [], [note]))
    from convcalc.verify.fields import measure

    return verification._replace(measurement=measure(network, progress))

"""Comparison with real torch, which is imported only when a comparison runs."""

from __future__ import annotations

import warnings

from convcalc.analysis.network import Network
from convcalc.errors import SpecError
from convcalc.verify import memory
from convcalc.verify.results import Progress, Verification

__all__ = ["Verification", "verify"]


def verify(network: Network, progress: Progress | None = None, field: bool = True) -> Verification:
    """Run the real layers and, with `field`, measure what the whole network reads."""
    memory.check(network)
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

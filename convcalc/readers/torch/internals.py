"""Every private part of torch that a recording uses. A missing one is reported on import."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import torch

from convcalc.errors import SpecError


def _private(name: str) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        raise SpecError(
            f"cannot record models with torch {torch.__version__}, which has no {name}",
            fix="upgrade convcalc, or use an earlier torch",
        ) from None


if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = _private("torch.utils._python_dispatch:TorchDispatchMode")

below_autograd = _private("torch:_C._AutoDispatchBelowADInplaceOrView")
without_function_modes = _private("torch:_C.DisableTorchFunction")
without_dispatch_modes = _private("torch:_C._DisableTorchDispatch")
no_function_override = _private("torch:_C._disabled_torch_function_impl")
set_grad_enabled = _private("torch:_C._set_grad_enabled")
# False inside the forward of a custom autograd Function, and in inference mode.
is_forward_grad_enabled = _private("torch:_C._is_fwd_grad_enabled")
tensor_without_storage = _private("torch:Tensor._make_wrapper_subclass")
has_storage = _private("torch:_C._has_storage")
truncated_normal = _private("torch.nn.init:_no_grad_trunc_normal_")
_has_kernel = _private("torch:_C._dispatch_has_kernel_for_dispatch_key")
_COMPOSITE = _private("torch:_C.DispatchKey.CompositeImplicitAutograd")
_private("torch:ops.aten.relu.default._schema")
_private("torch:ops.aten.relu.default._op_dk")


class DispatchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operation imports torch's compiler, which takes a second."""
        return False


@contextmanager
def unrecorded() -> Iterator[None]:
    """For our own uses of torch while a model is being recorded."""
    with without_function_modes(), without_dispatch_modes():
        yield


def schema_of(op: Any) -> Any:
    return op._schema


def is_composite(op: Any) -> bool:
    """Whether torch defines the operation by other operations."""
    return bool(_has_kernel(op.name(), _COMPOSITE.name))


def run_parts(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the operations that define a composite one."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)

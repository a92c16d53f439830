"""Python names from users' names, which may be any text."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable

from convcalc.graph.builder import numbered

# What an nn.Module has already: a submodule of such a name would be refused, or would break it.
MODULE_ATTRIBUTES = frozenset(
    """
    T_destination add_module apply bfloat16 buffers call_super_init children compile cpu cuda double
    dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter
    get_submodule half ipu load_state_dict modules mtia named_buffers named_children named_modules
    named_parameters parameters register_backward_hook register_buffer register_forward_hook
    register_forward_pre_hook register_full_backward_hook register_full_backward_pre_hook
    register_load_state_dict_post_hook register_load_state_dict_pre_hook register_module
    register_parameter register_state_dict_post_hook register_state_dict_pre_hook requires_grad_
    set_extra_state set_submodule share_memory state_dict to to_empty train training type xpu
    zero_grad
    """.split()  # noqa: SIM905
)
# What the written code needs for itself, and the letters that linters take for digits.
CODE_NAMES = frozenset(("self", "super", "float", "torch", "nn", "F", "x", "out", "l", "I", "O"))
_LONGEST = 32


def snake_case(name: str, otherwise: str = "layer") -> str:
    """Only ASCII: Python takes some different Unicode names for the same one."""
    text = re.sub(r"[^A-Za-z0-9]+", "_", name)[-_LONGEST:].strip("_")
    return text if text[:1].isalpha() else f"{otherwise}_{text}".rstrip("_")


def camel_case(name: str, otherwise: str) -> str:
    text = "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", name))
    return (text if text[:1].isalpha() else otherwise + text)[:_LONGEST]


class Namespace:
    """Hands out each name once."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = {*reserved, *keyword.kwlist}
        self._counts: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            count = self._counts[wanted] = self._counts.get(wanted, 1) + 1
            name = f"{wanted}{'_' * wanted[-1].isdigit()}{count}"
        self._taken.add(name)
        return name


def automatic_number(name: str, stem: str) -> int | None:
    """2 for conv2, the name that a spec gives its second unnamed conv."""
    digits = name.removeprefix(stem).lstrip("_")
    if stem and digits.isdecimal() and len(digits) < 10 and numbered(stem, int(digits)) == name:
        return int(digits)
    return None

"""Keeping Python's garbage collector out of the passes that build something for every layer."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """What a pass makes outlives it, and each full collection would walk all of torch besides."""
    was_enabled = gc.isenabled()
    if was_enabled:  # otherwise another thread may just have enabled it again
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

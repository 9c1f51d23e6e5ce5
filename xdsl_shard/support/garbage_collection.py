"""Pauses Python's garbage collector during work that creates little garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_gc(long_lived: bool = False) -> Iterator[None]:
    """
    Disable garbage collection in the block. Most objects that an import, a parse or a pass
    allocates stay alive, so scanning them wastes time. With `long_lived`, move them directly to the
    oldest generation.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if long_lived and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()

"""Makes Python look for cycles of garbage less often while the compiler runs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLDS = (50_000, 10, 2)
"""The compiler keeps most of what it makes, so the default of 700 costs a tenth of its time."""


@contextmanager
def rare_collections() -> Iterator[None]:
    """Raises the thresholds meanwhile, unless they are as high already or collection is off."""
    before = gc.get_threshold()
    if not 0 < before[0] < _THRESHOLDS[0]:
        yield
        return
    gc.set_threshold(*_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*before)

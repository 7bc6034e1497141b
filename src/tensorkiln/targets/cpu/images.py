"""Guesses the sizes of an image whose height or width is open, for decisions and estimates.

Such a model is planned for a photograph, and its deep layers for the small maps that it leaves.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from tensorkiln.ir.index import Index, Shape
from tensorkiln.ir.node import substitute, variables_of
from tensorkiln.targets.common.extents import fewest, typical
from tensorkiln.targets.cpu.sharing import likely_extents

_LIKELY_SIDES = (224, 320, 640)


def likely_sizes(extent: Index, image: Shape) -> Sequence[int]:
    """Lists the values to plan tasks for, of an extent that depends on an image's shape."""
    sides = {symbol for side in image[2:] for symbol in variables_of(side)}
    if len(image) != 4 or isinstance(extent, int):
        return likely_extents(extent)
    sizes = (fewest(substitute(extent, dict.fromkeys(sides, side))) for side in _LIKELY_SIDES)
    return tuple(dict.fromkeys(sizes))


def planned_size(extent: Index, image: Shape) -> int:
    """Returns the one value to plan for. An open batch of images counts as one image."""
    if len(image) != 4:
        return typical(extent)
    return round(statistics.geometric_mean(likely_sizes(extent, image)))

"""A small model with weights, a symbol that two inputs share, and a data-dependent output."""

import numpy as np

from tests.support.models import make_model, node, random


def lookup_feeds(length):
    return {"x": random(length, 3), "index": np.arange(length) % 5}


LOOKUP = make_model(
    [
        node("Gather", "table index", "rows", name="look up"),
        node("Add", "rows x", "y"),
        node("Relu", "y", "positive"),
        node("NonZero", "positive", "places"),
    ],
    lookup_feeds(2),
    "y places",
    {"table": random(5, 3, seed=1)},
    {"x": ("n", 3), "index": ("n",)},
)

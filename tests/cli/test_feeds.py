import numpy as np
import pytest

from tensorkiln.base.errors import InputError
from tensorkiln.runtime.feeds import seeded_feeds
from tensorkiln.runtime.manifest import TensorSpec

INPUTS = [
    TensorSpec("ids", "int64", (1, "length"), index_limit=3),
    TensorSpec("bytes", "uint8", ("length",), index_limit=1000),
    TensorSpec("mask", "int32", (1, "length")),
    TensorSpec("scale", "float32", ()),
]


def test_seeded_inputs_are_valid_and_repeat():
    feeds = seeded_feeds(INPUTS, {"ids": (1, 50)})
    assert [(array.dtype.name, array.shape) for array in feeds.values()] == [
        ("int64", (1, 50)),
        ("uint8", (50,)),
        ("int32", (1, 50)),
        ("float32", ()),
    ]
    assert (set(feeds["ids"].flat), set(feeds["mask"].flat)) == ({0, 1, 2}, {1})
    np.testing.assert_equal(seeded_feeds(INPUTS, {"mask": (1, 50)}), feeds)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({}, r'--input-shapes "ids:\[1,length\] bytes:\[length\] mask:\[1,length\]"'),
        ({"id": (1, 5)}, "no input 'id'"),
        ({"ids": (2, 5)}, r"expects \[1, length\]"),
        ({"ids": (1, 5), "mask": (1, 6)}, "length is 5"),
        ({"ids": (1, 10**17)}, "does not fit in memory"),
    ],
)
def test_shapes_that_do_not_settle_the_inputs_are_refused(shapes, message):
    with pytest.raises(InputError, match=message):
        seeded_feeds(INPUTS, shapes)

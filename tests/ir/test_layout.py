import itertools

import numpy as np
import pytest

from tensorkiln.ir.layout import Layout
from tensorkiln.ir.loops import Storage


@pytest.mark.parametrize("text", ["0,1,2", "2,0,1", "0,1,2,1:4", "2,1,0,2:2,1:3,2:2"])
def test_packing_puts_each_element_where_its_address_is(text):
    layout, array = Layout.parse(text), np.arange(1, 2 * 7 * 5 + 1).reshape(2, 7, 5)
    storage, packed = Storage((0, 0, 0), array.shape, layout), layout.pack(array).ravel()
    assert (str(layout), storage.size, packed.sum()) == (text, packed.size, array.sum())
    for at in itertools.product(*map(range, array.shape)):
        assert packed[storage.offset(at)] == array[at]


def test_padding_widens_a_stride():
    storage = Storage((10, 0), (3, 16), Layout.plain(2), padding=((0, 4),))
    assert (storage.offset((12, 1)), storage.size) == (41, 60)


@pytest.mark.parametrize("text", ["0,0", "1", "0:4,0", "0,2"])
def test_a_malformed_layout_is_refused(text):
    with pytest.raises(ValueError, match="layout"):
        Layout.parse(text)


@pytest.mark.parametrize("text", ["0,1,2", "2,0,1", "1,0,2,1:4", "2,1,0,2:2,1:3,2:2"])
@pytest.mark.parametrize("most_bytes", [1, 200])
def test_packing_in_slabs_gives_the_same_bytes(text, most_bytes):
    layout, array = Layout.parse(text), np.arange(1, 2 * 7 * 5 + 1).reshape(2, 7, 5)
    slabs = [layout.pack(slab).ravel() for slab in layout.slabs(array, most_bytes)]
    assert len(slabs) > 1
    np.testing.assert_array_equal(np.concatenate(slabs), layout.pack(array).ravel())

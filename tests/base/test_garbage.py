import gc

import pytest

from tensorkiln.base.garbage import rare_collections


@pytest.mark.parametrize(("first", "is_raised"), [(700, True), (0, False), (10**6, False)])
def test_the_callers_thresholds_come_back(first, is_raised):
    original = gc.get_threshold()
    gc.set_threshold(first, 9, 8)
    try:
        with pytest.raises(KeyError), rare_collections(), rare_collections():
            assert (gc.get_threshold()[0] > first) == is_raised
            raise KeyError
        assert gc.get_threshold() == (first, 9, 8)
    finally:
        gc.set_threshold(*original)

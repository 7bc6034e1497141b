"""DLPack on the CPU, with NumPy as the other library."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.base.dtypes import dtype_of
from tensorkiln.runtime.devices import dlpack
from tests.support.models import Fed, random, single_node


class Lender:
    """Offers nothing but DLPack."""

    def __init__(self, array, device=(1, 0)):
        self._array, self._device = array, device

    def __dlpack_device__(self):
        return self._device

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


class OldLender(Lender):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


class NarrowLender(Lender):
    """Is like torch with bfloat16, which NumPy's own DLPack lacks."""

    def __array__(self, *_, **__):
        raise TypeError("unsupported type")

    def __dlpack__(self, *, stream=None, max_version=None):
        x = self._array
        return dlpack.capsule_of(x, x.ctypes.data, x.shape, dtype_of(x.dtype), (1, 0), max_version)


@pytest.fixture(scope="module")
def negate():
    return tk.compile(single_node("Neg", Fed(random(3, 4), ("n", "m")))[0])


@pytest.mark.parametrize("lender", [Lender, OldLender])
@pytest.mark.parametrize("x", [random(3, 4), random(4, 3).T, random(6, 4)[::-2], random(0, 4)])
def test_a_tensor_that_only_offers_dlpack_is_an_input(negate, lender, x):
    np.testing.assert_array_equal(negate.run({"x0": lender(x)})[0], -x)
    assert dlpack.shape_of(lender(x)) == x.shape


def test_a_type_that_numpy_cannot_borrow_is_an_input():
    x = random(5).astype(ml_dtypes.bfloat16)
    (y,) = tk.compile(single_node("Neg", Fed(x))[0]).run({"x0": NarrowLender(x)})
    np.testing.assert_array_equal(y, -x)


@pytest.mark.parametrize(
    ("lender", "words"),
    [
        (Lender(random(3, 4).astype(np.float64)), "has type float64, but"),
        (Lender(random(3, 4).astype(np.complex64)), "a type that no model takes"),
        (Lender(random(3, 4).astype(">f4")), "cannot be read through DLPack"),
        (Lender(random(3, 4), (2, 0)), "is on a device, and is needed on the CPU"),
        (Lender(random(3, 4), (8, 0)), "a device that no target reads from"),
    ],
)
def test_one_that_cannot_be_read_is_refused(negate, lender, words):
    with pytest.raises(tk.TensorkilnError, match=words):
        negate.run({"x0": lender})


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float64"])
def test_numpy_reads_what_we_lend_and_the_owner_lives_as_long(dtype):
    x = np.arange(6).reshape(2, 3).astype(dtype)
    expected, owner = x.copy(), weakref.ref(x)
    shared = np.from_dlpack(NarrowLender(x))
    del x
    assert owner() is not None and np.shares_memory(shared, owner())
    np.testing.assert_array_equal(shared, expected, strict=True)
    del shared
    gc.collect()
    assert owner() is None

"""OrtValue and IO binding. A test that takes `engine` also shows that the real one agrees."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import tensorkiln.onnxruntime as ours
from tests.stand_in.models import ADD, real
from tests.support.models import random


@pytest.fixture(scope="module", params=[ours, real], ids=["stand-in", "real"])
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def session(engine):
    return engine.InferenceSession(ADD)


def test_a_value_shares_its_arrays_memory(engine):
    array = random(3, 2)
    value = engine.OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type(), value.element_type()) == ([3, 2], "tensor(float)", 1)
    assert (value.data_ptr(), value.tensor_size_in_bytes()) == (array.ctypes.data, 24)
    assert value.is_tensor() and value.has_value() and value.device_name() == "cpu"
    value.update_inplace(np.ones((3, 2), np.float32))
    assert (array == 1).all() and (np.asarray(value) == 1).all()
    assert engine.OrtValue.from_dlpack(array).data_ptr() == array.ctypes.data
    with pytest.raises(RuntimeError):
        value.update_inplace(random(5))
    with pytest.raises(RuntimeError):
        engine.OrtValue.ortvalue_from_numpy(array, "cuda")


def test_bits_can_be_given_a_type_that_numpy_lacks():
    bits, make = np.uint16([0x3F80]), ours.OrtValue.ortvalue_from_numpy_with_onnx_type
    value = make(bits, onnx.TensorProto.BFLOAT16)
    assert value.data_type() == "tensor(bfloat16)" and value.numpy() == ml_dtypes.bfloat16(1)
    with pytest.raises(RuntimeError, match="element type"):
        make(np.uint8([0x21]), onnx.TensorProto.INT4)


def test_values_are_taken_and_given(engine, session):
    x = random(3, 2)
    value = engine.OrtValue.ortvalue_from_numpy(x)
    assert np.array_equal(session.run(None, {"x": value, "z": x})[0], 2 * x)
    (result,) = session.run_with_ort_values(["y"], {"x": value, "z": value})
    assert np.array_equal(result.numpy(), 2 * x)


def test_bound_memory_is_read_and_written_at_each_run(session):
    x, z, y = random(3, 2), random(3, 2, seed=1), np.zeros((3, 2), np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("z", z)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        assert np.array_equal(y, x + z)
    assert binding.get_outputs()[0].data_ptr() == y.ctypes.data


def test_an_output_may_be_allocated_or_be_an_input(engine, session):
    x = random(3, 2)
    state = engine.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32)
    state.update_inplace(x)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_cpu_input("z", x)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert np.array_equal(binding.copy_outputs_to_cpu()[0], x + x)
    binding.bind_ortvalue_output("y", state)
    session.run_with_iobinding(binding)
    session.run_with_iobinding(binding)
    assert np.array_equal(state.numpy(), x + x + x)


@pytest.mark.parametrize("wrong", [np.zeros((4, 2), np.float32), np.zeros((3, 2))])
def test_memory_that_does_not_fit_is_refused_and_left_alone(session, wrong):
    binding = session.io_binding()
    for name in "xz":
        binding.bind_cpu_input(name, random(3, 2))
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    with pytest.raises(RuntimeError):
        binding.bind_cpu_input("other", wrong)
    binding.bind_output("y", "cpu", 0, wrong.dtype, wrong.shape, wrong.ctypes.data)
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    assert not wrong.any()

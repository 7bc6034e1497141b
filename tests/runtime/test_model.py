import gc
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tensorkiln.base import host
from tensorkiln.base.errors import InputError, PackageError, TensorkilnError
from tensorkiln.runtime import executable, memory
from tensorkiln.runtime.library import Library
from tensorkiln.runtime.manifest import TensorSpec
from tensorkiln.runtime.model import Model, executable_of
from tests.runtime.handwritten import MANIFEST, feeds, handwritten_package

RAMP = np.arange(3, dtype=np.float32)


@pytest.fixture
def model():
    return Model(handwritten_package())


@pytest.mark.parametrize("size", [0, 1, 1000])
def test_outputs_come_in_order_with_their_shapes(model, size):
    total, picked = model.run(feeds(size))
    np.testing.assert_array_equal(total, 3 * np.arange(size, dtype=np.float32), strict=True)
    np.testing.assert_array_equal(picked, np.array(30, np.float32), strict=True)


@pytest.mark.gate
def test_results_outlive_later_calls_and_the_model():
    model = Model(handwritten_package())
    total, picked = model.run(feeds())
    model.run(feeds(a=RAMP + 100, index=np.array(0)))
    del model
    gc.collect()
    total += 1
    assert (total.tolist(), picked.item()) == ([1, 4, 7], 30)


@pytest.mark.parametrize(
    "array",
    [
        pytest.param(np.repeat(RAMP, 2)[::2], id="strided"),
        pytest.param(RAMP[::-1].copy()[::-1], id="reversed"),
        pytest.param(RAMP.astype(RAMP.dtype.newbyteorder()), id="byte-swapped"),
        pytest.param(np.frombuffer(RAMP.tobytes(), np.float32), id="read-only"),
        pytest.param(np.frombuffer(b"." + RAMP.tobytes(), np.float32, offset=1), id="misaligned"),
        pytest.param(RAMP.view(np.recarray), id="subclass"),
    ],
)
def test_any_storage_is_accepted(model, array):
    total, picked = model.run(feeds(a=array, index=np.int64(1)))
    assert (total.tolist(), picked.item()) == ([0, 3, 6], 20)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([RAMP], r"dict from name to array, not as list\. The model takes 'a' \(float32 \[n\]\)"),
        (feeds(c=RAMP), "no input 'c'"),
        ({"a": RAMP}, "No value was given for 'b', 'index'"),
        (feeds(a=np.zeros(3)), "'a' has type float64, but the model expects float32"),
        (feeds(a=None), "'a' has type NoneType"),
        (feeds(a=[[1], [2, 3]]), "'a' is not an array"),
        (feeds(a=RAMP[None]), r"'a' has shape \[1, 3\], but the model expects \[n\]"),
        (feeds(b=RAMP[:2]), r"'b' has shape \[2\].* where n is 3 in input 'a'"),
    ],
)
def test_wrong_inputs_say_what_was_expected(model, inputs, message):
    with pytest.raises(InputError, match=message):
        model.run(inputs)


def test_a_fixed_dimension_is_checked():
    inputs = (TensorSpec("a", "float32", (3,)), *MANIFEST.inputs[1:])
    with pytest.raises(InputError, match=r"shape \[4\], but the model expects \[3\]"):
        Model(handwritten_package(inputs=inputs)).run(feeds(4))


def test_a_failure_quotes_its_details_and_the_model_goes_on(model):
    with pytest.raises(InputError, match=r"^Index -9 is outside the table\.$"):
        model.run(feeds(index=np.array(-9)))
    assert model.run(feeds())[1] == 30


def test_threads_share_a_model(model):
    def is_right(size):
        return np.array_equal(model.run(feeds(size))[0], 3 * np.arange(size))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, range(20_000, 20_200)))
    assert executable_of(model).launches == 200


def test_a_forked_child_runs_the_model(model):
    model.run(feeds())
    child = os.fork()
    if child == 0:
        try:
            os._exit(int(model.run(feeds())[1]))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 30


def test_the_clock_is_only_for_the_call_that_asks(model):
    clock = executable_of(model).time_calls(feeds())
    assert clock.tolist() == [[7, 0]]
    clock[0] = 0
    model.run(feeds())
    assert clock.tolist() == [[0, 0]]


@pytest.mark.gate
def test_collecting_a_model_releases_its_slots_and_code(monkeypatch):
    gc.collect()
    events = []
    monkeypatch.setattr(executable, "free", lambda at: (events.append(bool(at)), memory.free(at)))
    close = Library.close
    monkeypatch.setattr(Library, "close", lambda self: (events.append("close"), close(self)))

    model = Model(handwritten_package())
    with pytest.raises(InputError, match="9"):  # A failed call leaves the sum in its slot.
        model.run(feeds(index=np.array(9)))
    del model
    gc.collect()
    assert events == [True, "close"]


def test_the_thread_count_comes_from_the_caller_the_target_or_the_machine():
    def threads(in_manifest, asked):
        return executable_of(Model(handwritten_package(threads=in_manifest), asked)).threads

    assert (threads(3, 5), threads(3, None), threads(None, None)) == (5, 3, host.usable_cores())
    with pytest.raises(TensorkilnError, match="from 1 to"):
        threads(None, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "vax"}, "built for vax"),
        ({"cpu_features": ("avx1024",)}, "this machine lacks: avx1024"),
    ],
)
def test_a_model_for_another_machine_saves_but_does_not_run(tmp_path, changes, message):
    model = Model(handwritten_package(**changes))
    model.save(tmp_path / "foreign.tkm")
    assert (tmp_path / "foreign.tkm").exists()
    with pytest.raises(PackageError, match=message):
        model.run(feeds())


def test_code_that_does_not_link_is_a_package_error():
    package = handwritten_package()
    with pytest.raises(PackageError, match="cannot be linked"):
        Model(replace(package, objects=package.objects[1:]))

"""The native runtime for CUDA: graphs, DLPack and streams.

The stand-in runs nothing until something waits for it, so a missing order gives a wrong answer.
"""

import ctypes
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.from_onnx import compile_model
from tensorkiln.runtime import library
from tensorkiln.runtime.abi import Context
from tensorkiln.runtime.devices import dlpack
from tensorkiln.runtime.devices.cuda import graphs
from tensorkiln.runtime.devices.cuda.driver import driver_in, primary_driver
from tensorkiln.runtime.devices.cuda_abi import RUNS_IN_FLIGHT
from tensorkiln.runtime.model import Model, executable_of, package_of
from tensorkiln.targets.gpu.kind import CudaKind
from tests.gpu.cuda_caller import (
    CallerStream,
    CallerTensor,
    address_of,
    call,
    consume,
    counting,
    handle,
    on_gpu,
)
from tests.gpu.test_running import ranking
from tests.runtime import scenarios
from tests.runtime.test_interrupts import assert_stops, steps
from tests.support import targets
from tests.support.cuda_stand_in import run_on_stand_in
from tests.support.models import (
    Fed,
    assert_matches,
    ints,
    make_model,
    node,
    onnx_runtime,
    random,
    single_node,
)
from tests.support.tools import needs_cuda_stand_in

LAYERS = 6


@pytest.fixture
def local_cuda():
    gc.collect()
    return tk.Target("cuda")


@pytest.fixture
def driver_counts(pytestconfig):
    return pytestconfig.stash[targets.STAND_IN]


@needs_cuda_stand_in
@pytest.mark.gate
def test_this_file_passes_on_the_stand_in():
    others = "-k", "not this_file", __file__
    assert " passed" in run_on_stand_in("-m", "pytest", "-n0", "-q", "--cuda-stand-in", *others)


def layers(rows=4):
    """Several launches of one small kernel."""
    names = ["x", *(f"h{n}" for n in range(LAYERS - 1)), "y"]
    nodes = [node("MatMul", f"{names[n]} w{n}", names[n + 1]) for n in range(LAYERS)]
    weights = {f"w{n}": random(8, 8, seed=n) / 3 for n in range(LAYERS)}
    return make_model(nodes, feeds_of(0), constants=weights, shapes={"x": (rows, 8)})


def feeds_of(seed, rows=4):
    return {"x": random(rows, 8, seed=seed)}


def assert_right(results, model, feeds):
    assert_matches([np.asarray(x) for x in results], onnx_runtime(model, feeds))


def warmed(model, target, feeds):
    compiled = tk.compile(model, target)
    for _ in range(3):
        compiled.run(feeds)
    return compiled


def test_a_later_run_on_the_gpu_is_one_graph_launch_and_nothing_else(local_cuda, driver_counts):
    model, tensors = layers(), on_gpu(feeds_of(1))
    compiled = warmed(model, local_cuda, tensors)
    np.asarray(compiled.run(tensors)[0])
    before = executable_of(compiled).launches
    with counting(driver_counts) as grown:
        (y,) = compiled.run(tensors)
    assert grown == {"graph launches": 1}
    assert executable_of(compiled).launches - before == LAYERS
    assert (y.shape, y.dtype, y.__dlpack_device__()) == ((4, 8), np.float32, (2, 0))
    assert_right([y], model, feeds_of(1))


def test_a_later_run_on_arrays_is_a_graph_between_two_copies(local_cuda, driver_counts):
    model = layers()
    compiled = warmed(model, local_cuda, feeds_of(0))
    with counting(driver_counts) as grown:
        (y,) = compiled.run(feeds_of(1))
    assert grown == {"graph launches": 1, "copies": 2, "synchronisations": 1, "kernels run": LAYERS}
    assert type(y) is np.ndarray
    assert_right([y], model, feeds_of(1))


@pytest.mark.parametrize("rows", [4, "n"])
def test_no_python_runs_inside_the_one_native_call(local_cuda, rows, monkeypatch):
    compiled, inside = warmed(layers(rows), local_cuda, feeds_of(0)), []
    executable = executable_of(compiled)
    native = executable._native_run

    def watched(*arguments):
        inside.append(called := [])
        sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame))
        try:
            return native(*arguments)
        finally:
            sys.setprofile(None)

    monkeypatch.setattr(executable, "_native_run", watched)
    compiled.run(feeds_of(0))
    assert inside == [[]]


def test_addresses_that_keep_changing_share_a_graph_through_copies(local_cuda, driver_counts):
    model, count = layers(), 3 * graphs.MOST_GRAPHS
    compiled, tensors = tk.compile(model, local_cuda), [on_gpu(feeds_of(n)) for n in range(count)]
    with counting(driver_counts) as grown:
        results = [compiled.run(feeds) for feeds in tensors * 2]
    assert grown["cuStreamBeginCapture"] == graphs.MOST_GRAPHS + 1
    assert grown["graph launches"] == 2 * count - 1
    for seed, result in enumerate(results):
        assert_right(result, model, feeds_of(seed % count))

    del results, result
    for _ in range(graphs.STALE_RUNS):
        compiled.run(tensors[-1])
    with counting(driver_counts) as grown:
        compiled.run(tensors[-1])
    assert "copies" not in grown, "addresses that have settled get a graph of their own"


def test_a_single_kernel_is_launched_sooner_than_its_tensors_are_copied(local_cuda, driver_counts):
    model, feeds = single_node("Neg", Fed(random(5)))
    compiled, tensors = tk.compile(model, local_cuda), [on_gpu(feeds) for _ in range(12)]
    with counting(driver_counts) as grown:
        results = [compiled.run(each) for each in tensors]
    assert "copies" not in grown
    assert_right(results[-1], model, feeds)


def test_open_shapes_launch_directly_and_do_not_wait(local_cuda, driver_counts):
    model, tensors = layers("n"), on_gpu(feeds_of(1, 3))
    compiled = warmed(model, local_cuda, tensors)
    np.asarray(compiled.run(tensors)[0])
    with counting(driver_counts) as grown:
        results = compiled.run(tensors)
    assert grown == {"kernel launches": LAYERS}
    assert_right(results, model, feeds_of(1, 3))
    for rows in (9, 0, 2):
        assert_right(compiled.run(on_gpu(feeds_of(2, rows))), model, feeds_of(2, rows))


def test_an_output_that_the_code_sizes_stays_on_the_gpu_and_is_pooled(local_cuda, driver_counts):
    model = make_model([node("Concat", "x x", "y", axis=0)], feeds_of(0), shapes={"x": ("n", 8)})
    tensors = on_gpu(feeds_of(1))
    compiled = warmed(model, local_cuda, tensors)
    assert package_of(compiled).manifest.outputs[0].device_slot is not None
    np.asarray(compiled.run(tensors)[0])
    with counting(driver_counts) as grown:
        first = compiled.run(tensors)
    assert grown == {"kernel launches": 1}
    others = [(compiled.run(on_gpu(feeds_of(n, n))), feeds_of(n, n)) for n in (40, 0, 3)]
    for results, feeds in [(first, feeds_of(1)), *others, (compiled.run(feeds_of(5)), feeds_of(5))]:
        assert_right(results, model, feeds)


@pytest.mark.parametrize("name", ["ranking", "nonzero", "shape"])
def test_tensors_on_the_gpu_reach_and_leave_the_hosts_work(local_cuda, name):
    expanding = {"x": random(1, 3), "shape": ints(5, 3)}
    model, feeds = {
        "ranking": ranking(),
        "nonzero": single_node("NonZero", Fed(random(4, 5) > 0)),
        "shape": (make_model([node("Expand", "x shape", "y")], expanding), expanding),
    }[name]
    compiled = tk.compile(model, local_cuda)
    for _ in range(3):
        results = compiled.run(on_gpu(feeds))
        assert all(map(dlpack.is_on_device, results))
        assert_right(results, model, feeds)
        assert_matches(compiled.run(feeds), onnx_runtime(model, feeds))


def test_an_array_beside_a_tensor_may_change_as_soon_as_the_run_returns(local_cuda):
    model, feeds = single_node("Sub", Fed(random(9)), Fed(random(9, seed=1)))
    compiled, array = tk.compile(model, local_cuda), feeds["x1"].copy()
    results = compiled.run({"x0": CallerTensor(feeds["x0"]), "x1": array})
    array[:] = 0
    assert dlpack.is_on_device(results[0])
    assert_right(results, model, feeds)


def test_a_tensor_off_the_boundary_is_copied_on_the_gpu(local_cuda):
    model, feeds = single_node("Neg", Fed(random(4096)))
    compiled = tk.compile(model, local_cuda)
    for offset in (4, 0, 8, 16):
        assert_right(compiled.run(on_gpu(feeds, offset=offset)), model, feeds)


def test_a_narrow_type_passes_in_and_out(local_cuda):
    x = random(6).astype(ml_dtypes.bfloat16)
    (y,) = tk.compile(single_node("Neg", Fed(x))[0], local_cuda).run({"x0": CallerTensor(x)})
    np.testing.assert_array_equal(consume(y).read(), -x)


class Transposed(CallerTensor):
    def __dlpack__(self, **options):
        capsule = super().__dlpack__(**options)
        strides = dlpack._tensor_in(capsule).strides
        strides[0], strides[1] = 1, 4
        return capsule


class OnSecondGpu(CallerTensor):
    def __dlpack__(self, **options):
        capsule = super().__dlpack__(**options)
        dlpack._tensor_in(capsule).device_id = 1
        return capsule


def test_a_tensor_that_cannot_be_used_is_refused_with_the_reason(local_cuda):
    x = random(4, 8)
    model = single_node("Add", Fed(x), Fed(x))[0]
    compiled, good = tk.compile(model, local_cuda), CallerTensor(x)
    for bad, words in (
        (Transposed(x), "'x1' is on a GPU, and is not dense"),
        (CallerTensor(x.astype(np.float64)), "has type float64, but the model expects float32"),
        (CallerTensor(x[:3]), r"has shape \[3, 8\]"),
        (OnSecondGpu(x), "'x0' and 'x1' are on different GPUs"),
    ):
        with pytest.raises(tk.TensorkilnError, match=words):
            compiled.run({"x0": good, "x1": bad})
    with pytest.raises(tk.TensorkilnError, match="stream takes"):
        compiled.run({"x0": good, "x1": good}, stream="main")
    with pytest.raises(tk.TensorkilnError, match="'x0' is on a device, and is needed on the CPU"):
        tk.compile(model, "llvm").run({"x0": good, "x1": good})


@pytest.mark.parametrize("is_named", [False, True])
def test_a_run_follows_its_producer_and_precedes_its_consumer(local_cuda, is_named):
    model, (producer, own, consumer) = layers(), (CallerStream() for _ in range(3))
    compiled = tk.compile(model, local_cuda)
    for seed in range(3):
        x = CallerTensor(feeds_of(seed)["x"], producer.handle)
        (y,) = compiled.run({"x": x}, stream=own if is_named else None)
        assert x.asked == [own.handle if is_named else 1]
        assert_right([consume(y, consumer.handle).read()], model, feeds_of(seed))


def test_runs_on_two_streams_do_not_share_the_arena_at_once(local_cuda, driver_counts):
    model, first, second = layers(), CallerStream(), CallerStream()
    compiled = tk.compile(model, local_cuda)
    kept = [compiled.run(on_gpu(feeds_of(0), stream=first.handle), stream=first)]
    kept.append(compiled.run(on_gpu(feeds_of(1), stream=second.handle), stream=second.handle))
    with counting(driver_counts) as grown:
        second.finish()
    assert grown["kernels run"] == 2 * LAYERS


def test_memory_is_not_reused_while_another_stream_may_read_it(local_cuda, driver_counts):
    model, consumer = layers(), CallerStream()
    compiled, tensors = tk.compile(model, local_cuda), [on_gpu(feeds_of(n)) for n in range(2)]
    (y,) = compiled.run(tensors[0])
    address, copy = address_of(y), consume(y, consumer.handle)
    del y
    with counting(driver_counts) as grown:
        (later,) = compiled.run(tensors[1])
    assert address_of(later) == address and "synchronisations" not in grown
    assert_right([later], model, feeds_of(1))
    assert_right([copy.read()], model, feeds_of(0))


def test_a_consumer_may_destroy_its_stream(local_cuda):
    model, consumer = layers(), CallerStream()
    compiled, tensors = tk.compile(model, local_cuda), on_gpu(feeds_of(0))
    copy = consume(compiled.run(tensors)[0], consumer.handle)
    consumer.destroy()
    assert_right(compiled.run(tensors), model, feeds_of(0))
    del copy


def test_a_capsule_keeps_its_memory_from_later_runs(local_cuda):
    model = layers()
    compiled = tk.compile(model, local_cuda)
    borrowed = dlpack.BorrowedTensor("y", compiled.run(on_gpu(feeds_of(0)))[0], 1)
    assert address_of(compiled.run(on_gpu(feeds_of(1)))[0]) != borrowed.address


def test_inputs_are_held_until_the_gpu_has_read_them(local_cuda, driver_counts):
    compiled, tensors = tk.compile(layers(), local_cuda), on_gpu(feeds_of(0))
    memory = weakref.ref(tensors["x"].memory)
    (y,) = compiled.run(tensors)
    del tensors
    assert memory()
    np.asarray(y)
    compiled.run(feeds_of(0))
    assert not memory()


def test_a_result_outlives_its_model_and_then_all_is_freed(local_cuda, driver_counts):
    model, before = layers(), driver_counts.bytes_in_use()
    pairs = {
        "cuEventCreate": "cuEventDestroy",
        "cuStreamCreate": "cuStreamDestroy",
        "cuModuleGetFunction": "cuModuleUnload",
        "cuStreamEndCapture": "cuGraphDestroy",
        "cuGraphInstantiateWithFlags": "cuGraphExecDestroy",
    }

    def live():
        return {
            made: driver_counts.count(made) - driver_counts.count(gone)
            for made, gone in pairs.items()
        }

    were_live, compiled = live(), warmed(model, local_cuda, feeds_of(0))
    compiled.run(on_gpu(feeds_of(1)))
    (y,) = compiled.run(on_gpu(feeds_of(2)))
    assert all(live()[name] > were_live[name] for name in pairs if name != "cuStreamEndCapture")
    del compiled
    gc.collect()
    assert_right([np.from_dlpack(y, device="cpu")], model, feeds_of(2))
    del y
    assert (driver_counts.bytes_in_use(), live()) == (before, were_live)


def test_more_runs_than_there_are_events_stay_right(local_cuda):
    model, stream = layers(), CallerStream()
    compiled, tensors = tk.compile(model, local_cuda), [on_gpu(feeds_of(n)) for n in range(2)]
    results = [compiled.run(tensors[n % 2]) for n in range(RUNS_IN_FLIGHT + 5)]
    for n in (RUNS_IN_FLIGHT + 4, 1, 0):
        assert_right([consume(results[n][0], stream.handle).read()], model, feeds_of(n % 2))


def test_a_check_fails_the_run_that_broke_it_even_in_a_graph(local_cuda):
    model, feeds = single_node("Gather", random(5, 3), Fed(ints(1, 4)))
    compiled, good, bad = tk.compile(model, local_cuda), on_gpu(feeds), on_gpu({"x1": ints(1, 77)})
    for _ in range(3):
        assert_right(compiled.run(good), model, feeds)
        with pytest.raises(tk.TensorkilnError, match="index 77"):
            compiled.run(bad)


def test_too_little_memory_for_a_result_is_an_error_that_the_model_survives(local_cuda):
    feeds = {"x": random(1), "shape": ints(9)}
    model = make_model([node("Expand", "x shape", "y")], feeds)
    compiled = tk.compile(model, local_cuda)
    for _ in range(2):
        with pytest.raises(tk.TensorkilnError, match="too little memory"):
            compiled.run(on_gpu({**feeds, "shape": ints(1 << 38)}))
        assert_right(compiled.run(on_gpu(feeds)), model, feeds)


def test_profiling_launches_directly_and_times_each_call(local_cuda, driver_counts):
    compiled = warmed(layers(), local_cuda, feeds_of(0))
    with counting(driver_counts) as grown:
        clock = executable_of(compiled).time_calls(feeds_of(0))
    assert "graph launches" not in grown
    assert [(time > 0, count) for time, count in clock.tolist()] == [(True, 1)] * LAYERS


def test_threads_run_one_model_at_once(local_cuda):
    model = layers()
    compiled = tk.compile(model, local_cuda)

    def work(seed):
        feeds = on_gpu(feeds_of(seed)) if seed % 2 else feeds_of(seed)
        return [np.asarray(compiled.run(feeds)[0]) for _ in range(10)]

    with ThreadPoolExecutor(4) as threads:
        for seed, results in enumerate(threads.map(work, range(8))):
            assert_matches(results, onnx_runtime(model, feeds_of(seed)) * 10)


def test_a_run_works_in_the_context_of_its_tensors_and_leaves_the_callers(local_cuda):
    model, api = layers(), primary_driver(0).api
    compiled, created = warmed(model, local_cuda, feeds_of(0)), handle()
    assert not api.cuCtxCreate_v4(ctypes.byref(created), None, 0, 0)
    try:
        other = driver_in(created.value)
        theirs, primary = on_gpu(feeds_of(1), driver=other), on_gpu(feeds_of(1))
        for feeds, context in ((theirs, other.context), (primary, primary_driver(0).context)):
            (y,) = compiled.run(feeds)
            assert other.made(api.cuPointerGetAttribute, 1, address_of(y)) == context
            assert other.made(api.cuCtxGetCurrent) == created.value
            assert_right([y], model, feeds_of(1))
        adding = tk.compile(single_node("Add", Fed(random(4, 8)), Fed(random(4, 8)))[0], local_cuda)
        with pytest.raises(tk.TensorkilnError, match="in different CUDA contexts"):
            adding.run({"x0": theirs["x"], "x1": primary["x"]})
    finally:
        api.cuCtxPopCurrent_v2(ctypes.byref(created))


def test_a_stream_that_the_caller_is_capturing_is_refused(local_cuda):
    model, stream, graph = layers(), CallerStream(), handle()
    compiled = warmed(model, local_cuda, feeds_of(0))
    call(stream.driver, "cuStreamBeginCapture_v2", handle(stream.handle), 2)
    with pytest.raises(tk.TensorkilnError, match="cannot run inside another CUDA graph"):
        compiled.run(feeds_of(0), stream=stream)
    call(stream.driver, "cuStreamEndCapture", handle(stream.handle), ctypes.byref(graph))
    call(stream.driver, "cuGraphDestroy", graph)
    assert_right(compiled.run(feeds_of(1), stream=stream), model, feeds_of(1))


def test_a_long_loop_stops_and_the_model_goes_on(local_cuda):
    source = scenarios.counting_loop()
    compiled = tk.compile(source, local_cuda)
    compiled.run(steps(1))
    assert_stops(compiled, steps(1 << 40))
    assert_right(compiled.run(steps(1500)), source, steps(1500))


def test_a_streams_state_stays_on_the_gpu(local_cuda, driver_counts):
    feeds = {"x": random(3), "s": random(3)}
    model = make_model([node("Add", "x s", "t"), node("Neg", "t", "y")], feeds, "y t")
    stream, x = tk.compile(model, local_cuda, state={"s": "t"}).stream(), CallerTensor(feeds["x"])
    stream.run({"x": x})
    with counting(driver_counts) as grown:
        stream.run({"x": x})
    assert "copies" not in grown
    np.testing.assert_array_equal(stream.state["s"], 2 * feeds["x"])


def test_models_that_compile_again_take_tensors_and_pass_the_stream_on(local_cuda):
    feeds, stream = {"a": random(1, 3), "b": random(4, 3)}, CallerStream()
    shapes = {"a": ("n", 3), "b": ("n", 3)}
    assuming = make_model([node("Add", "a b", "y")], feeds, shapes=shapes)
    unranked = make_model([node("Add", "a b", "y")], feeds)
    unranked.graph.input[0].type.tensor_type.ClearField("shape")
    for model, kind in ((assuming, "AssumingModel"), (unranked, "SpecialisingModel")):
        compiled, tensors = tk.compile(model, local_cuda), on_gpu(feeds)
        (y,) = compiled.run(tensors, stream=stream)
        assert type(compiled).__name__ == kind and tensors["a"].asked[-1] == stream.handle
        np.testing.assert_array_equal(np.asarray(y), feeds["a"] + feeds["b"])


def test_a_package_that_asks_python_for_its_launches_still_runs(local_cuda, monkeypatch):
    """Those of format 1 do."""
    monkeypatch.setattr(CudaKind, "device_support", lambda *_: None)
    model, feeds = single_node("Gather", random(6, 3, seed=17), Fed(ints(1, 4)))
    compiled = Model(compile_model(model, local_cuda).package)
    assert not package_of(compiled).manifest.drives_device
    with pytest.raises(tk.TensorkilnError, match="index 77"):
        compiled.run({"x1": ints(1, 77)})
    assert_matches(compiled.run(feeds), onnx_runtime(model, feeds))
    assert (executable_of(compiled).time_calls(feeds) > 0).all()
    with pytest.raises(tk.TensorkilnError, match="cannot run on a stream"):
        compiled.run(feeds, stream=0)


def test_a_saved_package_loads_without_llvm_or_the_bindings(local_cuda, driver_counts, tmp_path):
    tk.compile(single_node("Neg", Fed(random(2)))[0], local_cuda).save(tmp_path / "neg.tkm")
    code = (
        "import sys; sys.modules.update(llvmlite=None, cuda=None); import tensorkiln as tk;"
        "model = tk.load(sys.argv[1]); print([model.run({'x0': [1, 2]})[0] for _ in 'ab'][1])"
    )
    assert run_on_stand_in("-c", code, tmp_path / "neg.tkm") == "[-1. -2.]\n"


@pytest.mark.parametrize(
    "step", ["cuStreamBeginCapture_v2", "cuLaunchKernel", "cuStreamEndCapture"]
)
def test_a_capture_that_is_spoilt_falls_back_to_launches(local_cuda, step, monkeypatch):
    """Another thread can spoil one at any step, by waiting for the whole context."""
    driver, armed, find = primary_driver(0), [], library._address_in
    real = ctypes.CDLL("libcuda.so.1")[step]
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[handle] * (11 if step == "cuLaunchKernel" else 2))

    @prototype
    def spoiling(*arguments):
        if armed and armed.pop():
            if step == "cuStreamBeginCapture_v2":
                return 900
            assert driver.api.cuCtxSynchronize()
        return real(*map(handle, arguments))

    spoilt = ctypes.cast(spoiling, ctypes.c_void_p).value
    monkeypatch.setattr(library, "_address_in", lambda at, x: spoilt if x == step else find(at, x))
    model = layers()
    compiled = tk.compile(model, local_cuda)
    compiled.run(feeds_of(0))
    armed.append(True)
    with pytest.warns(UserWarning, match="could not be captured.*CUDA_ERROR_STREAM_CAPTURE"):
        assert_right(compiled.run(feeds_of(1)), model, feeds_of(1))
    assert_right(compiled.run(feeds_of(2)), model, feeds_of(2))
    assert executable_of(compiled).launches == 3 * LAYERS


def test_a_wait_stops_and_the_next_run_follows_the_work_that_was_left(local_cuda, monkeypatch):
    is_busy, find = [False], library._address_in
    real = ctypes.CDLL("libcuda.so.1").cuEventQuery
    query = ctypes.CFUNCTYPE(ctypes.c_int, handle)(lambda x: 600 if is_busy[0] else real(handle(x)))
    slow = ctypes.cast(query, ctypes.c_void_p).value
    monkeypatch.setattr(
        library, "_address_in", lambda at, x: slow if x == "cuEventQuery" else find(at, x)
    )
    model, feeds = single_node("Gather", random(5, 3), Fed(ints(1, 4)))
    compiled = warmed(model, local_cuda, feeds)
    # A real signal could be lost inside the callback above, so the watch's answer is replaced.
    stop = ctypes.CFUNCTYPE(ctypes.c_int64)(lambda: 1)
    watched = (ctypes.c_int64 * 3)(threading.get_ident(), ctypes.cast(stop, ctypes.c_void_p).value)
    for context in executable_of(compiled).device.contexts():
        context.words[Context.WATCH] = ctypes.addressof(watched)
    is_busy[0] = True
    with pytest.raises(KeyboardInterrupt):
        compiled.run({"x1": ints(1, 77)})
    is_busy[0] = False
    assert_right(compiled.run(feeds), model, feeds)

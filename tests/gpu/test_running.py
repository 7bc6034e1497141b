import gc
import json
import os

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from benchmarks.mobilenet import mobilenet_v2
from tensorkiln.runtime.devices.cuda.executable import CudaExecutable
from tensorkiln.runtime.devices.driver import driver_for
from tensorkiln.runtime.model import executable_of, package_of
from tests.models.test_vision import check_classifier
from tests.support import targets
from tests.support.models import (
    Fed,
    assert_matches,
    check,
    compile_for,
    ints,
    make_model,
    node,
    onnx_runtime,
    random,
    single_node,
)
from tests.tuning.models import PLANS, dense, read

pytestmark = [pytest.mark.gpu, pytest.mark.unsampled]


def spy(monkeypatch, target, method):
    """The arguments of each call that the driver gets."""
    driver, calls = driver_for(target.to_json()), []
    real = getattr(driver, method)
    monkeypatch.setattr(driver, method, lambda *x: calls.append(x) or real(*x))
    return calls


def ranking():
    nodes = [node("Exp", "x", "e"), node("TopK", "e k", "v i", name="best"), node("Neg", "v", "y")]
    feeds = {"x": random(3, 40)}
    return make_model(nodes, feeds, "y i", {"k": ints(5)}), feeds


@pytest.mark.gate
@pytest.mark.python_driven
def test_a_later_run_moves_only_inputs_and_outputs_and_all_is_freed(target, monkeypatch):
    gc.collect()
    allocated, freed = (spy(monkeypatch, target, x) for x in ("allocate", "free"))
    model, feeds = dense()
    compiled = tk.compile(model, target)
    compiled.run(feeds)
    count, up, down = len(allocated), *(spy(monkeypatch, target, x) for x in ("upload", "download"))
    (result,) = compiled.run(feeds)
    assert [x[-1] for x in up + down] == [feeds["x"].nbytes, result.nbytes]
    del compiled
    gc.collect()
    assert len(allocated) == len(freed) == count


def test_inspect_shows_the_copies_around_a_sort_on_the_host(target, cli):
    model, feeds = ranking()
    check(model, feeds, target)
    assert targets.host_kernels
    onnx.save(model, "model.onnx")
    report = cli("inspect", "model.onnx", "--target", target, "--json").report()
    assert [call["device"] for call in report["calls"]] == [target.kind, "llvm", target.kind]
    assert [x["to"] for x in report["transfers"]] == ["device", "host", "device", "host"]
    text = cli("inspect", "model.onnx", "--target", target, "--dump-code", "source").stdout
    assert "runs on the host: sorting" in text and "TK_KERNEL" in text


def test_a_package_is_saved_loaded_and_profiled(target, cli):
    model, feeds = ranking()
    tk.compile(model, target).save("model.tkm")
    assert_matches(tk.load("model.tkm").run(feeds), onnx_runtime(model, feeds))
    report = cli("profile", "model.tkm", "--repeat", 2, "--json").report()
    assert [(x["launches"], x["ms"] > 0) for x in report["calls"]] == [(1, True)] * 3
    assert report["peak_gflops"] is None
    assert "cannot be exported" in cli("export", "model.tkm", "-o", "out").refusal()


def test_the_suites_notice_a_model_that_ran_elsewhere(target, monkeypatch):
    model, feeds = dense()
    on_cpu = tk.compile(model, "llvm")
    with monkeypatch.context() as patch:
        patch.setattr(tk, "compile", lambda *_, **__: on_cpu)
        with pytest.raises(AssertionError, match="compiled for another target"):
            compile_for(model, target)(feeds)
    monkeypatch.setattr("tensorkiln.runtime.devices.session.DeviceSession._launch", lambda *_: None)
    monkeypatch.setattr(CudaExecutable, "_call", lambda *_: None)
    with pytest.raises(AssertionError, match="no kernel was launched"):
        compile_for(model, target)(feeds)


def test_bad_data_fails_one_run_only(target):
    model, feeds = single_node("Gather", random(5, 3), Fed(ints(1, 4)))
    run = compile_for(model, target)
    with pytest.raises(tk.TensorkilnError, match=r"it.*index 77"):
        run({"x1": ints(1, 77)})
    assert_matches(run(feeds), onnx_runtime(model, feeds))


def test_too_little_memory_is_an_error_that_the_model_survives(target):
    nodes = [node("Expand", "x shape", "wide"), node("CumSum", "wide axis", "sums")]
    nodes.append(node("ReduceMax", "sums", "y"))
    feeds = {"x": random(1), "shape": ints(9)}
    model = make_model(nodes, feeds, constants={"axis": np.array(0)})
    run = compile_for(model, target)
    with pytest.raises(tk.TensorkilnError, match="too little memory"):
        run({**feeds, "shape": ints(1 << 38)})
    assert_matches(run(feeds), onnx_runtime(model, feeds))


def test_a_device_with_lower_limits_refuses_the_package(target, monkeypatch):
    compiled = tk.compile(single_node("Relu", Fed(random(999)))[0], target)
    monkeypatch.setattr(driver_for(target.to_json()), "max_threads", 64)
    with pytest.raises(tk.TensorkilnError, match="-max-threads-per-block=64"):
        executable_of(compiled)


@pytest.mark.python_driven
def test_an_interrupt_inside_a_request_is_not_lost(target, monkeypatch):
    model, feeds = dense()
    compiled = tk.compile(model, target)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(driver_for(target.to_json()), "launch", interrupt)
        compiled.run(feeds)
    assert_matches(compiled.run(feeds), onnx_runtime(model, feeds))


def test_a_forked_child_gets_an_error_and_not_a_hang(target, monkeypatch):
    model, feeds = dense()
    compiled = tk.compile(model, target)
    compiled.run(feeds)
    with monkeypatch.context() as patch, pytest.raises(tk.TensorkilnError, match="spawn"):
        patch.setattr(os, "getpid", lambda: -1)
        compiled.run(feeds)


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
def test_ties_fall_the_same_way_across_threads_and_blocks(target, op, last):
    x = random(2, 40_000, dtype=np.int8).astype(np.float32)
    check(*single_node(op, Fed(x), axis=1, select_last_index=last), target)


def test_threads_past_the_last_filter_store_nothing_when_sizes_are_open(target):
    image = Fed(random(5, 33, 9, 2), ("n", 33, "h", "w"))
    window = {"dilations": [2, 1], "pads": [1] * 4}
    check(*single_node("Conv", image, random(7, 33, 3, 3), random(7), **window), target)


def test_one_package_multiplies_batches_of_any_shape(target):
    def operands(batch, m, k, n, other):
        a, b = random(batch, m, k), random(other, k, n, seed=1)
        return single_node("MatMul", Fed(a, ("a", "m", "k")), Fed(b, ("b", "k", "n")))

    cases = [(3, 70, 33, 65, 3), (1, 1, 1, 1, 4), (2, 130, 16, 3, 1), (2, 5, 0, 3, 2)]
    check(operands(*cases[0])[0], [operands(*case)[1] for case in cases], target)


@pytest.mark.full
def test_mobilenet_v2(target):
    check_classifier(mobilenet_v2(), target)
    assert not targets.host_kernels


@pytest.mark.full
def test_it_is_tuned_planned_and_validated_against_the_cpu(target, tmp_path, monkeypatch):
    model, feeds = dense()
    report = tk.tune(model, tmp_path, target, trials=6)
    assert report["trials"] == 6 and len(read(tmp_path, PLANS)) == 1
    assert {x["status"] for x in read(tmp_path)} <= {"measured", "won", "lost"}
    compiled = tk.compile(model, target, database=tmp_path)
    assert all(x.chosen_by != "estimate" for x in package_of(compiled).manifest.calls)
    assert_matches(compiled.run(feeds), onnx_runtime(model, feeds))
    verdicts = tk.validate(tmp_path)
    assert verdicts["passed"] and not verdicts["counts"]["skipped"], json.dumps(verdicts)
    monkeypatch.setenv("TENSORKILN_OPENCL_DEVICE", "absent")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(tk.TensorkilnError, match="Every record was skipped"):
        tk.validate(tmp_path)

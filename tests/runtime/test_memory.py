"""Tensors that cannot fit, and scratch that is no longer needed."""

import re
import resource
import time
from pathlib import Path

import numpy as np
import pytest
from onnx import helper, numpy_helper

import tensorkiln as tk
from tensorkiln.base.errors import InputError, UnsupportedError
from tests.runtime.scenarios import in_child
from tests.support.models import ints, make_model, node, random
from tests.support.subgraphs import loop

MIB = 1 << 20


def status_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def is_refused(work, error, message):
    """Under a limit, so that it does not matter how much memory the system would promise."""

    def attempt():
        limit = status_bytes("VmSize") + 4096 * MIB
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        with pytest.raises(error, match=message):
            work()
        return True

    return in_child(attempt) == 0


def test_an_output_or_a_copy_of_an_input_that_does_not_fit_is_an_input_error():
    def feeds(size):
        return {"a": np.ones((size, 1), np.float32), "b": np.ones(size, np.float32)}

    shapes = {"a": ("m", 1), "b": ("n",)}
    model = tk.compile(make_model([node("Add", "a b", "y")], feeds(2), shapes=shapes))
    message = "Output 'y': there is no memory for 4000000000000 bytes"
    assert is_refused(lambda: model.run(feeds(1_000_000)), InputError, message)
    strided = {**feeds(2), "b": np.broadcast_to(np.float32(1), 1 << 36)}
    assert is_refused(lambda: model.run(strided), InputError, "no memory for a dense copy")


def test_a_constant_that_does_not_fit_is_refused():
    size = 1 << 36
    nodes = [node("Expand", "row shape", "table"), node("MatMul", "x table", "y")]
    constants = {"row": random(1, 1 << 10), "shape": ints(size >> 10, 1 << 10)}
    wide = {"x": np.broadcast_to(np.float32(1), (1, size >> 10))}
    expanded = make_model(nodes, wide, constants=constants)
    sparse = make_model([node("Gather", "table x", "y")], {"x": ints(0)})
    parts = numpy_helper.from_array(random(1), "table"), numpy_helper.from_array(ints(0))
    sparse.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [size]))
    for model in (expanded, sparse):
        assert is_refused(lambda model=model: tk.compile(model), UnsupportedError, "no memory")


def running_sum():
    """Its one large tensor is an intermediate. y = n (n + 1) / 2."""
    nodes = [
        node("Expand", "one n", "ones"),
        node("CumSum", "ones zero", "sums"),
        node("ReduceSum", "sums", "y", keepdims=0),
    ]
    return make_model(nodes, {"n": ints(1)}, constants={"one": ints(1), "zero": np.array(0)})


def growing_stack():
    """The same sum, of what a loop stacks until it decides to end."""
    body = [
        node("Add", "i one", "count"),
        node("Less", "count last", "more"),
        node("Identity", "count", "row"),
    ]
    nodes = [
        node("Squeeze", "n", "last"),
        loop(["", "yes"], ["sums"], body, "", "row", one=np.array(1)),
        node("ReduceSum", "sums", "y", keepdims=0),
    ]
    return make_model(nodes, {"n": ints(1)}, constants={"yes": np.array(True)})


def checked_run(model, count):
    assert model.run({"n": ints(count)}) == [count * (count + 1) // 2]


def faults_in(work):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    work()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


@pytest.mark.parametrize("source", [running_sum, growing_stack])
def test_scratch_is_given_back_after_a_smaller_run(source):
    model = tk.compile(source())
    checked_run(model, 5 * MIB)
    checked_run(model, 5 * MIB)
    held = status_bytes("VmRSS")
    checked_run(model, 100_000)
    assert held - status_bytes("VmRSS") > 35 * MIB
    checked_run(model, 5 * MIB)


@pytest.mark.full
def test_scratch_stays_while_sizes_alternate_and_goes_later():
    model = tk.compile(running_sum())

    def alternate():
        for count in (5 * MIB, 10, 5 * MIB):
            checked_run(model, count)

    alternate()
    assert faults_in(alternate) < 10
    held = status_bytes("VmRSS")
    time.sleep(2.1)
    checked_run(model, 10)
    assert held - status_bytes("VmRSS") > 35 * MIB

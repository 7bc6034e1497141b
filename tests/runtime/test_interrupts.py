"""Each run here would take hours, unless a signal's handler ends it."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.runtime.model import package_of
from tests.offload.libraries import needs_dnnl
from tests.runtime import scenarios
from tests.runtime.scenarios import FOR_EVER, SCALAR, distance_feeds
from tests.support.models import make_model, node
from tests.support.tools import needs_opencl
from tests.vta.models import CALIBRATION, FEEDS, network

HUGE = 4_000_000


@contextlib.contextmanager
def interrupts(handler=signal.default_int_handler):
    """Sends SIGINT every 50 ms, each after the last was handled, until the handler raises."""
    has_ended, was_handled = threading.Event(), threading.Event()

    def handle(*arguments):
        handler(*arguments)
        was_handled.set()

    def send():
        while not has_ended.wait(0.05):
            was_handled.clear()
            os.kill(os.getpid(), signal.SIGINT)
            was_handled.wait()

    previous, sender = signal.signal(signal.SIGINT, handle), threading.Thread(target=send)
    faulthandler.dump_traceback_later(60, exit=True, file=sys.__stderr__)
    sender.start()
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, lambda *_: None)
        has_ended.set()
        was_handled.set()
        sender.join()
        faulthandler.cancel_dump_traceback_later()
        signal.signal(signal.SIGINT, previous)


def assert_stops(model, feeds):
    with pytest.raises(KeyboardInterrupt), interrupts():
        model.run(feeds)


def steps(count):
    return {"x": SCALAR, "n": np.array(count)}


@pytest.fixture(scope="module")
def counting():
    return tk.compile(scenarios.counting_loop())


@pytest.mark.parametrize("kind", ["llvm", pytest.param("opencl", marks=needs_opencl)])
def test_an_endless_loop_stops_and_the_model_goes_on(kind):
    model = tk.compile(scenarios.counting_loop(), kind)
    for _ in range(2):
        assert model.run(steps(5)) == [6]
        assert_stops(model, steps(FOR_EVER))
    assert model.run(steps(300)) == [301]


def test_a_loop_that_computes_nothing_stops():
    assert_stops(tk.compile(scenarios.idle_loop()), steps(FOR_EVER))


@pytest.mark.parametrize("threads", [1, 3])
def test_one_long_kernel_stops(threads):
    model = tk.compile(scenarios.all_distances(), f"llvm -num-cores={threads}")
    assert_stops(model, distance_feeds(HUGE, HUGE))
    # Several stretches of work, and a part of one.
    (y,) = model.run(distance_feeds(7, 3_000_001))
    np.testing.assert_array_equal(y, np.full(7, 6_000_002))


def test_a_single_long_reduction_stops():
    nodes = [
        node("Range", "zero n one", "counted"),
        node("BitwiseXor", "counted n", "mixed"),
        node("ReduceMax", "mixed", "y", keepdims=0),
    ]
    constants = {"zero": np.array(0), "one": np.array(1)}
    model = tk.compile(make_model(nodes, {"n": np.array(1)}, constants=constants))
    assert_stops(model, {"n": np.array(1 << 43)})
    assert model.run({"n": np.array(8)}) == [15]


@needs_opencl
@pytest.mark.full
def test_a_long_kernel_on_a_device_is_left_to_finish():
    model = tk.compile(scenarios.all_distances(), "opencl")
    model.run(distance_feeds(2, 2))
    before = threading.active_count()
    assert_stops(model, distance_feeds(40_000, 100_000))
    assert threading.active_count() == before + 1  # It still waits for the device.
    np.testing.assert_array_equal(model.run(distance_feeds(3, 5))[0], [10, 10, 10])


@pytest.mark.full
def test_a_handlers_own_error_comes_out_of_any_part_of_a_run_on_a_device():
    def ring(*_):
        raise TimeoutError

    model = tk.compile(network(), "vta", calibration=CALIBRATION)
    expected, previous = model.run(FEEDS), signal.signal(signal.SIGALRM, ring)
    try:
        for delay in np.linspace(0.0001, 0.02, 20):
            with pytest.raises(TimeoutError):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(1000):
                    model.run(FEEDS)
            np.testing.assert_array_equal(model.run(FEEDS), expected)
    finally:
        signal.signal(signal.SIGALRM, previous)


@needs_dnnl
@pytest.mark.full
def test_a_long_kernel_stops_on_the_threads_of_openmp():
    source = scenarios.all_distances()
    source.graph.node.append(node("Conv", "image kernel", "z"))
    image = {"image": np.ones((1, 16, 8, 8), np.float32)}
    other = make_model([], image, "z", {"kernel": np.ones((16, 16, 3, 3), np.float32)})
    source.graph.MergeFrom(other.graph)
    model = tk.compile(source, "llvm -libs=dnnl -num-cores=2")
    assert package_of(model).manifest.libraries
    assert_stops(model, distance_feeds(HUGE, HUGE) | image)
    np.testing.assert_array_equal(model.run(distance_feeds(99, 5) | image)[0], np.full(99, 10))


def test_a_handler_of_the_users_decides_when_to_stop_and_may_run_the_model(counting):
    seen = []

    def handler(*_):
        seen.append(counting.run(steps(100))[0])
        if len(seen) == 3:
            raise TimeoutError("enough")

    with pytest.raises(TimeoutError, match="enough"), interrupts(handler):
        counting.run(steps(FOR_EVER))
    assert seen == [101] * 3


def test_a_handler_that_returns_changes_no_result():
    model, seen = tk.compile(scenarios.all_distances()), []
    feeds = distance_feeds(4000, 1_000_000)
    with interrupts(lambda *_: seen.append(True)):
        (y,) = model.run(feeds)
    assert seen and (y == 2_000_000).all()


def test_the_main_thread_of_a_forked_child_can_be_stopped(counting):
    def fork():
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, lambda *_: os._exit(7))
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                counting.run(steps(FOR_EVER))
            finally:
                os._exit(1)
        statuses.append(scenarios.exit_code_of(child))

    statuses, thread = [], threading.Thread(target=fork)
    thread.start()
    thread.join()
    assert statuses == [7]

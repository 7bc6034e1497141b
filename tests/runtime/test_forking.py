"""A child is forked while another thread of its parent holds a lock."""

import contextlib
import sys
import tempfile
import threading
import time

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.assemble import workers
from tensorkiln.base import forking, recursion
from tensorkiln.base.llvm import llvm
from tensorkiln.graph.workload import Workload
from tensorkiln.ir import node as interning
from tests.runtime.scenarios import in_child, run_script
from tests.support.models import make_model, node

X = np.arange(3, dtype=np.float32)


@contextlib.contextmanager
def finding_the_temporary_folder():
    with tempfile._once_lock:
        tempfile.tempdir = None
        yield


LOCKS = {
    "tempfile": finding_the_temporary_folder,
    "llvmlite": lambda: llvm.ffi.lib._lock,
    "interning": lambda: interning._interned._adding,
    "scheduling": recursion.deep_recursion,
}
if sys.version_info < (3, 12):
    LOCKS["a cached property"] = lambda: vars(Workload)["reference"].lock


@contextlib.contextmanager
def meanwhile(work):
    """Runs `work(is_ready)` on a thread, and enters the block once it has set that event."""
    is_ready = threading.Event()
    thread = threading.Thread(target=work, args=[is_ready])
    thread.start()
    is_ready.wait()
    yield
    thread.join()


@pytest.mark.parametrize("lock", LOCKS.values(), ids=LOCKS)
def test_the_child_compiles_saves_and_loads(lock, tmp_path):
    def hold(is_ready):
        with lock():
            is_ready.set()
            time.sleep(0.1)

    def work():
        tk.compile(make_model([node("Neg", "x", "y")], {"x": X})).save(tmp_path / "m.tkm")
        return (tk.load(tmp_path / "m.tkm").run({"x": X})[0] == -X).all()

    assert work()
    with meanwhile(hold):
        assert in_child(work) == 0


@pytest.mark.parametrize("step", [1, -1])
def test_a_fork_does_not_deadlock_with_a_thread_that_nests_locks(step):
    outer, inner = [interning._interned._adding, workers._spawning][::step]

    def nest(is_ready):
        with outer:
            is_ready.set()
            time.sleep(0.05)
            if inner.acquire(timeout=10):
                nested.append(True)
                inner.release()

    nested = []
    with meanwhile(nest):
        assert in_child(lambda: True) == 0
    assert nested


def test_the_forking_thread_keeps_its_turn():
    turns = forking.ForkSafeLock()
    with turns:
        assert in_child(lambda: turns.__exit__() is None) == 0


def test_the_child_loads_while_the_first_load_is_still_importing(tmp_path):
    tk.compile(make_model([node("Neg", "x", "y")], {"x": X})).save(tmp_path / "m.tkm")
    script = """
        import os, signal, sys, threading, time, warnings
        import tensorkiln as tk

        warnings.simplefilter("ignore", DeprecationWarning)  # Of forking beside threads.
        threading.Thread(target=lambda: tk.load(sys.argv[1])).start()
        while "tensorkiln.api" not in sys.modules:
            time.sleep(0.001)
        if os.fork() == 0:
            signal.alarm(30)
            os._exit(len(tk.load(sys.argv[1]).inputs))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_script(script, tmp_path / "m.tkm") == "1"

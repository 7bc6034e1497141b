"""Models that run for very long, and a way to run a script in a process of its own."""

import os
import select
import signal
import subprocess
import sys
import textwrap

import numpy as np

from tensorkiln.base.interpreter import python_environment
from tests.support.models import ints, make_model, node
from tests.support.subgraphs import loop

FOR_EVER = 1 << 60
SCALAR = np.array(1, np.float32)


def counting_loop():
    """y = x + n."""
    body = [node("Add", "v one", "w")]
    nodes = [loop(["n", "", "x"], ["y"], body, "v", "w", one=SCALAR)]
    return make_model(nodes, {"x": SCALAR, "n": np.array(1)})


def idle_loop():
    """y = x, after n iterations that do nothing."""
    nodes = [loop(["n", "", "x"], ["y"], [node("Identity", "v", "w")], "v", "w")]
    return make_model(nodes, {"x": SCALAR, "n": np.array(1)})


def all_distances():
    """y[i] = the sum over j of |a[i] - b[j]|: one kernel, of quadratic time and linear memory."""
    nodes = [
        node("Sub", "a b", "d"),
        node("Abs", "d", "e"),
        node("ReduceSum", "e axes", "y", keepdims=0),
    ]
    shapes = {"a": ("m", 1), "b": (1, "n")}
    return make_model(nodes, distance_feeds(2, 2), constants={"axes": ints(1)}, shapes=shapes)


def distance_feeds(m, n):
    return {"a": np.full((m, 1), 3, np.float32), "b": np.ones((1, n), np.float32)}


def run_script(source, *arguments, **environment):
    """What it prints. It must succeed, and complain of nothing."""
    variables = {**python_environment(), **environment}
    variables["PYTHONPATH"] += os.pathsep + str(__file__).rpartition("/tests/")[0]
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()


def exit_code_of(child):
    """Kills a forked child that hangs."""
    descriptor = os.pidfd_open(child)
    if not select.select([descriptor], [], [], 30)[0]:
        os.kill(child, signal.SIGKILL)
    os.close(descriptor)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def in_child(work):
    """The exit code of a forked child that does this: 0 if it gives a true value."""
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    return exit_code_of(child)

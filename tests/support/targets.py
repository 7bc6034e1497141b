"""The `target` fixture: which targets each test runs on, and the tally for each."""

import ctypes
import os
import zlib
from collections import Counter, defaultdict
from functools import cache

import pytest

import tensorkiln as tk
from tensorkiln.base import host
from tensorkiln.export.qemu import qemu_command
from tensorkiln.runtime.devices.driver import driver_for
from tests.support import cuda_stand_in

DEFAULT_TARGETS = ("llvm", "opencl", "cuda")
DEFAULT_SAMPLE = 40
GPU_SUITES = {"assemble", "conformance", "control", "fuzz", "gpu", "models", "operators"}

also_compiled: list[tk.Target] = []
"""Targets that the running test's models are compiled for, besides the one that they run on."""
host_kernels: list[str] = []
"""Those that the running test has left to the host of a GPU."""
STAND_IN = pytest.StashKey[cuda_stand_in.Hooks]()


def pytest_addoption(parser):
    parser.addoption(
        "--target",
        action="append",
        help="a target for the suites that take one, which must be available; may be repeated "
        "(default: llvm, and a sample on opencl and cuda where they are available)",
    )
    parser.addoption(
        "--also-compile",
        action="append",
        default=[],
        metavar="TARGET",
        help="compile the operator suite for this target too, without running it; may be repeated",
    )
    parser.addoption(
        "--gpu-sample",
        type=int,
        metavar="N",
        help=f"give GPU targets one test in N (default: {DEFAULT_SAMPLE}, or all with --target)",
    )
    parser.addoption(
        "--cuda-stand-in",
        action="store_true",
        help="run cuda on a stand-in for the driver, which interprets PTX on the CPU",
    )


@cache
def why_unavailable(text):
    try:
        target = tk.Target(text)
        if target.has_device:
            driver_for(target.to_json())
        elif target.cpu.architecture != host.architecture():
            qemu_command(())
    except tk.TensorkilnError as error:
        return str(error)
    return None


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu: takes only the CPUs among the targets")
    config.addinivalue_line("markers", "gpu: takes only the GPUs among the targets")
    config.addinivalue_line("markers", "cuda: takes only CUDA among the targets")
    config.addinivalue_line("markers", "unsampled: is in every sample of the tests on a GPU")
    config.addinivalue_line("markers", "python_driven: leaves out cuda, which launches natively")
    if config.getoption("cuda_stand_in"):
        try:
            config.stash[STAND_IN] = cuda_stand_in.install()
        except RuntimeError as error:
            raise pytest.UsageError(f"--cuda-stand-in: {error}") from None
    for text in config.getoption("target") or ():
        if reason := why_unavailable(text):
            raise pytest.UsageError(f"--target {text}: {reason}")


def _is_gpu(text):
    return "opencl" in text or "cuda" in text


def _suits(item, text):
    if item.get_closest_marker("cuda"):
        return "cuda" in text
    if not _is_gpu(text):
        return not item.get_closest_marker("gpu")
    if "cuda" in text and item.get_closest_marker("python_driven"):
        return False
    return not item.get_closest_marker("cpu") and not GPU_SUITES.isdisjoint(item.path.parts[-2:])


def _is_sampled(item):
    option = item.config.getoption
    one_in = option("gpu_sample") or (1 if option("target") else DEFAULT_SAMPLE)
    return item.get_closest_marker("unsampled") or zlib.crc32(item.name.encode()) % one_in == 0


def _lacks_its_cuda(item):
    """The fixture `local_cuda` needs that target to be named, and `driver_counts` the stand-in."""
    option, fixtures = item.config.getoption, getattr(item, "fixturenames", ())
    if option("cuda_stand_in"):
        return False
    is_named = any("cuda" in text for text in option("target") or ())
    return "driver_counts" in fixtures or ("local_cuda" in fixtures and not is_named)


def _target_of(item):
    return getattr(item, "callspec", None) and item.callspec.params.get("target")


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        targets = metafunc.config.getoption("target") or DEFAULT_TARGETS
        metafunc.parametrize("target", targets, indirect=True)


def pytest_collection_modifyitems(config, items):
    kept, left = [], []
    for item in items:
        text = _target_of(item)
        is_kept = not text or (_suits(item, text) and (not _is_gpu(text) or _is_sampled(item)))
        (kept if is_kept and not _lacks_its_cuda(item) else left).append(item)
    config.hook.pytest_deselected(items=left)
    items[:] = kept


@pytest.fixture
def target(request):
    request.node.user_properties.append(("target", request.param))
    if reason := why_unavailable(request.param):
        pytest.skip(f"{request.param} is unavailable: {reason}")
    is_operator = request.node.path.parent.name == "operators"
    if is_operator and not _is_gpu(request.param) and _is_sampled(request.node):
        also_compiled[:] = map(tk.Target, request.config.getoption("also_compile"))
    yield tk.Target(request.param)
    also_compiled.clear()


@pytest.fixture(autouse=True)
def no_fault_on_the_stand_in(pytestconfig):
    """A test that expects an error must not pass on a race, and a finaliser must not hide one."""
    hooks = pytestconfig.stash.get(STAND_IN, None)
    before = hooks and hooks.count("faults")
    yield
    assert not hooks or hooks.count("faults") == before, hooks.last_fault()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    host_kernels.clear()
    try:
        return (yield)
    finally:
        item.user_properties.append(("used_host", bool(host_kernels)))


def _is_cuda_broken():
    driver, context = ctypes.CDLL(cuda_stand_in.DRIVER), ctypes.c_void_p()
    if driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
        return True
    driver.cuCtxPushCurrent_v2(context)
    status = driver.cuCtxSynchronize()
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    return status != 0


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    """After a kernel's fault, a GPU fails all of that process's work. xdist replaces the worker."""
    on_cuda = "cuda" in dict(report.user_properties).get("target", "")
    is_worker = "PYTEST_XDIST_WORKER" in os.environ
    if report.failed and on_cuda and is_worker and _is_cuda_broken():
        os._exit(1)


def pytest_terminal_summary(terminalreporter):
    tallies = defaultdict(Counter)
    for outcome in ("passed", "skipped", "failed", "error"):
        for report in terminalreporter.stats.get(outcome, ()):
            properties = dict(getattr(report, "user_properties", ()))
            if text := properties.get("target"):
                tallies[text][outcome] += 1
                tallies[text]["used_host"] += outcome == "passed" and properties["used_host"]
    if tallies:
        terminalreporter.section("targets")
    for text, tally in sorted(tallies.items()):
        aside = f" ({tally['used_host']} with a kernel on the host)" * _is_gpu(text)
        is_stand_in = "cuda" in text and terminalreporter.config.getoption("cuda_stand_in")
        terminalreporter.line(
            f"{text}{' on the stand-in' * is_stand_in}: "
            f"{tally['passed']} passed{aside}, {tally['skipped']} skipped, "
            f"{tally['failed'] + tally['error']} failed"
        )

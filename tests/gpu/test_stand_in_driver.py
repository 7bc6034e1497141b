"""The stand-in orders work only as the driver's manual promises, and refuses what that forbids."""

import ctypes
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import cuda_stand_in
from tests.support.bare_cuda import DriverError, parameters, ptx_of, words
from tests.support.tools import needs_cuda_stand_in

pytestmark = [needs_cuda_stand_in, pytest.mark.gate]

NON_BLOCKING, GLOBAL_MODE, THREAD_MODE, RELAXED_MODE = 1, 0, 1, 2


class Digits:
    """A number on the device, to which each launch appends a digit, and so shows its turn."""

    def __init__(self, driver):
        self.driver, self.address = driver, driver.upload(np.zeros(1, np.int64))
        self.function = driver.load(ptx_of("KERNEL(i64 *n, int digit) { *n = *n * 10 + digit; }"))

    def append(self, digit, stream=0):
        self.driver.launch(self.function, self.address, digit, threads=1, stream=stream)

    def node(self, digit):
        """A CUDA_KERNEL_NODE_PARAMS."""
        ones, pointers = 1 << 32 | 1, parameters(self.address, digit)
        described = words(self.function, ones, ones, ones, 0, ctypes.addressof(pointers), 0, 0, 0)
        described.pointers = pointers
        return described

    def peek(self):
        place = self.driver.hooks.library.standInMemory(self.address, 8)
        return ctypes.c_int64.from_address(place).value

    def finished(self):
        self.driver.cuCtxSynchronize()
        return self.peek()


@pytest.fixture
def cu(stand_in_driver):
    return stand_in_driver


@pytest.fixture
def digits(cu):
    return Digits(cu)


def new_stream(cu, flags=NON_BLOCKING):
    return cu.make("cuStreamCreate", flags)


def order(cu, first, second):
    event = cu.make("cuEventCreate", 0)
    cu.cuEventRecord(event, first)
    cu.cuStreamWaitEvent(second, event, 0)
    cu.cuEventDestroy_v2(event)


def end_capture(cu, stream):
    graph = words(0)
    cu.cuStreamEndCapture(stream, graph)
    return graph[0]


def captured(cu, stream, digits, *appended):
    cu.cuStreamBeginCapture_v2(stream, GLOBAL_MODE)
    for digit in appended:
        digits.append(digit, stream)
    return end_capture(cu, stream)


def instantiated(cu, graph):
    return cu.make("cuGraphInstantiateWithFlags", graph, 0)


@pytest.mark.parametrize(("waits", "expected"), [(True, 12), (False, 2)])
def test_a_stream_waits_for_another_only_through_an_event(cu, digits, waits, expected):
    first, second = new_stream(cu), new_stream(cu)
    digits.append(1, first)
    if waits:
        order(cu, first, second)
    digits.append(2, second)
    digits.append(3, first)
    assert digits.peek() == 0
    cu.cuStreamSynchronize(second)
    assert digits.peek() == expected


@pytest.mark.parametrize(("flags", "expected"), [(0, 123), (NON_BLOCKING, 13)])
def test_the_legacy_stream_takes_turns_with_blocking_streams(cu, digits, flags, expected):
    for digit, stream in enumerate([0, new_stream(cu, flags), 0], 1):
        digits.append(digit, stream)
    assert cu.download(digits.address, np.zeros(1, np.int64)) == expected


def test_polling_says_not_ready_and_then_ends(cu, digits):
    digits.append(1)
    with pytest.raises(DriverError, match="NOT_READY"):
        cu.cuStreamQuery(0)
    assert digits.peek() == 0
    cu.cuStreamQuery(0)
    assert digits.peek() == 1


@pytest.mark.parametrize(("is_pinned", "expected"), [(False, 1), (True, 2)])
def test_a_copy_reads_pinned_memory_late_and_writes_the_host_late(cu, digits, is_pinned, expected):
    stream, source, result = new_stream(cu), np.int64([1]), np.int64([0])
    if is_pinned:
        cu.cuMemHostRegister_v2(source, 8, 0)
    cu.cuMemcpyHtoDAsync_v2(digits.address, source, 8, stream)
    cu.cuMemcpyDtoHAsync_v2(result, digits.address, 8, stream)
    source[0] = 2
    assert result == 0
    cu.cuStreamSynchronize(stream)
    assert result == expected


def test_a_plain_upload_may_not_have_arrived_for_another_stream(cu, digits):
    stream = new_stream(cu)
    cu.cuMemcpyHtoD_v2(digits.address, np.int64([7]), 8)
    digits.append(1, stream)
    cu.cuStreamSynchronize(stream)
    assert (digits.peek(), digits.finished()) == (1, 7)


def test_copies_and_frees_are_checked(cu, digits):
    host = np.zeros(2, np.int64)
    for name, *arguments in [
        ("cuMemcpyDtoH_v2", host, digits.address, 9),
        ("cuMemcpyHtoD_v2", host, digits.address, 8),
        ("cuMemsetD32_v2", digits.address + 2, 0, 1),
        ("cuMemFree_v2", digits.address + 4),
        ("cuPointerGetAttribute", words(0), 2, host),
    ]:
        with pytest.raises(DriverError, match="INVALID_VALUE"):
            getattr(cu, name)(*arguments)
    assert cu.make("cuPointerGetAttribute", 2, digits.address + 7) == 2


def test_a_graph_runs_what_was_captured_and_can_be_updated(cu, digits):
    stream, kinds = new_stream(cu), ("graph launches", "kernel launches", "kernels run")
    before = [cu.hooks.count(kind) for kind in kinds]
    graph, node, info = captured(cu, stream, digits, 1, 2), words(0), words(0, 0, 0)
    executable = instantiated(cu, graph)
    assert digits.finished() == 0
    cu.cuGraphLaunch(executable, stream)
    cu.cuGraphGetNodes(graph, node, words(1))
    cu.cuGraphExecKernelNodeSetParams_v2(executable, node[0], digits.node(3))
    cu.cuGraphLaunch(executable, stream)
    cu.cuGraphExecUpdate_v2(executable, captured(cu, stream, digits, 4, 5), info)
    with pytest.raises(DriverError, match="UPDATE_FAILURE"):
        cu.cuGraphExecUpdate_v2(executable, captured(cu, stream, digits, 6), info)
    cu.cuGraphDestroy(graph)
    cu.cuGraphLaunch(executable, stream)
    cu.cuGraphExecDestroy(executable)
    assert digits.finished() == 123245
    assert [cu.hooks.count(x) - n for x, n in zip(kinds, before, strict=True)] == [3, 5, 6]
    with pytest.raises(DriverError, match="INVALID_HANDLE"):
        cu.cuGraphLaunch(executable, stream)


@pytest.mark.parametrize(("edges", "expected"), [(1, 12), (0, 21)])
def test_a_missing_edge_changes_the_answer(cu, digits, edges, expected):
    graph = cu.make("cuGraphCreate", 0)
    first = cu.make("cuGraphAddKernelNode_v2", graph, 0, 0, digits.node(1))
    cu.make("cuGraphAddKernelNode_v2", graph, words(first), edges, digits.node(2))
    cu.cuGraphLaunch(instantiated(cu, graph), 0)
    assert digits.finished() == expected


@pytest.mark.parametrize("joins", [True, False])
def test_a_capture_that_forks_must_join(cu, digits, joins):
    origin, side = new_stream(cu), new_stream(cu)
    cu.cuStreamBeginCapture_v2(origin, GLOBAL_MODE)
    digits.append(1, origin)
    order(cu, origin, side)
    digits.append(2, side)
    if not joins:
        with pytest.raises(DriverError, match="UNJOINED"):
            end_capture(cu, origin)
        return
    order(cu, side, origin)
    digits.append(3, origin)
    cu.cuGraphLaunch(instantiated(cu, end_capture(cu, origin)), side)
    assert digits.finished() == 123


FORBIDDEN = {
    "allocating": (lambda cu, *_: cu.make("cuMemAlloc_v2", 8), "UNSUPPORTED"),
    "freeing": (lambda cu, _, digits: cu.cuMemFree_v2(digits.address), "UNSUPPORTED"),
    "waiting": (lambda cu, stream, _: cu.cuStreamSynchronize(stream), "UNSUPPORTED"),
    "polling": (lambda cu, stream, _: cu.cuStreamQuery(stream), "UNSUPPORTED"),
    "waiting for all": (lambda cu, *_: cu.cuCtxSynchronize(), "UNSUPPORTED"),
    "the legacy stream": (lambda _, __, digits: digits.append(1), "IMPLICIT"),
    "an outside event": (lambda cu, stream, _: order(cu, new_stream(cu), stream), "ISOLATION"),
}


@pytest.mark.parametrize("name", FORBIDDEN)
def test_a_forbidden_call_breaks_a_capture(cu, digits, name):
    stream, (call, error) = new_stream(cu, 0), FORBIDDEN[name]
    cu.cuStreamBeginCapture_v2(stream, GLOBAL_MODE)
    with pytest.raises(DriverError, match=f"STREAM_CAPTURE_{error}"):
        call(cu, stream, digits)
    with pytest.raises(DriverError, match="INVALIDATED"):
        end_capture(cu, stream)


def test_the_mode_of_a_capture_says_who_may_allocate(cu):
    stream, context = new_stream(cu), cu.make("cuCtxGetCurrent")
    with ThreadPoolExecutor(1) as other:
        other.submit(cu.cuCtxSetCurrent, context).result()
        cu.cuStreamBeginCapture_v2(stream, RELAXED_MODE)
        cu.make("cuMemAlloc_v2", 8)
        end_capture(cu, stream)
        cu.cuStreamBeginCapture_v2(stream, THREAD_MODE)
        other.submit(cu.make, "cuMemAlloc_v2", 8).result()
        end_capture(cu, stream)
        cu.cuStreamBeginCapture_v2(stream, GLOBAL_MODE)
        assert "UNSUPPORTED" in str(other.submit(cu.make, "cuMemAlloc_v2", 8).exception())
    with pytest.raises(DriverError, match="INVALIDATED"):
        end_capture(cu, stream)


def test_a_graph_that_outlives_its_memory_fails(cu, digits):
    executable = instantiated(cu, captured(cu, new_stream(cu), digits, 1))
    cu.cuMemFree_v2(digits.address)
    cu.cuGraphLaunch(executable, 0)
    with pytest.raises(DriverError, match=r"ILLEGAL_ADDRESS.*not allocated"):
        cu.cuCtxSynchronize()


def test_a_library_can_queue_a_function_and_have_it_captured(cu, digits):
    seen, stream = [], new_stream(cu)
    function = ctypes.CFUNCTYPE(None, ctypes.c_size_t)(lambda x: seen.append((x, digits.peek())))
    cu.cuStreamBeginCapture_v2(stream, GLOBAL_MODE)
    digits.append(1, stream)
    cu.standInEnqueue(stream, function, 77)
    executable = instantiated(cu, end_capture(cu, stream))
    for _ in range(2):
        cu.cuGraphLaunch(executable, stream)
    assert not seen and digits.finished() == 11 and seen == [(77, 1), (77, 11)]
    assert cu.hooks.library.standInMemory(digits.address, 9) is None
    with pytest.raises(DriverError, match=r"ILLEGAL_ADDRESS.*9 bytes at offset 0"):
        cu.cuCtxSynchronize()


def test_work_keeps_to_its_context(cu, digits):
    other = cu.make("cuCtxCreate_v4", 0, 0, 0)
    with pytest.raises(DriverError, match=r"INVALID_HANDLE.*another context"):
        digits.append(1)
    foreign = Digits(cu)
    foreign.address = digits.address
    foreign.append(1)
    with pytest.raises(DriverError, match=r"ILLEGAL_ADDRESS.*another context"):
        cu.cuCtxSynchronize()
    cu.cuCtxDestroy_v2(other)
    with ThreadPoolExecutor(1) as thread:
        assert "INVALID_CONTEXT" in str(thread.submit(digits.append, 1).exception())


def test_the_host_cannot_read_device_memory(pytestconfig):
    code = """if True:
        import ctypes, resource
        from tests.support.bare_cuda import BareDriver
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        cu = BareDriver(ctypes.CDLL(LIBRARY))
        cu.cuInit(0), cu.make("cuCtxCreate_v4", 0, 0, 0)
        address = cu.make("cuMemAlloc_v2", 8)
        print("allocated", flush=True)
        ctypes.string_at(address, 1)"""
    library = str(cuda_stand_in.library_folder() / cuda_stand_in.DRIVER)
    command = [sys.executable, "-c", code.replace("LIBRARY", repr(library))]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("allocated\n", -signal.SIGSEGV)


def test_the_environment_chooses_the_gpu_or_hides_it():
    probe = "-m", "tensorkiln.targets.gpu.cuda_probe"
    assert cuda_stand_in.run_on_stand_in(*probe, env={"CUDA_STAND_IN_ARCH": "sm_86"}) == "sm_86\n"
    with pytest.raises(AssertionError, match="finds no GPU"):
        cuda_stand_in.run_on_stand_in(*probe, env={"CUDA_VISIBLE_DEVICES": ""})

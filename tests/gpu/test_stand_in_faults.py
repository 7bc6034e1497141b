"""Each fault that the stand-in must find is planted in a kernel that is otherwise right."""

import re

import numpy as np
import pytest

from tests.support.bare_cuda import DriverError, ptx_of
from tests.support.tools import needs_cuda_stand_in

pytestmark = [needs_cuda_stand_in, pytest.mark.gate]

FRAME = """
#define COPY(to, from) asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" \\
    :: "r"(SHARED_ADDRESS(to)), "l"(from) : "memory")
#define COMMIT asm volatile("cp.async.commit_group;" ::: "memory")
#define WAIT(n) asm volatile("cp.async.wait_group %0;" :: "n"(n) : "memory")
#define MATRIX(at) asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" \\
    : "=r"(out[T]) : "r"(SHARED_ADDRESS(at)) : "memory")
#define SYNC __syncthreads()
KERNEL(int *out, const int *in, int bad) {
  __shared__ __align__(16) int tile[64], next[64];
  extern __shared__ int dynamic[];
  BODY
}"""
SHARED_RACE, GLOBAL_RACE = "a race in shared memory: this", "a race in global memory: this"
ABSENT = "not all of its threads reach this instruction: thread"

# Each is right when `bad` is 0, on 64 threads.
PLANTED = {
    "read after write": (
        "tile[T] = in[T]; if (!bad) SYNC; out[T] = tile[T % 32];",
        rf"thread 32, .*{SHARED_RACE} read follows the write of block 0, thread 0 at PTX line \d+",
    ),
    "write after read": (
        "tile[T] = T; SYNC; out[T] = tile[63 - T % 32]; if (!bad) SYNC; tile[T] = in[T]; SYNC;"
        "out[T] += tile[0];",
        f"{SHARED_RACE} write follows the read",
    ),
    "write after the reads of a warp": (
        "tile[T] = T; SYNC; if (T < 32) { out[T] = tile[0]; if (!bad) __syncwarp();"
        "if (T == 0) tile[0] = in[1]; } SYNC; out[T] += tile[0];",
        f"thread 0, .*{SHARED_RACE} write follows the read of block 0, thread 1 ",
    ),
    "write after write": (
        "tile[bad ? T / 2 : T] = in[T]; SYNC; out[T] = tile[0];",
        f"thread 1, .*{SHARED_RACE} write follows the write",
    ),
    "bytes of one word": (
        "((u8 *)tile)[T] = in[T]; if (!bad) SYNC; out[T] = tile[T / 4];",
        f"{SHARED_RACE} read follows the write",
    ),
    "lanes of a warp": (
        "tile[T] = in[T]; if (!bad) __syncwarp(); out[T] = tile[T ^ 1];",
        f"thread 0, .*{SHARED_RACE} read follows the write of block 0, thread 1 ",
    ),
    "a warp's barrier for another warp": (
        "tile[T] = in[T]; __syncwarp(); out[T] = tile[bad ? T % 32 : T ^ 1];",
        f"thread 32, .*{SHARED_RACE}",
    ),
    "half a warp's barrier": (
        "tile[T] = in[T]; __syncwarp(0xffff << (T & 16)); out[T] = tile[T ^ (bad ? 16 : 8)];",
        SHARED_RACE,
    ),
    "a shuffle for a barrier": (
        "tile[T] = in[T]; int x = __shfl_xor_sync(~0u, T, 1); if (!bad) __syncwarp();"
        "out[T] = tile[x];",
        SHARED_RACE,
    ),
    "ldmatrix of a lane's own row": (
        "if (T < 8) ((int4 *)tile)[T] = ((int4 *)in)[T]; if (!bad) SYNC;"
        "if (T < 32) MATRIX(tile + T % 8 * 4);",
        rf"\(ldmatrix.*{SHARED_RACE}",
    ),
    "global, in a block": (
        "out[T] = in[T]; if (!bad) SYNC; out[64 + T] = out[T ^ 1];",
        f"{GLOBAL_RACE} read follows the write",
    ),
    "an atomic and a read": (
        "atomicAdd(out, 1); if (!bad) SYNC; out[1 + T] = ((volatile int *)out)[0];",
        f"{GLOBAL_RACE} read follows the atomic",
    ),
    "a read-only load of what was written": (
        "out[T] = 1; SYNC; out[64 + T] = __ldg(bad ? out + T : in + T);",
        f"{GLOBAL_RACE} read-only load follows the write .* may not see it",
    ),
    "cp.async with no wait": (
        "COPY(tile + T, in + T); COMMIT; if (!bad) WAIT(0); SYNC; out[T] = tile[T];",
        "read follows the cp.async .* has not been waited for",
    ),
    "cp.async with no commit": (
        "COPY(tile + T, in + T); if (!bad) COMMIT; WAIT(0); out[T] = tile[T];",
        "has not been waited for",
    ),
    "cp.async of the later group": (
        "COPY(tile + T, in + T); COMMIT; COPY(next + T, in + T); COMMIT; WAIT(1); SYNC;"
        "out[T] = (bad ? next : tile)[T ^ 1];",
        "has not been waited for",
    ),
    "cp.async with the barrier before the wait": (
        "COPY(tile + T, in + T); COMMIT; SYNC; WAIT(0); if (!bad) SYNC; out[T] = tile[T ^ 1];",
        "read follows the wait for cp.async .* no barrier",
    ),
    "cp.async over what is being read": (
        "tile[T] = T; SYNC; out[T] = tile[T ^ 1]; if (!bad) SYNC; COPY(tile + T, in + T);",
        f"{SHARED_RACE} cp.async follows the read",
    ),
    "past a global array": (
        "out[T] = in[64 + T + bad];",
        "ILLEGAL_ADDRESS.*thread 63, .*global.*4 bytes at offset 512 of an allocation of 512",
    ),
    "before a global array": ("out[(int)T - bad] = 1;", "ILLEGAL_ADDRESS.*at offset -4 "),
    "from one shared array into the next": (
        "next[T] = T; tile[T + bad] = in[T]; SYNC; out[T] = tile[0] + next[T];",
        "ILLEGAL_ADDRESS.*shared memory: 4 bytes at offset 256 of .*tile, which has 256",
    ),
    "past an array, in a load that NVRTC widens": (
        "__shared__ __align__(16) int few[3]; if (T < 3) few[T] = in[T]; SYNC;"
        "if (bad) out[T] = ((volatile int *)few)[3]; else out[T] = few[0] * few[1] + few[2];",
        "4 bytes at offset 12 of .*few, which has 12",
    ),
    "past dynamic shared memory": (
        "dynamic[T + bad] = in[T]; SYNC; out[T] = dynamic[1];",
        "offset 256 of dynamic, which has 256",
    ),
    "past a local array": (
        "int own[8]; for (int j = 0; j < 8; ++j) own[j] = in[j]; out[T] = own[T % 8 + bad];",
        "ILLEGAL_ADDRESS.*thread 7, .*out of range in local memory",
    ),
    "misaligned global": (
        "((int2 *)out)[T] = *(const int2 *)(in + bad);",
        "MISALIGNED_ADDRESS.*misaligned in global memory: 8 bytes",
    ),
    "misaligned shared": (
        "tile[T] = in[T]; SYNC; if (T < 32) MATRIX(tile + T % 8 * 4 + 2 * bad);",
        "MISALIGNED_ADDRESS.*misaligned in shared memory: 16 bytes",
    ),
    "misaligned local": (
        "int own[8]; for (int j = 0; j < 8; ++j) own[j] = in[j];"
        "out[T] = *(volatile int *)((char *)own + T % 4 * 4 + bad);",
        "MISALIGNED_ADDRESS.*misaligned in local memory",
    ),
    "a barrier that a lane skips": (
        "if (T != 5 || !bad) SYNC; out[T] = 1;",
        f"{ABSENT} 5 has exited",
    ),
    "a barrier that a warp skips": (
        "if (T < 32 || !bad) SYNC; out[T] = 1;",
        f"{ABSENT} 32 has exited",
    ),
    "two different barriers": (
        'if (T < 32 || !bad) { out[T] = 1; SYNC; } else asm volatile("barrier.sync 0;");',
        f"{ABSENT} 32 waits at PTX line",
    ),
    "a shuffle that a lane skips": (
        "if (T != 9 || !bad) out[T] = __shfl_down_sync(~0u, T, 1);",
        rf"\(shfl.sync.*{ABSENT} 9 ",
    ),
    "a lane outside its own mask": ("__syncwarp(~bad); out[T] = 1;", "own lane is not in the mask"),
    "ldmatrix that a lane skips": (
        "tile[T] = in[T]; SYNC; if (T != 20 || !bad) MATRIX(tile + T % 8 * 4);",
        rf"\(ldmatrix.*{ABSENT} 20 ",
    ),
}


def run(driver, body, bad, **sizes):
    source, array = FRAME.replace("BODY", body), np.arange(128, dtype=np.int32)
    return driver.run(source, array, array, bad, **{"threads": 64, "shared": 256, **sizes})


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_fails_the_launch(stand_in_driver, name):
    body, pattern = PLANTED[name]
    run(stand_in_driver, body, 0)
    with pytest.raises(DriverError, match=pattern) as caught:
        run(stand_in_driver, body, 1)
    where = re.search(r"kernel, block 0, thread \d+, PTX line (\d+) \((.*?)\)", str(caught.value))
    lines = ptx_of(FRAME.replace("BODY", body)).splitlines()
    assert where[2] in lines[int(where[1]) - 1]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("out[bad ? T : B * 32 + T] = 1;", "write follows the write of block 0"),
        (
            "out[B * 32 + T] = out[bad && B == 2 ? 32 + T : 96];",
            "read follows the write of block 1",
        ),
        ("out[B * 32 + T] = out[bad ? 64 + T : 96] + 1;", "write follows the read of block 0"),
        ("if (bad && !B && !T) *out = 0; SYNC; atomicAdd(out, 1);", "follows the .* of block 0"),
    ],
)
def test_blocks_race_whatever_barriers_they_have(stand_in_driver, body, words):
    body = f"SYNC; int B = blockIdx.x; {body} SYNC;"
    run(stand_in_driver, body, 0, blocks=3, threads=32)
    with pytest.raises(DriverError, match=f"{words}.*nothing orders blocks"):
        run(stand_in_driver, body, 1, blocks=3, threads=32)


def test_shared_memory_holds_nan_until_each_block_writes_it(stand_in_driver):
    body = "if (!blockIdx.x) tile[T] = in[T]; SYNC; out[blockIdx.x * 64 + T] = tile[T ^ bad];"
    first, second = run(stand_in_driver, body, 0, blocks=2).reshape(2, 64)
    assert first.tolist() == list(range(64)) and np.isnan(second.view(np.float32)).all()


def test_a_launch_keeps_to_the_limits(stand_in_driver):
    driver, maximum_dynamic_bytes = stand_in_driver, 8
    source = """extern "C" __global__ void __launch_bounds__(128) kernel(int *out) {
        __shared__ int fixed[256]; fixed[T] = T; __syncthreads(); out[T] = fixed[T ^ 1]; }"""
    function, out = driver.load(ptx_of(source)), driver.upload(np.zeros(128, np.int32))
    driver.launch(function, out, threads=128, shared=47 << 10)
    for sizes, words in [
        ({"threads": 129}, "takes 1 to 128 threads"),
        ({"blocks": 0}, "cannot have 0 x 1 x 1 blocks"),
        ({"blocks": 1 << 31}, "cannot have"),
        ({"shared": (47 << 10) + 1}, "until cuFuncSetAttribute"),
    ]:
        with pytest.raises(DriverError, match=f"INVALID_VALUE.*{words}"):
            driver.launch(function, out, **sizes)
    with pytest.raises(DriverError, match=r"INVALID_VALUE.*has room for"):
        driver.cuFuncSetAttribute(function, maximum_dynamic_bytes, (226 << 10) + 1)
    driver.cuFuncSetAttribute(function, maximum_dynamic_bytes, 226 << 10)
    driver.launch(function, out, shared=226 << 10)
    driver.cuCtxSynchronize()


@pytest.mark.parametrize("unknown", ["frobnicate.u32", "mov.frobnicated.u32"])
def test_an_unknown_instruction_is_named(stand_in_driver, unknown):
    ptx = ptx_of("KERNEL(int *out) { out[T] = T; }").replace("mov.u32", unknown)
    with pytest.raises(DriverError, match=rf"INVALID_PTX.*line \d+.*instruction {unknown}"):
        stand_in_driver.load(ptx)

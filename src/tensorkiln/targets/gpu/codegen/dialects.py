"""Holds all that differs between OpenCL C and CUDA C, mostly as macros, so one printer serves."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    prelude: str
    """It is guarded, so that the sources of many kernels can be joined."""
    pointer_bytes: int
    """What a pointer takes of a kernel's parameters."""
    may_lack_float64: bool = False


_COMMON = """\
typedef signed char i8; typedef short i16; typedef int i32;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32;
#define TK_FAIL(check, a, b, c, d) \\
  if (TK_CLAIM((TK_GLOBAL i32 *)status, (i32)(check)) == 0) \\
    { status[1] = a; status[2] = b; status[3] = c; status[4] = d; }
"""

# OpenCL has no arithmetic on buffers, so a pointer is a buffer and an offset.
_OPENCL = """\
#pragma OPENCL FP_CONTRACT OFF
typedef long i64; typedef ulong u64;
#define TK_KERNEL(x, y) __kernel __attribute__((reqd_work_group_size(x, y, 1))) void
#define TK_GLOBAL __global
#define TK_SHARED __local __attribute__((aligned(16)))
#define TK_PARAMETER(name) __global char *name##_buffer, long name##_offset
#define TK_ADDRESS(name) (name##_buffer + name##_offset)
#define TK_RESTRICT restrict
#define TK_BLOCK get_group_id(0)
#define TK_THREAD_X get_local_id(0)
#define TK_THREAD_Y get_local_id(1)
#define TK_BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define TK_CLAIM(word, value) atomic_cmpxchg(word, 0, value)
#define TK_LOAD4(at) vload4(0, at)
#define TK_STORE4(at, a, b, c, d) vstore4((float4)(a, b, c, d), 0, at)
#define TK_AS_FLOAT(bits) as_float((uint)(bits))
#define TK_AS_DOUBLE(bits) as_double((ulong)(bits))
#define TK_FLOAT_BITS(x) as_uint(x)
#define TK_DOUBLE_BITS(x) as_ulong(x)
"""

# Asking for one block on a processor stops the assembler from spilling to fit more.
_CUDA = """\
typedef long long i64; typedef unsigned long long u64;
#define TK_KERNEL(x, y) extern "C" __global__ void __launch_bounds__((x) * (y), 1)
#define TK_GLOBAL
#define TK_SHARED __shared__ __align__(16)
#define TK_PARAMETER(name) char *name##_buffer
#define TK_ADDRESS(name) name##_buffer
#define TK_RESTRICT __restrict__
#define TK_BLOCK blockIdx.x
#define TK_THREAD_X threadIdx.x
#define TK_THREAD_Y threadIdx.y
#define TK_BARRIER() __syncthreads()
#define TK_CLAIM(word, value) atomicCAS(word, 0, value)
#define TK_LOAD4(at) (*(const float4 *)(at))
#define TK_STORE4(at, a, b, c, d) *(float4 *)(at) = make_float4(a, b, c, d)
#define TK_AS_FLOAT(bits) __uint_as_float((u32)(bits))
#define TK_AS_DOUBLE(bits) __longlong_as_double((i64)(bits))
#define TK_FLOAT_BITS(x) __float_as_uint(x)
#define TK_DOUBLE_BITS(x) __double_as_longlong(x)
"""


def _guarded(text: str) -> str:
    return f"#ifndef TK_KERNEL\n{text}{_COMMON}#endif\n"


DIALECTS = {
    "opencl": Dialect(_guarded(_OPENCL), 16, may_lack_float64=True),
    "cuda": Dialect(_guarded(_CUDA), 8),
}

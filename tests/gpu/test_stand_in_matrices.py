"""The stand-in's mma and ldmatrix, from the PTX manual, against the layouts in CuTe's headers."""

import subprocess

import ml_dtypes
import numpy as np
import pytest

from tests.support.cuda_stand_in import SOURCES, cuda_headers
from tests.support.models import random
from tests.support.tools import CUTLASS, needs_cuda_stand_in, needs_cutlass

pytestmark = [needs_cuda_stand_in, needs_cutlass, pytest.mark.gate]

TYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "s8": np.int8,
    "u8": np.uint8,
}
MULTIPLY = """
KERNEL(uint4 *c, const uint4 *a, const uint2 *b) {
  uint4 sums = c[T];
  asm volatile("mma.sync.aligned.OPERATION {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(sums.x), "+r"(sums.y), "+r"(sums.z), "+r"(sums.w)
      : "r"(a[T].x), "r"(a[T].y), "r"(a[T].z), "r"(a[T].w), "r"(b[T].x), "r"(b[T].y));
  c[T] = sums;
}"""
LOAD = """
KERNEL(uint4 *out, const uint4 *rows, const int *chosen) {
  __shared__ uint4 tile[32];
  tile[T] = rows[T];
  __syncthreads();
  uint4 got = {};
  asm volatile("ldmatrix.sync.aligned.m8n8.FORM.shared.b16 {REGISTERS}, [%4];"
      : "+r"(got.x), "+r"(got.y), "+r"(got.z), "+r"(got.w)
      : "r"(SHARED_ADDRESS(&tile[chosen[T]])) : "memory");
  out[T] = got;
}"""


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """By operation and part: the place of each value of each thread."""
    program = tmp_path_factory.mktemp("cute") / "layouts"
    folders = [f"-I{folder}" for folder in (CUTLASS, CUTLASS / "cccl", cuda_headers())]
    source = SOURCES / "checks/cute_layouts.cpp"
    subprocess.run(["g++", "-std=c++17", "-w", *folders, source, "-o", program], check=True)
    lines = map(str.split, subprocess.check_output([program], text=True).splitlines())
    return {(name, part): np.array(rest, int).reshape(32, -1) for name, part, *rest in lines}


def operand(rows, depth, name):
    """Its products and their sums are exact, so that no order of adding matters."""
    values = random(rows, depth, dtype=np.uint8 if name == "u8" else np.int8)
    return values.astype(TYPES[name])


def check_multiply(driver, layouts, types):
    left, right = types.split(".")
    depth = 32 // np.dtype(TYPES[left]).itemsize
    summed, sum_type = ("s32", np.int32) if depth == 32 else ("f32", np.float32)
    a, b = operand(16, depth, left), operand(8, depth, right)
    c = random(16, 8, dtype=np.int16).astype(sum_type)
    expected = a.astype(sum_type) @ b.astype(sum_type).T + c
    if left == "tf32":
        a, b = ((x.view(np.uint32) | 0x1FFF).view(np.float32) for x in (a, b))

    def fragments(matrix, part):
        return matrix.ravel(order="F")[layouts[types, part]]

    source = MULTIPLY.replace("OPERATION", f"m16n8k{depth}.row.col.{summed}.{types}.{summed}")
    result = driver.run(source, fragments(c, "C"), fragments(a, "A"), fragments(b, "B"))
    np.testing.assert_array_equal(result, fragments(expected, "C"), types)


def check_load(driver, layouts, form):
    count = int(form[1])
    rows, chosen = random(32, 8, dtype=np.uint16), np.argsort(random(32)).astype(np.int32)
    # CuTe counts bits, and repeats the rows for the threads whose addresses are not used.
    sources, destinations = (layouts[form, x][:, ::16] // 16 for x in ("source", "destination"))
    elements = np.empty(64 * count, np.uint16)
    elements[sources[: 8 * count]] = rows[chosen[: 8 * count]]
    source = LOAD.replace("FORM", form).replace("REGISTERS", "%0,%1,%2,%3"[: 3 * count - 1])
    result = driver.run(source, np.zeros_like(rows), rows, chosen)
    np.testing.assert_array_equal(result[:, : 2 * count], elements[destinations], form)


def test_fragments_lie_where_cute_says(any_driver, layouts):
    """It is one test, since each worker that takes a part would compile CuTe again."""
    multiplies = [name for name, part in layouts if part == "A"]
    loads = [name for name, part in layouts if part == "source"]
    assert (len(multiplies), len(loads)) == (7, 6)
    for types in multiplies:
        check_multiply(any_driver, layouts, types)
    for form in loads:
        check_load(any_driver, layouts, form)

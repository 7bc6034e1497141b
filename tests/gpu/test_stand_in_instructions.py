"""What instructions compute, against NumPy. The operator suites cover the everyday ones."""

import math

import ml_dtypes
import numpy as np
import pytest

from tests.support.models import random
from tests.support.tools import needs_cuda_stand_in

pytestmark = [needs_cuda_stand_in, pytest.mark.gate]

LANES = np.arange(32, dtype=np.int32)
C_TYPES = {"f4": "float", "f8": "double", "i1": "signed char", "u1": "u8", "i2": "short"}
C_TYPES |= {"u2": "u16", "i4": "int", "u4": "u32", "i8": "i64", "u8": "u64"}
CONSTRAINTS = {"f4": "f", "f8": "d", "u2": "h", "i4": "r", "u4": "r", "i8": "l", "u8": "l"}


def code_of(array):
    return array.dtype.str[1:]


def each(driver, statement, like, *operands):
    """Runs a statement that sets `y` from `a`, `b` and `c`, for each element."""
    named = dict(zip("yabc", (like, *operands), strict=False))
    parameters = ", ".join(f"{C_TYPES[code_of(x)]} *{name}s" for name, x in named.items())
    values = "".join(f"auto &{name} = {name}s[blockIdx.x * 32 + T];" for name in named)
    source = f"KERNEL({parameters}) {{ {values} {statement}; }}"
    return driver.run(source, np.zeros_like(like), *operands, blocks=like.size // 32)


def instruction(driver, opcode, like, *operands):
    places = ", ".join(f"%{j}" for j in range(1 + len(operands)))
    inputs = ", ".join(
        f'"{CONSTRAINTS[code_of(x)]}"({n})' for n, x in zip("abc", operands, strict=False)
    )
    statement = f'asm("{opcode} {places};" : "={CONSTRAINTS[code_of(like)]}"(y) : {inputs})'
    return each(driver, statement, like, *operands)


def awkward_floats():
    """Ties of every narrow type, the ends of their ranges, and values of all sizes."""
    bits = random(4064, dtype=np.uint32)
    bits[::2] &= ~np.uint32(0) << (12 + np.arange(2032, dtype=np.uint32) % 4)
    ends = [0, np.inf, 65504, 65519.99, 65520, 2**-24, 2**-25, 1.5 * 2**-24, 2**-14, 3.4e38]
    ends += [1e-40, 0.5, 1.5, 2.5, 2**31, 2**63]
    values = np.concatenate([bits.view(np.float32), ends, np.negative(ends)], dtype=np.float32)
    return np.where(np.isnan(values), np.float32(1), values)


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_conversions_of_narrow_floats(any_driver, name, dtype):
    x = awkward_floats()
    with np.errstate(over="ignore"):
        narrow = x.astype(dtype).view(np.uint16)
    assert (instruction(any_driver, f"cvt.rn.{name}.f32", narrow, x) == narrow).all()
    pairs = narrow.astype(np.uint32) << 16 | narrow[::-1]
    assert (instruction(any_driver, f"cvt.rn.{name}x2.f32", pairs, x, x[::-1]) == pairs).all()
    every = np.arange(1 << 16, dtype=np.uint16)
    wide = every.view(dtype).astype(np.float32)
    np.testing.assert_array_equal(instruction(any_driver, f"cvt.f32.{name}", wide, every), wide)


@pytest.mark.parametrize(("left", "right"), ["uu", "su", "us", "ss"])
def test_dot_products_of_packed_integers(any_driver, left, right):
    a, b, c = (random(64, dtype=np.uint32, seed=seed) for seed in range(3))

    def parts(x, sign, size):
        return x.view(f"{sign.replace('s', 'i')}{size}").reshape(len(x), -1).astype(np.int64)

    halves, quarters = parts(a, left, 2), parts(b, right, 1)
    for opcode, products in {
        "dp4a": parts(a, left, 1) * quarters,
        "dp2a.lo": halves * quarters[:, :2],
        "dp2a.hi": halves * quarters[:, 2:],
    }.items():
        expected = (products.sum(axis=1) + c).astype(np.uint32)
        found = instruction(any_driver, f"{opcode}.{left}32.{right}32", expected, a, b, c)
        np.testing.assert_array_equal(found, expected)


def test_tf32_rounds_ties_away_from_zero(any_driver):
    x = awkward_floats()
    expected = (x.view(np.uint32) + 0x1000) & ~np.uint32(0x1FFF)
    assert (instruction(any_driver, "cvt.rna.tf32.f32", expected, x) == expected).all()


@pytest.mark.parametrize(
    ("mode", "rounded"), [("rni", np.rint), ("rzi", np.trunc), ("rmi", np.floor), ("rpi", np.ceil)]
)
def test_floats_become_integers_that_saturate(any_driver, mode, rounded):
    x = awkward_floats()
    expected = rounded(x.astype(np.float64)).clip(-(2**31), 2**31 - 1).astype(np.int32)
    x[0], expected[0] = np.nan, 0
    assert (instruction(any_driver, f"cvt.{mode}.s32.f32", expected, x) == expected).all()


def test_directed_rounding_brackets_the_exact_product(any_driver):
    a, b = random(256), random(256, seed=1)
    down, up, inward = (
        instruction(any_driver, f"mul.{x}.f32", a, a, b) for x in ("rm", "rp", "rz")
    )
    exact = a.astype(np.float64) * b
    assert (down < exact).all() and (exact < up).all() and (np.nextafter(down, up) == up).all()
    assert (inward == np.where(exact > 0, down, up)).all()


def test_ex2_flushes_what_would_be_subnormal(any_driver):
    x = np.float32([-np.inf, -149, -127, -125, *np.linspace(-20, 20, 28)])
    expected = np.where(x < -126, 0, np.exp2(x))
    np.testing.assert_allclose(instruction(any_driver, "ex2.approx.ftz.f32", x, x), expected, 3e-7)


def test_prmt_picks_bytes_and_their_signs(any_driver):
    pairs, selectors = random(256, 2, dtype=np.uint32), random(256, dtype=np.uint32)
    nibbles = selectors[:, None] >> np.uint32([0, 4, 8, 12]) & 15
    picked = np.take_along_axis(pairs.view(np.int8), nibbles & 7, 1)
    expected = np.where(nibbles & 8, picked >> 7, picked).view(np.uint32).ravel()
    assert (instruction(any_driver, "prmt.b32", expected, *pairs.T, selectors) == expected).all()


def test_mov_packs_and_unpacks(any_driver):
    x = random(32, dtype=np.uint64)
    statement = """asm("{ .reg .b16 p, q; .reg .b32 low, high; mov.b64 {low, high}, %1;"
        "mov.b32 {p, q}, low; mov.b32 low, {q, p}; mov.b64 %0, {high, low}; }"
        : "=l"(y) : "l"(a))"""
    expected = x.view(np.uint16).reshape(-1, 4)[:, [2, 3, 1, 0]]
    assert each(any_driver, statement, x, x).tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
def test_integer_arithmetic(any_driver, dtype):
    bits = 8 * np.dtype(dtype).itemsize
    a, counts = random(64, dtype=dtype), (np.arange(64) % bits).astype(dtype)
    b = random(64, dtype=dtype, seed=1) >> counts | 1
    exact_a, exact_b = a.astype(object), b.astype(object)
    quotients = np.sign(exact_a) * np.sign(exact_b) * (abs(exact_a) // abs(exact_b))
    for expression, expected in {
        "a / b": quotients,
        "a % b": exact_a - quotients * exact_b,
        "a / 7": np.sign(exact_a) * (abs(exact_a) // 7),
        "a * b + c": exact_a * exact_b + counts.astype(object),
        "(a >> c) ^ (b << c)": a >> counts ^ b << counts,
        "a < b ? a : ~b": np.where(a < b, a, ~b),
        "(signed char)(a >> 3)": (a >> 3).astype(np.int8),
    }.items():
        result = each(any_driver, f"y = {expression}", a, a, b, counts)
        assert [int(x) % 2**bits for x in result] == [int(x) % 2**bits for x in expected], (
            expression
        )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 4e-15)])
def test_the_functions_of_libdevice(any_driver, dtype, tolerance):
    """Large angles take its slow path, with calls, a table, local memory and carries."""
    small = random(64, dtype=dtype) * 3
    large = (small * np.logspace(0, 30, 64)).astype(dtype)
    for name, operands in {
        **dict.fromkeys(["sin", "cos", "tan", "atan", "asinh", "cbrt"], (large,)),
        **dict.fromkeys(["exp", "expm1", "tanh", "erf", "erfc", "cosh"], (small,)),
        **dict.fromkeys(["log", "log1p", "sqrt"], (abs(large),)),
        "pow": (abs(small), small[::-1]),
        "fmod": (large, small),
    }.items():
        expected = np.vectorize(getattr(math, name))(*operands).astype(dtype)
        call = f"y = {name}({'a, b'[: 3 * len(operands) - 2]})"
        result = each(any_driver, call, expected, *operands)
        np.testing.assert_allclose(result, expected, tolerance, err_msg=name)


@pytest.mark.parametrize("width", [8, 32])
def test_shuffles(any_driver, width):
    place, x = LANES % width, random(32, dtype=np.int32)
    for call, sources in {
        "__shfl_sync(~0u, a, T * 5 + 1": LANES - place + (LANES * 5 + 1) % width,
        "__shfl_up_sync(~0u, a, 3": np.where(place >= 3, LANES - 3, LANES),
        "__shfl_down_sync(~0u, a, 3": np.where(place + 3 < width, LANES + 3, LANES),
        "__shfl_xor_sync(~0u, a, 5": LANES ^ 5,
    }.items():
        assert (each(any_driver, f"y = {call}, {width})", x, x) == x[sources]).all(), call


def test_lanes_that_diverge_meet_again_for_a_shuffle_and_a_vote(any_driver):
    statement = """int steps = 0; for (int n = a; n > 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
        y = __shfl_xor_sync(~0u, steps, 1) + 1000 * __popc(__ballot_sync(~0u, steps > 20))"""

    def steps(n):
        return n > 1 and 1 + steps(3 * n + 1 if n % 2 else n // 2)

    counts = np.array([steps(n) for n in range(32)], np.int32)
    expected = counts[LANES ^ 1] + 1000 * (counts > 20).sum()
    assert (each(any_driver, statement, LANES, LANES) == expected).all()


@pytest.mark.parametrize(
    ("vector", "dtype"),
    [("char4", np.int8), ("uchar2", np.uint8), ("short4", np.int16), ("longlong2", np.int64)],
)
def test_vectors_keep_their_order_and_signs(any_driver, vector, dtype):
    x = random(32, int(vector[-1]), dtype=dtype)
    source = f"""KERNEL(i64 *__restrict__ out, const {vector} *__restrict__ in) {{
        __shared__ {vector} tile[32]; tile[T] = in[T]; __syncwarp(); {vector} v = tile[31 - T];
        out[T] = (i64)v.x - 3ll * v.{"y" if x.shape[1] == 2 else "w"}; }}"""
    wide = x[::-1].astype(np.int64)
    assert (any_driver.run(source, np.zeros(32, np.int64), x) == wide[:, 0] - 3 * wide[:, -1]).all()


@pytest.mark.parametrize(("cache", "size"), [("ca", 4), ("ca", 8), ("cg", 16)])
def test_cp_async_fills_with_zeros_after_its_source(any_driver, cache, size):
    x = random(32, size, dtype=np.uint8) | 1
    source = f"""KERNEL(u8 *out, const u8 *in) {{
        extern __shared__ __align__(16) u8 tile[];
        asm volatile("cp.async.{cache}.shared.global [%0], [%1], {size}, %2; cp.async.wait_all;"
            :: "r"(SHARED_ADDRESS(tile + T * {size})), "l"(in + T * {size}), "r"(T % {size + 1})
            : "memory");
        for (int j = T * {size}; j < (T + 1) * {size}; ++j) out[j] = tile[j]; }}"""
    expected = x * (np.arange(size) < LANES[:, None] % (size + 1))
    assert (any_driver.run(source, x, x, shared=x.nbytes) == expected).all()


def test_atomics_of_many_blocks(any_driver):
    x = random(96, dtype=np.int16).astype(np.int32)
    source = """KERNEL(int *out, const int *in) { int x = in[blockIdx.x * 32 + T];
        atomicAdd(out, x); atomicMin(out + 1, x); atomicXor(out + 2, x);
        if (!atomicCAS(out + 3, 0, 7)) atomicAdd(out + 4, 1); atomicAdd((float *)out + 5, x); }"""
    result = any_driver.run(source, np.zeros(6, np.int32), x, blocks=3)
    assert result[:5].tolist() == [x.sum(), x.min(), np.bitwise_xor.reduce(x), 7, 1]
    assert result.view(np.float32)[5] == x.sum()

"""An OpenCL device with no float64 runs every model, and gets the same answers."""

import numpy as np
import pytest
from onnx import TensorProto

import tensorkiln as tk
from tensorkiln.base.dtypes import DTYPES
from tensorkiln.ir.scalar_ops import LIBM_FUNCTIONS, SCALAR_OPS, convert
from tensorkiln.runtime.devices.driver import driver_for
from tensorkiln.runtime.model import package_of, variant_for
from tests.conformance.cases import case_names, check_case, known_refusals, load_case
from tests.conformance.unmatchable import why_unmatchable
from tests.support.models import Fed, assert_matches, check, ints, random, single_node
from tests.support.tools import needs_opencl

pytestmark = [needs_opencl, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
OPENCL = tk.Target("opencl")


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    """The device has no float64, and its compiler refuses any use of that type."""
    found = driver_for(OPENCL.to_json())
    program = found.cl.Program
    poison = "#define double @\n#undef as_double\n#define as_double @\n"
    monkeypatch.setattr(found, "has_float64", False)
    monkeypatch.setattr(found.cl, "Program", lambda at, source: program(at, poison + source))
    return found


def image(dtype=np.float32):
    return Fed(random(1, 2, 7, 5, dtype=dtype), (1, 2, "h", "w"))


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.full)


SCALES = np.float32([1, 1, 1.7, 0.6])
OPERATORS = {
    "Resize": lambda: single_node("Resize", image(), None, SCALES, mode="linear"),
    "Det": lambda: single_node("Det", Fed(random(3, 5, 5))),
    "Bernoulli": lambda: single_node("Bernoulli", Fed(abs(random(99)) / 2), seed=1.0),
    "AffineGrid": lambda: single_node("AffineGrid", Fed(random(2, 2, 3)), ints(2, 1, 5, 4)),
    "Resize of integers": lambda: single_node("Resize", image("u1"), None, SCALES, mode="cubic"),
    "nearest Resize": lambda: single_node("Resize", image(), None, Fed(SCALES)),
    "Multinomial": lambda: single_node("Multinomial", Fed(random(3, 9)), sample_size=9, seed=1.0),
    "Pow": lambda: single_node("Pow", Fed(np.arange(999) ** 2), np.float32(0.5)),
    "Erf": lambda: single_node("Erf", Fed(ints(-7, -5, 0, 5, 6)), opset=12),
    "ReduceL2": lambda: single_node("ReduceL2", Fed(ints(3, 4, 12))),
    "ReduceLogSumExp": lambda: single_node("ReduceLogSumExp", Fed(ints(30, 31, 31, 31))),
    "Gemm": lambda: single_node("Gemm", Fed(ints(7, 9)[None]), ints(3, 5)[:, None], alpha=0.5),
    "DFT": lambda: single_node("DFT", Fed(random(2, 37, 2), (2, "n", 2))),
}


@pytest.mark.parametrize("name", [*list(OPERATORS)[:3], *map(slow, list(OPERATORS)[3:])])
def test_an_operator_that_works_in_float64_gives_what_the_cpu_gives(name):
    model, feeds = OPERATORS[name]()
    compiled = tk.compile(model, OPENCL)
    assert_matches(compiled.run(feeds), tk.compile(model).run(feeds), tolerance=1e-6)


def test_an_integer_becomes_float16_with_no_float64_at_all():
    model, feeds = single_node("Cast", Fed(np.arange(-70000, 70000, 7)), to=TensorProto.FLOAT16)
    assert b"f64" not in package_of(tk.compile(model, OPENCL)).objects[-1]
    check(model, feeds, OPENCL, expected=[feeds["x0"].astype(np.float16)], tolerance=0)


def test_older_source_that_asks_for_the_hardware_is_refused(driver):
    with pytest.raises(tk.TensorkilnError, match="earlier release and needs float64"):
        driver._build("#pragma OPENCL EXTENSION cl_khr_fp64 : enable", [])


@pytest.mark.full
@pytest.mark.parametrize("part", range(8))
def test_no_node_case_needs_float64_in_hardware(part):
    emulated, refused = 0, known_refusals()
    for name in case_names()[part::8]:
        if name in refused or why_unmatchable(name):
            continue
        case = load_case(name)
        compiled = tk.compile(case.model, OPENCL)
        names = [value.name for value in case.model.graph.input]
        if type(compiled) is not tk.Model:
            compiled = variant_for(compiled, dict(zip(names, case.data_sets[0][0], strict=False)))
        if any(b"f64_" in code or b"fp64" in code for code in package_of(compiled).objects[2:]):
            check_case(case, OPENCL)
            emulated += 1
    assert emulated


EXACT = [
    *("add", "sub", "mul", "div", "rem", "sqrt", "floor", "ceil", "trunc", "round"),
    *("neg", "abs", "eq", "lt", "le"),
]
ULPS = dict.fromkeys(EXACT, 0) | {"pow": 8, "erfc": 8}
ULPS |= dict.fromkeys(LIBM_FUNCTIONS, 1)


def operands():
    """Pairs of special values, of any bits, of ordinary sizes, and of near neighbours."""
    rng, info = np.random.default_rng(0), np.finfo(np.float64)
    special = [0, 0.5, 1, 1.5, 2, 2.5, 3, 6, 2.0**52 - 0.5, 2.0**53, 2.0**63, 710, 745, np.pi]
    special += [info.max, info.tiny, info.smallest_subnormal, 1 + info.eps, np.inf, np.nan]
    special += [6381956970095103 * 2.0**797]  # No float64 is nearer to a multiple of pi / 2.
    pairs = [np.reshape(np.meshgrid(*[np.outer([1, -1], special).ravel()] * 2), (2, -1))]
    pairs.append(rng.integers(0, 1 << 64, (2, 4000), np.uint64).view(np.float64))
    pairs.append(rng.standard_normal((2, 4000)) * 2.0 ** rng.integers(-8, 8, (2, 4000)))
    pairs.append(rng.integers(1, 1 << 30, (2, 4000)) * 2.0 ** rng.integers(-30, 30, (2, 4000)))
    near = np.concatenate(pairs[1:], axis=1)[0]
    pairs.append(
        np.stack([near, (near.view(np.int64) + rng.integers(-3, 4, near.size)).view("f8")])
    )
    return np.concatenate(pairs, axis=1)


def evaluated(driver, expressions, a, b):
    """The bits of each C expression in `a` and `b`, by the functions that kernels carry."""
    source = package_of(tk.compile(OPERATORS["Det"]()[0], OPENCL)).objects[-1].decode()
    source = source.partition("\nTK_KERNEL(")[0]
    source += "\n__kernel void each(__global f64 *x, __global u64 *y) {"
    source += f"const size_t i = get_global_id(0); const f64 a = x[i], b = x[i + {a.size}];"
    source += "".join(f"y[i + {n * a.size}] = {x};" for n, x in enumerate(expressions)) + "}"
    cl, queue = driver.cl, driver._queue
    results = np.empty((len(expressions), a.size), np.uint64)
    given = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.stack([a, b]))
    found = cl.Buffer(queue.context, cl.mem_flags.WRITE_ONLY, results.nbytes)
    driver._build(source, ["each"])["each"](queue, (a.size,), (1,), given, found)
    cl.enqueue_copy(queue, results, found)
    return results


def assert_within(ulps, found, wanted, name):
    numbers, raw = ~np.isnan(wanted), f"i{wanted.itemsize}"
    np.testing.assert_array_equal(~np.isnan(found), numbers, name)
    np.testing.assert_array_equal(np.signbit(found)[numbers], np.signbit(wanted)[numbers], name)
    assert np.abs(found.view(raw) - wanted.view(raw))[numbers].max() <= ulps, name


def test_each_function_is_as_exact_as_it_says(driver):
    on_floats = {op for op, described in SCALAR_OPS.items() if "float" in described.kinds}
    assert on_floats - {*ULPS} == {"min", "max", "larger", "fma", "decay", "sigmoid"}, "untested"
    a, b = operands()
    calls = [f"f64_{op}({', '.join('ab'[: SCALAR_OPS[op].arity])})" for op in ULPS]
    calls = [
        x if SCALAR_OPS[op].compares else f"{x}.bits" for op, x in zip(ULPS, calls, strict=True)
    ]
    for op, bits in zip(ULPS, evaluated(driver, calls, a, b), strict=True):
        arguments = [a, b][: SCALAR_OPS[op].arity]
        if ULPS[op] == 1 and op != "erf":
            arguments = [x.astype(np.longdouble) for x in arguments]
        wanted = SCALAR_OPS[op].evaluate(*arguments)
        if SCALAR_OPS[op].compares:
            np.testing.assert_array_equal(bits, wanted, op)
        else:
            assert_within(ULPS[op], bits.view(np.float64), wanted.astype(np.float64), op)


@pytest.mark.full
def test_a_whole_power_is_exact_so_that_truncating_it_is_safe(driver):
    roots = np.concatenate([np.arange(1.0, 9000), np.arange(94_890_000.0, 94_900_000)])
    a = np.concatenate([roots**2, roots[:8999] ** 2, roots[:8999] ** 4])
    b = np.concatenate([np.full(roots.size, 0.5), np.full(8999, 1.5), np.full(8999, 0.75)])
    (bits,) = evaluated(driver, ["f64_pow(a, b).bits"], a, b)
    np.testing.assert_array_equal(bits.view("f8"), [*roots, *roots[:8999] ** 3, *roots[:8999] ** 3])


@pytest.mark.full
@pytest.mark.parametrize("name", ["float32", "int64", "uint64", "int8", "bool"])
def test_casts_are_exact(name):
    a, other, float64 = np.concatenate(operands()), DTYPES[name], DTYPES["float64"]
    b = random(9999, dtype=np.uint32).view("f4") if other.is_float else random(9999, dtype=name)
    for x, source, to in ((a, float64, other), (b, other, float64)):
        code = getattr(
            TensorProto, {"float32": "FLOAT", "float64": "DOUBLE"}.get(to.name, name.upper())
        )
        model, feeds = single_node("Cast", Fed(x), to=code)
        np.testing.assert_array_equal(
            tk.compile(model, OPENCL).run(feeds)[0], convert(x, source, to)
        )

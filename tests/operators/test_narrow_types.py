import re

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

import tensorkiln as tk
from tensorkiln.base.dtypes import DTYPES, dtype_of
from tensorkiln.base.npz import read_npz, write_npz
from tensorkiln.from_onnx import compile_model
from tensorkiln.graph.encoding import decoded
from tensorkiln.ir.scalar_ops import convert
from tensorkiln.runtime.feeds import checked_feeds
from tensorkiln.runtime.model import package_of
from tests.support.models import (
    Fed,
    compile_for,
    import_model,
    make_model,
    node,
    random,
    reference,
    single_node,
)

NARROW = [dtype.numpy for dtype in DTYPES.values() if dtype.is_narrow]
FLOATS = [t for t in NARROW if "float" in t.name and "e8m0" not in t.name]
INTEGERS = [t for t in NARROW if "int" in t.name]
HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]
code_of = helper.np_dtype_to_tensor_dtype
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


def every_value(dtype):
    return np.arange(1 << DTYPES[dtype.name].bits).astype(f"u{dtype.itemsize}").view(dtype)


def around_every_tie(dtype, source):
    """Each value, each midpoint and the neighbours of those, and what is out of range."""
    values = every_value(dtype).astype(np.float64)
    values = np.unique(np.abs(values[np.isfinite(values)]))
    values = np.append(values, 2 * values[-1] - values[-2])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [1e-45, 3e38, np.inf, np.nan]])
    points = points.astype(source)
    points = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf)])
    return np.concatenate([points, -points])


def assert_same_bits(result, wanted):
    """Apart from the payloads of NaNs."""
    assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
    numbers, raw = ~np.isnan(wanted.astype(np.float64)), f"u{wanted.itemsize}"
    np.testing.assert_array_equal(~np.isnan(result.astype(np.float64)), numbers)
    np.testing.assert_array_equal(result.view(raw)[numbers], wanted.view(raw)[numbers])


def check_casts(target, cases, opset=28, **attributes):
    """Each case is an array and its expected cast. Folding has to agree with generated code."""
    feeds = {f"x{j}": x for j, (x, _) in enumerate(cases)}
    outputs = [f"y{j}" for j in range(len(cases))]
    nodes = [
        node("Cast", [x], [y], to=code_of(wanted.dtype), **attributes)
        for x, y, (_, wanted) in zip(feeds, outputs, cases, strict=True)
    ]
    results = compile_for(make_model(nodes, feeds, outputs, opset=opset), target)(feeds)
    folded = import_model(make_model(nodes, {}, outputs, feeds, opset=opset)).outputs
    for result, constant, (_, wanted) in zip(results, folded, cases, strict=True):
        assert_same_bits(result, wanted)
        assert_same_bits(decoded(constant), wanted)


def test_every_value_widens_exactly(target):
    check_casts(target, [(every_value(t), every_value(t).astype(np.float32)) for t in NARROW])


@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_floats_round_once_to_even(target, source):
    arrays = {t: around_every_tie(t, source) for t in FLOATS}
    check_casts(target, [(x, x.astype(t)) for t, x in arrays.items()], saturate=0)


def test_float16_needs_no_instructions_of_its_own():
    x, codes = around_every_tie(HALVES[0], np.float32), every_value(HALVES[0])
    native = tk.Target("llvm")
    target = tk.Target("llvm -mcpu=x86-64") if native.cpu.architecture == "x86_64" else native
    check_casts(target, [(x, x.astype(np.float16)), (codes, codes.astype(np.float32))])


def test_wide_integers_round_once(target):
    ties = [(1 << top) + (1 << (top - 8)) + nudge for top in (20, 30, 62) for nudge in (-1, 0, 1)]
    wanted = [(1 << top) + (up << (top - 7)) for top in (20, 30, 62) for up in (0, 0, 1)]
    x, y = np.array(ties), np.array(wanted, np.float64).astype(HALVES[1])
    check_casts(target, [(x, y), (-x, -y), (x.astype(np.uint64), y), (np.int32(x[:6]), y[:6])])


def test_narrow_integers_wrap_integers_and_truncate_floats(target):
    whole, real = np.arange(-20, 20, dtype=np.int32), np.float32([-1.9, -0.5, 1.9, 99, np.nan])
    cases = [(whole, whole.astype(t)) for t in INTEGERS]
    cases += [(real, np.array([-(t.name[0] == "i"), 0, 1, 0, 0], t)) for t in INTEGERS]
    check_casts(target, cases)


@pytest.mark.gate
def test_eight_bit_floats_saturate_by_default(target):
    arrays = {t: around_every_tie(t, np.float32) for t in FLOATS if "float8" in t.name}
    check_casts(target, [(x, numpy_helper.saturate_cast(x, t)) for t, x in arrays.items()])


def test_before_opset_24_infinity_saturates_only_where_there_is_a_negative_zero(target):
    x = np.float32([np.inf, 1e9])
    wanted = np.array([np.nan, 240], "float8_e4m3fnuz"), np.array([448, 448], "float8_e4m3fn")
    check_casts(target, [(x, y) for y in wanted], opset=21)


@pytest.mark.parametrize(
    ("mode", "inside"), [("up", [1, 2, 2]), ("down", [1, 1, 1]), ("nearest", [1, 1, 2])]
)
@pytest.mark.parametrize("saturate", [0, 1])
def test_powers_of_two(target, mode, inside, saturate):
    x = np.float32([1, 1.49, 1.5, 2.0**-127, np.nan, 0, 1e-42, 3e38, np.inf])
    outside = [2.0**-127] * 2 + [2.0**127] * 2 if saturate else [np.nan] * 4
    wanted = np.array([*inside, 2.0**-127, np.nan, *outside], "float8_e8m0fnu")
    check_casts(target, [(x, wanted)], round_mode=mode, saturate=saturate)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("raw", [False, True])
def test_stored_tensors_are_read(dtype, raw):
    x = every_value(dtype)[1:16]
    model = make_model([node("Cast", "c", "y", to=1)], {}, constants={"c": x}, opset=28)
    if not raw:
        model.graph.initializer[0].CopyFrom(helper.make_tensor("c", code_of(dtype), x.shape, x))
    stored = numpy_helper.to_array(model.graph.initializer[0])
    assert_same_bits(import_model(model).outputs[0].data, stored.astype(np.float32))


@pytest.mark.parametrize("dtype", [*HALVES, np.dtype("float8_e5m2"), np.dtype("int4")], ids=str)
def test_elements_move_unchanged(target, dtype):
    x = np.resize(every_value(dtype), (7, 19))
    nodes = [node("Transpose", "x", "t"), node("Pad", "t pads", "y")]
    constants = {"pads": np.array([1, 0, 0, 2])}
    model = make_model(nodes, {"x": x}, "y", constants, {"x": ("n", 19)}, opset=25)
    (result,) = compile_for(model, target)({"x": x})
    assert_same_bits(result, np.pad(x.T, [(1, 0), (0, 2)]))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes"),
    [
        ("ReduceMean", [(3, 70000)], {}),
        ("MatMul", [(9, 600), (600, 21)], {}),
        ("Conv", [(1, 40, 6, 6), (5, 40, 3, 3), (5,)], {}),
        ("LayerNormalization", [(3, 500), (500,)], {}),
        ("InstanceNormalization", [(1, 2, 9000), (2,), (2,)], {}),
        ("Softmax", [(2, 300)], {}),
        ("ArgMax", [(5, 300)], {"axis": 1}),
    ],
)
def test_16_bit_floats_are_only_rounded_at_the_end(target, dtype, op_type, shapes, attributes):
    arrays = [(random(*shape) * 3 + 4).astype(dtype) for shape in shapes]
    model, feeds = single_node(op_type, *map(Fed, arrays), opset=22, **attributes)
    (result,) = compile_for(model, target)(feeds)
    wide = [Fed(x.astype(np.float64)) for x in arrays]
    (wanted,) = reference(*single_node(op_type, *wide, opset=22, **attributes))
    assert result.dtype == (np.int64 if op_type == "ArgMax" else dtype)
    half_step = float(ml_dtypes.finfo(dtype).eps) / 2
    np.testing.assert_allclose(result.astype(np.float64), wanted, half_step + 1e-4, 1e-5)


def test_npz_files_carry_every_type(target, tmp_path):
    arrays = {t.name: every_value(t)[:4] for t in NARROW}
    nodes = [node("Cast", [name], [f"{name}.wide"], to=1) for name in arrays]
    model = make_model(nodes, arrays, [each.output[0] for each in nodes], opset=28)
    inputs = package_of(tk.compile(model, target)).manifest.inputs
    write_npz(tmp_path / "narrow.npz", arrays)
    feeds = checked_feeds(inputs, read_npz(tmp_path / "narrow.npz"), {})
    for name, array in arrays.items():
        assert_same_bits(feeds[name], array)


@pytest.mark.full
@pytest.mark.parametrize("machine", ["-mcpu=x86-64", "-mcpu=haswell", "-mcpu=neoverse-n1"])
def test_no_cast_calls_a_compiler_support_library(machine):
    others = [np.dtype(name) for name in ("float64", "int64", "uint64", "int8", "bool")] + HALVES
    pairs = [pair for half in HALVES for t in others for pair in ((half, t), (t, half))]
    feeds = {f"x{j}": np.zeros(19, source) for j, (source, _) in enumerate(pairs)}
    nodes = [node("Cast", f"x{j}", f"y{j}", to=code_of(to)) for j, (_, to) in enumerate(pairs)]
    model = make_model(nodes, feeds, [each.output[0] for each in nodes])
    triple = "aarch64" if "neoverse" in machine else "x86_64"
    target = tk.Target(f"llvm -mtriple={triple}-linux-gnu {machine}")
    assembly = compile_model(model, target, dump=["asm"]).dumps["asm"]
    assert "ret" in assembly
    assert not re.findall(r"__(?:extend|trunc|fix|float|gnu_)\w+", assembly)


@pytest.mark.full
def test_every_pair_of_types_folds_as_it_runs(target):
    sources = [every_value(t)[::7] for t in NARROW] + [random(40, dtype=t) for t in "?bqQd"]
    for x in sources:
        cases = [(x, convert(x, dtype_of(x.dtype), to)) for to in DTYPES.values()]
        check_casts(
            target, [case for case in cases if "e8m0" not in case[1].dtype.name], saturate=0
        )


@pytest.mark.gate
def test_16_bit_layers_get_the_float32_algorithms(target):
    def algorithms(dtype, target):
        x, w = (random(*shape).astype(dtype) for shape in ((1, 32, 28, 28), (32, 32, 3, 3)))
        nodes = [node("Conv", "x w", "c", pads=[1] * 4), node("Relu", "c", "y")]
        compiled = tk.compile(make_model(nodes, {"x": x}, "y", {"w": w}), target)
        return [call.algorithm for call in package_of(compiled).manifest.calls]

    # float32 reaches the tensor cores only with the option.
    option = {"precision": "fast"} if target.kind == "cuda" else {}
    wide = algorithms(np.float32, tk.Target({**target.to_json(), **option}))
    assert algorithms(np.float16, target) == wide

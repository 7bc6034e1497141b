"""Products with block-quantised weights multiply in integers, and store a tied table once."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx.numpy_helper import to_array

import tensorkiln as tk
from tensorkiln.runtime.model import package_of
from tensorkiln.targets.cpu.block_gemm import byte_product
from tests.operators.test_decoders import DOMAIN, product, unpacked
from tests.support.models import (
    assert_matches,
    check,
    compile_for,
    ints,
    make_model,
    node,
    onnx_runtime,
    random,
)

f16, f32, u8 = np.float16, np.float32, np.uint8
gate, full = pytest.mark.gate, pytest.mark.full
ROWS = [(1, 1), (1, 3), (3, 5), (0, 2)]
"""They reach the versions for one row, a few and many."""


def calls_of(model, target):
    return package_of(tk.compile(model, target)).manifest.calls


def rounds(target, bits=4):
    return not (target.has_device or target.libs) and byte_product(target, bits) is not None


def weights_of(model, bits, block, depth):
    packed, scales, *zeros = (to_array(x) for x in model.graph.initializer)
    zero = 2 ** (bits - 1)
    if zeros:
        zero = unpacked(zeros[0], bits) if zeros[0].dtype == u8 else zeros[0]
        zero = zero[:, : scales.shape[1]].repeat(block, 1)
    return ((unpacked(packed, bits).astype(float) - zero) * scales.repeat(block, 1))[:, :depth]


def on_a_grid(rows, depth, block):
    """Gives rows that rounding to bytes leaves as they are, with another step for each chunk."""
    chunk = min(block, 32)
    x = f32(random(*rows, depth, dtype=np.int8)).clip(-127, 127)
    x[..., ::chunk] = -127
    steps = 2.0 ** (random(*rows, -(-depth // chunk), dtype=u8) % 8)
    return f32(x * steps.repeat(chunk, -1)[..., :depth])


@pytest.mark.parametrize(
    ("bits", "block", "depth", "columns", "zeros"),
    [
        (4, 32, 96, 48, None),
        pytest.param(4, 16, 50, 97, "packed", marks=gate),
        pytest.param(8, 64, 150, 37, "packed", marks=gate),
        pytest.param(2, 128, 200, 70, None, marks=gate),
        pytest.param(2, 16, 16, 257, "packed", marks=full),
        pytest.param(8, 32, 96, 64, None, marks=full),
        pytest.param(4, 256, 4200, 1, "float", marks=full),
    ],
)
def test_rows_that_need_no_rounding_give_the_exact_product(
    bits, block, depth, columns, zeros, target
):
    model, _ = product(bits, depth, columns, block, zeros, accuracy_level=4)
    run, weights = compile_for(model, target), weights_of(model, bits, block, depth)
    for rows in ROWS:
        x = on_a_grid(rows, depth, block)
        assert_matches(run({"x0": x}), [f32(x @ weights.T)], tolerance=2e-6)
    (call,) = calls_of(model, target)
    assert (call.algorithm == "gemm_blocks") == rounds(target, bits)


@gate
@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_codes_and_bytes_do_not_saturate(bits, target):
    packed = np.full((80, 2, 4 * bits), 255, u8)
    model, _ = product(bits, 64, 80, rows=(2, 1), packed=packed, accuracy_level=4)
    x = f32([1, -1]).repeat(64).reshape(2, 1, 64)
    expected = f32(x @ weights_of(model, bits, 32, 64).T)
    assert_matches(compile_for(model, target)({"x0": x}), [expected], tolerance=2e-6)


def test_rounding_is_as_coarse_as_onnx_runtimes_and_spares_other_rows(target):
    model, _ = product(4, 96, 48, accuracy_level=4)
    run, weights = compile_for(model, target), weights_of(model, 4, 32, 96)
    x = random(1, 7, 96) * f32([1, 1e-25, 1e30, 0, 1, 1, 1])[:, None]
    x[0, 4, 40], x[0, 5, 70] = np.nan, -np.inf
    ((y,),), exact = run({"x0": x}), x[0, [0, 1, 2, 6]] @ weights.T
    errors = abs(y[[0, 1, 2, 6]] - exact).max(1) / abs(exact).max(1)
    ((theirs,),) = onnx_runtime(model, {"x0": x[:, [0, 6]]})
    assert errors.max() < 2 * (abs(theirs - exact[[0, 3]]).max(1) / abs(exact[[0, 3]]).max(1)).max()
    assert not y[3].any()
    assert not np.isfinite(y[4:6]).any()


@gate
@pytest.mark.parametrize(
    ("level", "option", "in_integers"),
    [
        (0, "", False),
        (1, "", False),
        (2, "", True),
        (0, " -precision=fast", True),
        (4, " -precision=full", False),
    ],
)
def test_finer_levels_keep_their_precision(level, option, in_integers):
    model, feeds = product(4, 96, 48, accuracy_level=level)
    target, expected = tk.Target(f"llvm{option}"), feeds["x0"] @ weights_of(model, 4, 32, 96).T
    tolerance = 5e-5 if in_integers else 1e-6
    assert_matches(tk.compile(model, target).run(feeds), [f32(expected)], tolerance=tolerance)
    (call,) = calls_of(model, target)
    assert (call.algorithm == "gemm_blocks") == (in_integers and rounds(target))


@gate
@pytest.mark.parametrize(
    ("dtype", "has_zeros", "axis"),
    [
        (ml_dtypes.int4, False, 0),
        (ml_dtypes.uint4, False, 1),
        pytest.param(ml_dtypes.int4, True, 1, marks=full),
        pytest.param(np.int8, True, 0, marks=full),
    ],
)
def test_the_standard_spelling_reaches_the_same_kernel(dtype, has_zeros, axis, target):
    def codes(*shape):
        low = ml_dtypes.iinfo(dtype).min
        return (random(*shape, dtype=u8) % np.int16(ml_dtypes.iinfo(dtype).max - low + 1)) + low

    constants = {"q": codes(70, 72).astype(dtype), "scales": random(3, 72)}
    constants |= {"zeros": codes(3, 72).astype(dtype)} if has_zeros else {}
    constants = {name: x.T if axis else x for name, x in constants.items()}
    nodes = [
        node("DequantizeLinear", list(constants), "w", axis=axis, block_size=32),
        node("Transpose", "w", "turned", perm=[axis, 1 - axis]),
        node("MatMul", "x turned", "y"),
    ]
    model = make_model(nodes, feeds := {"x": random(7, 70)}, "y", constants)
    q, scales, *zeros = (f32(x.T if axis else x) for x in constants.values())
    weights = (q - sum(x.repeat(32, 0)[:70] for x in zeros)) * scales.repeat(32, 0)[:70]
    assert_matches(compile_for(model, target)(feeds), [feeds["x"] @ weights], tolerance=2e-6)
    (call,) = calls_of(model, target)
    assert (call.algorithm == "gemm_blocks") == rounds(target, ml_dtypes.iinfo(dtype).bits)


@pytest.mark.parametrize(("is_exact", "scale_bytes"), [(True, 2), (False, 4)])
def test_a_tied_table_of_codes_is_stored_once(is_exact, scale_bytes):
    words, width = 320, 128
    scales = random(words, width // 32)
    constants = {
        "codes": random(words, width // 32, 16, dtype=u8),
        "scales": f32(f16(scales)) if is_exact else scales,
        "shape": ints(words, width // 2),
    }
    sizes = {"bits": 4, "block_size": 32, "domain": DOMAIN}
    nodes = [
        node("Reshape", "codes shape", "table"),
        node("GatherBlockQuantized", "table ids scales", "x", **sizes),
        node("MatMulNBits", "x codes scales", "y", K=width, N=words, accuracy_level=2, **sizes),
    ]
    model = make_model(nodes, feeds := {"ids": ints(0, 319, 77)}, "x y", constants)
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    compiled = tk.compile(model)
    assert_matches(compiled.run(feeds), onnx_runtime(model, feeds), tolerance=5e-5)
    if rounds(tk.Target()):
        assert package_of(compiled).weights.size == words * width // 32 * (16 + scale_bytes)


@pytest.mark.parametrize(("change", "copies"), [(0, 1), (1, 2)])
def test_a_float_table_is_stored_once_only_if_the_head_equals_it(change, copies, tmp_path):
    table = random(384, 64)
    head = table.T.copy()
    head[-1, -1] += change
    nodes = [node("Gather", "table ids", "x"), node("MatMul", "x head", "y")]
    feeds = {"ids": ints(0, 383, -2)}
    model = make_model(nodes, feeds, "x y", {"table": table, "head": head})
    check(model, feeds, tk.Target())
    tk.compile(model).save(tmp_path / "model.tkm")
    package = package_of(loaded := tk.load(tmp_path / "model.tkm"))
    assert package.weights.size == copies * table.nbytes
    assert package.manifest.table_bytes == (copies - 1) * table.nbytes
    assert_matches(loaded.run(feeds), onnx_runtime(model, feeds))


@gate
def test_tuned_schedules_are_validated_and_keep_the_result(tmp_path):
    model, _ = product(4, 128, 112, zeros="packed", accuracy_level=4)
    feeds = {"x0": on_a_grid((1, 19), 128, 32)}
    shapes = {"x0": feeds["x0"].shape}
    tk.tune(model, tmp_path, input_shapes=shapes, trials=8, search="random")
    records = (tmp_path / "database_tuning_record.json").read_text().splitlines()
    assert len(records) >= 6
    assert tk.validate(tmp_path)["passed"]
    results = tk.compile(model, input_shapes=shapes, database=tmp_path).run(feeds)
    assert_matches(results, [f32(feeds["x0"] @ weights_of(model, 4, 32, 128).T)], tolerance=2e-6)

"""Products under `-precision=fast` keep the bound of docs/numbers.md, whatever their rows hold."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto

import tensorkiln as tk
from tensorkiln import Target
from tensorkiln.base.errors import TargetError
from tensorkiln.base.target_syntax import FAST_TOLERANCE
from tensorkiln.from_onnx import compile_model
from tensorkiln.ops.rounding import COLUMN_NORM, LARGEST_CODE, LONGEST_CHUNK, Chunks
from tensorkiln.runtime.model import package_of
from tensorkiln.targets.cpu.rounded_steps import pair_product
from tests.support.kernels import innermost_loops, spills
from tests.support.models import (
    Fed,
    assert_matches,
    check,
    make_model,
    node,
    onnx_runtime,
    random,
    run_anywhere,
    single_node,
)

pytestmark = pytest.mark.cpu
full = pytest.mark.full
BOUND = 6.1e-4
"""Times the norms of the row and the column."""
X86 = "llvm -precision=fast -mtriple=x86_64-linux-gnu"
ARM = "llvm -precision=fast -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1"


@pytest.fixture
def fast(target):
    return Target({**target.to_json(), "precision": "fast"})


def calls_of(model, target):
    return compile_model(model, Target(target)).package.manifest.calls


def assert_is_narrow(compiled, target):
    """x86 multiplies in int16, and Arm reads float16 weights."""
    calls = package_of(compiled).manifest.calls
    products = [
        call for call in calls if {"matmul", "rounded_matmul", "conv"} & set(call.operators)
    ]
    assert products
    for call in products:
        assert call.arithmetic == "int16" if pair_product(target) else "decode" in call.operators


def hard_vectors(depth, *scales):
    ones, noise, outlier = np.ones(depth), random(depth), random(depth, seed=1)
    outlier[depth // 2] = 1e4
    alternating = np.where(np.arange(depth) % 2, -1, 1)
    plain = [ones, -0.37 * ones, alternating, noise, outlier, np.eye(1, depth, depth - 1)[0]]
    scaled = [vector * scale for scale in scales for vector in (ones, noise)]
    return np.array([*plain, np.zeros(depth), *scaled], np.float32)


def hard_product(depth):
    """Each kind of row meets a column that is parallel to it, which makes the largest sum."""
    x, columns = hard_vectors(depth, 1e30, 1e-30), hard_vectors(depth)
    filler = random(max(64, -(-(1 << 14) // depth)) - len(columns), depth)
    return x, np.concatenate([columns, filler]).T.copy()


@pytest.mark.parametrize(
    "depth", [17, 384, 385, *(pytest.param(n, marks=full) for n in (1, 2, 31, 1001, 4096, 20_000))]
)
def test_hard_rows_keep_the_bound(depth, fast, monkeypatch):
    # The shortest sums would stay in float32, as rounding costs them more than it saves.
    monkeypatch.setattr(
        "tensorkiln.targets.cpu.rounded_products.RoundedGemm.estimate", lambda *_: 0
    )
    x, w = hard_product(depth)
    model, feeds = single_node("MatMul", Fed(x), w)
    compiled = tk.compile(model, fast)
    assert_is_narrow(compiled, fast)
    (y,) = run_anywhere(compiled, feeds)
    x, w = x.astype(np.float64), w.astype(np.float64)
    norms = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(w, axis=0))
    assert np.all(np.abs(y - x @ w) <= BOUND * norms)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_a_row_or_column_that_is_not_finite_spoils_only_its_own_results(special, fast):
    x, w = random(9, 500), random(500, 70)
    x[3, 400] = w[7, 11] = special
    model, feeds = single_node("MatMul", Fed(x), w)
    (y,) = run_anywhere(tk.compile(model, fast), feeds)
    spoilt = (np.arange(9) == 3)[:, None] | (np.arange(70) == 11)
    assert np.array_equal(~np.isfinite(y), spoilt)
    assert np.isnan(y[spoilt]).all() == (bool(pair_product(fast)) or np.isnan(special))


def test_no_chunk_can_overflow():
    slack = 0.51 * LONGEST_CHUNK**0.5
    assert (LARGEST_CODE + slack) * (COLUMN_NORM + slack) < 2**31
    for depth in range(1, 20_001):
        _, number, length = Chunks.of(depth)
        assert length <= LONGEST_CHUNK
        assert length % 2 == 0
        assert (number - 1) * length < depth <= number * length


def weights(*shape):
    return random(*shape) / np.float32(np.sqrt(np.prod(shape) / shape[0]))


SAME = {"pads": [1] * 4}
LAYERS = {
    "1x1": ("Conv", (1, 130, 9, 11), (136, 130, 1, 1), {}),
    "strided 1x1": ("Conv", (2, 128, 9, 11), (136, 128, 1, 1), {"strides": [2, 2]}),
    "strided": ("Conv", (1, 70, 13, 12), (72, 70, 3, 3), {"strides": [2, 2], **SAME}),
    "Winograd": ("Conv", (1, 66, 23, 26), (72, 66, 3, 3), SAME),
    "1-D": ("Conv", (1, 64, 50), (64, 64, 5), {"pads": [4, 4], "dilations": [2]}),
    "grouped": ("Conv", (1, 192, 9, 9), (192, 96, 2, 2), {"group": 2}),
    "3-D": ("Conv", (1, 64, 4, 5, 6), (64, 64, 2, 2, 2), {}),
    "transposed": ("ConvTranspose", (1, 96, 9, 9), (96, 64, 2, 2), {"strides": [2, 2]}),
    "overlapping transposed": ("ConvTranspose", (1, 96, 40), (96, 64, 8), {"strides": [4]}),
    "batched": ("MatMul", (2, 1, 19, 100), (3, 100, 90), {}),
    "Gemm": ("Gemm", (130, 21), (140, 130), {"transA": 1, "transB": 1}),
}
EVERYDAY = ("strided 1x1", "strided", "Winograd", "transposed", "Gemm")


@pytest.mark.parametrize(
    "name", [x if x in EVERYDAY else pytest.param(x, marks=full) for x in LAYERS]
)
def test_each_kind_of_layer_is_narrowed(name, fast):
    op, x, w, attributes = LAYERS[name]
    model, feeds = single_node(op, Fed(random(*x)), weights(*w), **attributes)
    compiled = tk.compile(model, fast)
    assert_is_narrow(compiled, fast)
    assert_matches(run_anywhere(compiled, feeds), onnx_runtime(model, feeds), FAST_TOLERANCE)


@pytest.mark.parametrize(
    "name", ["Gemm", *(pytest.param(x, marks=full) for x in ("1x1", "strided", "Winograd"))]
)
def test_open_shapes(name, fast):
    op, x, w, attributes = LAYERS[name]
    shape = (x[0], "rows") if op == "Gemm" else ("n", x[1], "h", "w")
    nodes = [node("Relu", "x", "r"), node(op, "r k", "y", **attributes)]
    model = make_model(nodes, {"x": random(*x)}, "y", {"k": weights(*w)}, {"x": shape})
    sizes = [(x[0], n) for n in (1, 0, 5, 40)] if op == "Gemm" else [x, (2, x[1], 1, 3)]
    check(model, [{"x": random(*each)} for each in sizes], fast, tolerance=FAST_TOLERANCE)


def normalised_pair(rows=19):
    """Two products read one normalisation, whose rows have a ragged last chunk."""
    nodes = [node("LayerNormalization", "x gain", "n")]
    nodes += [node("MatMul", "n a", "y"), node("MatMul", "n b", "z")]
    constants = {"gain": random(401), "a": weights(401, 70), "b": weights(401, 64)}
    feeds = {"x": random(2, 19, 401)}
    return make_model(nodes, feeds, "y z", constants, {"x": (2, rows, 401)}), feeds


@pytest.mark.parametrize("rows", [19, pytest.param("rows", marks=full)])
def test_products_that_share_a_normalisation(rows, fast):
    check(*normalised_pair(rows), fast, tolerance=FAST_TOLERANCE)


@pytest.mark.gate
def test_a_normalisation_rounds_its_rows_once_for_all_its_readers():
    first, *products = calls_of(normalised_pair()[0], f"{X86} -mcpu=haswell")
    assert first.operators[0] == "reduce"
    assert first.operators[-1] == "round_rows"
    assert [call.operators for call in products] == [("rounded_matmul",)] * 2


@pytest.mark.gate
def test_the_commands_show_the_arithmetic_and_check_with_its_tolerance(cli, tmp_path):
    onnx.save(normalised_pair()[0], tmp_path / "model.onnx")
    arguments = "model.onnx", "--target", "llvm -precision=fast"
    checked = cli("run", *arguments, "--check", "--json").report()["check"]
    assert (checked["tolerance"], checked["passed"]) == (FAST_TOLERANCE, True)
    assert cli("run", *arguments, "--check", "--tolerance", 1e-5).status == 1
    wanted = "int16" if pair_product(Target()) else "float32"
    for command in (["inspect"], ["profile", "--repeat", 1]):
        assert re.search(rf"gemm\w* +{wanted} ", cli(*command, *arguments).stdout)


def test_the_option_takes_two_words_on_every_kind_of_target():
    for kind in ("llvm", "opencl", "cuda -arch=sm_80", "vta"):
        assert Target(f"{kind} -precision=fast").to_json()["precision"] == "fast"
    with pytest.raises(TargetError, match="-precision takes full or fast, not 'half'"):
        Target("llvm -precision=half")


def test_a_recurrent_layer_has_narrow_weights(fast):
    operands = Fed(random(6, 1, 96)), weights(1, 384, 96) * 20, weights(1, 384, 96) * 20
    model, feeds = single_node("LSTM", *operands, hidden_size=96)
    compiled = tk.compile(model, fast)
    assert_is_narrow(compiled, fast)
    assert_matches(run_anywhere(compiled, feeds), onnx_runtime(model, feeds), FAST_TOLERANCE)


def lookup(table):
    return single_node("Gather", table, Fed(np.array([3, 0, 255])))


def test_a_table_is_halved(fast):
    model, feeds = lookup(table := random(256, 1024))
    check(model, feeds, fast, tolerance=2**-11)
    assert package_of(tk.compile(model, fast)).weights.nbytes == table.nbytes // 2


@pytest.mark.parametrize("row", [[-1e9, 1], [1e-7, 2e-7], [np.nan, 1]])
def test_a_table_that_float16_would_spoil_is_left_alone(row, fast):
    table = random(256, 1024)
    table[3] = row * 512
    check(*lookup(table), fast, tolerance=0)


@pytest.mark.parametrize(
    "operands",
    [
        ("MatMul", Fed(random(64, 256)), Fed(random(256, 256))),
        ("Conv", Fed(random(1, 3, 64, 64)), random(64, 3, 7, 7)),
        ("MatMul", Fed(random(64, 256, dtype=np.float64)), random(256, 256, dtype=np.float64)),
    ],
    ids=["two inputs", "three channels", "float64"],
)
def test_what_rounding_would_spoil_or_slow_keeps_its_type(operands):
    calls = calls_of(single_node(*operands)[0], f"{X86} -mcpu=cascadelake")
    assert {call.arithmetic for call in calls} == {operands[1].array.dtype.name}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_16_bit_model_is_fast_unless_the_target_says_full(dtype):
    w, target = random(256, 192).astype(dtype), "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"
    model, _ = single_node("MatMul", Fed(random(8, 256).astype(dtype)), w)
    package = compile_model(model, Target(target)).package
    assert [call.arithmetic for call in package.manifest.calls] == ["int16"]
    assert package.weights.nbytes < 1.02 * w.nbytes
    assert [call.arithmetic for call in calls_of(model, f"{target} -precision=full")] == ["float32"]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_16_bit_model_keeps_the_tolerance(dtype, target):
    x, w = random(12, 256).astype(dtype), random(256, 192).astype(dtype)
    nodes = [node("MatMul", "x w", "p"), node("Cast", "p", "y", to=TensorProto.FLOAT)]
    compiled = tk.compile(make_model(nodes, {"x": x}, constants={"w": w}), target)
    assert_is_narrow(compiled, target)
    expected = x.astype(np.float32) @ w.astype(np.float32)
    assert_matches(run_anywhere(compiled, {"x": x}), [expected], FAST_TOLERANCE)


def test_weights_of_fewer_bits_do_not_grow():
    nodes = [node("LayerNormalization", "x gain", "n"), node("DequantizeLinear", "q scale", "w")]
    nodes.append(node("MatMul", "n w", "y"))
    constants = {"gain": random(256), "q": random(256, 192, dtype=np.int8), "scale": random(192)}
    model = make_model(nodes, {"x": random(8, 256)}, constants=constants)
    package = compile_model(model, Target(f"{X86} -mcpu=haswell")).package
    assert package.weights.nbytes < 1.1 * constants["q"].nbytes


def test_a_float32_model_that_stores_16_bit_weights_stays_float32():
    nodes = [node("Cast", "stored", "w", to=TensorProto.FLOAT), node("MatMul", "x w", "y")]
    stored = random(256, 192).astype(np.float16)
    model = make_model(nodes, {"x": random(8, 256)}, constants={"stored": stored})
    assert [call.arithmetic for call in calls_of(model, "llvm")] == ["float32"]


@pytest.mark.parametrize(
    ("description", "instruction"),
    [
        (f"{X86} -mcpu=haswell", r"vpmaddwd.*ymm"),
        (f"{X86} -mcpu=cascadelake", r"vpdpwssd.*zmm"),
        pytest.param(f"{X86} -mcpu=alderlake", r"vpdpwssd.*ymm", marks=full),
        pytest.param(f"{X86} -mcpu=skylake-avx512", r"vpmaddwd.*zmm", marks=full),
        (ARM, r"fcvtl"),
    ],
)
def test_each_cpu_gets_its_instruction_and_no_spill(description, instruction):
    model, _ = single_node("MatMul", Fed(random(12, 768)), random(768, 192))
    listing = compile_model(model, Target(description), dump=["asm"]).dumps["asm"]
    loops = innermost_loops(listing, instruction)
    assert loops
    assert not any(map(spills, loops))
    assert not (re.search("vpdpwssd", listing) and re.search("vpmaddwd", listing))

"""A large constant keeps its stored form in the package, and its readers decode it."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import tensorkiln as tk
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.evaluate import evaluate
from tensorkiln.ops.packed import PACKED_FORMATS
from tensorkiln.pipeline import form_kernels
from tensorkiln.runtime.model import package_of
from tensorkiln.tuning.operands import seeded_operands
from tests.support.models import check, import_model, ints, make_model, node, random, reference

HALVES = [np.float16, pytest.param(ml_dtypes.bfloat16, marks=pytest.mark.full)]
full = pytest.mark.full


def widened(name):
    return node("Cast", f"{name}_stored", name, to=TensorProto.FLOAT)


def codes(*shape, dtype, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    rng = np.random.default_rng([seed, *shape])
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


DECODERS = {"decode", "block_weights", "block_matmul"}


def stored(model, target):
    return package_of(tk.compile(model, target=target))


def check_stored(model, feeds, target, most_bytes, readers=1, others=(), tolerance=2e-5):
    """Checks the results, the size of the weights, and that no kernel is there only to decode.

    Any kernel but the `readers` of the weights must have one of the operators in `others`.
    """
    check(model, feeds, target, oracle=reference, tolerance=tolerance)
    package = stored(model, target)
    assert package.weights.nbytes <= most_bytes
    decoding = [call for call in package.manifest.calls if DECODERS & set(call.operators)]
    assert len(decoding) == readers
    assert all(
        {"matmul", "block_matmul", "conv", "gather"} & set(call.operators) for call in decoding
    )
    rest = [call.operators for call in package.manifest.calls if call not in decoding]
    assert not [operators for operators in rest if set(operators).isdisjoint(others)]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("rows", "depth"), [(1, 131), (70, 131), pytest.param(100, 4099, marks=full)]
)
def test_a_product_reads_16_bit_weights(rows, depth, dtype, target):
    feeds, w = {"x": random(rows, depth)}, random(250, depth).astype(dtype)
    nodes = [widened("w"), node("Gemm", "x w", "y", transB=1)]
    model = make_model(nodes, feeds, constants={"w_stored": w})
    check_stored(model, feeds, target, 1.2 * w.nbytes)


@pytest.mark.parametrize(
    ("image", "filters", "attributes"),
    [
        ((1, 40, 9, 9), (125, 40, 3, 3), {"pads": [1] * 4}),
        ((1, 512, 5, 5), (512, 1, 3, 3), {"group": 512}),
        pytest.param((1, 32, 70, 70), (64, 32, 3, 3), {}, marks=full),
        pytest.param((1, 40, 21, 21), (128, 40, 3, 3), {"strides": [2, 2]}, marks=full),
        pytest.param((2, 64, 7, 7), (128, 32, 3, 3), {"group": 2}, marks=full),
    ],
)
def test_a_convolution_and_its_normalisation_leave_them_so(image, filters, attributes, target):
    feeds, w = {"x": random(*image)}, random(*filters).astype(np.float16)
    nodes = [widened("w"), node("Conv", "x w", "c", **attributes), node("Mul", "c scale", "y")]
    scale = random(filters[0], 1, 1)
    model = make_model(nodes, feeds, constants={"w_stored": w, "scale": scale})
    check_stored(model, feeds, target, 1.25 * w.nbytes + scale.nbytes, others={"copy"})


def test_a_float16_model_is_half_of_its_float32_twin(target):
    def twin(dtype):
        weights = {"a": random(192, 128) / 14, "b": random(128, 64) / 11, "bias": random(128)}
        nodes = [node("Gemm", "x a bias", "h"), node("Relu", "h", "r"), node("MatMul", "r b", "y")]
        feeds = {"x": random(5, 192).astype(dtype)}
        constants = {name: w.astype(dtype) for name, w in weights.items()}
        return make_model(nodes, feeds, constants=constants), feeds

    (half, feeds), whole = twin(np.float16), twin(np.float32)
    expected = [reference(*whole)[0].astype(np.float16)]
    check(half, feeds, target, expected=expected, tolerance=2e-3)
    assert stored(half, target).weights.nbytes <= 0.55 * stored(whole[0], target).weights.nbytes


def quantised_weights(shape, dtype, axis, block):
    count = -(-shape[axis] // block) if block else shape[axis]
    each = (*shape[:axis], count, *shape[axis + 1 :]) if block else (count,)
    constants = {
        "q": codes(*shape, dtype=dtype),
        "scale": random(*each),
        "zero": codes(*each, dtype=dtype, seed=1),
    }
    size = np.prod(shape) * ml_dtypes.iinfo(dtype).bits / 8 + 5 * np.prod(each)
    decoding = node("DequantizeLinear", "q scale zero", "w", axis=axis, block_size=block)
    return decoding, constants, size


@pytest.mark.parametrize("rows", [1, pytest.param(40, marks=full)])
@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "block"),
    [
        (ml_dtypes.int4, (256, 128), 0, 32),
        (ml_dtypes.uint2, (256, 128), 1, 0),
        pytest.param(ml_dtypes.uint4, (333, 255), 0, 32, marks=full),
        pytest.param(ml_dtypes.int2, (333, 255), 1, 16, marks=full),
        pytest.param(ml_dtypes.uint4, (256, 128), 0, 0, marks=full),
        pytest.param(np.int8, (256, 128), 0, 64, marks=full),
    ],
)
def test_dequantised_weights_take_their_bits(rows, dtype, shape, axis, block, target):
    decoding, constants, size = quantised_weights(shape, dtype, axis, block)
    feeds = {"x": random(rows, shape[0])}
    model = make_model([decoding, node("MatMul", "x w", "y")], feeds, "y", constants, opset=25)
    check_stored(model, feeds, target, 1.15 * size)


def test_float16_scales_round_each_weight(target):
    decoding, constants, size = quantised_weights((256, 192), ml_dtypes.int4, 0, 32)
    constants["scale"] = constants["scale"].astype(np.float16)
    feeds = {"x": np.eye(256, dtype=np.float16)[::37]}
    model = make_model([decoding, node("MatMul", "x w", "y")], feeds, "y", constants)
    check_stored(model, feeds, target, size, tolerance=0)


@full
def test_a_recurrent_layer_reads_16_bit_weights(target):
    feeds, shapes = {"x": random(3, 1, 96)}, {"w": (1, 384, 96), "r": (1, 384, 96)}
    constants = {f"{n}_stored": (random(*s) / 10).astype(np.float16) for n, s in shapes.items()}
    nodes = [*map(widened, shapes), node("LSTM", "x w r", "y", hidden_size=96)]
    model = make_model(nodes, feeds, constants=constants)
    most = 1.1 * sum(x.nbytes for x in constants.values())
    check_stored(model, feeds, target, most, readers=2, others={"copy", "reshape", "tanh"})


@full
@pytest.mark.parametrize(("side", "stride"), [(1, 1), (3, 1), (3, 2)])
def test_an_image_of_any_size(side, stride, target):
    w = random(190, 33, side, side).astype(np.float16)
    feeds = [{"x": random(*shape)} for shape in [(1, 33, 3, 3), (2, 33, 37, 22)]]
    nodes = [widened("w"), node("Conv", "x w", "y", strides=[stride] * 2)]
    model = make_model(nodes, feeds[0], "y", {"w_stored": w}, {"x": ("n", 33, "h", "w")})
    check_stored(model, feeds, target, 1.5 * w.nbytes, others={"copy"})


@full
@pytest.mark.parametrize(("shape", "group"), [((64, 32, 3, 3), 1), ((1024, 1, 3, 3), 1024)])
def test_a_convolution_of_4_bit_weights(shape, group, target):
    decoding, constants, size = quantised_weights(shape, ml_dtypes.int4, 0, 0)
    feeds = {"x": random(1, shape[1] * group, 10, 10)}
    model = make_model([decoding, node("Conv", "x w", "y", group=group)], feeds, "y", constants)
    check_stored(model, feeds, target, 1.15 * size, others={"copy"})


def test_a_4_bit_table_is_decoded_a_row_at_a_time(target):
    decoding, constants, size = quantised_weights((301, 63), ml_dtypes.uint4, 1, 32)
    feeds = {"ids": ints(300, 0, 7)}
    model = make_model([decoding, node("Gather", "w ids", "y")], feeds, "y", constants)
    check_stored(model, feeds, target, 1.1 * size, tolerance=0)


@pytest.mark.parametrize("is_folded", [False, True])
def test_a_4_bit_constant_takes_half_a_byte_in_any_kernel(is_folded, target):
    q, feeds = codes(101, 99, dtype=ml_dtypes.int4), {"scale": random()}
    nodes = [node("Transpose", "q", "t"), node("DequantizeLinear", "t scale", "y")]
    constants = {"q": q}
    if is_folded:
        nodes.insert(0, node("Cast", "wide", "q", to=TensorProto.INT4))
        constants = {"wide": q.astype(np.float32)}
    model = make_model(nodes, feeds, constants=constants)
    check(model, feeds, target, expected=[q.T.astype(np.float32) * feeds["scale"]], tolerance=0)
    assert stored(model, target).weights.nbytes <= 0.53 * q.size


@pytest.mark.parametrize(
    "name", [n if n == "gguf:q4_0" else pytest.param(n, marks=full) for n in PACKED_FORMATS]
)
def test_gguf_blocks_stay_packed(name, target):
    packed, shape = PACKED_FORMATS[name], [192, 512]
    # With these two bits clear, no byte makes a scale infinite or huge.
    blocks = codes(192 * 512 // packed.elements * packed.bytes, dtype=np.uint8) & 0xBB
    feeds = {"x": random(3, 512)}
    nodes = [
        node("DequantizePacked", "blocks", "w", format=name, shape=shape),
        node("Gemm", "x w", "y", transB=1),
    ]
    model = make_model(nodes, feeds, constants={"blocks": blocks}, opset=29)
    check_stored(model, feeds, target, 1.15 * blocks.nbytes)


def test_moves_of_widened_weights_are_folded_in_16_bits(target):
    feeds, parts = {"x": random(2, 96)}, {f"{n}_stored": random(60, 96, seed=ord(n)) for n in "ab"}
    constants = {name: part.astype(np.float16) for name, part in parts.items()}
    nodes = [
        *map(widened, "ab"),
        node("Concat", "a b", "joined", axis=0),
        node("Pad", "joined pads", "padded"),
        node("Gemm", "x padded", "y", transB=1),
    ]
    model = make_model(nodes, feeds, constants=constants | {"pads": ints(8, 0, 0, 0)})
    check_stored(model, feeds, target, 2 * 128 * 96)


def test_a_border_that_16_bits_cannot_hold_is_not_rounded(target):
    feeds, w = {"x": np.eye(96, dtype=np.float32)}, random(96, 60).astype(np.float16)
    nodes = [widened("w"), node("Pad", "w pads fill", "padded"), node("MatMul", "x padded", "y")]
    constants = {"w_stored": w, "pads": ints(0, 4, 0, 0), "fill": np.float32(0.1)}
    check_stored(make_model(nodes, feeds, "y", constants), feeds, target, 2.2 * w.size, tolerance=0)


@pytest.mark.parametrize("is_captured", [True, pytest.param(False, marks=full)])
def test_each_reader_and_each_subgraph_decodes_for_itself(is_captured, target):
    feeds = {"x": random(2, 128), "which": np.array(True)}
    decoding, constants, size = quantised_weights((128, 128), ml_dtypes.int4, 1, 0)
    constants["v_stored"] = random(128, 128).astype(np.float16)

    def branch(*nodes):
        return helper.make_graph(nodes, "branch", [], [helper.ValueInfoProto(name="z")])

    then = branch(node("MatMul", "h v", "z"))
    otherwise = branch(*[decoding] * (not is_captured), node("MatMul", "h w", "z"))
    nodes = [
        *[decoding] * is_captured,
        widened("v"),
        node("MatMul", "x v", "h"),
        node("If", "which", "y", then_branch=then, else_branch=otherwise),
    ]
    model = make_model(nodes, feeds, constants=constants)
    both = [feeds, feeds | {"which": np.array(False)}]
    most = 1.1 * (size + 2 * constants["v_stored"].nbytes)
    check_stored(model, both, target, most, readers=3, others={"copy"})


def test_calibration_sees_the_values_of_stored_weights():
    feeds = {"x": random(4, 128)}
    constants = {"w_stored": random(128, 64).astype(np.float16), "last": random(64, 10)}
    nodes = [widened("w"), node("MatMul", "x w", "h", name="first"), node("MatMul", "h last", "y")]
    model = make_model(nodes, feeds, constants=constants)
    (layer,) = package_of(tk.compile(model, calibration=[feeds])).manifest.quantised
    assert "first" in str(layer)


def test_the_tuner_draws_blocks_that_decode_to_numbers():
    feeds, blocks = {"x": random(3, 512)}, codes(192 * 16 * 18, dtype=np.uint8)
    decoding = node("DequantizePacked", "blocks", "w", format="gguf:q4_0", shape=[512, 192])
    model = make_model(
        [decoding, node("MatMul", "x w", "y")], feeds, "y", {"blocks": blocks}, opset=29
    )
    (kernel,) = form_kernels(import_model(model), tk.Target()).nodes
    workload = Workload.of(kernel)[0]
    operands = dict(zip(workload.reference.inputs, seeded_operands(workload, ()), strict=True))
    (result,) = evaluate(workload.reference.outputs, operands)
    assert np.isfinite(result).all()
    assert result.any()

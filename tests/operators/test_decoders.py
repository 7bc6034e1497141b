"""The operators that ONNX Runtime GenAI's model builder writes, alone and as a small decoder."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.numpy_helper import to_array

import tensorkiln as tk
from tensorkiln.base.errors import InputError, ModelError, UnsupportedError
from tensorkiln.runtime.model import package_of
from tests.support.interpreter import interpret
from tests.support.models import (
    Fed,
    assert_matches,
    check,
    compile_for,
    import_model,
    ints,
    make_model,
    node,
    onnx_runtime,
    random,
    single_node,
)

f16, f32, i32, u8 = np.float16, np.float32, np.int32, np.uint8
gate, full = pytest.mark.gate, pytest.mark.full
DOMAIN = "com.microsoft"
ANGLES = random(40, 8)


def microsoft(op_type, *operands, **attributes):
    model, feeds = single_node(op_type, *operands, domain=DOMAIN, **attributes)
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return model, feeds


def interpreted(model, feeds):
    return interpret(import_model(model), feeds.values())


def caches(width, dtype=f32):
    return np.cos(ANGLES[:, :width]).astype(dtype), np.sin(ANGLES[:, :width]).astype(dtype)


def unpacked(packed, bits):
    shifts = np.arange(0, 8, bits, dtype=u8)
    return ((packed[..., None] >> shifts) & (2**bits - 1)).reshape(len(packed), -1)


def product(bits=4, depth=64, columns=6, block=32, zeros=None, rows=(2, 3), dtype=f32, **others):
    blocks = -(-depth // block)
    points = {
        None: None,
        "packed": random(columns, -(-blocks * bits // 8), dtype=u8),
        "float": (random(columns, blocks, seed=1) + 2 ** (bits - 1)).astype(dtype),
    }
    operands = {
        "x": Fed(random(*rows, depth).astype(dtype), (*"ab"[: len(rows)], depth)),
        "packed": random(columns, blocks, block * bits // 8, dtype=u8),
        "scales": random(columns, blocks).astype(dtype),
        "zeros": points[zeros],
        "groups": None,
        "bias": None,
    }
    operands |= {name: others.pop(name) for name in operands if name in others}
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    return microsoft("MatMulNBits", *operands.values(), **sizes | others)


def lookup(bits=4, rows=9, width=96, zeros=False, dtype=f32, **attributes):
    blocks = -(-width // 32)
    return microsoft(
        "GatherBlockQuantized",
        random(rows, width * bits // 8, dtype=u8),
        Fed(ints(0, rows - 1, -1, -rows, rows, -rows - 1).reshape(2, 3), ("a", "b")),
        random(rows, blocks).astype(dtype),
        random(rows, -(-blocks * bits // 8), dtype=u8) if zeros else None,
        **{"bits": bits, "block_size": 32} | attributes,
    )


def nibble_lookup(dtype, zeros, gather_axis, quantize_axis):
    shape = [5, 3, 7]
    shape[quantize_axis] = 37
    each = [3 if extent == 37 else extent for extent in shape]
    return microsoft(
        "GatherBlockQuantized",
        (random(*shape, dtype=u8) % 16).astype(dtype),
        Fed(i32([2, -1, 0, 99])),
        random(*each),
        (random(*each, dtype=u8) % 16).astype(dtype) if zeros else None,
        block_size=16,
        gather_axis=gather_axis,
        quantize_axis=quantize_axis,
    )


def rotation(shape, positions, width=8, **attributes):
    x = Fed(random(*shape), ("n", *shape[1:-2], "s", shape[-1]))
    return microsoft("RotaryEmbedding", x, Fed(positions), *caches(width), **attributes)


def attention(new, lengths, past=0, total=None, packed=False, turned=0, dtype=f32, **others):
    """Four heads of 16 share two. Each row holds `lengths` tokens afterwards."""
    batch = len(lengths)

    def tokens(heads, seed=0):
        return Fed(random(batch, new, 16 * heads, seed=seed).astype(dtype), ("n", "s", 16 * heads))

    def cache(seed):
        if past is None:
            return None
        return Fed(random(batch, 2, past, 16, seed=seed).astype(dtype), ("n", 2, "p", "size"))

    cos, sin = caches(turned, dtype) if turned else (None, None)
    operands = {
        "query": tokens(8 if packed else 4),
        "key": None if packed else tokens(2),
        "value": None if packed else tokens(2, seed=1),
        "past_key": cache(0),
        "past_value": cache(1),
        "seqlens_k": Fed(i32(lengths) - 1, ("n",)),
        "total": Fed(i32(total or max(lengths))),
        "cos": cos,
        "sin": sin,
    }
    rest = "position_ids bias sink k_scale v_scale q_norm k_norm query_seqlens"
    operands |= dict.fromkeys(rest.split())
    operands |= {name: others.pop(name) for name in operands if name in others}
    defaults = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": int(turned > 0), "results": 3}
    return microsoft("GroupQueryAttention", *operands.values(), **defaults | others)


POSITIONS = ints(7, 0, 39, 3, 3, 12).reshape(2, 3)
WINDOWED = {"local_window_size": 3, "sliding_window_cache": 1}
CASES = {
    **{
        f"product of {bits} bits, {zeros} zeros": product(bits, 77, 5, 16, zeros, bias=random(5))
        for bits in (2, 4, 8)
        for zeros in (None, "packed", "float")
        if (bits, zeros) != (8, "float")
    },
    "product of a vector": product(rows=()),
    "product within one block": product(depth=20, block=128, zeros="packed"),
    "product with flat scales": product(scales=random(12)),
    "product of large weights": product(depth=200, columns=70, zeros="packed"),
    "product of large weights, float zeros": product(depth=200, columns=70, zeros="float"),
    "product of fed weights": product(packed=Fed(random(6, 2, 16, dtype=u8)), zeros="packed"),
    "product with groups in order": product(groups=np.arange(64, dtype=i32) // 32),
    "product with shuffled groups": product(groups=i32(random(64) > 0)),
    **{
        f"lookup of {bits} bits, zeros {zeros}": lookup(bits, zeros=zeros)
        for bits in (2, 4, 8)
        for zeros in (False, True)
    },
    "lookup in a large ragged table": lookup(rows=90, width=72, zeros=True),
    "lookup of int4": nibble_lookup(ml_dtypes.int4, True, 1, 0),
    "lookup of uint4": nibble_lookup(ml_dtypes.uint4, False, 0, -1),
    "lookup along the blocks": nibble_lookup(ml_dtypes.uint4, True, 1, 1),
    "rotation": rotation((2, 3, 32), POSITIONS),
    "rotation from an offset": rotation((2, 3, 32), ints(5), interleaved=1),
    "rotation by head": rotation((2, 4, 3, 16), POSITIONS, interleaved=1),
    "rotation of a part": rotation((2, 3, 32), POSITIONS, 3, num_heads=2, rotary_embedding_dim=6),
    "first prompt": attention(5, [5, 5]),
    "no past": attention(5, [5], past=None, scale=0.4),
    "padded prompt": attention(5, [2, 5], packed=True, turned=8),
    "prompt into a roomy cache": attention(5, [5, 3], past=9, turned=8, rotary_interleaved=1),
    "first token": attention(1, [1], turned=8),
    "later token": attention(1, [7, 3], past=6, packed=True, turned=8),
    "token into a roomy cache": attention(1, [4, 6], past=9, turned=8),
    "later chunk": attention(3, [7], past=4, turned=8, rotary_interleaved=1),
    "window": attention(6, [6], local_window_size=3),
    "window of a token": attention(1, [7, 2], past=6, local_window_size=3),
    "window of a chunk": attention(3, [7], past=4, local_window_size=2, turned=8),
    "capped and padded window": attention(6, [2, 6], local_window_size=3, softcap=1.5),
    "soft cap": attention(3, [7], past=4, softcap=0.7, scale=0.9),
    "smooth softmax": attention(4, [4, 2], smooth_softmax=1),
    "sinks": attention(3, [7], past=4, sink=random(4), softcap=2.0, local_window_size=4),
    "not causal": attention(4, [4, 2], causal=0),
    "bias": attention(3, [7], past=9, bias=Fed(random(1, 4, 3, 7)), softcap=2.0),
    "positions of a token": attention(1, [7, 3], 6, turned=8, position_ids=POSITIONS[:, :1]),
    "positions of a prompt": attention(3, [3, 3], turned=8, position_ids=Fed(POSITIONS)),
}
COMPILED_EVERY_DAY = ["product of large weights", "lookup in a large ragged table"]


@pytest.mark.parametrize("name", CASES)
def test_its_graph_matches_onnx_runtime(name):
    assert_matches(interpreted(*CASES[name]), onnx_runtime(*CASES[name]))


@pytest.mark.parametrize(
    "name", [x if x in COMPILED_EVERY_DAY else pytest.param(x, marks=full) for x in CASES]
)
def test_its_kernels_match_onnx_runtime(name, target):
    check(*CASES[name], target)


@full
@pytest.mark.parametrize(
    "case",
    [
        product(dtype=f16, zeros="float", bias=random(6).astype(f16)),
        lookup(dtype=f16),
        attention(3, [7], past=4, turned=8, dtype=f16),
    ],
)
def test_float16(case, target):
    check(*case, target, tolerance=2e-3)


@pytest.mark.parametrize(("bits", "zeros"), [(2, "packed"), (4, "packed"), (8, "float")])
def test_groups_choose_each_columns_scale_and_zero(bits, zeros):
    """ONNX Runtime refuses these, or is wrong about them."""
    groups = i32(random(50) > 0)
    model, feeds = product(bits, 50, zeros=zeros, groups=groups)
    packed, scales, points = (to_array(x) for x in model.graph.initializer[:3])
    points = unpacked(points, bits) if zeros == "packed" else points
    weights = (f32(unpacked(packed, bits)[:, :50]) - points[:, groups]) * scales[:, groups]
    assert_matches(interpreted(model, feeds), [feeds["x0"] @ weights.T])


@pytest.mark.parametrize("block", [0, 16])
def test_a_table_of_float8_may_share_its_scales(block):
    table, scales = random(5, 32).astype(ml_dtypes.float8_e4m3fn), random(1, 2 if block else 1)
    case = microsoft("GatherBlockQuantized", table, Fed(ints(4, 1)), scales, block_size=block)
    assert_matches(interpreted(*case), onnx_runtime(*case))


def test_rotation_inside_attention_may_cover_part_of_a_head():
    def tokens(heads):
        return Fed(random(1, 3, 32 * heads))

    operands = tokens(4), None, None, None, None, i32([2]), i32(3), *caches(8)
    heads = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "results": 3}
    for interleaved in (0, 1):
        case = microsoft("GroupQueryAttention", *operands, **heads, rotary_interleaved=interleaved)
        assert_matches(interpreted(*case), onnx_runtime(*case))


def test_queries_and_keys_are_normalised_before_they_turn():
    """ONNX Runtime has these inputs only on GPUs, so it gets operands that are normalised."""
    weights = {"q_norm": random(16), "k_norm": random(16, seed=1)}
    model, feeds = attention(3, [3], turned=8, **weights, qk_norm_epsilon=0.3, k_norm_epsilon=0.1)
    normalised = dict(feeds)
    for name, weight, epsilon in zip(("x0", "x1"), weights.values(), (0.3, 0.1), strict=True):
        x = feeds[name].reshape(1, 3, -1, 16)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight
        normalised[name] = x.reshape(1, 3, -1)
    expected = onnx_runtime(attention(3, [3], turned=8)[0], normalised)
    assert_matches(interpreted(model, feeds), expected)


def test_spare_rows_of_a_cache_are_never_read():
    model, feeds = attention(1, [4, 6], past=9)
    expected = onnx_runtime(model, feeds)
    for name in ("x3", "x4"):
        feeds[name][0, :, 3:] = feeds[name][1, :, 5:] = np.nan
    assert_matches(interpreted(model, feeds), expected)


def check_eviction(model, run):
    for new, lengths in [(2, [2]), (9, [9]), (1, [5, 6]), (1, [8, 9]), (4, [7]), (7, [19])]:
        _, feeds = attention(new, lengths, past=5, turned=8, **WINDOWED)
        expected = onnx_runtime(model, feeds)
        for row, tokens in enumerate(lengths):
            # Rows past those in use are unspecified.
            for cache in expected[1:]:
                cache[row, :, tokens - 3 * max(0, -(-(tokens - 5) // 3)) :] = 0
        assert_matches(run(feeds), expected)


def test_a_windowed_cache_evicts_as_in_onnx_runtime():
    model, _ = attention(1, [1], past=5, turned=8, **WINDOWED)
    check_eviction(model, lambda feeds: interpreted(model, feeds))


@gate
def test_one_package_serves_each_step_of_a_windowed_cache(target):
    model, _ = attention(1, [1], past=5, turned=8, **WINDOWED)
    check_eviction(model, compile_for(model, target))


@gate
@pytest.mark.parametrize(
    "name", ["sinks", *(pytest.param(x, marks=full) for x in ("bias", "capped and padded window"))]
)
def test_attention_is_one_kernel(name, target):
    check(*CASES[name], target)
    calls = package_of(tk.compile(CASES[name][0], target)).manifest.calls
    (call,) = (call for call in calls if "matmul" in call.operators)
    assert call.algorithm == ("gpu_attention" if target.has_device else "block_attention")


@gate
@pytest.mark.parametrize(
    ("bits", "depth", "zeros"),
    [(4, 256, None), (4, 250, "packed"), (2, 256, "packed"), (8, 256, None), (4, 256, "float")],
)
def test_a_products_weights_stay_packed(bits, depth, zeros, target):
    model, feeds = product(bits, depth, 192, zeros=zeros)
    check(model, feeds, target)
    package = package_of(tk.compile(model, target))
    assert package.weights.nbytes <= 1.15 * sum(len(x.raw_data) for x in model.graph.initializer)
    (call,) = package.manifest.calls
    assert {"block_weights", "matmul"} <= set(call.operators)


@gate
def test_float16_scales_leave_the_weights_packed(target):
    model, _ = product(depth=256, columns=2048, dtype=f16)
    stored = sum(len(x.raw_data) for x in model.graph.initializer)
    assert package_of(tk.compile(model, target)).weights.nbytes <= 1.15 * stored


def test_an_accuracy_level_leaves_rounding_to_the_target():
    assert_matches(interpreted(*product(accuracy_level=4)), onnx_runtime(*product()))


@gate
def test_a_table_stays_packed(target):
    model, _ = lookup(rows=512, width=128, zeros=True)
    package = package_of(tk.compile(model, target))
    assert package.weights.nbytes <= 1.15 * sum(len(x.raw_data) for x in model.graph.initializer)
    assert all(
        "gather" in x.operators for x in package.manifest.calls if "block_weights" in x.operators
    )


def test_a_product_is_the_graph_of_its_standard_spelling():
    def outline(model):
        graph = import_model(model)
        (matmul,) = (x for x in graph.nodes if x.op.name == "matmul")
        weights = matmul.inputs[1].node.inputs[0].node
        return weights.op.name, [x.data.tolist() for x in weights.inputs]

    model, feeds = product(depth=256, columns=64, zeros="packed")
    packed, scales, zeros = (to_array(x) for x in model.graph.initializer)
    codes, zeros = (unpacked(x, 4).T.astype(ml_dtypes.uint4) for x in (packed, zeros))
    nodes = [
        node("DequantizeLinear", "codes scales zeros", "w", axis=0, block_size=32),
        node("MatMul", "x0 w", "y"),
    ]
    standard = make_model(nodes, feeds, "y", {"codes": codes, "scales": scales.T, "zeros": zeros})
    assert outline(model) == outline(standard)
    assert_matches(interpreted(model, feeds), interpreted(standard, feeds))


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (product(weight_prepacked=1), UnsupportedError, "weight_prepacked"),
        (product(packed=np.zeros((0, 2, 16), u8)), UnsupportedError, "an empty B"),
        (product(bits=3), ModelError, "bits must be one of"),
        (product(block=24), ModelError, "block_size must be a power of two"),
        (product(K=60), ModelError, "A has 64 columns, but K is 60"),
        (product(N=5), ModelError, "B has 192 elements in place of 160"),
        (product(scales=random(6, 3)), ModelError, "scales has 18 elements"),
        (lookup(gather_axis=1), ModelError, "uint8 data needs gather_axis 0"),
        (lookup(block_size=0), ModelError, "block_size must be a power of two"),
        (rotation((2, 3, 32), POSITIONS, scale=2.0), UnsupportedError, "scale"),
        (rotation((2, 3, 32), POSITIONS, is_packed_batching=1), UnsupportedError, "is_packed"),
        (rotation((2, 3, 32), POSITIONS, rotary_embedding_dim=16), ModelError, "needs num_heads"),
        (rotation((2, 3, 32), POSITIONS, num_heads=1), ModelError, "turns 16 features in place"),
        (attention(2, [2], k_quant_type="PER_TENSOR"), UnsupportedError, "k_quant_type"),
        (attention(2, [2], v_scale=f32([1])), UnsupportedError, "v_scale"),
        (attention(2, [2], query_seqlens=i32([2])), UnsupportedError, "query_seqlens"),
        (attention(2, [2], qk_output=1, results=4), UnsupportedError, "qk_output"),
        (attention(2, [2], 4, bias=random(1, 1, 2, 2), **WINDOWED), UnsupportedError, "_bias with"),
        (attention(2, [2], value=None), ModelError, "key and value go together"),
        (attention(2, [2], do_rotary=1), ModelError, "do_rotary needs cos_cache"),
        (attention(2, [2], local_window_size=0), ModelError, "local_window_size cannot be 0"),
        (attention(2, [2], kv_num_heads=1), ModelError, "axis 2 of key is 32 in place of 16"),
        (attention(2, [2], packed=True, num_heads=3), ModelError, "packed query has 128 columns"),
    ],
)
def test_a_refusal_names_the_node_and_the_cause(case, error, message):
    with pytest.raises(error, match=f" 'it': .*{message}"):
        import_model(case[0])


@gate
def test_lengths_that_do_not_fit_fail_the_run(target):
    run = compile_for(attention(1, [1], turned=8)[0], target)
    for arguments, message in [
        ((2, [0], 0, 2), "seqlens_k cannot hold -1"),
        ((3, [2], 4, 7), "fewer than the 3 new tokens"),
        ((1, [7], 4), "needs 6 past rows, not 4"),
        ((2, [3], 0, 2), "needs 3 present rows, not 2"),
        ((3, [2], 0, 2), "total_sequence_length is 2 for 3 new tokens"),
        ((1, [41], 40), "index 40 is out of range"),
    ]:
        with pytest.raises(InputError, match=message):
            run(attention(*arguments, turned=8)[1])


def test_a_negative_position_fails_the_run():
    with pytest.raises(InputError, match="position_ids cannot hold"):
        interpreted(*rotation((2, 3, 32), POSITIONS - 1))


WORDS, WIDTH, INNER = 96, 64, 96
PASTS = [f"past_key_values.{layer}.{kind}" for kind in ("key", "value") for layer in range(2)]
PRESENTS = [name.replace("past_key_values", "present") for name in PASTS]


def decoder():
    """Has two layers in the builder's int4 form, with a head that is tied to the embedding."""
    constants = dict(zip(("cos", "sin"), caches(8), strict=True))
    constants |= {"one": ints(1), "axis": np.int64(1), "rows": ints(WORDS, WIDTH // 2)}
    nodes = []

    def add(op_type, inputs, outputs, domain=DOMAIN, **attributes):
        nodes.append(node(op_type, inputs, outputs, domain=domain, **attributes))

    def weights(name, depth, columns):
        seed, shape = len(constants), (columns, depth // 32)
        constants[f"{name}.codes"] = random(*shape, 16, dtype=u8, seed=seed)
        constants[f"{name}.scales"] = random(*shape, seed=seed) / 40

    def dense(x, name, depth, columns):
        if f"{name}.codes" not in constants:
            weights(name, depth, columns)
        sizes = {"K": depth, "N": columns, "bits": 4, "block_size": 32}
        add("MatMulNBits", f"{x} {name}.codes {name}.scales", name, **sizes)

    def gain(name):
        constants[f"{name}.gain"] = 1 + random(WIDTH, seed=len(constants)) / 9
        return f"{name}.gain"

    def skip_norm(residual, x, name):
        results = [name, "", "", f"{name}.sum"]
        add("SkipSimplifiedLayerNormalization", [residual, x, gain(name)], results, epsilon=1e-5)
        return name, f"{name}.sum"

    add("ReduceSum", "attention_mask one", "counts", "", keepdims=0)
    add("Sub", "counts one", "lasts", "")
    add("Cast", "lasts", "seqlens", "", to=TensorProto.INT32)
    add("Shape", "attention_mask", "mask_shape", "")
    add("Gather", "mask_shape axis", "columns", "")
    add("Cast", "columns", "total", "", to=TensorProto.INT32)
    weights("logits", WIDTH, WORDS)
    add("Reshape", "logits.codes rows", "table", "")
    add("GatherBlockQuantized", "table input_ids logits.scales", "words", bits=4, block_size=32)
    add("SimplifiedLayerNormalization", ["words", gain("x")], "x", "", epsilon=1e-5, stash_type=1)
    x, residual = "x", "words"
    for n in range(2):
        dense(x, f"qkv{n}", WIDTH, 2 * WIDTH)
        add(
            "GroupQueryAttention",
            [f"qkv{n}", "", "", *PASTS[n::2], "seqlens", "total", "cos", "sin", "", "", ""],
            [f"mixed{n}", *PRESENTS[n::2]],
            num_heads=4,
            kv_num_heads=2,
            scale=0.25,
            local_window_size=-1,
            softcap=0.0,
            do_rotary=1,
            rotary_interleaved=0,
        )
        dense(f"mixed{n}", f"out{n}", WIDTH, WIDTH)
        x, residual = skip_norm(residual, f"out{n}", f"middle{n}")
        dense(x, f"gate{n}", WIDTH, INNER)
        dense(x, f"up{n}", WIDTH, INNER)
        add("Sigmoid", f"gate{n}", f"sigmoid{n}", "")
        add("Mul", f"gate{n} sigmoid{n}", f"silu{n}", "")
        add("Mul", f"silu{n} up{n}", f"inner{n}", "")
        dense(f"inner{n}", f"down{n}", INNER, WIDTH)
        x, residual = skip_norm(residual, f"down{n}", f"end{n}")
    dense(x, "logits", WIDTH, WORDS)

    shapes = {
        "input_ids": ("batch_size", "sequence_length"),
        "attention_mask": ("batch_size", "total_sequence_length"),
        **dict.fromkeys(PASTS, ("batch_size", 2, "past_sequence_length", "kv_cache_dim")),
    }
    model = make_model(nodes, prompt([1]), ["logits", *PRESENTS], constants, shapes, opset=22)
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return model


def prompt(lengths, room=0):
    mask = (np.arange(max(lengths)) < ints(*lengths)[:, None]).astype(np.int64)
    ids = random(*mask.shape, dtype=np.int64) % WORDS
    pasts = dict.fromkeys(PASTS, np.zeros((len(lengths), 2, room, 16), f32))
    return {"input_ids": ids, "attention_mask": mask, **pasts}


def following(feeds, results):
    logits, *presents = results
    return {
        "input_ids": logits[:, -1:].argmax(-1),
        "attention_mask": np.pad(feeds["attention_mask"], [(0, 0), (0, 1)], constant_values=1),
        **dict(zip(PASTS, presents, strict=True)),
    }


def check_generation(model, run, feeds):
    """Runs a prompt and two tokens, with each engine reading the caches that it wrote."""
    ours = theirs = feeds
    for _ in range(3):
        results, expected = run(ours), onnx_runtime(model, theirs)
        assert_matches(results, expected)
        ours, theirs = following(ours, results), following(theirs, expected)


def test_a_decoders_graph_reads_a_prompt_and_then_tokens():
    graph = import_model(model := decoder())
    check_generation(model, lambda feeds: interpret(graph, feeds.values()), prompt([5, 3]))


@gate
def test_one_package_of_a_decoder_reads_prompts_and_then_tokens(target):
    run = compile_for(model := decoder(), target)
    for feeds in prompt([7]), prompt([5, 3]), prompt([4], room=12):
        check_generation(model, run, feeds)
    calls = package_of(tk.compile(model, target)).manifest.calls
    assert sum(call.algorithm in ("block_attention", "gpu_attention") for call in calls) == 2

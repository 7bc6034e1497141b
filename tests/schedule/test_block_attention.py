"""Attention over a cache, a block of keys at a time, against its definition and ONNX Runtime."""

import re

import numpy as np
import pytest
from onnx import helper

from tensorkiln import Target
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.evaluate import evaluate
from tensorkiln.ir.layout import Layout
from tensorkiln.pipeline import form_kernels, optimise
from tensorkiln.schedule import replay
from tensorkiln.strategy.select import default_choice
from tensorkiln.targets.common.attention import AttentionParts
from tensorkiln.targets.common.attention_forms import heads_in_group
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.kind import algorithms_of
from tests.support.kernels import Native, assembly, innermost_loops, spills
from tests.support.models import (
    Fed,
    assert_matches,
    check,
    import_model,
    ints,
    make_model,
    node,
    random,
    reference,
    single_node,
)

gate, full = pytest.mark.gate, pytest.mark.full
f32, i32 = np.float32, np.int32
HOST = Target("llvm")
BLOCKS = algorithms_of(HOST)["block_attention"]
CACHE_LAYOUTS = {"k": Layout.parse("2,0,1,3,2:64"), "v": Layout.parse("2,0,1,2:64,3")}
LOWEST = np.finfo(f32).min
SIZES = [(1, 1), (1, 64), (1, 65), (2, 127), (3, 150), (5, 170), (17, 128), (35, 185)]


def operands(tokens, keys, heads=6, shared=2, size=16, batch=2, mask=f32):
    causal = np.broadcast_to(np.tri(tokens, keys, keys - tokens, bool), (batch, 1, tokens, keys))
    return {
        "q": random(batch, heads, tokens, size),
        "k": random(batch, shared, keys, size),
        "v": random(batch, shared, keys, size, seed=1),
        "mask": causal.copy() if mask is bool else np.where(causal, f32(0), f32(-np.inf)),
    }


def exported(masking="Add", scales_keys=False, zeroes=False, is_open=True, **sizes):
    """Repeats the heads as torch exports that."""
    feeds = operands(*sizes.pop("lengths", (3, 5)), mask=f32 if masking == "Add" else bool, **sizes)
    (_, heads, _, size), shared = feeds["q"].shape, feeds["k"].shape[1]
    constants = {"two": ints(2), "scale": f32(0.4), "hidden": f32(-np.inf), "zero": f32(0)}
    constants |= {"group": ints(1, 1, heads // shared, 1, 1), "heads": ints(0, heads, -1, size)}
    nodes = [
        each
        for x in "kv"
        for each in (
            node("Unsqueeze", f"{x} two", f"{x}1"),
            node("Expand", f"{x}1 group", f"{x}2"),
            node("Reshape", f"{x}2 heads", f"{x}3"),
        )
    ]
    nodes.append(node("Transpose", "k3", "kt", perm=[0, 1, 3, 2]))
    if scales_keys:
        nodes += [node("Mul", "kt scale", "ks"), node("MatMul", "q ks", "s")]
    else:
        nodes += [node("MatMul", "q kt", "raw"), node("Mul", "raw scale", "s")]
    nodes.append(node(masking, "s mask" if masking == "Add" else "mask s hidden", "logits"))
    nodes.append(node("Softmax", "logits", "p"))
    if zeroes:
        nodes += [node("IsNaN", "p", "blind"), node("Where", "blind zero p", "kept")]
    nodes.append(node("MatMul", "kept v3" if zeroes else "p v3", "y"))
    shapes = {"q": ("n", heads, "s", size), "mask": ("n", 1, "s", "t")}
    shapes |= dict.fromkeys("kv", ("n", shared, "t", size))
    return make_model(nodes, feeds, constants=constants, shapes=shapes if is_open else None)


def attention_in(model, target=HOST, layouts=None):
    """Returns the problem of the model's attention, and the input's name for each operand."""
    graph = form_kernels(optimise(import_model(model)), target)
    (kernel,) = (
        x
        for x in graph.nodes
        for body in x.subgraphs
        if any(y.op.name == "softmax" for y in body.nodes)
    )
    names = [x.name for x in kernel.inputs]
    read = tuple((layouts or {}).get(x.name, x.type.layout) for x in kernel.inputs)
    return Problem(Workload.of(kernel)[0], target, read, (kernel.outputs[0].type.layout,)), names


def bound(problem, names, feeds, inputs):
    arrays = {x: feeds[name] for x, name in zip(inputs, names, strict=True)}
    pairs = (pair for x in inputs for pair in zip(x.shape, arrays[x].shape, strict=True))
    return arrays, {extent: n for extent, n in pairs if extent in problem.symbols}


def by_definition(problem, names, feeds):
    expression = problem.workload.reference
    return evaluate(expression.outputs, *bound(problem, names, feeds, expression.inputs))


def by_blocks(problem, names, feeds):
    _, expression = BLOCKS.unscheduled(problem)
    return evaluate(expression.outputs, *bound(problem, names, feeds, expression.inputs))


def compiled(problem, names, decisions):
    """Builds a kernel from its trace alone. Past the last key, its caches hold NaN."""
    s, _ = BLOCKS.unscheduled(problem)
    replay(s, BLOCKS.scheduled(problem, decisions).trace)
    native = Native(s, problem.target, problem.symbols)
    return lambda feeds: native(*bound(problem, names, feeds, s.inputs), padding=np.nan)


def decisions_of(problem, version):
    return BLOCKS.versions(problem)[0].decisions if version == "one token" else {}


def hard_masks(hidden):
    """Hides whole blocks, a whole row, and a band's view of a block, and has a NaN in one row."""
    feeds = operands(19, 200)
    mask = feeds["mask"] = random(2, 1, 19, 200)
    mask[0, ..., :128] = mask[1, 0, :16, 64:128] = mask[1, 0, 3] = mask[0, 0, 16:] = hidden
    mask[1, 0, 5, 70] = np.nan
    return feeds


@pytest.mark.parametrize("zeroes", [False, True])
def test_its_expression_is_attention(zeroes):
    problem, names = attention_in(exported(zeroes=zeroes))
    for feeds in (operands(2, 0), operands(3, 150), hard_masks(-np.inf), hard_masks(LOWEST)):
        assert_matches(by_blocks(problem, names, feeds), by_definition(problem, names, feeds))


@pytest.mark.parametrize(
    ("version", "layouts"),
    [
        ("one token", CACHE_LAYOUTS),
        pytest.param("general", CACHE_LAYOUTS, marks=gate),
        pytest.param("one token", None, marks=gate),
        pytest.param("general", None, marks=gate),
    ],
)
def test_each_version_is_right_at_any_size(version, layouts, target):
    problem, names = attention_in(exported(), target.host, layouts)
    run = compiled(problem, names, decisions_of(problem, version))
    cases = [operands(*each) for each in [(2, 0), (0, 3), *SIZES]]
    for feeds in (*cases, hard_masks(-np.inf), hard_masks(LOWEST)):
        assert_matches(run(feeds), by_definition(problem, names, feeds))


@full
@pytest.mark.parametrize("version", ["one token", "general"])
@pytest.mark.parametrize(
    ("heads", "shared", "size", "others"),
    [
        (2, 2, 64, {"masking": "Where"}),
        (8, 2, 128, {"scales_keys": True, "zeroes": True}),
        (7, 1, 24, {"masking": "Where", "scales_keys": True}),
        (10, 2, 3, {}),
        (16, 1, 200, {}),
    ],
)
def test_heads_of_any_number_and_size(heads, shared, size, others, version, target):
    sizes = {"heads": heads, "shared": shared, "size": size}
    problem, names = attention_in(exported(**sizes, **others), target.host, CACHE_LAYOUTS)
    run = compiled(problem, names, decisions_of(problem, version))
    for each in [*SIZES, (53, 120)]:
        feeds = operands(*each, **sizes, mask=bool if "masking" in others else f32)
        assert_matches(run(feeds), by_definition(problem, names, feeds))


@gate
@pytest.mark.parametrize("masking", ["Add", "Where"])
def test_a_hidden_block_is_not_read(masking, target):
    problem, names = attention_in(exported(masking), target.host, CACHE_LAYOUTS)
    feeds = operands(3, 200, mask=f32 if masking == "Add" else bool)
    feeds["mask"][..., 64:128] = -np.inf if masking == "Add" else False
    expected = by_definition(problem, names, feeds)
    feeds["k"][:, :, 64:128] = feeds["v"][:, :, 64:128] = np.nan
    assert_matches(compiled(problem, names, decisions_of(problem, "one token"))(feeds), expected)


@full
@pytest.mark.parametrize("seed", range(6))
def test_any_decisions_of_its_space_are_right(seed, target):
    problem, names = attention_in(exported(size=40), target.host, [None, CACHE_LAYOUTS][seed % 2])
    rng, space = (
        np.random.default_rng(seed),
        BLOCKS.space(problem, lambda x: x if isinstance(x, int) else 64),
    )
    run = compiled(problem, names, {name: int(rng.choice(x)) for name, x in space.items()})
    for each in SIZES:
        feeds = operands(*each, size=40)
        assert_matches(run(feeds), by_definition(problem, names, feeds))


def standard(tokens, keys, masked=False, **attributes):
    feeds = operands(tokens, keys, mask=bool)
    feeds["mask"][0, 0, 0] = False
    q = Fed(feeds["q"], ("n", 6, "s", 16))
    k, v = (Fed(feeds[x], ("n", 2, "t", 16)) for x in "kv")
    mask = [Fed(feeds["mask"], ("n", 1, "s", "t"))] * masked
    return single_node("Attention", q, k, v, *mask, opset=23, **attributes)


def grouped(tokens, keys, sink=None, **attributes):
    qkv = Fed(random(1, tokens, 160), ("n", "s", 160))
    pasts = (Fed(random(1, 2, keys - tokens, 16, seed=j), ("n", 2, "p", 16)) for j in range(2))
    lengths = Fed(i32([keys - 1]), ("n",)), Fed(i32(keys))
    inputs = qkv, None, None, *pasts, *lengths, None, None, None, None, sink
    attributes |= {"domain": "com.microsoft", "num_heads": 6, "kv_num_heads": 2, "results": 3}
    model, feeds = single_node("GroupQueryAttention", *inputs, **attributes)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, feeds


SPELLINGS = {
    "torch": lambda *lengths: (exported(), operands(*lengths)),
    "torch's scaled keys and safe softmax": lambda *lengths: (
        exported(scales_keys=True, zeroes=True),
        operands(*lengths),
    ),
    "Attention": standard,
    "Attention with a blind row": lambda *lengths: standard(*lengths, masked=True, softcap=2.0),
    "GroupQueryAttention": grouped,
    "a capped window": lambda *lengths: grouped(*lengths, local_window_size=40, softcap=1.5),
    "sinks": lambda *lengths: grouped(*lengths, sink=random(6), local_window_size=70),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_shares_its_keys(name):
    problem, _ = attention_in(SPELLINGS[name](3, 5)[0])
    assert default_choice(problem).algorithm == "block_attention"
    assert heads_in_group(AttentionParts.of(problem)) == 3


@full
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_matches_another_engine(name, target):
    feeds = [SPELLINGS[name](*each)[1] for each in [*SIZES, (150, 150)]]
    others = {"oracle": reference} if name.startswith("Attention") else {}
    check(SPELLINGS[name](3, 5)[0], feeds, target, **others)


@full
@pytest.mark.parametrize("lengths", [(1, 256), (1, 300), (20, 270)])
def test_many_fixed_keys(lengths, target):
    model = exported(lengths=lengths, is_open=False)
    assert default_choice(attention_in(model)[0]).algorithm == "block_attention"
    check(model, operands(*lengths), target)


@pytest.mark.parametrize("lengths", [(300, 300), (1, 100)])
def test_an_encoder_and_a_few_fixed_keys_keep_whole_rows(lengths):
    problem, _ = attention_in(exported(lengths=lengths, is_open=False))
    assert default_choice(problem).algorithm == "attention"


def test_unshared_keys_take_blocks_only_if_they_lie_in_blocks():
    model = exported(heads=2)
    for layouts, algorithm in ((None, "attention"), (CACHE_LAYOUTS, "block_attention")):
        assert default_choice(attention_in(model, HOST, layouts)[0]).algorithm == algorithm


def test_weights_that_change_after_the_softmax_keep_whole_rows():
    feeds = {"q": random(9, 8), "kt": random(8, 5), "v": random(5, 4)}
    nodes = [node("MatMul", "q kt", "s"), node("Softmax", "s", "p"), node("Sqrt", "p", "r")]
    shapes = {"kt": (8, "keys"), "v": ("keys", 4)}
    model = make_model([*nodes, node("MatMul", "r v", "y")], feeds, shapes=shapes)
    assert not BLOCKS.applies(attention_in(model)[0])


@gate
@pytest.mark.parametrize("version", ["one token", pytest.param("general", marks=full)])
@pytest.mark.parametrize(
    ("description", "fma"),
    [
        ("llvm -mcpu=haswell -mtriple=x86_64-linux-gnu", "vfmadd231ps"),
        ("llvm -mcpu=skylake-avx512 -mtriple=x86_64-linux-gnu", "vfmadd231ps"),
        ("llvm -mcpu=cortex-a72 -mtriple=aarch64-linux-gnu", r"fmla.*\.4s"),
    ],
)
def test_a_cache_in_blocks_is_read_in_place(description, fma, version):
    cross = Target(description)
    problem, _ = attention_in(exported("Where", size=64), cross, CACHE_LAYOUTS)
    s = BLOCKS.scheduled(problem, decisions_of(problem, version))
    assert not s.nests.keys() & {"keys", "values"}
    listing = assembly(s, cross, problem.symbols)
    assert "gather" not in listing
    # The exponential's loop has shifts, and the products' have none.
    tiles = [x for x in innermost_loops(listing, fma) if not re.search("vpslld|shl", "".join(x))]
    assert tiles
    assert not any(map(spills, tiles))


@full
@pytest.mark.parametrize("version", ["one token", "general"])
@pytest.mark.parametrize(
    ("q", "kt", "v", "group"),
    [
        (("s", 8), (8, "t"), ("t", 5), 1),
        ((4, "s", 8), (8, "t"), ("t", 1), 4),
        ((1, 8), (3, 8, "t"), (3, "t", 8), 1),
        ((2, 3, "s", 1), (2, 1, 1, "t"), (2, 3, "t", 20), 1),
        (("n", 2, 3, "s", 8), ("n", 2, 1, 8, "t"), ("n", 2, 1, "t", 8), 3),
        (("n", "s", 8), ("n", 8, "t"), ("n", "t", 8), 1),
    ],
)
def test_operands_of_any_rank_broadcast(q, kt, v, group, version, target):
    shapes = {"q": q, "kt": kt, "v": v}

    def feeds(tokens, keys):
        sizes = {"n": 2, "s": tokens, "t": keys}
        return {x: random(*(sizes.get(n, n) for n in shape)) for x, shape in shapes.items()}

    nodes = [node("MatMul", "q kt", "s"), node("Softmax", "s", "p"), node("MatMul", "p v", "y")]
    problem, names = attention_in(make_model(nodes, feeds(3, 5), shapes=shapes), target.host)
    assert heads_in_group(AttentionParts.of(problem)) == group
    run = compiled(problem, names, decisions_of(problem, version))
    for each in (feeds(1, 65), feeds(50, 130)):
        assert_matches(run(each), by_definition(problem, names, each))

"""A stream's caches grow where they lie, and give what feeding them back by hand would."""

import copy
import ctypes
import mmap
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper

import tensorkiln as tk
from tensorkiln.base.input_facts import InputFacts
from tensorkiln.export.emulated import emulate_if_foreign
from tensorkiln.from_onnx import compile_model
from tensorkiln.ir.layout import Layout
from tensorkiln.runtime.model import Model, package_of
from tensorkiln.runtime.state_layout import StateLayout
from tests.support.models import assert_matches, ints, make_model, node, onnx_runtime, random
from tests.support.tools import NEOVERSE_N1, needs_arm, needs_opencl

gate, full = pytest.mark.gate, pytest.mark.full
KEYS, VALUES = "2,0,1,3,2:64", "2,0,1,2:64,3"
PAST, PRESENT = ["past_k", "past_v"], ["present_k", "present_v"]
ACROSS_BLOCKS = (5, 1, 57, 1, 1, 70, 1, 500, 1)
"""The new tokens of each step. They end on a block's edge, cross it, and outgrow the memory."""
ANGLES = random(700, 8)


def cached(nodes, inputs, shapes, constants=None, outputs="y", dtype=np.float32, opset=23):
    """A model with two caches of 2 heads of 16."""
    inputs = inputs | dict.fromkeys(PAST, np.zeros((1, 2, 0, 16), dtype))
    shapes = dict.fromkeys(PAST, ("batch", 2, "past", "size")) | shapes
    model = make_model(nodes, inputs, [*outputs.split(), *PRESENT], constants, shapes, opset)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def grouped_feeds(new, lengths, dtype=np.float32, index=0):
    return {
        "qkv": random(len(lengths), new, 128, seed=max(lengths)).astype(dtype),
        "seqlens": np.int32(lengths) - 1,
        "total": np.array(max(lengths), np.int32),
        "index": ints(index),
    }


def grouped(dtype=np.float32, **attributes):
    """GroupQueryAttention, and then a lookup that fails for a wrong `index`."""
    operands = ["qkv", "", "", *PAST, "seqlens", "total", "cos", "sin"]
    attributes |= {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "domain": "com.microsoft"}
    nodes = [
        node("GroupQueryAttention", operands, ["y", *PRESENT], **attributes),
        node("Gather", "y index", "picked", axis=2),
    ]
    shapes = {"qkv": ("batch", "new", 128), "seqlens": ("batch",)}
    tables = {"cos": np.cos(ANGLES).astype(dtype), "sin": np.sin(ANGLES).astype(dtype)}
    return cached(nodes, grouped_feeds(1, [1], dtype), shapes, tables, "y picked", dtype)


def qkv_feeds(new, lengths):
    return {x: random(len(lengths), new, 32, seed=max(lengths) + n) for n, x in enumerate("qkv")}


def spelled(nodes, constants=None, outputs="y"):
    shapes = dict.fromkeys("qkv", ("batch", "new", 32))
    return cached(nodes, qkv_feeds(1, [1]), shapes, constants, outputs)


def standard():
    heads = {"q_num_heads": 2, "kv_num_heads": 2, "is_causal": 1}
    return spelled([node("Attention", [*"qkv", "", *PAST], ["y", *PRESENT], **heads)])


def multi_head():
    attributes = {"num_heads": 2, "unidirectional": 1, "domain": "com.microsoft"}
    operands = [*"qkv", "", "", "", *PAST]
    return spelled([node("MultiHeadAttention", operands, ["y", *PRESENT], **attributes)])


def as_torch_writes(*more, outputs="y"):
    nodes = [
        *(node("Reshape", f"{x} heads", f"{x}4") for x in "qkv"),
        *(node("Transpose", f"{x}4", f"{x}h", perm=[0, 2, 1, 3]) for x in "qkv"),
        *(node("Concat", f"past_{x} {x}h", f"present_{x}", axis=-2) for x in "kv"),
        node("Transpose", "present_k", "columns", perm=[0, 1, 3, 2]),
        node("MatMul", "qh columns", "scores"),
        node("Softmax", "scores", "weights"),
        node("MatMul", "weights present_v", "y"),
    ]
    return spelled([*nodes, *more], {"heads": ints(0, 0, 2, 16)}, outputs)


def steps_of(feeds, counts):
    return [feeds(new, [total]) for new, total in zip(counts, np.cumsum(counts), strict=True)]


def check_stream(model, stream, steps, state=None, tolerance=None):
    """Compares each step with ONNX Runtime's, fed back by hand. Returns the last state."""
    if state is None:
        first = next(iter(steps[0].values()))
        state = dict.fromkeys(PAST, np.zeros((len(first), 2, 0, 16), first.dtype))
    for feeds in steps:
        *expected, keys, values = onnx_runtime(model, feeds | state)
        state = {"past_k": keys, "past_v": values}
        assert_matches(stream.run(feeds), expected, tolerance)
    assert_matches(list(stream.state.values()), list(state.values()), tolerance)
    return state


def layouts(compiled):
    return [state.layout for state in package_of(compiled).manifest.state]


@pytest.fixture(scope="module")
def decoder():
    model = grouped()
    return model, tk.compile(model, state="auto")


@gate
def test_grouped_attention_across_blocks(decoder):
    model, compiled = decoder
    assert layouts(compiled) == [KEYS, VALUES]
    assert compiled.inputs[-1].shape == ("batch", 2, "past", 16)
    assert not any(call.is_conversion for call in package_of(compiled).manifest.calls)
    check_stream(model, compiled.stream(), steps_of(grouped_feeds, ACROSS_BLOCKS))


@gate
@pytest.mark.parametrize("build", [standard, as_torch_writes, pytest.param(multi_head, marks=full)])
def test_other_spellings_grow_in_the_same_way(build):
    compiled = tk.compile(model := build(), state="auto")
    assert layouts(compiled) == [KEYS, VALUES]
    check_stream(model, compiled.stream(), steps_of(qkv_feeds, ACROSS_BLOCKS), tolerance=1e-4)


@gate
def test_a_padded_batch(decoder):
    model, compiled = decoder
    steps = [grouped_feeds(70, [3, 70]), *(grouped_feeds(1, [4 + n, 71 + n]) for n in range(3))]
    check_stream(model, compiled.stream(), steps)


@gate
def test_a_run_takes_and_gives_ordinary_arrays(decoder):
    model, compiled = decoder
    feeds = grouped_feeds(1, [71, 9]) | {x: random(2, 2, 70, 16, seed=len(x)) for x in PAST}
    assert_matches(compiled.run(feeds), onnx_runtime(model, feeds))


@gate
def test_a_stream_goes_on_from_anothers_state_after_loading(decoder, tmp_path):
    model, compiled = decoder
    steps, first = steps_of(grouped_feeds, (64, 1, 70)), compiled.stream()
    state = check_stream(model, first, steps[:1])
    compiled.save(tmp_path / "model.tkm")
    second = tk.load(tmp_path / "model.tkm").stream(first.state)
    for _ in range(2):
        check_stream(model, second, steps[1:], state)
        second.reset()
    first.reset()
    check_stream(model, first, [grouped_feeds(2, [2, 1])])


@pytest.mark.parametrize(
    "wrong",
    [
        grouped_feeds(1, [4, 71], index=999),  # These fail after they have overwritten old rows.
        grouped_feeds(3, [3, 3], index=999),
        grouped_feeds(1, [4, 900]),
        grouped_feeds(1, [71]),
        {},
    ],
)
@gate
def test_a_failed_run_leaves_the_state(decoder, wrong):
    model, compiled = decoder
    stream = compiled.stream()
    with pytest.raises(tk.TensorkilnError):
        stream.run(grouped_feeds(1, [1, 1, 1], index=999))
    state, before = check_stream(model, stream, [grouped_feeds(70, [3, 70])]), stream.state
    with pytest.raises(tk.TensorkilnError):
        stream.run(wrong)
    assert_matches(list(stream.state.values()), list(before.values()), tolerance=0)
    check_stream(model, stream, [grouped_feeds(1, [4, 71])], state)


@gate
def test_caches_of_different_lengths_are_refused(decoder):
    stream = decoder[1].stream({"past_k": random(1, 2, 200, 16), "past_v": random(1, 2, 3, 16)})
    with pytest.raises(tk.TensorkilnError, match="past_v"):
        stream.run(grouped_feeds(1, [201]))


@gate
def test_streams_run_from_several_threads(decoder):
    steps = steps_of(grouped_feeds, (60, *[1] * 40))

    def last_result(_):
        stream = decoder[1].stream()
        return [stream.run(feeds) for feeds in steps][-1]

    with ThreadPoolExecutor(3) as threads:
        for result in threads.map(last_result, range(6)):
            assert_matches(result, last_result(None))


@gate
def test_a_stream_is_not_copied(decoder):
    for duplicate in (copy.copy, pickle.dumps):
        with pytest.raises(TypeError, match="Start another"):
            duplicate(decoder[1].stream())


@gate
def test_a_token_neither_writes_nor_moves_the_old_rows(decoder):
    stream = decoder[1].stream()
    prompt, *tokens = steps_of(grouped_feeds, (513, *[1] * 70))
    stream.run(prompt)
    places = stream._grown._holders[:, :2].tolist()
    protect, old_bytes = ctypes.CDLL(None).mprotect, 512 * 2 * 16 * 4
    for address, _ in places:
        assert protect(ctypes.c_void_p(address), old_bytes, mmap.PROT_READ) == 0
    for feeds in tokens:
        stream.run(feeds)
    assert stream._grown._holders[:, :2].tolist() == places


@pytest.fixture(scope="module")
def recorder():
    """Keeps every `x` along the last axis, and their count, which is state of a fixed size."""
    nodes = [node("Concat", "past x", "present", axis=1), node("Add", "n_in one", "n_out")]
    feeds = {"x": ints(1)[None], "past": ints(1)[None], "n_in": ints(0)}
    shapes = {"x": (1, None), "past": (1, None)}
    model = make_model(nodes, feeds, "present n_out", {"one": ints(1)}, shapes)
    return tk.compile(model, state="auto")


def test_threads_take_turns_on_one_stream(recorder):
    stream = recorder.stream()
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda n: stream.run({"x": np.full((1, 99), n)}), range(300)))
    assert layouts(recorder) == ["1,0,1:64", None]
    assert np.bincount(stream.state["past"][0]).tolist() == [99] * 300
    assert stream.state["n_in"] == 300


@gate
def test_state_grows_in_place_though_the_model_reuses_a_name():
    nodes = [node("Concat", "past x", "present", axis=0), node("Add", "x mask", "y")]
    feeds = {"x": random(1), "mask": random(1), "past": random(1)}
    model = make_model(nodes, feeds, "present y", shapes=dict.fromkeys(feeds, ("length",)))
    stream = tk.compile(model, state="auto").stream()
    for n in (1, 2, 3):
        stream.run({"x": [n] * n, "mask": [0] * n})
    assert stream._grown and stream.state["past"].tolist() == [1, 2, 2, 3, 3, 3]


def test_a_large_state_survives_each_move(recorder):
    stream, parts = (
        recorder.stream(),
        [random(1, n, dtype=np.int64) for n in (0, 9, 3 << 20, 7 << 19)],
    )
    for x in parts:
        stream.run({"x": x})
    assert np.array_equal(stream.state["past"], np.concatenate(parts, axis=1))


@pytest.mark.parametrize("text", [KEYS, VALUES, "0,0:64,1,2,3", "3,0,1,2,3:64"])
def test_the_runtime_lays_state_out_as_the_compiler_does(text):
    x, layout = random(2, 3, 70, 65), StateLayout.parse(text, 4)
    assert np.array_equal(layout.pack(x), Layout.parse(text).pack(x))
    assert np.array_equal(layout.unpack(layout.pack(x), x.shape), x)


@full
@pytest.mark.parametrize(
    "attributes", [{"local_window_size": 20}, {"rotary_interleaved": 1, "smooth_softmax": 1}]
)
def test_attributes_of_grouped_attention(attributes):
    compiled = tk.compile(model := grouped(**attributes), state="auto")
    assert layouts(compiled) == [KEYS, VALUES]
    check_stream(model, compiled.stream(), steps_of(grouped_feeds, ACROSS_BLOCKS))


@full
def test_a_cache_of_float16_grows_in_place():
    compiled = tk.compile(model := grouped(np.float16), state="auto")
    assert layouts(compiled) == [KEYS, VALUES]
    steps = steps_of(lambda *sizes: grouped_feeds(*sizes, np.float16), (63, 1, 1))
    check_stream(model, compiled.stream(), steps, tolerance=4e-3)


@gate
@pytest.mark.parametrize("is_private", [True, pytest.param(False, marks=full)])
def test_a_cache_that_evicts(is_private):
    """It starts with room for a window. Where no caller sees it, it grows instead."""
    model = grouped(local_window_size=8, sliding_window_cache=1)
    package = compile_model(
        model, tk.Target(), known=InputFacts(has_private_caches=is_private), state="auto"
    ).package
    stream, whole = Model(package).stream(), grouped(local_window_size=8)
    assert stream.state["past_k"].shape == (1, 2, 0 if is_private else 8, 16)
    assert package.manifest.state[0].layout == (KEYS if is_private else None)
    state = dict.fromkeys(PAST, random(1, 2, 0, 16))
    for feeds in steps_of(grouped_feeds, (3, 1, 12, 1, 1)):
        *expected, state["past_k"], state["past_v"] = onnx_runtime(whole, feeds | state)
        assert_matches(stream.run(feeds), expected)


@gate
def test_inspect_says_why_a_state_is_copied_and_export_refuses_blocks(cli):
    model = as_torch_writes(node("Neg", "past_v", "other"), outputs="y other")
    onnx.save(model, "model.onnx")
    cli("compile", "model.onnx", "--state", "auto", "--json").report()
    keys, values = cli("inspect", "model.tkm", "--json").report()["state"]
    assert (keys["layout"], values["copied_because"]) == (KEYS, "something else reads its input")
    check_stream(model, tk.load("model.tkm").stream(), steps_of(qkv_feeds, (3, 1)), tolerance=1e-4)
    assert "without state" in cli("export", "model.tkm", "-o", "out").refusal()


@full
@pytest.mark.parametrize(
    "other",
    [pytest.param("opencl", marks=needs_opencl), pytest.param(NEOVERSE_N1, marks=needs_arm)],
)
def test_a_device_and_an_emulator_feed_the_state_back(other):
    compiled = emulate_if_foreign(tk.compile(model := grouped(), other, state="auto"))
    check_stream(model, compiled.stream(), steps_of(grouped_feeds, (63, 1, 1)))

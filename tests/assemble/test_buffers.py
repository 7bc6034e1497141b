"""Concatenations, slices and updates copy nothing where that is safe, and say why where not."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.from_onnx import compile_model
from tensorkiln.runtime.model import package_of
from tests.models.light_graphs import light_graph
from tests.support.models import (
    assert_matches,
    ints,
    make_model,
    node,
    onnx_runtime,
    random,
    reference,
    run_anywhere,
)

MOVES = {"concat", "slice", "reshape", "transpose", "copy"}
IMAGE, ROWS = {"x": random(2, 16, 6, 16)}, {"x": random(6, 32)}
CONSTANTS = {f"w{n}": random(16, 16, 1, 1, seed=n) for n in range(3)}
CONSTANTS |= {"wide": random(16, 32, 1, 1), "wider": random(16, 48, 1, 1)}
CONSTANTS |= {f"m{n}": random(32, 32, seed=n) for n in range(2)}
CONSTANTS |= {"one": np.int64(1), "at": ints([4], [1]), "new": random(2, 32)}
A, B = (node("MatMul", f"x m{n}", name) for n, name in enumerate("ab"))


def build(nodes, feeds, target="llvm", outputs="y", shapes=None, constants=None, opset=21):
    """Compiles a model, checks its results on each of `feeds`, and returns its manifest."""
    feeds = feeds if isinstance(feeds, list) else [feeds]
    read = {name for each in nodes for name in each.input}
    constants = {k: x for k, x in (CONSTANTS | (constants or {})).items() if k in read}
    model = make_model(nodes, feeds[0], outputs, constants, shapes, opset)
    compiled, oracle = tk.compile(model, target), onnx_runtime if opset == 21 else reference
    for each in feeds:
        assert_matches(run_anywhere(compiled, each), oracle(model, each))
    return package_of(compiled).manifest


def moves(manifest):
    return [call.operators for call in manifest.calls if set(call.operators) <= MOVES]


def joins(manifest):
    return any("concat" in call.operators for call in manifest.calls)


def reasons(manifest):
    return [copy.reason for copy in manifest.copies]


def conv(source, weights, result):
    return node("Conv", [source, weights], result)


@pytest.mark.parametrize("axis", [1, *(pytest.param(n, marks=pytest.mark.full) for n in (0, 2, 3))])
def test_convolutions_write_into_their_concatenation(axis, target):
    nodes = [conv("x", "w0", "a"), conv("x", "w1", "b"), node("Concat", "a b", "c", axis=axis)]
    manifest = build([*nodes, conv("c", "wide" if axis == 1 else "w2", "y")], IMAGE, target)
    assert not joins(manifest)


DENSE_BLOCK = [
    conv("x", "w0", "a"),
    conv("a", "w1", "b"),
    node("Concat", "a b", "ab", axis=1),
    conv("ab", "wide", "c"),
    node("Concat", "ab c", "abc", axis=1),
    conv("abc", "wider", "y"),
]


def test_nested_concatenations_are_one_buffer():
    manifest = build(DENSE_BLOCK, IMAGE)
    assert not joins(manifest)
    assert manifest.unplanned_bytes <= 4 * IMAGE["x"].nbytes  # The three parts, and the result.


@pytest.mark.full
def test_open_sizes_need_no_copy(target):
    feeds = [IMAGE, {"x": random(1, 16, 3, 5)}]
    manifest = build(DENSE_BLOCK, feeds, target, shapes={"x": ("n", 16, "h", "w")})
    assert not joins(manifest)


@pytest.mark.parametrize("channels", [64, 67])
@pytest.mark.full
def test_dot_products_read_a_part_in_place(channels):
    def layer(source, weights, result):
        return node("QLinearConv", f"{source} unit zero {weights} unit none coarse zero", result)

    nodes = [layer("x", "q0", "a"), layer("a", "q1", "b"), node("Concat", "a b", "c", axis=1)]
    constants = {"unit": np.float32(1), "coarse": np.float32(1024)}
    constants |= {"zero": np.uint8(0), "none": np.int8(0)}
    for n, depth in enumerate((8, channels, 2 * channels)):
        constants[f"q{n}"] = random(channels, depth, 1, 1, dtype=np.int8) // 4
    feeds = {"x": random(1, 8, 5, 7, dtype=np.uint8)}
    assert not joins(build([*nodes, layer("c", "q2", "y")], feeds, constants=constants))


def test_a_pitch_may_be_open():
    nodes = [A, node("MatMul", "z m1", "b"), node("Concat", "a b", "y", axis=1)]
    feeds = [{"x": random(2, n, 32), "z": random(2, k, 32)} for n, k in ((3, 1), (0, 2), (5, 9))]
    assert not moves(build(nodes, feeds, shapes={"x": (2, "n", 32), "z": (2, "k", 32)}))


@pytest.mark.full
def test_a_kernel_is_shared_by_results_of_any_pitch():
    nodes = [conv("x", "w0", "s"), conv("s", "w1", "t"), conv("t", "w2", "a"), conv("t", "w0", "b")]
    nodes += [node("Concat", "a b", "c", axis=1), conv("c", "wide", "y")]
    manifest = build(nodes, IMAGE)
    assert not joins(manifest)
    assert len({call.kernel for call in manifest.calls[1:4]}) == 1


def test_only_the_part_that_cannot_be_placed_is_copied(target):
    manifest = build([A, B, node("Concat", "a b x", "y", axis=1)], ROWS, target)
    assert manifest.calls[-1].results == ("float32[6, 32]",)
    assert [(x.type, x.reason) for x in manifest.copies] == [
        ("float32[6, 32]", "an operand is an input")
    ]


def test_a_tensor_that_is_split_and_joined_again_stays_where_it_is(target):
    nodes = [A, node("Split", "a", "p q", axis=0, num_outputs=2), node("MatMul", "q m1", "r")]
    assert not moves(build([*nodes, node("Concat", "p q r", "y", axis=0)], ROWS, target))


@pytest.mark.parametrize("axis", range(2))
def test_the_parts_of_a_split_are_read_in_place(axis, target):
    nodes = [A, node("Split", "a", "p q", axis=axis, num_outputs=2)]
    nodes += [node("CumSum", "p one", "y"), node("CumSum", "q one", "z")]
    assert not moves(build(nodes, ROWS, target, "y z"))


def test_a_gpu_is_given_no_misaligned_part(target):
    nodes = [
        node("MatMul", "x odd", "a"),
        node("MatMul", "z m0", "b"),
        node("Concat", "a b", "y", axis=1),
    ]
    feeds = {"x": random(1, 32), "z": random(1, 32, seed=1)}
    manifest = build(nodes, feeds, target, constants={"odd": random(32, 5)})
    assert ["a multiple of 16" in x for x in reasons(manifest)] == [True] * manifest.has_device


def sliced(step):
    bounds = {"from": ints(1), "to": ints(5), "axes": ints(0), "steps": ints(step)}
    return node("Slice", "a from to axes steps", "s"), bounds


def test_a_slice_keeps_its_operand_alive(target):
    cut, bounds = sliced(1)
    nodes = [A, cut, B, node("MatMul", "b m0", "c"), node("MatMul", "c m0", "z")]
    nodes.append(node("CumSum", "s one", "y"))
    assert not moves(build(nodes, ROWS, target, "y z", constants=bounds))


def test_a_slice_with_a_step_is_copied():
    cut, bounds = sliced(2)
    manifest = build([A, cut, node("CumSum", "s one", "y")], ROWS, constants=bounds)
    assert reasons(manifest) == ["the slice has a step other than 1"]


REFUSALS = {
    "it takes one tensor twice, or in another order": (
        [A, node("Concat", "a a", "y", axis=0)],
        "y",
    ),
    "an operand is a result too": ([A, B, node("Concat", "a b", "y", axis=0)], "y a"),
    "an operand is already written into another tensor": (
        [A, B, node("Concat", "a b", "y", axis=0), node("Concat", "b a", "z", axis=0)],
        "y z",
    ),
    "a part lies between others that a kernel has to write": (
        [A, node("Neg", "x", "n"), node("Abs", "x", "p"), node("Concat", "n a p", "y", axis=0)],
        "y",
    ),
    "an operand is an input": ([node("ScatterND", "x at new", "y")], "y"),
    "the tensor that it updates is still needed": (
        [A, node("ScatterND", "a at new", "u"), node("Sub", "u a", "y")],
        "y",
    ),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_copy_that_remains_has_its_reason(reason):
    nodes, outputs = REFUSALS[reason]
    assert reasons(build(nodes, ROWS, outputs=outputs)) == [reason]


def test_a_part_is_not_written_before_its_size_is_checked():
    nodes = [A, node("MatMul", "z m1", "b"), node("Concat", "a b", "y", axis=1)]
    feeds, shapes = {**ROWS, "z": random(6, 32, seed=1)}, {"x": ("n", 32), "z": ("k", 32)}
    manifest = build(nodes, feeds, shapes=shapes)
    assert reasons(manifest) == ["the sizes of the parts are checked only at run time"]


def test_updates_reuse_an_operand_that_dies(target):
    nodes = [
        A,
        node("ScatterND", "a at new", "u"),
        node("ScatterND", "u at new", "y", reduction="add"),
    ]
    manifest = build(nodes, ROWS, target)
    assert not manifest.copies
    assert manifest.unplanned_bytes <= 2 * ROWS["x"].nbytes * manifest.has_device


def test_an_update_spares_a_slice_that_it_reads(target):
    cut, bounds = sliced(1)
    nodes = [A, cut, node("ScatterND", "a rows s", "y")]
    manifest = build(nodes, ROWS, target, constants={**bounds, "rows": ints([2], [3], [4], [5])})
    assert reasons(manifest) == ["it is still needed after an update of the same memory"]


def test_an_update_spares_a_part_that_is_read_after_it(target):
    nodes = [A, B, node("Concat", "a b", "c", axis=0), node("ScatterND", "c at new", "y")]
    manifest = build([*nodes, node("CumSum", "a one", "z")], ROWS, target, "y z")
    assert reasons(manifest) == ["it is still needed after an update of the same memory"]


def cache_update(mode, axis):
    run = random(*(2 if each == axis else size for each, size in enumerate((2, 5, 32))))
    feeds = {"x": random(2, 5, 32), "run": run, "starts": ints(3, 0)}
    scatter = node("TensorScatter", "a n starts", "y", mode=mode, axis=axis)
    return [A, node("Neg", "run", "n"), scatter], feeds


@pytest.mark.parametrize("axis", [1, pytest.param(2, marks=pytest.mark.full)])
@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_a_cache_is_updated_in_place(mode, axis, target):
    nodes, feeds = cache_update(mode, axis)
    wrapping = [{**feeds, "starts": ints(4, 31)}] * (mode == "circular")
    manifest = build(nodes, [feeds, *wrapping], target, opset=24)
    assert not manifest.copies
    constants = {"m0": CONSTANTS["m0"]}
    *_, (_, update) = compile_model(
        make_model(nodes, feeds, "y", constants, opset=24), target
    ).launches
    assert update.problem.in_place
    if not target.has_device:  # A device's arena also holds the mirrors of inputs and results.
        assert not manifest.unplanned_bytes


@pytest.mark.parametrize("start", [-1, 4, 1 << 62])
def test_an_update_outside_the_cache_fails(start, target):
    nodes, feeds = cache_update("linear", 1)
    compiled = tk.compile(make_model(nodes, feeds, "y", {"m0": CONSTANTS["m0"]}, opset=24), target)
    with pytest.raises(tk.TensorkilnError, match=f"an update at {start} does not fit"):
        run_anywhere(compiled, {**feeds, "starts": ints(0, start)})


@pytest.mark.full
def test_a_loop_joins_and_updates_in_place(target):
    inside = [A, B, node("Concat", "a b", "c", axis=0), node("ScatterND", "c at new", "row")]
    inside += [node("Neg", "x", "next"), node("Identity", "going", "still")]
    feeds = {"i": np.int64(0), "going": np.bool_(True), **ROWS}
    constants = {name: CONSTANTS[name] for name in ("m0", "m1", "at", "new")}
    body = make_model(inside, feeds, "still next row", constants).graph
    loop = node("Loop", ["count", "", "start"], "last y", body=body)
    manifest = build([loop], {"start": ROWS["x"]}, target, constants={"count": np.int64(3)})
    assert not joins(manifest)
    assert "a loop hands on the last value that it carried" in reasons(manifest)
    assert not any("Scatter" in name for copy in manifest.copies for name in copy.nodes)


SCATTER = node("ScatterND", "x at new", "u", reduction="add")
CARRYING = {
    "updated twice": (
        [SCATTER, node("Neg", "u", "row"), node("ScatterND", "u at new", "next", reduction="mul")],
        [],
    ),
    "read afterwards": (
        [SCATTER, node("Identity", "u", "next"), node("Sub", "u x", "row")],
        ["the tensor that it updates is still needed"],
    ),
    "not handed on": (
        [SCATTER, node("Neg", "u", "next"), node("Abs", "u", "row")],
        ["the loop does not carry the result in place of the operand"],
    ),
}


@pytest.mark.parametrize("case", CARRYING)
def test_a_loop_updates_what_it_carries_in_place(case, target):
    inside, expected = CARRYING[case]
    feeds = {"i": np.int64(0), "going": np.bool_(True), **ROWS}
    constants = {name: CONSTANTS[name] for name in ("m0", "at", "new")}
    nodes = [*inside, node("Identity", "going", "still")]
    body = make_model(nodes, feeds, "still next row", constants).graph
    nodes = [
        node("Loop", ["count", "", "start"], "last y", body=body),
        node("Sub", "last start", "z"),
    ]
    runs = [{"start": ROWS["x"], "count": np.array(count)} for count in (3, 1)]
    manifest = build(nodes, runs, target, "y z")
    assert [x.reason for x in manifest.copies if "Scatter" in "".join(x.nodes)] == expected


@pytest.mark.full
@pytest.mark.parametrize("name", ["squeezenet", "inception_v2", "densenet121"])
def test_a_real_network_copies_nothing(name):
    manifest = package_of(tk.compile(light_graph(name))).manifest
    assert not manifest.copies and not moves(manifest)


@pytest.mark.full
def test_a_model_that_shares_buffers_can_be_tuned(tmp_path):
    constants = {name: CONSTANTS[name] for name in ("w0", "w1", "wide", "wider")}
    model = make_model(DENSE_BLOCK, IMAGE, "y", constants)
    tk.tune(model, tmp_path, trials=12, time_budget=60)
    compiled = tk.compile(model, database=tmp_path)
    assert_matches(compiled.run(IMAGE), onnx_runtime(model, IMAGE))


def test_inspect_shows_each_copy_in_lines_that_fit(cli, tmp_path, monkeypatch):
    joined = node("Concat", "a x", "y", axis=0, name="a/long/name/" * 9)
    model = make_model([A, joined], ROWS, "y", {"m0": CONSTANTS["m0"]})
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    monkeypatch.setenv("COLUMNS", "60")
    shown = cli("inspect", tmp_path / "model.onnx").stdout.split("Copies that remain: 1\n")[1]
    lines = shown.split("\n\n")[0].splitlines()
    assert max(map(len, lines)) <= 60
    assert " ".join(" ".join(lines).split()).endswith("[6, 32], because an operand is an input.")
    (copy,) = cli("inspect", tmp_path / "model.onnx", "--json").report()["copies"]
    assert copy["reason"] == "an operand is an input"

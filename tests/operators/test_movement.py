import numpy as np
import pytest

from tensorkiln.base.errors import InputError
from tests.support.models import (
    Fed,
    assert_matches,
    check,
    compile_for,
    ints,
    make_model,
    node,
    random,
    reference,
    single_node,
)

END = np.iinfo(np.int64).max
X = Fed(random(3, 10, 19))
CASES = {
    "transpose": ("Transpose", [Fed(random(67, 131))], {}),
    "transpose bytes": ("Transpose", [Fed(random(3, 5, 37, dtype=np.uint8))], {"perm": [2, 0, 1]}),
    "reshape": ("Reshape", [X, ints(0, -1, 5)], {}),
    "slice": ("Slice", [X, ints(1, -2), ints(END, -END), ints(1, 2), ints(3, -2)], {}),
    "slice to nothing": ("Slice", [X, ints(5), ints(2), ints(1)], {}),
    "split": ("Split", [X], {"axis": -1, "num_outputs": 3, "results": 3}),
    "concat": ("Concat", [X, random(3, 10, 1), Fed(random(3, 10, 0)), X], {"axis": 2}),
    "expand": ("Expand", [Fed(random(5, 1)), ints(2, 1, 21)], {}),
    "tile": ("Tile", [X, ints(2, 1, 3)], {}),
    "pad and crop": ("Pad", [X, ints(0, -2, 3, 1, 1, -4), np.float32(7)], {}),
    "pad edge": ("Pad", [X, ints(0, 2, 3, 1, -1, 9)], {"mode": "edge"}),
    "pad reflect": ("Pad", [X, ints(2, 18, 9, 0), None, ints(1, -1)], {"mode": "reflect"}),
    "pad wrap": ("Pad", [X, ints(0, 2, 3, 1, 1, 9)], {"mode": "wrap"}),
    "depth to space": ("DepthToSpace", [Fed(random(2, 12, 3, 5))], {"blocksize": 2, "mode": "CRD"}),
    "space to depth": ("SpaceToDepth", [Fed(random(2, 2, 6, 9))], {"blocksize": 3}),
    "triangle": ("Trilu", [X, Fed(np.int64(-2))], {"upper": 0}),
    "gather rows": ("Gather", [random(50, 35), Fed(ints(3, -1, 49, 0, -50, 3).reshape(2, 3))], {}),
    "gather columns": ("Gather", [X, Fed(np.int32([18, -19, 4]))], {"axis": 2}),
    "gather one": ("Gather", [X, np.int64(-1)], {"axis": 1}),
    "gather elements": (
        "GatherElements",
        [X, Fed(random(2, 4, 19, dtype=np.int64) % 20 - 10)],
        {"axis": 1},
    ),
    "gather nd": ("GatherND", [X, Fed(ints(1, -1, 9, 0, -10, 7).reshape(3, 2))], {"batch_dims": 1}),
    "one hot": ("OneHot", [Fed(ints(0, -1, 9, 4)), np.int64(5), np.float32([2, 3])], {"axis": 0}),
    "reverse": ("ReverseSequence", [X, Fed(ints(10, 1, 4))], {"batch_axis": 0, "time_axis": 1}),
}


@pytest.mark.parametrize(("op", "operands", "attributes"), CASES.values(), ids=CASES)
def test_fixed_shapes(target, op, operands, attributes):
    check(*single_node(op, *operands, **attributes), target, tolerance=0)


@pytest.mark.parametrize("case", ["reshape", "slice", "tile", "pad reflect", "gather one"])
def test_symbolic_shapes(target, case):
    op, (x, *rest), attributes = CASES[case]
    model, feeds = single_node(op, Fed(x.array, ("a", "b", "c")), *rest, **attributes)
    check(model, [feeds, {"x0": random(1, 15, 33)}], target, tolerance=0)


@pytest.mark.parametrize(
    ("op", "fixed", "runs"),
    [
        ("Reshape", [X], [[ints(0, -1)], [ints(57, 10)], [ints(-1, 0)]]),
        ("Expand", [Fed(random(3, 1))], [[ints(1, 9)], [ints(3, 0)]]),
        ("Pad", [Fed(random(9))], [[ints(2, 20)], [ints(-3, 1)]]),
        ("ConstantOfShape", [], [[ints(2, 19)], [ints(0, 1)]]),
        ("Range", [], [list(ints(2, 40, 3)), list(ints(5, -6, -5)), list(ints(5, 0, 1))]),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_extents_from_data(target, op, fixed, runs):
    model, feeds = single_node(op, *fixed, *map(Fed, runs[0]))
    varied = [{f"x{j}": np.asarray(x) for j, x in enumerate(run, len(fixed))} for run in runs]
    check(model, [feeds | each for each in varied], target, tolerance=0)


def test_slice_bounds_and_steps_from_data(target):
    model, feeds = single_node("Slice", X, Fed(ints(0)), Fed(ints(0)), ints(2), Fed(ints(1)))
    bounds = [(2, END, 1), (-1, -END, -3), (4, 4, 1), (100, 3, -1), (-100, -2, END)]
    runs = [feeds | {"x1": ints(a), "x2": ints(b), "x4": ints(step)} for a, b, step in bounds]
    check(model, runs, target, oracle=reference, tolerance=0)


def test_chain_of_views(target):
    nodes = [
        node("Transpose", "x", "turned", perm=[2, 0, 1]),
        node("Reshape", "turned shape", "merged"),
        node("Slice", "merged one end one two", "odd"),
        node("Neg", "odd", "negated"),
        node("Concat", "negated merged", "y", axis=1),
    ]
    constants = {"shape": ints(-1, 15), "one": ints(1), "two": ints(2), "end": ints(END)}
    feeds = {"x": X.array}
    check(make_model(nodes, feeds, "y merged", constants), feeds, target, tolerance=0)


def test_an_index_out_of_range_fails_only_that_run(target):
    table = random(50, 35)
    run = compile_for(single_node("Gather", table, Fed(ints(0, 0)))[0], target)
    for index in (50, -51, END):
        with pytest.raises(InputError, match=f"index {index} is out of range"):
            run({"x1": ints(1, index)})
    assert_matches(run({"x1": ints(1, 2)}), [table[1:3]], tolerance=0)


def test_a_shape_from_data_is_checked(target):
    run = compile_for(single_node("Reshape", X, Fed(ints(1, 1)))[0], target)
    for shape in (ints(7, 7), ints(-1, -1), ints(-2, 5), ints(1 << 40, 1 << 40)):
        with pytest.raises(InputError, match="Reshape 'it'"):
            run({"x0": X.array, "x1": shape})

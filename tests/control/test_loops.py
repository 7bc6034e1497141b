import numpy as np
import pytest

from tensorkiln.base.errors import DeviceError, InputError
from tests.support.models import check, compile_for, ints, make_model, node, random
from tests.support.subgraphs import branch, loop, subgraph

YES = np.array(True)
X = random(2, 3)


def trips(*counts, **feeds):
    return [{"m": np.array(count), **feeds} for count in counts]


def test_carried_values_and_scan_outputs(target):
    body = [node("MatMul", "a w", "p"), node("Tanh", "p", "t"), node("Add", "b r", "s")]
    body += [node("Identity", "t", "row"), node("Identity", "i", "number")]
    nodes = [node("Relu", "x", "r")]
    nodes.append(loop("m c r x", "u v rows k", body, "a b", "s t row number:i", w=random(3, 3)))
    nodes.append(node("Sub", "u v", "y"))
    model = make_model(nodes, trips(1, x=X, c=YES)[0], "y rows k", shapes={"x": ("n", 3)})
    check(model, trips(1, 2, 7, x=X, c=YES) + trips(3, x=random(40, 3), c=YES), target)
    for feeds in trips(0, -3, x=X, c=YES) + trips(5, x=X, c=~YES):
        empty = [np.maximum(X, 0) - X, np.zeros((0, 2, 3), np.float32), ints()]
        check(model, feeds, target, expected=empty)


def test_a_while_loop_grows_its_scan_outputs(target):
    body = [node("Add", "a x", "s"), node("Less", "i m", "more"), node("Identity", "s", "row")]
    nodes = [loop(["", "c", "x"], "y rows", body, "a", "s row")]
    model = make_model(nodes, trips(1, x=X)[0], "y rows", {"c": YES})
    check(model, trips(0, 1000, 3, x=X), target)


def test_without_cond_the_condition_of_the_body_is_ignored(target):
    body = [node("Add", "a x", "s"), node("Less", "i i", "more")]
    model = make_model([loop(["m", "", "x"], "y", body, "a", "s")], trips(3, x=X)[0])
    check(model, trips(3, x=X), target, expected=[4 * X])


def test_a_carried_value_changes_its_shape(target):
    body = [node("Concat", "a x", "longer", axis=0), node("ReduceSum", "longer", "sum", keepdims=0)]
    body.append(node("Transpose", "b", "turned"))
    nodes = [loop("m c x x", "y z sums", body, "a b", "longer turned sum")]
    model = make_model(nodes, trips(1, x=X)[0], "y z sums", {"c": YES})
    check(model, trips(1, 30, 2, x=X), target)
    check(model, trips(0, x=X), target, expected=[X, X, np.zeros(0, np.float32)])


def test_a_carried_value_that_changes_its_rank_is_unrolled(target):
    body = [node("Unsqueeze", "a zero", "deeper")]
    nodes = [loop("m c x", "y", body, "a", "deeper", zero=ints(0))]
    run = compile_for(make_model(nodes, trips(1, x=X)[0], "y", {"c": YES}), target)
    assert [run(feeds)[0].shape for feeds in trips(2, 0, x=X)] == [(1, 1, 2, 3), (2, 3)]


def test_nested_loops_and_branches(target):
    then = subgraph([node("Add", "b x", "up")], "", "up")
    otherwise = subgraph(
        [
            node("Concat", "b x", "two", axis=1),
            node("Split", "two", "_ cut", axis=1, num_outputs=2),
        ],
        "",
        "cut",
    )
    inner = [node("Less", "inner_i two_", "early"), branch("early", "next", then, otherwise)]
    body = [loop("i c a", "s", inner, "b", "next", prefix="inner_"), node("Sin", "s", "row")]
    nodes = [loop("m c x", "y rows", body, "a", "s row")]
    model = make_model(nodes, trips(1, x=X)[0], "y rows", {"c": YES, "two_": np.array(2)})
    check(model, trips(6, 3, x=X), target)


def test_scan_outputs_must_keep_one_shape(target):
    body = [node("Gather", "sizes i", "n"), node("Range", "zero n one", "row")]
    nodes = [loop("m c", "y", body, "", "row:i", zero=np.array(0), one=np.array(1))]
    model = make_model(nodes, trips(1, sizes=ints(3, 3, 4))[0], "y", {"c": YES})
    run = compile_for(model, target)
    with pytest.raises(InputError, match="Loop 'loop': the tensors differ along axis 0: 3 and 4"):
        run(trips(3, sizes=ints(3, 3, 4))[0])
    with pytest.raises(InputError, match="Gather for 'n': index 3 is out of range"):
        run(trips(4, sizes=ints(3, 3, 3))[0])
    assert run(trips(2, sizes=ints(3, 3, 4))[0])[0].tolist() == [[0, 1, 2]] * 2


def test_a_trip_count_too_large_for_its_scan_output_is_an_error(target):
    model = make_model([loop("m", "y", [node("Neg", "x", "row")], "", "row")], trips(1, x=X)[0])
    error = DeviceError if target.has_device else InputError
    with pytest.raises(error, match=r"too large|no memory|too little memory"):
        compile_for(model, target)(trips(2**62, x=X)[0])


def test_a_carried_value_that_stays_the_same(target):
    body = [node("Identity", "a", "same"), node("Mul", "a b", "p")]
    nodes = [loop("m c x x", "y z", body, "a b", "same p")]
    check(make_model(nodes, trips(1, x=X)[0], "y z", {"c": YES}), trips(3, 0, x=X), target)


def test_a_body_that_never_runs_need_not_fit_its_operands(target):
    nodes = [loop("m c", "y", [node("Pad", "x cut", "row")], "", "row", cut=ints(0, 0, -5, 0))]
    model = make_model(nodes, trips(0, x=X)[0], "y", {"c": YES}, {"x": ("n", 3)})
    check(model, trips(0, x=X), target, expected=[np.zeros((0, 0, 3), np.float32)])


def test_each_iteration_draws_anew(target):
    nodes = [loop("m c", "y", [node("RandomUniformLike", "x", "row")], "", "row")]
    run = compile_for(make_model(nodes, trips(1, x=X)[0], "y", {"c": YES}), target)
    (rows,) = run(trips(4, x=X)[0])
    assert len({row.tobytes() for row in rows}) == 4


def test_the_body_ends_a_loop_with_neither_count_nor_condition(target):
    body = [node("Add", "a x", "s"), node("Less", "i m", "more"), node("Identity", "s", "row")]
    nodes = [loop(["", "", "x"], "y rows", body, "a", "s row")]
    check(make_model(nodes, trips(1, x=X)[0], "y rows"), trips(0, 5, x=X), target)


@pytest.mark.parametrize("direction", [0, 1])
def test_scan_stops_each_sequence_at_its_length(direction, target):
    body = subgraph([node("Add", "s p", "t"), node("Neg", "t", "n")], "s p", "t n")
    for info in (*body.input, *body.output):
        info.type.tensor_type.shape.dim.add(dim_value=2)
    attributes = {"body": body, "num_scan_inputs": 1, "directions": [direction]}
    feeds = {"lengths": np.array([4, 1, 2]), "first": random(3, 2), "a": random(3, 4, 2)}
    scan = node("Scan", "lengths first a", "y rows", **attributes)
    check(make_model([scan], feeds, "y rows", opset=8), feeds, target)


def scan_model(feeds, shapes):
    nodes = [node("Mul", "p q", "pq"), node("Add", "s pq", "t"), node("Neg", "t", "n")]
    scan = node(
        "Scan",
        "first a b",
        "last y z",
        body=subgraph(nodes, "s p q", "t pq n"),
        num_scan_inputs=2,
        scan_input_axes=[-1, 0],
        scan_input_directions=[1, 0],
        scan_output_axes=[0, -1],
        scan_output_directions=[0, 1],
    )
    return make_model([scan], feeds, "last y z", shapes=shapes)


def scanned(length, other=None):
    return {"first": random(3), "a": random(3, length), "b": random(other or length, 3)}


def test_scan_with_axes_and_directions(target):
    model = scan_model(scanned(4), {"a": (3, "t"), "b": ("u", 3)})
    check(model, [scanned(4), scanned(1)], target)
    with pytest.raises(InputError, match="lengths 4 and 5"):
        compile_for(model, target)(scanned(4, 5))


@pytest.mark.parametrize("shapes", [{}, {"a": (3, "t"), "b": ("t", 3)}])
def test_scan_over_nothing(shapes, target):
    expected = [random(3), random(0, 3), random(3, 0)]
    check(scan_model(scanned(0), shapes), scanned(0), target, expected=expected)

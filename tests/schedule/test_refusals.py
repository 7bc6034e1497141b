"""An illegal step is refused with its reason, and leaves the schedule as it was."""

import pytest

from tensorkiln import schedule as step
from tensorkiln.base.errors import ScheduleError
from tensorkiln.codegen.llvm.statements import emit_kernel
from tensorkiln.ir import loops
from tensorkiln.ir.index import symbol
from tensorkiln.ir.printer import format_function
from tensorkiln.ir.tensor import compute
from tensorkiln.schedule import Schedule, lower, replay
from tensorkiln.targets.gpu import vocabulary as gpu
from tests.schedule import programs

AT_ROW = ["compute_at", {"stage": "sums", "loop": "out/m"}]


def kind(loop, name):
    return ["annotate", {"loop": loop, "kind": name}]


@pytest.mark.parametrize(
    ("trace", "reason"),
    [
        ([["split", {"loop": "out/q", "factor": 2}]], "no loop 'out/q'; there are out/m, out/n"),
        ([["split", {"loop": "out/m", "factor": 0}]], "positive integer"),
        ([["split", {"loop": "out/m", "factor": 2, "tail": "skip"}]], "tail policy"),
        ([AT_ROW, ["split", {"loop": "out/m", "factor": 2}]], "holds a stage"),
        ([["fuse", {"loops": ["sums/m", "sums/k"]}]], "adjacent"),
        ([["fuse", {"loops": ["sums/n", "sums/k"]}]], "reduction loop cannot be fused"),
        ([["reorder", {"loops": ["out/m", "sums/m"]}]], "one stage"),
        ([kind("sums/k", "parallel")], "update the same element"),
        ([kind("out/m", "vectorised")], "must be the innermost"),
        ([kind("out/n", "vectorised"), ["reorder", {"loops": ["out/n", "out/m"]}]], "innermost"),
        ([kind("out/m", "parallel"), kind("sums/n", "parallel"), AT_ROW], "both parallel"),
        ([["unswitch", {"loop": "out/m"}]], "not a choice between two values"),
        ([["inline", {"stage": "sums"}]], "is a reduction"),
        ([["inline", {"stage": "out"}]], "is a result"),
        ([["compute_at", {"stage": "out", "loop": "sums/m"}]], "result of the kernel"),
        ([["consume_at", {"stage": "out", "loop": "sums/k"}]], "still being reduced"),
        ([["store_at", {"stage": "sums", "loop": "out/m"}]], "outside out/m"),
        ([["precompute", {"tensor": "a", "layout": "0,1"}]], "not constant"),
        ([["transform_layout", {"stage": "sums", "layout": "0"}]], "has 2 axes"),
        (
            [
                ["reorder", {"loops": ["sums/k", "sums/m"]}],
                ["separate_init", {"loop": "sums/n"}],
            ],
            "initialised again",
        ),
        (
            [
                kind("out/n", "parallel"),
                ["compute_at", {"stage": "sums", "loop": "out/n"}],
                ["store_at", {"stage": "sums", "loop": "out/m"}],
            ],
            "would share one buffer",
        ),
        (
            [
                ["split", {"loop": "sums/m", "factor": 4}],
                ["reorder", {"loops": ["sums/m.i", "sums/m.o"]}],
                ["consume_at", {"stage": "out", "loop": "sums/m.i"}],
            ],
            "does not complete a box",
        ),
        ([["split", {"loop": "out/m"}]], "malformed"),
        (
            [kind("out/n", "vectorised"), ["compute_at", {"stage": "sums", "loop": "out/n"}]],
            "cannot hold sums",
        ),
        ([["explode", {}]], "not a known primitive"),
    ],
)
def test_an_illegal_step_is_refused(trace, reason):
    assert_last_step_is_refused(Schedule(*programs.dense()), trace, reason)


def assert_last_step_is_refused(s, trace, reason):
    replay(s, trace[:-1])
    before = format_function(lower(s, "f"))
    with pytest.raises(ScheduleError, match=reason):
        replay(s, trace[-1:])
    assert (s.trace, format_function(lower(s, "f"))) == (trace[:-1], before)


@pytest.mark.parametrize(
    ("trace", "reason"),
    [
        ([kind("out/m", "thread.x"), kind("out/n", "thread.x")], "two thread.x loops"),
        ([kind("out/m", "thread.x"), kind("out/n", "block")], "outside the threads"),
        ([kind("out/n", "block"), AT_ROW], "inside every block loop"),
        ([kind("out/m", "thread.x"), AT_ROW, kind("sums/n", "thread.y")], "outside every thread"),
    ],
)
def test_an_illegal_binding_to_threads_is_refused(trace, reason):
    assert_last_step_is_refused(
        Schedule(*programs.dense(), vocabulary=gpu.VOCABULARY), trace, reason
    )


def following(stage, loop="sums/m"):
    return ["consume_at", {"stage": stage, "loop": loop}]


@pytest.mark.parametrize(
    ("trace", "reason"),
    [
        ([following("reversed")], "must read each element of sums at its own axes"),
        ([following("doubled"), following("both")], "both would read doubled before it is"),
    ],
)
def test_a_stage_follows_another_only_where_what_it_reads_is_ready(trace, reason):
    a, b = programs.tensor("a", 6, 4), programs.tensor("b", 4, 6)
    sums = programs.product("sums", a, b)
    outputs = [
        compute("reversed", (6, 6), lambda i: sums[5 - i[0], i[1]]),
        doubled := compute("doubled", (6, 6), lambda i: sums[i] * 2),
        compute("both", (6, 6), lambda i: sums[i] + doubled[i[::-1]]),
    ]
    assert_last_step_is_refused(Schedule([a, b], outputs), trace, reason)


def test_a_stage_cannot_move_away_from_one_of_its_readers():
    s = Schedule(*programs.normalised())
    with pytest.raises(ScheduleError, match="mass reads weights but runs outside softmax/i0"):
        step.compute_at(s, "weights", "softmax/i0")


@pytest.mark.parametrize(
    ("trace", "reason"),
    [
        ([kind("out/m", "unrolled")], "split it first"),
        ([["store_at", {"stage": "sums", "scope": "local"}]], "holds at most"),
    ],
)
def test_what_depends_on_extents_is_refused_when_lowering(trace, reason):
    rows = symbol("rows")
    s = Schedule(*programs.dense(rows))
    replay(s, trace)
    with pytest.raises(ScheduleError, match=reason):
        lower(s, "f", [rows])


def test_a_kind_of_target_can_add_loop_kinds_and_scopes(target):
    added = [loops.LoopKind("block", concurrent=True)], [loops.Scope("shared", max_bytes=1024)]
    s = Schedule(*programs.dense(), vocabulary=step.Vocabulary(*added))
    with pytest.raises(ScheduleError, match="the kind must be one of"):
        step.annotate(Schedule(*programs.dense()), "out/m", "block")
    replay(s, [kind("out/m", "block"), AT_ROW, ["store_at", {"stage": "sums", "scope": "shared"}]])
    text = format_function(function := lower(s, "f"))
    assert "for out/m in block(13):\n    shared sums: float32[1, 21]" in text
    with pytest.raises(ScheduleError, match="update the same element"):
        step.annotate(s, "sums/k", "block")
    with pytest.raises(ScheduleError, match="a CPU has no block loops"):
        emit_kernel(function, target.cpu)


def test_a_part_of_a_stored_constant_keeps_the_order_that_it_was_split_in():
    inputs, outputs = programs.narrow_dense(n=64, k=64)
    s = Schedule(inputs, outputs, inputs[1:])
    codes, *_ = step.precompute_stored(s, "weights", "1,0")
    with pytest.raises(ScheduleError, match="already packed"):
        step.precompute(s, codes, "0,1")

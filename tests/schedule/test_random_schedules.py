"""Whatever steps are accepted, the results are those of the unscheduled expression."""

import json
import random
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

from tensorkiln import schedule as step
from tensorkiln.base.errors import ScheduleError
from tensorkiln.ir.evaluate import evaluate
from tensorkiln.ir.index import symbol
from tensorkiln.ir.printer import format_function
from tensorkiln.schedule import Schedule, long_sums, lower, replay
from tensorkiln.schedule.trace import primitives
from tests.schedule import programs
from tests.support.kernels import Native, random_inputs

PROGRAMS = [
    programs.dense,
    programs.integer_dense,
    programs.blur,
    programs.normalised,
    programs.arg_max,
    programs.narrow_dense,
]
ROWS = symbol("rows")


def random_layout(rng, rank):
    parts = [str(axis) for axis in rng.sample(range(rank), rank)]
    return ",".join(parts + [f"{rng.randrange(rank)}:{rng.choice([2, 4])}"] * rng.randint(0, 1))


def random_step(rng, s, phase):
    nest = rng.choice(list(s.nests.values()))
    loop, start = rng.choice(nest.loops), rng.randrange(len(nest.loops))
    anywhere = rng.choice([loop for other in s.nests.values() for loop in other.loops])
    source = rng.choice(nest.inputs or s.inputs)
    outer = rng.choice([*s.enclosing(nest), anywhere])
    choices = [
        [
            lambda: step.inline(s, nest.name),
            lambda: step.cache_write(s, nest.name),
            lambda: step.cache_read(s, source.name, [nest.name]),
            lambda: step.split_reduction(
                s, loop, rng.choice([2, 4, 32]), rng.choice(["inner", "outer"])
            ),
            lambda: step.fuse_reduction(s, nest.name),
            lambda: step.precompute(s, source.name, random_layout(rng, source.rank)),
            lambda: step.precompute_stored(s, nest.name, random_layout(rng, len(nest.axes))),
        ],
        [
            *[
                lambda: step.split(
                    s, loop, rng.choice([1, 2, 3, 4, 8]), rng.choice(["guard", "peel"])
                )
            ]
            * 2,
            lambda: step.fuse(s, nest.loops[start : start + 2]),
            lambda: step.reorder(s, rng.sample(nest.loops, min(2, len(nest.loops)))),
        ],
        [
            *[lambda: step.compute_at(s, nest.name, anywhere)] * 4,
            *[lambda: step.consume_at(s, nest.name, anywhere)] * 2,
            lambda: step.store_at(s, nest.name, outer, padding=[[0, rng.randint(0, 3)]]),
            lambda: step.store_at(s, nest.name, scope="local"),
            lambda: step.transform_layout(s, nest.name, random_layout(rng, len(nest.axes))),
            lambda: step.separate_init(s, loop),
            lambda: step.widen(s, nest.name, [rng.choice([1, 3, 4]) for _ in nest.axes]),
        ],
        [
            lambda: step.vectorise(s, nest.loops[-1]),
            lambda: step.unroll(s, loop) if loop.endswith(".i") else None,
            lambda: step.parallel(s, loop),
            lambda: step.partition(s, loop),
            lambda: step.prefetch(s, source.name, outer, loop),
            lambda: step.prefetch_beyond(s, source.name, outer, loop, 4096),
            lambda: step.prefetch_lines(s, source.name, outer, loop),
        ],
    ]
    with suppress(ScheduleError):
        rng.choice(choices[phase])()


def unscheduled(seed):
    symbols = (ROWS,) if seed // len(PROGRAMS) % 3 == 0 else ()
    inputs, outputs = PROGRAMS[seed % len(PROGRAMS)](*symbols)
    return Schedule(inputs, outputs, constants=inputs[1:]), inputs, symbols


def random_schedule(seed):
    """Steps are dropped from the end until what is left lowers: extents are checked only then."""
    rng, (s, inputs, symbols) = random.Random(seed), unscheduled(seed)
    for phase, count in enumerate([rng.randint(0, 5), rng.randint(1, 8), 25, 8]):
        for _ in range(count):
            random_step(rng, s, phase)
    while True:
        with suppress(ScheduleError):
            lower(s, "kernel", symbols)
            return s, inputs, symbols
        trace, (s, inputs, symbols) = s.trace[:-1], unscheduled(seed)
        replay(s, trace)


@pytest.mark.parametrize(
    "seed", [*range(90), *(pytest.param(n, marks=pytest.mark.full) for n in range(90, 1000))]
)
def test_a_random_schedule_changes_no_result(seed, target, monkeypatch):
    if seed // len(PROGRAMS) % 2:  # These short sums are then cut into blocks, as long ones are.
        monkeypatch.setattr(long_sums, "_block_terms", lambda *_: 3)
    s, inputs, symbols = random_schedule(seed)
    kernel = Native(s, target, symbols)
    for rows in (0, 1, 6, 17) if symbols else (None,):
        sizes = dict.fromkeys(symbols, rows)
        arrays = random_inputs(inputs, sizes)
        for result, expected in zip(
            kernel(arrays, sizes), evaluate(s.outputs, arrays, sizes), strict=True
        ):
            np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5, err_msg=str(s.trace))


def test_traces_replay_from_json_and_cover_every_primitive():
    used = Counter()
    for seed in range(60):
        s, _, symbols = random_schedule(seed)
        again = unscheduled(seed)[0]
        replay(again, json.loads(json.dumps(s.trace)))
        assert again.trace == s.trace
        assert format_function(lower(again, "f", symbols)) == format_function(
            lower(s, "f", symbols)
        )
        used.update(name for name, _ in s.trace)
    # No program here has the form that these need.
    assert used.keys() >= primitives().keys() - {"tensorise", "unswitch"}

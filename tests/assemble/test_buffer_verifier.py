"""The verifier catches overlaps that are planted in each stage that it checks."""

import itertools

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.assemble.buffers import assign
from tensorkiln.assemble.buffers.verifier import Footprint
from tensorkiln.assemble.host_memory import HostMemory
from tensorkiln.base.errors import InternalError
from tensorkiln.codegen.memory_plan import Arena
from tests.support.models import ints, make_model, node, random

PRODUCTS = [node("MatMul", "x m", "a"), node("MatMul", "a m", "b")]
CHAIN = [*PRODUCTS, node("MatMul", "b m", "y")]
JOINED = [*PRODUCTS, node("Concat", "a b", "y", axis=1)]
ROWS = pytest.mark.parametrize("rows", [6, "n"])


def compile_with(nodes, rows=6, outputs="y"):
    constants = {"m": random(32, 32), "at": ints([0]), "new": random(1, 32)}
    return tk.compile(
        make_model(nodes, {"x": random(6, 32)}, outputs, constants, {"x": (rows, 32)})
    )


@ROWS
@pytest.mark.parametrize(("shift", "finding"), [(-4, "which is still needed"), (4, "outside")])
def test_a_part_that_is_one_element_out_is_caught(shift, finding, rows, monkeypatch):
    def misplace(plan):
        last, view = max(plan.written_in_place.items(), key=lambda item: item[1].offset)
        plan.written_in_place[last] = view._replace(offset=view.offset + shift)
        specialise_pitches(plan)

    compile_with(JOINED, rows)
    specialise_pitches = assign.specialise_pitches
    monkeypatch.setattr(assign, "specialise_pitches", misplace)
    with pytest.raises(InternalError, match=finding):
        compile_with(JOINED, rows)


def test_an_update_of_a_part_that_is_still_needed_is_caught(monkeypatch):
    nodes = [*PRODUCTS, node("Concat", "a b", "c", axis=0), node("ScatterND", "c at new", "y")]
    nodes.append(node("MatMul", "b m", "z"))
    compile_with(nodes, outputs="y z")
    monkeypatch.setattr(assign._Assignment, "_check_readers", lambda *arguments: None)
    with pytest.raises(InternalError, match=r"ScatterND.* which is still needed"):
        compile_with(nodes, outputs="y z")


def test_an_arena_that_hands_out_bytes_twice_is_caught(monkeypatch):
    monkeypatch.setattr(Arena, "take", lambda self, size: 0)
    monkeypatch.setattr(Arena, "release", lambda self, start: None)
    with pytest.raises(InternalError, match="which is still needed"):
        compile_with(CHAIN)


def test_a_slot_that_is_taken_twice_is_caught(monkeypatch):
    monkeypatch.setattr(HostMemory, "take_slot", lambda self, space: 0)
    with pytest.raises(InternalError, match="which is still needed"):
        compile_with(CHAIN, "n")


def test_footprints_overlap_just_when_they_share_a_byte():
    rng, verdicts = np.random.default_rng(0), []

    def drawn():
        steps = [(1, int(rng.integers(1, 5)))]
        for _ in range(rng.integers(3)):
            steps.insert(
                0, (steps[0][0] * steps[0][1] + int(rng.integers(5)), int(rng.integers(1, 4)))
            )
        start = int(rng.integers(20))
        multiples = (range(0, step * count, step) for step, count in steps)
        return Footprint(start, tuple(steps)), {
            start + sum(x) for x in itertools.product(*multiples)
        }

    for _ in range(3000):
        (first, its_bytes), (second, others) = drawn(), drawn()
        verdicts.append(first.overlaps(second))
        assert verdicts[-1] == bool(its_bytes & others), (first, second)
    assert 500 < sum(verdicts) < 2500

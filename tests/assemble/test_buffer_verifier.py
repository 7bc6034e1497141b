"""The verifier catches overlaps that are planted in each stage that it checks."""

import itertools

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.assemble import package
from tensorkiln.assemble.buffers import assign
from tensorkiln.assemble.buffers.verifier import Allotment, Footprint, verify_buffers
from tensorkiln.assemble.host_memory import HostMemory
from tensorkiln.base.errors import InternalError
from tensorkiln.codegen.memory_plan import Arena
from tensorkiln.from_onnx import compile_model
from tests.support.models import ints, make_model, node, random
from tests.support.subgraphs import branch, loop, subgraph

PRODUCTS = [node("MatMul", "x m", "a"), node("MatMul", "a m", "b")]
CHAIN = [*PRODUCTS, node("MatMul", "b m", "y")]
JOINED = [*PRODUCTS, node("Concat", "a b", "y", axis=1)]
ROWS = pytest.mark.parametrize("rows", [6, "n"])


def compile_with(nodes, rows=6, outputs="y", target="llvm"):
    constants = {"m": random(32, 32), "at": ints([0]), "new": random(1, 32), "trips": np.array(9)}
    feeds = {"x": random(6, 32), "go_on": np.array(True)}
    model = make_model(nodes, feeds, outputs, constants, {"x": (rows, 32)})
    return compile_model(model, tk.Target(target))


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


def verifier_arguments(nodes, monkeypatch):
    """Returns what the verifier is given for a sound build, for a test to spoil."""
    calls = []
    monkeypatch.setattr(package, "verify_buffers", lambda *arguments: calls.append(arguments))
    compile_with(nodes)
    verify_buffers(*calls[-1])
    return calls[-1]


@pytest.mark.parametrize("shift", [-4, 0, 4])
@pytest.mark.parametrize("is_in_loop", [False, True])
def test_buffers_that_share_some_bytes_are_caught(is_in_loop, shift, monkeypatch):
    body = [node("MatMul", "carried m", "a"), CHAIN[1], node("MatMul", "b m", "next")]
    nodes = [loop(["trips", "", "x"], "y", body, "carried", "next")] if is_in_loop else CHAIN
    graph, plan, allotments, mirrors = verifier_arguments(nodes, monkeypatch)
    (products,) = [x.subgraphs[0] for x in graph.nodes if x.op.name == "loop"] or [graph]
    assert (products is not graph) == is_in_loop
    a, b = (each.outputs[0] for each in products.nodes[:2])
    memory, start, stop = allotments[a]
    spoiled = {**allotments, b: Allotment(memory, start + shift, stop + shift)}
    with pytest.raises(InternalError, match="which is still needed"):
        verify_buffers(graph, plan, spoiled, mirrors)


def test_an_update_whose_result_lies_elsewhere_is_caught(monkeypatch):
    graph, plan, allotments, mirrors = verifier_arguments(CHAIN, monkeypatch)
    plan.updated[graph.nodes[1]] = graph.nodes[0].outputs[0]
    with pytest.raises(InternalError, match="its result lies elsewhere"):
        verify_buffers(graph, plan, allotments, mirrors)


def test_a_slot_that_is_taken_twice_is_caught(monkeypatch):
    monkeypatch.setattr(HostMemory, "take_slot", lambda self, space: 0)
    with pytest.raises(InternalError, match="which is still needed"):
        compile_with(CHAIN, "n")


@ROWS
def test_a_mirror_that_is_given_up_while_a_kernel_needs_it_is_caught(rows, monkeypatch):
    def forgetful(memory, value, destination, source):
        transfer(memory, value, destination, source)
        if destination.space is memory.device:
            memory.discard(destination)

    nodes = [*CHAIN[:2], node("MatMul", "b m", "c"), node("Add", "c x", "y")]
    compile_with(nodes, rows, target="opencl")
    transfer = HostMemory._transfer
    monkeypatch.setattr(HostMemory, "_transfer", forgetful)
    with pytest.raises(InternalError, match=r"over .*x.*, which is still needed"):
        compile_with(nodes, rows, target="opencl")


def test_a_loop_that_writes_the_slot_that_it_reads_is_caught(monkeypatch):
    nodes = [loop(["trips", "go_on", "x"], "y", [node("MatMul", "v m", "w")], "v", "w")]
    compile_with(nodes)
    monkeypatch.setattr(HostMemory, "take_slot", lambda self, space: 0)
    with pytest.raises(InternalError, match="which is still needed"):
        compile_with(nodes)


def test_a_branch_that_writes_its_result_over_its_operand_is_caught(monkeypatch):
    def to_latest_slot(memory, result, slot):
        used = [x.slot for x in memory.buffers.values() if x.slot is not None]
        send_to_slot(memory, result, used[-1] if used else slot)

    then = subgraph([node("MatMul", "a m", "p")], "", "p")
    otherwise = subgraph([node("Concat", "a a", "q", axis=0)], "", "q")
    nodes = [PRODUCTS[0], branch("go_on", "y", then, otherwise)]
    compile_with(nodes, "n")
    send_to_slot = HostMemory.send_to_slot
    monkeypatch.setattr(HostMemory, "send_to_slot", to_latest_slot)
    with pytest.raises(InternalError, match="which is still needed"):
        compile_with(nodes, "n")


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

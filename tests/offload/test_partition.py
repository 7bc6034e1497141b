"""Properties of the partitioner on seeded random graphs, with three back ends in any order."""

import gc
from collections import Counter, defaultdict
from graphlib import TopologicalSorter

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.from_onnx import compile_model
from tensorkiln.graph.verifier import verify
from tensorkiln.pipeline import optimise
from tensorkiln.runtime.model import Model
from tensorkiln.strategy.place import place
from tests.offload import toys
from tests.support.models import assert_matches, import_model, make_model, node, random, reference

SHAPE = (3, 5)
OPERATORS = {"Add": 2, "Sub": 2, "Mul": 2, "Max": 2, "Tanh": 1}


@pytest.fixture(autouse=True)
def installed_toys(install):
    install("toys", **{name: f"{toys.__name__}:{name.title()}" for name in toys.BACKENDS})


def pytest_generate_tests(metafunc):
    full = metafunc.config.getoption("full")
    for name, everyday, most in (("seed", 40, 500), ("compiled_seed", 3, 60)):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, range(most if full else everyday))


def random_case(seed):
    """A model with fan-out, weights and several outputs, and a target that names some toys."""
    rng, values, nodes = np.random.default_rng(seed), ["x", "z"], []
    constants = {"w": random(*SHAPE, seed=2), "v": random(*SHAPE, seed=3), "c": np.float32(0.75)}
    for number in range(rng.integers(6, 25)):
        operator = str(rng.choice(list(OPERATORS), p=[0.3, 0.2, 0.2, 0.1, 0.2]))
        first = values[-min(rng.geometric(0.5), len(values))]
        second = str(rng.choice([x for x in (*values, *constants) if x != first]))
        values.append(f"t{number}")
        operands = [first, second][: OPERATORS[operator]]
        nodes.append(node(operator, operands, values[-1], name=values[-1]))
    read = {name for each in nodes for name in each.input}
    outputs = [x for x in values[2:] if x not in read or rng.random() < 0.15]
    libraries = rng.permutation(list(toys.BACKENDS))[: rng.integers(1, 4)]
    target = tk.Target(f"llvm -libs={','.join(libraries)}")
    return make_model(nodes, feeds_of(0), outputs, constants), target


def feeds_of(seed):
    return {"x": random(*SHAPE, seed=10 + seed), "z": random(*SHAPE, seed=20 + seed)}


def partitioned(model, target):
    graph = optimise(import_model(model))
    return graph, place(graph, target, libraries=target.libs)


def producers(graph):
    return {each: {x.node for x in each.inputs if x.node} for each in graph.nodes}


def test_regions_make_no_cycle_and_could_not_be_larger(seed):
    _, graph = partitioned(*random_case(seed))
    verify(graph)
    before, ancestors = producers(graph), defaultdict(set)
    for each in TopologicalSorter(before).static_order():
        ancestors[each] = before[each].union(*(ancestors[x] for x in before[each]))
    for region in graph.nodes:
        library = region.place.library
        if library == "singles":
            assert len([x for x in region.subgraphs[0].nodes if x.op.name != "full"]) == 1
        elif library:
            for neighbour in before[region]:
                if neighbour.place.library == library:
                    assert any(neighbour in ancestors[other] for other in before[region])


def test_each_node_goes_to_the_first_library_that_accepts_it(seed):
    model, target = random_case(seed)
    graph, after = partitioned(model, target)
    parts = [(x, y) for x in after.nodes for y in (x.subgraphs[0].nodes if x.subgraphs else [x])]
    parts = [(x, y) for x, y in parts if y.op.name not in ("full", "copy")]
    placed, regions = {y.sources: y.place for _, y in parts}, {y.sources: x for x, y in parts}
    assert len(placed) == len(parts) == len(graph.nodes)
    for each in graph.nodes:
        placement, name = placed[each.sources], each.op.name
        willing = [x for x in target.libs if name in toys.BACKENDS[x].patterns]
        if name == "sub" and each.inputs[1].data is not None and "columns" in willing:
            willing.remove("columns")
            assert placement.declines.get("columns") in (None, "sub: it subtracts no weights")
        if name == "mul" and placement.library == "columns":  # As half of its larger pattern.
            (reader,) = graph.users()[each.outputs[0]]
            assert (reader.op.name, regions[reader.sources]) == ("add", regions[each.sources])
            willing = [x for x in target.libs if x in ("columns", *willing)]
        assert placement.library == next(iter(willing), None)
        asked = target.libs[: target.libs.index(willing[0])] if willing else target.libs
        assert tuple(placement.declines) == asked


def test_the_random_graphs_have_the_hard_cases():
    graphs = [partitioned(*random_case(seed))[1] for seed in range(10)]
    regions = [x for graph in graphs for x in graph.nodes if x.place.library]
    assert any(len(x.outputs) > 1 for x in regions)
    assert any(  # Neighbours that only a cycle keeps apart.
        x.node and x.node.place.library == region.place.library != "singles"
        for region in regions
        for x in region.inputs
    )


@pytest.mark.gate
def test_the_answers_are_the_same_and_weights_are_prepared_once(compiled_seed):
    model, target = random_case(compiled_seed)
    compiled = compile_model(model, target)
    gc.collect()
    toys.EVENTS.clear()
    loaded, regions = Model(compiled.package), len({x.region for x in compiled.placements} - {None})
    for feeds in map(feeds_of, range(3)):
        assert_matches(loaded.run(feeds), reference(model, feeds))
    del loaded
    gc.collect()
    assert +Counter(prepare=regions, run=3 * regions, release=regions) == +toys.EVENTS

    selection, users = compiled.selection, compiled.selection.graph.users()
    for conversion in selection.choices.keys() - selection.origins.keys():
        ends = [conversion.inputs[0].node, *users.get(conversion.outputs[0], ())]
        assert any(x and x.attributes.get("algorithm") in target.libs for x in ends)


def test_a_chain_is_converted_only_at_its_ends():
    nodes = [node("Add", "x w", "a"), node("Sub", "a x", "b"), node("Add", "b w", "y")]
    feeds = {"x": random(*SHAPE)}
    model = make_model(nodes, feeds, constants={"w": random(*SHAPE, seed=1)})
    package = compile_model(model, tk.Target("llvm -libs=columns")).package
    assert [call.is_conversion for call in package.manifest.calls] == [True, False, True]
    assert_matches(Model(package).run(feeds), reference(model, feeds))


def test_a_status_fails_the_run_with_its_message_and_the_next_run_works():
    model = make_model([node("Add", "x z", "y", name="sum")], feeds := feeds_of(0))
    compiled = tk.compile(model, "llvm -libs=rows")
    with pytest.raises(tk.TensorkilnError, match=r"sum.*rows failed: it was given NaN"):
        compiled.run(feeds | {"x": np.full(SHAPE, np.nan, np.float32)})
    assert_matches(compiled.run(feeds), reference(model, feeds))

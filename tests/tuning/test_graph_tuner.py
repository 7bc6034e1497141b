import itertools
import math
import zlib
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln import pipeline
from tensorkiln.base.target_syntax import format_target
from tensorkiln.database.store import Database
from tensorkiln.runtime.model import package_of
from tensorkiln.strategy.select import select
from tensorkiln.tuning import layout_problem, tuned_model
from tensorkiln.tuning.graph_tuner import GraphTuner
from tensorkiln.tuning.layout_options import find_images, other_problems
from tensorkiln.tuning.layout_problem import Option
from tensorkiln.tuning.tasks import Profile
from tests.offload.libraries import needs_dnnl
from tests.support.models import assert_matches, onnx_runtime, run_anywhere
from tests.support.tools import CORTEX_A72, needs_acl, needs_arm, needs_opencl
from tests.tuning.models import PLANS, branching, choices_of, dense, fused_graph, read, write
from tests.tuning.sabotage import plant
from tests.tuning.scripted import ScriptedMeasurer

MODEL, FEEDS = branching()


def is_conversion(request):
    return [step.op.name for step in request.problem.workload.reference.steps] == ["copy"]


def measured(seconds, target="llvm", database=None):
    """A tuner that has measured everything. Each default kernel takes 1 s."""
    fused, target = fused_graph(MODEL, target), tk.Target(target)
    selection = select(fused, target)
    defaults = set(selection.choices.values())

    def scripted(built_kernel):
        request = built_kernel.request
        return 1 if (request.problem, request.algorithm) in defaults else seconds(request)

    measurer = ScriptedMeasurer(scripted, database)
    profile = Profile.of(selection, dict.fromkeys(selection.choices, 1.0))
    tuner = GraphTuner(measurer, fused, target, selection, {}, profile)
    tuner.measure(math.inf, lambda *_: None)
    return tuner, measurer


def store_plan(folder, seconds, target="llvm"):
    tuner, measurer = measured(seconds, target, Database.open(folder, create=True))
    plan, workloads = tuner.plan(tuner.best(math.inf))
    measurer.database.add([plan], workloads)
    return plan, measurer


def blocks_pay(request):
    """Each blocked tensor halves a layer's time, and a library halves it again."""
    problem = request.problem
    blocked = sum(x.is_blocked for x in (problem.input_layouts[0], *problem.output_layouts))
    return (
        0.1
        if is_conversion(request)
        else 0.5 ** (blocked + (request.algorithm in problem.target.libs))
    )


def calls_of(compiled):
    return package_of(compiled).manifest.calls


@pytest.mark.parametrize("seed", range(6))
def test_the_choice_is_the_cheapest_with_each_shared_conversion_counted_once(seed):
    fused, defaults = choices_of(MODEL, "llvm")
    rng, images, options = np.random.default_rng(seed), find_images(defaults), {}
    for layer, (problem, _) in defaults.items():
        others = other_problems(layer, problem, images)
        drawn = [problem, *(others[n] for n in rng.permutation(len(others))[:2])]
        options[layer] = [Option(each, rng.random()) for each in drawn]

    def conversion_cost(value, source, layout):
        return zlib.crc32(f"{seed} {value.shape} {source} {layout}".encode()) / 2**33

    def total(numbers):
        chosen = {layer: options[layer][n] for layer, n in zip(options, numbers, strict=True)}
        copies = layout_problem.conversions(fused, {k: [x.problem] for k, x in chosen.items()})
        return sum(x.cost for x in chosen.values()) + sum(conversion_cost(*x) for x in copies)

    found = layout_problem.choose(fused, options, conversion_cost, 60)
    every = itertools.product(*(range(len(own)) for own in options.values()))
    assert found.is_optimal
    assert total(found.options.values()) == pytest.approx(min(map(total, every)))


def test_a_faster_kernel_is_not_taken_where_its_conversions_cost_more():
    def seconds(request):
        problem = request.problem
        reads, writes = problem.input_layouts[0].is_blocked, problem.output_layouts[0].is_blocked
        return 5 if is_conversion(request) or reads else 0.9 if writes else 2

    tuner, _ = measured(seconds)
    best, alone = (tuner.plan(x)[0] for x in (tuner.best(math.inf), tuner.fastest_alone()))
    assert tuner.best(math.inf) == tuner.untuned()
    assert len(alone.conversions) > len(best.conversions)
    assert alone.predicted_secs > best.predicted_secs


@pytest.mark.parametrize(
    ("layer", "copies", "stands"), [(0.2, 1, True), (3, 1, False), (0.2, 99, False)]
)
def test_changes_stand_only_if_they_pay_inside_the_model(layer, copies, stands):
    tuner, _ = measured(blocks_pay)
    choices, incumbents = tuner.best(math.inf), tuner.incumbents()
    assert choices != incumbents
    before = Profile(dict.fromkeys(incumbents, 1), {x.problem: 1 for x in default_copies()}, 1)
    after = Profile(dict.fromkeys(choices, layer), {}, copies)
    assert tuner.revised(choices, before, after) == (choices if stands else incumbents)


@pytest.mark.parametrize(("delay", "stands"), [(0, True), (0.7, False)])
def test_a_change_is_charged_with_what_it_costs_the_next_layer(delay, stands):
    tuner, _ = measured(lambda request: 0.5)
    incumbents, faster = tuner.incumbents(), tuner.fastest_alone()
    layer, following = next(
        (x, y)
        for x, y in itertools.pairwise(incumbents)
        if faster[x] != incumbents[x] and faster[x].problem == incumbents[x].problem
    )
    choices, copies = {**incumbents, layer: faster[layer]}, default_copies()
    before = Profile(dict.fromkeys(incumbents, 1), {x.problem: 1 for x in copies}, len(copies))
    after = replace(before, layers={**before.layers, layer: 0.5, following: 1 + delay})
    assert tuner.revised(choices, before, after) == (choices if stands else incumbents)


def default_copies():
    selection = select(fused_graph(MODEL, "llvm"), tk.Target("llvm"))
    return [choice for node, choice in selection.choices.items() if node not in selection.origins]


def test_each_cost_is_measured_once_and_then_reused(tmp_path):
    _, measurer = measured(blocks_pay, database=Database.open(tmp_path, create=True))
    assert len(set(measurer.timed)) == len(measurer.timed) and any(
        map(is_conversion, measurer.timed)
    )
    assert measured(blocks_pay, database=Database.open(tmp_path))[1].timed == []


def test_a_candidate_with_a_wrong_answer_is_never_planned(monkeypatch):
    def check(self, built_kernel):
        return "wrong" if built_kernel.request.problem.output_layouts[0].is_blocked else None

    monkeypatch.setattr(ScriptedMeasurer, "check", check)
    tuner, _ = measured(blocks_pay)
    assert not any(x.problem.output_layouts[0].is_blocked for x in tuner.best(math.inf).values())


@pytest.mark.parametrize(
    "text",
    [
        "llvm",
        "llvm -mcpu=x86-64-v3 -mattr=-fma -num-cores=1",
        pytest.param("llvm -libs=dnnl", marks=needs_dnnl),
        pytest.param("llvm -libs=dnnl, libm", marks=needs_dnnl),
        pytest.param(f"{CORTEX_A72} -device=arm_cpu -num-cores=2", marks=needs_arm),
        pytest.param(f"{CORTEX_A72} -device=arm_cpu -libs=acl", marks=needs_acl),
        pytest.param("opencl -device=board", marks=needs_opencl),
    ],
)
@pytest.mark.gate
def test_the_whole_target_reaches_every_step(text, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "offload" / "example")
    plan, measurer = store_plan(tmp_path, blocks_pay, text)
    target = tk.Target(text)
    assert {request.problem.target for request in measurer.timed} == {target}
    assert all(x["target"] == target.to_json() for x in read(tmp_path) + read(tmp_path, PLANS))

    compiled = tk.compile(MODEL, text, database=tmp_path)
    calls = calls_of(compiled)
    assert package_of(compiled).manifest.target == target.to_json()
    assert {call.chosen_by for call in calls} == {"plan"}
    assert sum(call.is_conversion for call in calls) == len(plan.conversions)
    assert any(":" in layout for kernel in plan.kernels for layout in kernel.output_layouts)
    assert set(target.libs[:1]) <= {request.algorithm for request in measurer.timed}
    assert_matches(run_anywhere(compiled, FEEDS), onnx_runtime(MODEL, FEEDS))


@needs_dnnl
def test_a_list_with_a_space_arrives_whole(cli):
    assert "-libs=dnnl,acl" in format_target(tk.Target("llvm -libs=dnnl, acl").to_json())
    onnx.save(MODEL, "model.onnx")
    outcome = cli("tune", "model.onnx", "--database", "db", "--target", "llvm -libs=dnnl, acl")
    assert "-libs=acl: " in outcome.stderr and outcome.status == 2


@needs_dnnl
@pytest.mark.parametrize(("boundary", "offloaded"), [(0.01, 1), (9, 0)])
def test_a_layer_goes_to_a_library_only_if_that_pays_for_its_boundary(
    tmp_path, boundary, offloaded
):
    def seconds(request):
        problem = request.problem
        is_pool = [step.op.name for step in problem.anchors] == ["pool"]
        if request.algorithm == "dnnl" and is_pool and problem.input_layouts[0].is_blocked:
            return 0.5
        return boundary if is_conversion(request) else 20

    store_plan(tmp_path, seconds, "llvm -libs=dnnl")
    compiled = tk.compile(MODEL, "llvm -libs=dnnl", database=tmp_path)
    assert [call.algorithm for call in calls_of(compiled)].count("dnnl") == offloaded
    assert_matches(compiled.run(FEEDS), onnx_runtime(MODEL, FEEDS))


@pytest.fixture
def planned(tmp_path):
    store_plan(tmp_path / "db", blocks_pay)
    return tmp_path / "db"


def test_a_plan_follows_the_structure_and_not_names_or_positions(planned):
    other, _ = branching(prefix="renamed", reverse=True)
    original, shuffled = (tk.compile(each, database=planned) for each in (MODEL, other))
    choices = [sorted((x.operators, x.choice) for x in calls_of(y)) for y in (original, shuffled)]
    assert choices[0] == choices[1]
    assert {call.chosen_by for call in calls_of(shuffled)} == {"plan"}
    assert_matches(shuffled.run(FEEDS), onnx_runtime(MODEL, FEEDS))


@pytest.mark.parametrize(
    ("model", "text", "words"),
    [
        (dense()[0], "llvm", "another model"),
        (MODEL, "llvm -device=rig", "another target"),
        (MODEL, "llvm -winograd=0", "another target"),
    ],
)
def test_a_plan_for_something_else_is_not_applied_and_the_user_is_told(
    cli, planned, model, text, words
):
    onnx.save(model, "model.onnx")
    outcome = cli("compile", "model.onnx", "--database", planned, "--target", text, "--json")
    assert not outcome.report()["tuning"]["plan_applied"]
    assert "No graph plan was applied" in outcome.stderr and words in outcome.stderr


@pytest.mark.parametrize(
    ("tuned_for", "model", "warning", "libraries"),
    [
        ("llvm -libs=libm", MODEL, None, [()]),
        ("llvm", MODEL, "another target, llvm ", [("libm",)]),
        ("llvm -libs=libm", dense()[0], "another model", [(), ("libm",)]),
    ],
    ids=["applies", "other target", "other model"],
)
def test_kernels_are_formed_again_only_if_a_plan_for_the_target_does_not_fit(
    tmp_path, monkeypatch, tuned_for, model, warning, libraries
):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "offload" / "example")
    store_plan(tmp_path, blocks_pay, tuned_for)
    monkeypatch.setattr(pipeline, "place", Mock(wraps=pipeline.place))
    with pytest.warns(UserWarning) if warning else nullcontext(()) as caught:
        tk.compile(model, "llvm -libs=libm", database=tmp_path)
    assert not warning or any(warning in str(each.message) for each in caught)
    assert [call.args[3] for call in pipeline.place.call_args_list] == libraries


def test_inspect_shows_choices_runners_up_and_conversions(cli, planned):
    onnx.save(MODEL, "model.onnx")
    cli("compile", "model.onnx", "--database", planned)
    calls = cli("inspect", "model.tkm", "--json").report()["calls"]
    text = cli("inspect", "model.tkm").stdout
    layers = [call for call in calls if not call["is_conversion"]]
    assert layers
    assert all(call["choice"] in text and call["runner_up"] in text for call in layers)
    assert f"Layout conversions: {len(read(planned, PLANS)[0]['conversions'])}" in text


@pytest.mark.gate
def test_validate_checks_a_plans_layers_and_conversions(tmp_path, monkeypatch):
    def seconds(request):
        problem = request.problem
        both = problem.input_layouts[0].is_blocked and problem.output_layouts[0].is_blocked
        return 0.01 if is_conversion(request) or both else 2

    plan, _ = store_plan(tmp_path, seconds)
    write(tmp_path, [])
    plant(monkeypatch, lambda x: "unwritten" if is_conversion(x) and x.trace != "[]" else None)
    report = tk.validate(tmp_path, prune=tmp_path / "pruned")
    copies = len({step.kernel for step in plan.conversions})
    assert report["counts"]["wrong answer"] == copies > 0
    assert report["counts"]["pass"] == len(plan.kernels) - copies
    assert not read(tmp_path / "pruned", PLANS)


@pytest.mark.gate
def test_a_plan_that_measures_slower_is_not_kept(cli, monkeypatch):
    race = tuned_model.TunedModel.race

    def plans_lose(self, builds, seconds=0):
        is_planned = [x.package.manifest.calls[0].chosen_by == "plan" for x in builds]
        pairs = zip(race(self, builds), is_planned, strict=True)
        return [tuned_model.Standing(2 if slow else 1, each.laps) for each, slow in pairs]

    monkeypatch.setattr(tuned_model.TunedModel, "race", plans_lose)
    onnx.save(dense()[0], "model.onnx")
    outcome = cli("tune", "model.onnx", "--database", "db", "--graph-only")
    assert "measured at 2000.000 ms" in outcome.stdout
    assert "slower than the default choices, so those are kept" in outcome.stdout
    assert read(Path("db"), PLANS)[0]["steps"] == {}
    report = cli("compile", "model.onnx", "--database", "db", "--json").report()
    assert not report["tuning"]["plan_applied"]


@pytest.mark.full
@pytest.mark.parametrize("text", ["llvm", pytest.param("llvm -libs=dnnl", marks=needs_dnnl)])
def test_a_whole_run_with_real_timings(tmp_path, text):
    report = tk.tune(MODEL, tmp_path, text, graph_only=True)
    assert report["plan"]["is_optimal"] and report["plan"]["unmeasured"] == 0
    assert tk.validate(tmp_path)["passed"]
    assert_matches(
        tk.compile(MODEL, text, database=tmp_path).run(FEEDS), onnx_runtime(MODEL, FEEDS)
    )

import json

import numpy as np
import pytest
from onnx import TensorProto

import tensorkiln as tk
from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.database.store import Database
from tensorkiln.tuning.checking import Tolerance
from tensorkiln.tuning.devices import LocalDevice
from tensorkiln.tuning.measurer import Candidate, Measurer
from tensorkiln.tuning.operands import seeded_operands
from tests.support.models import Fed, ints, make_model, node, random, single_node
from tests.support.tools import CORTEX_A72, needs_emulator
from tests.tuning.models import PLANS, RECORDS, WORKLOADS, choices_of, dense, distinct, read, write
from tests.tuning.sabotage import plant


def verdicts(report):
    return [line["verdict"] for line in report["records"]]


@pytest.mark.gate
def test_a_tuned_database_passes_with_its_plan(cli, tuned):
    outcome = cli("validate", "--database", tuned, "--number", 2, "--repeat", 2)
    assert outcome.status == 0, outcome.stdout
    lines = [line for line in outcome.stdout.splitlines() if line.startswith("pass  ")]
    assert len(lines) == len(read(tuned)) + len(read(tuned, PLANS)[0]["kernels"])
    assert "wrong answer: 0, error: 0" in outcome.stdout and "baseline " in outcome.stdout


@pytest.mark.gate
def test_every_planted_fault_is_found_saved_and_pruned(cli, records, monkeypatch, tmp_path):
    *planted, scrambled, sound = entries = distinct(records, 6)
    scrambled["trace"].reverse()
    write(records, entries)
    faults = ["miscompiled", "unwritten", "crash", "hang"]
    by_trace = {str(x["trace"]): fault for x, fault in zip(planted, faults, strict=True)}
    plant(monkeypatch, lambda request: by_trace.get(str(json.loads(request.trace))))

    flags = ["--timeout", 3, "--prune", "pruned", "--json"]
    report = cli("validate", "--database", records, *flags).report(status=1)
    assert verdicts(report) == ["wrong answer"] * 2 + ["error"] * 3 + ["pass"]
    expected = ["values of output 0 differ", "nan in place of", "crashed", "hung", "does not build"]
    for line, words in zip(report["records"], expected, strict=False):
        assert words in line["detail"]
    assert read(tmp_path / "pruned") == [sound]
    assert read(records) == entries

    saved = tmp_path / report["records"][0]["evidence"]
    assert json.loads((saved / "trace.json").read_text()) == planted[0]["trace"]
    assert (saved / "record.loops").read_text() != (saved / "baseline.loops").read_text()
    x, w, b = np.load(saved / "inputs.npz").values()
    results = (np.load(saved / f"{name}.npz")["0"] for name in ("expected", "actual"))
    np.testing.assert_allclose(next(results), np.maximum(x @ w + b, 0), atol=1e-5)
    np.testing.assert_allclose(next(results), np.maximum(x @ w - b, 0), atol=1e-5)


def test_an_unparsable_line_fails(cli, records):
    (records / RECORDS).write_text(json.dumps(read(records)[0]) + "\n{oops\n")
    outcome = cli("validate", "--database", records)
    assert outcome.status == 1
    assert f"{RECORDS}:2" in outcome.stdout and "pass: 1," in outcome.stdout


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"workload": "0" * 32}, "workload is not in the database"),
        ({"algorithm": "winograd4"}, "cannot compute this workload"),
        ({"input_layouts": ["0"]}, "layouts"),
        ({"sizes": [3]}, "sizes are malformed"),
        ({"target": {"kind": "abacus"}}, "abacus"),
        ({"trace": [["split", {"loop": "nowhere"}]]}, "does not build"),
    ],
)
def test_a_record_that_makes_no_sense_is_an_error(records, change, words):
    write(records, [read(records)[0] | change])
    report = tk.validate(records)
    assert not report["passed"] and verdicts(report) == ["error"]
    assert words in report["records"][0]["detail"]


def test_nothing_to_validate_is_no_pass(cli, records):
    assert "no tuning database" in cli("validate", "--database", "absent").refusal()
    other = cli("validate", "--database", records, "--target", "llvm -device=rig")
    assert "it is for another target" in other.refusal()
    write(records, [])
    assert "has no records" in cli("validate", "--database", records).refusal()


def test_pruning_never_overwrites(cli, records):
    before = read(records)
    assert "new or empty" in cli("validate", "--database", records, "--prune", records).refusal()
    assert read(records) == before


def test_top_k_takes_the_record_that_would_be_applied_first(records):
    a, b, c = (x | {"status": "measured"} for x in distinct(records, 3))
    write(records, [a | {"run_secs": [3]}, b | {"run_secs": [9], "status": "won"}, c])
    assert verdicts(tk.validate(records, top_k=2, cpu_flush=True)) == ["skipped", "pass", "pass"]


@pytest.mark.gate
def test_any_store_and_the_callers_inputs_and_metric_are_used(records):
    store, seen = [read(records)[0], *read(records, WORKLOADS)], []

    def ones(workload, operands):
        return [np.ones_like(x) for x in operands]

    def metric(actual, expected):
        seen.extend([*actual, *expected])
        return False

    report = tk.validate(iter(store), input_generator=ones, metric=metric)
    assert verdicts(report) == ["wrong answer"]
    np.testing.assert_array_equal(seen, np.full((2, 24, 80), 49))
    with pytest.raises(tk.TensorkilnError, match="input generator gave"):
        tk.validate(store, input_generator=lambda workload, operands: operands[:1])


def test_a_baseline_that_is_mostly_not_finite_is_an_error(records):
    report = tk.validate(records, input_generator=lambda _, xs: [x * np.inf for x in xs])
    assert set(verdicts(report)) == {"error"}
    assert "mostly not finite" in report["records"][0]["detail"]


def only_choice(model, target="llvm"):
    (choice,) = choices_of(model, target)[1].values()
    return choice


@needs_emulator
def test_records_for_arm_are_checked_under_emulation(records):
    choice = only_choice(dense()[0], CORTEX_A72)
    cpu = choice.problem.target.cpu
    machine = {"triple": cpu.triple, "cpu": cpu.name, "features": cpu.features, "cores": 2}
    for_arm = {"target": choice.problem.target.to_json(), "machine": machine}
    write(records, [read(records)[0] | for_arm])
    (line,) = tk.validate(records)["records"]
    assert (line["verdict"], line["ms"]) == ("pass", None)


def normalisation():
    feeds = {name: random(8) for name in "sbmv"} | {"x": random(2, 8, 3)}
    return make_model([node("BatchNormalization", "x s b m v", "y")], feeds)


DOMAINS = {
    "index": single_node("Gather", random(5, 16), Fed(ints(0, 1, 2, 3, 4, 0, 1, 2)))[0],
    "divisor": single_node("Div", *[Fed(random(4096, dtype=np.int8))] * 2)[0],
    "logarithm": single_node("Log", Fed(random(64)))[0],
    "variance": normalisation(),
}


@pytest.mark.parametrize("name", DOMAINS)
def test_seeded_operands_keep_to_their_domains(name):
    with LocalDevice() as device:
        measurer = Measurer(device, Database(), 0)
        for choice in choices_of(DOMAINS[name], "llvm")[1].values():
            (built_kernel,) = measurer.build([Candidate(*choice, ())])
            assert measurer.check(built_kernel) is None
            (results,) = (
                x for key, x in measurer._expected.items() if key[0] == choice[0].workload
            )
            assert all(np.isfinite(x).all() for x in results)


def test_seeded_weights_are_scaled_by_their_fan_in():
    model, _ = single_node("Conv", Fed(random(1, 100, 6, 6)), random(32, 100, 2, 2))
    x, w = seeded_operands(only_choice(model).problem.workload, ())
    assert w.std() == pytest.approx(x.std() / 20, rel=0.1)


def test_integers_compare_exactly_and_floats_within_the_tolerance():
    request, many = KernelRequest(*only_choice(dense()[0])), np.full(10_000, 1 << 60)
    off_by_one = many + (np.arange(many.size) == 7)
    assert "the first at [7]" in Tolerance().mismatch(request, [off_by_one], [many])
    assert Tolerance().mismatch(request, [np.float32([10.011])], [np.float32([10])]) is None
    assert Tolerance().mismatch(request, [np.float32([10.013])], [np.float32([10])])


def test_only_a_kernel_that_rounds_is_allowed_an_error_relative_to_its_largest_result():
    problem, wanted = only_choice(dense()[0]).problem, [np.float32([10, 0])]
    near, far = [np.float32([10, 0.02])], [np.float32([10, 0.03])]
    assert Tolerance().mismatch(KernelRequest(problem, "gemm_int16"), near, wanted) is None
    assert Tolerance().mismatch(KernelRequest(problem, "gemm_int16"), far, wanted)
    assert Tolerance().mismatch(KernelRequest(problem, "gemm"), near, wanted)


@pytest.mark.parametrize(
    ("count", "step", "is_allowed"), [(10, 1, True), (11, 1, False), (1, 2, False)]
)
def test_a_rounded_sum_may_fall_either_way_but_only_rarely(count, step, is_allowed):
    nodes = [node("MatMul", "x w", "sums"), node("Cast", "sums", "y", to=TensorProto.INT32)]
    model = make_model(nodes, {"x": random(8, 16)}, "y", {"w": random(16, 16)})
    expected = np.zeros(10_000, np.int32)
    actual = expected.copy()
    actual[:count] = step
    mismatch = Tolerance().mismatch(KernelRequest(*only_choice(model)), [actual], [expected])
    assert (mismatch is None) == is_allowed

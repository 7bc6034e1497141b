import json
import re
import signal
import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from collections import Counter

import onnx
import pytest

import tensorkiln as tk
from tensorkiln.database.history import best_record
from tensorkiln.database.store import Database
from tensorkiln.runtime.model import package_of
from tensorkiln.tuning.devices import LocalDevice
from tensorkiln.tuning.kernel_tuner import KernelTuner
from tensorkiln.tuning.measurer import Measurer
from tensorkiln.tuning.search import RandomSearch
from tensorkiln.tuning.tasks import extract_tasks
from tests.support.models import assert_matches, make_model, node, onnx_runtime, random
from tests.support.tools import CORTEX_A72, needs_emulator
from tests.tuning.models import PLANS, dense, native_build, read
from tests.tuning.sabotage import plant
from tests.tuning.scripted import ScriptedMeasurer


@pytest.fixture
def model_file(tmp_path):
    onnx.save(dense()[0], tmp_path / "dense.onnx")
    return tmp_path / "dense.onnx"


def tried(folder):
    return [str(x["decisions"]) + x["algorithm"] for x in read(folder) if x["status"] == "measured"]


@pytest.mark.gate
def test_the_command_reports_plots_and_serves_compile(cli, model_file, tmp_path):
    outcome = cli("tune", model_file, "--database", "db", "--trials", 3)
    assert outcome.status == 0, outcome.stderr
    assert "matmul 24x48 > 24x80: " in outcome.stderr
    assert "Kernels: 3 trials" in outcome.stdout and " ms before, " in outcome.stdout
    assert ElementTree.parse(tmp_path / "db" / "latency.svg").getroot().tag.endswith("svg")
    assert "1 of 1 had a tuning record" in cli("compile", model_file, "--database", "db").stdout
    assert cli("run", model_file, "--database", "db", "--check").status == 0


@pytest.mark.gate
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_loses_nothing_and_the_next_goes_on(model_file, tmp_path, stop, status):
    folder = tmp_path / "db"
    command = ["tune", model_file, "--database", folder, "--search", "random"]
    with subprocess.Popen(
        [sys.executable, "-m", "tensorkiln", *command], stderr=subprocess.PIPE, text=True
    ) as process:
        progress = next(line for line in process.stderr if "Tuning kernels" in line)
        process.send_signal(stop)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == status
    before = tried(folder)
    reported = int(re.search(r"kernels: (\d+) trials", progress)[1])
    assert 0 < reported <= sum(x["status"] in ("measured", "failed") for x in read(folder))

    tk.tune(model_file, folder, trials=2, search="random")
    after = tried(folder)
    assert after[: len(before)] == before
    assert len(set(after)) == len(after) > len(before)


def tasks_of(model):
    return extract_tasks(native_build(model, "llvm").selection, {})


@pytest.mark.gate
def test_candidates_that_crash_hang_or_are_wrong_fail_and_never_win(monkeypatch):
    (task,), database, seen = tasks_of(dense()[0]), Database(), {}
    faults = iter(["crash", "hang", "unwritten"])

    def fault_of(request):
        return seen[request] if request in seen else seen.setdefault(request, next(faults, None))

    with LocalDevice() as device:
        tuner = KernelTuner(Measurer(device, database, 0, timeout=3), [task], RandomSearch(0))
        # Builds finish in any order, so the yardstick, which has to be sound, is built beforehand.
        assert tuner.prepare(tuner.states[0])
        seen[tuner.states[0].yardstick.request] = None
        plant(monkeypatch, fault_of)
        tuner.run_round(5)
    # A kernel that does nothing is the fastest, so only the check of its result stops it.
    errors = sorted(record.error for record in database.records if record.status == "failed")
    assert [error.split(":")[0] for error in errors] == ["crashed", "gives a wrong answer", "hung"]
    assert seen[best_record(database, task.choice.problem)[1]] is None


@pytest.mark.gate
def test_records_tuned_at_one_size_serve_the_build_for_every_size(tmp_path):
    model, _ = dense(declared="rows")
    with pytest.raises(tk.TensorkilnError, match="--sample-shapes"):
        tk.tune(model, tmp_path)
    tk.tune(model, tmp_path, sample_shapes={"x": (24, 48)}, trials=4, search="random")
    assert {tuple(record["sizes"]) for record in read(tmp_path)} == {(24,)}
    compiled = tk.compile(model, database=tmp_path)
    assert all(call.chosen_by != "estimate" for call in package_of(compiled).manifest.calls)
    for feeds in (dense(rows)[1] for rows in (1, 24, 61)):
        assert_matches(compiled.run(feeds), onnx_runtime(model, feeds))
    assert tk.validate(tmp_path)["passed"]


def layers(*widths):
    nodes = [node("MatMul", f"t{n} w{n}", f"t{n + 1}") for n in range(len(widths) - 1)]
    constants = {f"w{n}": random(*widths[n : n + 2], seed=n) for n in range(len(nodes))}
    return make_model(nodes, {"t0": random(16, widths[0])}, f"t{len(nodes)}", constants)


def test_equal_layers_are_one_task_and_the_costliest_task_goes_first():
    tasks = tasks_of(layers(32, 32, 32, 32, 48))
    assert [len(task.nodes) for task in tasks] == [3, 1]
    tasks[0].seconds, tasks[1].seconds = 1, 50
    tuner = KernelTuner(ScriptedMeasurer(lambda built_kernel: 1), tasks, RandomSearch(0))
    assert [tuner.run_round(1)[0].task for _ in range(3)] == [tasks[1]] * 3


def test_a_lucky_first_timing_does_not_replace_the_incumbent():
    (task,), seen = tasks_of(dense()[0]), Counter()

    def seconds(built_kernel):
        if tuner.states[0].yardstick in (None, built_kernel):
            return 1
        seen[built_kernel] += 1
        return 0.5 if seen[built_kernel] == 1 else 1.1

    measurer = ScriptedMeasurer(seconds)
    tuner = KernelTuner(measurer, [task], RandomSearch(0))
    tuner.run_round(3)
    assert [record.status for record in measurer.database.records].count("lost") == 2
    assert (
        best_record(measurer.database, task.choice.problem)[1] == tuner.states[0].yardstick.request
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--time-budget", "nan"], "seconds above 0"),
        (["--search", "psychic"], "guided or random"),
        (["--graph-only", "--trials", "3"], "--graph-only leaves out"),
        (["--target", "llvm -num-cores=1000"], "usable cores"),
        (["--device-key", "pi"], "--cluster"),
    ],
)
def test_bad_requests_are_refused_and_write_nothing(cli, model_file, tmp_path, flags, words):
    assert words in cli("tune", model_file, "--database", "db", *flags).refusal()
    assert not (tmp_path / "db").exists()


@needs_emulator
def test_it_does_not_tune_on_an_emulator(cli, model_file):
    refusal = cli("tune", model_file, "--database", "db", "--target", CORTEX_A72).refusal()
    assert "the target is aarch64" in refusal and "--cluster" in refusal


def test_tuning_here_listens_and_connects_nowhere(tmp_path, monkeypatch):
    for method in ("bind", "connect", "connect_ex"):
        monkeypatch.setattr(f"socket.socket.{method}", lambda *_: pytest.fail("a socket"))
    monkeypatch.setitem(sys.modules, "distributed", None)
    report = tk.tune(dense()[0], tmp_path, graph_only=True, time_budget=8)
    assert report["trials"] == 0 and len(read(tmp_path, PLANS)) == 1
    assert json.loads(json.dumps(report)) == report

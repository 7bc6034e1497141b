"""On a borrowed GPU, one step's overrun or wrong answer must not lose or hide another's."""

import json
import os
import sys
import time

import pytest

from benchmarks import gpu, gpu_report, gpu_steps
from benchmarks.gpu_cases import Case
from benchmarks.gpu_steps import Runner, Step
from tests.support import cuda_stand_in
from tests.support.tools import needs_cuda_stand_in

FAR_AWAY = time.monotonic() + 1e6


def python(code):
    return [sys.executable, "-c", code]


@pytest.fixture
def runner(tmp_path):
    made = Runner(tmp_path, tmp_path, dict(os.environ), 1, lambda step: None)
    yield made
    made.stop_all()


def test_a_step_that_overruns_or_fails_loses_only_what_needs_it(runner, monkeypatch):
    monkeypatch.setattr(gpu_steps, "GRACE_SECONDS", 0.2)
    stuck = Step("stuck", ["sh", "-c", "trap '' INT; echo so far; sleep 600"], 1)
    broken = Step("broken", python("raise SystemExit('no good')"), 60)
    needy = Step("needy", python(""), 60, after=broken)
    fine = Step(
        "fine", python("import os; print(len(os.sched_getaffinity(0)))"), 60, is_pinned=True
    )
    runner.run([stuck, needy, broken, fine], FAR_AWAY)
    assert [(x.outcome, x.last_line) for x in (stuck, broken, needy, fine)] == [
        ("out of time", "so far"),
        ("failed", "no good"),
        ("not started", ""),
        ("passed", "1"),
    ]
    assert "=== stuck: out of time\nso far\n" in (runner.folder / "race.log").read_text()


def test_a_contestant_frees_its_core_and_waits_for_its_turn(runner, pytestconfig):
    runner.environment["PYTHONPATH"] = str(pytestconfig.rootpath)
    code = "from benchmarks.gpu_cases import wait_for_turn; wait_for_turn(); print('timed')"
    first, second, late = (Step(name, python(code), 60) for name in ("first", "second", "late"))
    runner.run([first, second], FAR_AWAY)
    runner.run([late], time.monotonic() - 1)
    runner.give_turn(second, 60, FAR_AWAY)
    assert [x.outcome for x in (first, second, late)] == ["ready", "passed", "not started"]
    assert second.last_line == "timed"


@pytest.mark.parametrize(("error", "is_wrong"), [(9e-5, False), (2e-4, True), (float("nan"), True)])
def test_a_wrong_answer_has_no_speed_up(tmp_path, error, is_wrong):
    case, path = Case("BERT-base", 1, "float32"), tmp_path / "results.jsonl"
    facts = [("own", {"error": error}), ("own", {"error": 0, "milliseconds": 2})]
    facts.append(("compile", {"error": 1, "milliseconds": 3}))
    lines = [json.dumps({"case": str(case), "contestant": name, **x}) for name, x in facts]
    path.write_text("\n".join([*lines, '{"case": "half of a li']))
    results = gpu_report.read_results(path)
    assert gpu_report.wrong_answers(results) == [(case, "own")] * is_wrong
    page = gpu_report.page("", [case], [], results)
    assert ("WRONG" in page, "| 1.50 |" in page) == (is_wrong, not is_wrong)


def test_fast_precision_shares_the_export_of_float32():
    cases = [Case("BERT-base", 1, x) for x in ("float32", "fast", "float16")]
    steps = gpu.Race(cases, gpu.PARTS).preparations
    needed = [x.after.name for x in steps if x.name.startswith("compile own")]
    assert needed == [f"export BERT-base,1,{x}" for x in ("float32", "float32", "float16")]


BREAKS_THE_CONTEXT = """
import ctypes

def test_first(target):
    ctypes.CDLL("libcuda.so.1").standInFail(b"planted")
    assert False

def test_second(target):
    from tests.gpu.layers import LAYERS
    from tests.support.models import check
    check(*LAYERS["softmax"](), target)
"""


@needs_cuda_stand_in
@pytest.mark.full
def test_a_kernels_fault_does_not_fail_the_tests_after_it(tmp_path):
    (tmp_path / "gpu").mkdir()
    (path := tmp_path / "gpu/test_faulty.py").write_text(BREAKS_THE_CONTEXT)
    command = "-m", "pytest", "-ptests.support.targets", "-n1", "-v", "--target", "cuda", path
    with pytest.raises(AssertionError, match=r"PASSED \S*test_second"):
        cuda_stand_in.run_on_stand_in(*command, env={"CUDA_STAND_IN_STICKY": "1"})

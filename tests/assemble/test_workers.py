import gc
import os
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorkiln.assemble import kernels, worker_main, workers
from tensorkiln.assemble.workers import attempt_jobs, run_jobs
from tensorkiln.base import host
from tensorkiln.base.errors import InternalError, ToolError, UnsupportedError
from tensorkiln.base.target import Target
from tests.assemble.worker_jobs import process_id, shout

JOBS = [b"a", b"", b"c" * 1_000_000, b"d", b"e"]
RESULTS = {position: job.upper() for position, job in enumerate(JOBS)}

SCRIPT_START = f"""
import sys
sys.path += {sys.path!r}
from tensorkiln.base import host
from tensorkiln.assemble.workers import run_jobs
from tests.assemble import worker_jobs
host.usable_cores = lambda: 2
"""


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    gc.collect()  # An iterator that an earlier test abandoned may still hold a worker.
    monkeypatch.setattr(host, "usable_cores", lambda: 2)


@pytest.fixture
def fresh_pool():
    workers._pool._stop_idle()


def process_ids(jobs=4):
    return {int(result) for _, result in run_jobs(process_id, [b""] * jobs)}


def test_workers_persist(fresh_pool):
    first = process_ids()
    assert len(first) == 2 and os.getpid() not in first
    assert dict(run_jobs(shout, JOBS)) == RESULTS
    assert process_ids() == first


def test_workers_that_were_started_in_advance_take_the_jobs(fresh_pool, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(workers, "_PREPARE", "no_such_module:prepare")  # That spoils no job.
        workers.expect_kernels()
    assert len(workers._pool._idle) == 1
    workers.expect_kernels(Target())
    started = {worker._process.pid for worker in workers._pool._idle}
    assert len(started) == 2 and process_ids() == started
    workers._pool._stop_idle()

    monkeypatch.setattr(kernels, "compile_ir", None)  # One has cached the support code.
    assert kernels.support_code.__wrapped__(Target().cpu).startswith(b"\x7fELF")


def test_few_jobs_or_one_core_need_no_worker(monkeypatch):
    assert process_ids(jobs=3) == {os.getpid()}
    monkeypatch.setattr(host, "usable_cores", lambda: 1)
    assert process_ids(jobs=9) == {os.getpid()}


@pytest.mark.parametrize(
    ("job", "error", "message"),
    [
        (b"refuse", UnsupportedError, "^No such operator: 卷积$"),
        (b"raise", InternalError, "(?s)in shout.*KeyError: 'lost'"),
        (b"die", InternalError, "(?s)killed by signal 9.*last words"),
    ],
)
def test_a_failure_is_reported_and_spoils_nothing(job, error, message):
    with pytest.raises(error, match=message):
        list(run_jobs(shout, [b"hang", job, b"c", b"d"]))
    assert dict(run_jobs(shout, JOBS)) == RESULTS


def test_an_iterator_that_is_left_unfinished_holds_nobody_up():
    unfinished = run_jobs(shout, [b"hang", b"b", b"hang", b"d"])
    assert next(unfinished) == (1, b"B")
    assert dict(run_jobs(shout, JOBS)) == RESULTS
    with pytest.raises(KeyboardInterrupt):
        unfinished.throw(KeyboardInterrupt)
    assert dict(run_jobs(shout, JOBS)) == RESULTS


def test_a_worker_that_died_while_idle_is_replaced(fresh_pool):
    victim = process_ids().pop()
    os.kill(victim, signal.SIGKILL)
    os.waitid(os.P_PID, victim, os.WEXITED | os.WNOWAIT)
    assert dict(run_jobs(shout, JOBS)) == RESULTS


def test_threads_get_their_own_results():
    def is_right(word):
        return {result for _, result in run_jobs(shout, [word] * 20)} == {word.upper()}

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(is_right, [b"one", b"two", b"three"]))


def test_a_forked_child_starts_its_own_workers(fresh_pool):
    parents = process_ids()
    child = os.fork()
    if child == 0:
        try:
            os._exit(len(process_ids() - parents))
        finally:
            os._exit(99)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert process_ids() == parents


def test_a_script_needs_no_guard_and_its_folder_shadows_nothing(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "traceback.py").write_text("raise SystemExit('shadowed')")
    script = tmp_path / "script.py"
    script.write_text(SCRIPT_START + "print(len(list(run_jobs(worker_jobs.shout, [b'a'] * 4))))")
    finished = subprocess.run(
        [sys.executable, "-W", "error", script], cwd=script.parent / "work", capture_output=True
    )
    assert (finished.stdout, finished.stderr) == (b"4\n", b"")


def test_a_busy_worker_exits_with_its_parent(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    script = SCRIPT_START + "list(run_jobs(worker_jobs.hang_on_pipe, [b'pipe'] * 4))"
    with (
        subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as parent,
        (tmp_path / "pipe").open("rb", buffering=0) as pipe,
    ):
        assert pipe.read(1) + pipe.read(1) == b".."
        parent.kill()
        assert select.select([pipe], [], [], 60)[0]
        assert pipe.read() == b""


@pytest.mark.gate
def test_a_limit_counts_the_job_and_not_the_workers_start(fresh_pool, tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import time\ntime.sleep(3)\njob = bytes.upper")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(worker_main, "name_of", lambda _: b"slow_to_import:job")
    assert dict(attempt_jobs(shout, JOBS, seconds=2)) == RESULTS


def test_a_failed_import_is_reported_and_spoils_nothing(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(worker_main, "name_of", lambda _: b"no_such_module:job")
        with pytest.raises(InternalError, match="No module named 'no_such_module'"):
            list(run_jobs(shout, JOBS))
    assert dict(run_jobs(shout, JOBS)) == RESULTS


def test_a_worker_that_hangs_at_its_start_is_replaced(monkeypatch):
    process_ids()
    for worker in workers._pool._idle:
        os.kill(worker._process.pid, signal.SIGSTOP)
    monkeypatch.setattr(workers, "START_SECONDS", (0.2, 60))
    large = [b"a" * 1_000_000] * 4  # No pipe holds one.
    assert [result for _, result in run_jobs(shout, large)] == [job.upper() for job in large]


def test_workers_that_never_start_are_an_error(fresh_pool, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(workers, "START_SECONDS", (0.1, 0.1))
        patch.setattr(workers, "python_command", lambda _: ["sleep", "600"])
        with pytest.raises(ToolError, match="hung at its start, and so did its replacement"):
            list(run_jobs(shout, JOBS))
    assert dict(run_jobs(shout, JOBS)) == RESULTS

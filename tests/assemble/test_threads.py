import threading
from functools import partial

import pytest

from tensorkiln.assemble.threads import run_in_threads
from tensorkiln.base import host


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 2)


def test_tasks_run_at_once_and_only_the_caller_reports():
    both, reports = threading.Barrier(2, timeout=60), []
    run_in_threads([both.wait] * 4, lambda *done: reports.append((threading.get_ident(), done)))
    assert {thread for thread, _ in reports} == {threading.get_ident()}
    assert reports[-1][1] == (4, 4)


def test_an_error_in_another_thread_reaches_the_caller():
    both, caller = threading.Barrier(2, timeout=60), threading.get_ident()

    def fail_elsewhere():
        both.wait()
        if threading.get_ident() != caller:
            raise MemoryError

    with pytest.raises(MemoryError):
        run_in_threads([fail_elsewhere] * 2, lambda done, total: None)


def test_the_caller_does_everything_if_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    done = []
    run_in_threads([partial(done.append, n) for n in range(3)], lambda done, total: None)
    assert done == [0, 1, 2]

"""Runs jobs in worker processes, because llvmlite lets only one thread compile at a time.

Workers are fresh interpreters, not forks or re-imports of the user's script, so that script needs
no `__main__` guard. They start when jobs are expected, and stay for the next compile.
"""

from __future__ import annotations

import atexit
import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Pipe, wait
from typing import TYPE_CHECKING

from tensorkiln.assemble import worker_main
from tensorkiln.base import affinity, host
from tensorkiln.base.errors import InternalError, ToolError
from tensorkiln.base.forking import hold_across_fork
from tensorkiln.base.interpreter import python_command, python_environment

if TYPE_CHECKING:
    from tensorkiln.base.target import Target

MAX_WORKERS = 8
MIN_JOBS = 4
"""Fewer jobs than this finish sooner than a worker starts."""
START_SECONDS = (15.0, 60.0)
"""How long a process may take to be ready for a job, and then the one that replaces it. On a small
board, Python's start alone can take many seconds, so it does not count against the job."""

_PREPARE = "tensorkiln.assemble.kernels:prepare_to_build"
"""A name, as the caller should not wait for that module before it starts a worker."""
_LOG_TAIL_BYTES = 4096
_spawning = hold_across_fork(threading.RLock())
"""A child that held the far end of a worker's pipe would hide that worker's death."""


class TimeLimitError(Exception):
    """Reports that a job was stopped because it took too long."""


def expect_kernels(target: Target | None = None) -> None:
    """Starts workers, which prepare to compile while the caller goes on.

    While the target is unknown, the caller has much left to do, so a core is left for it.
    """
    if (cores := host.usable_cores()) > 1:
        resolved = json.dumps(target.to_resolved_json()) if target else ""
        with suppress(OSError):  # The first job tries again, and reports it.
            _pool.fill(min(cores, MAX_WORKERS) if target else min(cores, MAX_WORKERS) - 1, resolved)


def run_jobs(
    function: Callable[[bytes], bytes], jobs: Sequence[bytes]
) -> Iterator[tuple[int, bytes]]:
    """Yields each job's position and result, in the order in which they finish.

    `function` must be defined at the top level of a module, and depend on its argument alone.
    """
    if len(jobs) < MIN_JOBS or host.usable_cores() == 1:
        yield from enumerate(map(function, jobs))
        return
    with closing(attempt_jobs(function, jobs)) as attempts:
        for position, result in attempts:
            if isinstance(result, Exception):
                raise result
            yield position, result


def attempt_jobs(
    function: Callable[[bytes], bytes], jobs: Sequence[bytes], seconds: float | None = None
) -> Generator[tuple[int, bytes | Exception], None, None]:
    """Yields each job's position and its result or error as it finishes, always from a worker.

    A job gives an error if it fails, crashes or takes `seconds`. `function` is as for `run_jobs`.
    """
    size, name = min(host.usable_cores(), MAX_WORKERS), worker_main.name_of(function)
    waiting = deque(range(len(jobs)))
    busy: dict[Worker, int] = {}

    def hand_out() -> None:
        while waiting and (worker := _pool.acquire(size, insist=not busy)):
            busy[worker] = waiting.popleft()
            worker.send(name, jobs[busy[worker]], seconds)

    try:
        hand_out()
        while busy:
            most_urgent = min(busy, key=lambda worker: worker.deadline)
            ready = wait([worker.connection for worker in busy], most_urgent.seconds_left)
            worker = next((worker for worker in busy if worker.connection in ready), most_urgent)
            if not worker.has_begun:
                worker.await_beginning()
                continue
            result = worker.receive()
            position = busy.pop(worker)
            _pool.release(worker, size)
            hand_out()
            yield position, result
    finally:
        # After an error, Ctrl-C or an abandoned iterator, these owe replies that nobody will read.
        for worker in busy:
            _pool.discard(worker)


def _error_from(kind: bytes, text: str) -> Exception:
    if kind == worker_main.CRASH:
        return InternalError(f"A worker process failed:\n{text}")
    error: Exception = worker_main.find(kind)(text)
    return error


class Worker:
    """Runs one job at a time in a process, which it replaces if that hangs at its start."""

    def __init__(self, *preparation: str) -> None:
        """Starts the process. `preparation` is a function's name and arguments, to call at once."""
        self._preparation = preparation
        self._function = self._job = b""
        self._seconds: float | None = None
        self._starts = 0
        self.has_begun = False
        self.deadline = math.inf
        self._spawn()

    def _spawn(self) -> None:
        with _spawning, affinity.unpinned():
            # A file never fills up and blocks the worker, as a pipe that nobody reads would.
            self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self.connection, far_end = Pipe()
            command = python_command(worker_main.__name__)
            with far_end:
                self._process = subprocess.Popen(
                    [*command, str(far_end.fileno()), *self._preparation],
                    env={**python_environment(), "OPENBLAS_NUM_THREADS": "1"},
                    pass_fds=[far_end.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    process_group=0,  # Ctrl-C reaches only the parent, which decides what stops.
                )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def seconds_left(self) -> float | None:
        return None if math.isinf(self.deadline) else max(self.deadline - time.monotonic(), 0)

    def send(self, function: bytes, job: bytes, seconds: float | None = None) -> None:
        self._function, self._job, self._seconds = function, job, seconds
        self._starts, self.has_begun = 0, False
        self._ask_to_begin()

    def _ask_to_begin(self) -> None:
        with suppress(OSError):  # It has died, and `receive` will say how.
            self.connection.send_bytes(self._function)
        self.deadline = time.monotonic() + START_SECONDS[self._starts]
        self._starts += 1

    def await_beginning(self) -> None:
        """Hands the job over and starts its clock, or else replaces the process at its deadline."""
        if self.connection.poll(self.seconds_left):
            with suppress(EOFError, OSError):  # It has died, and `receive` will say how.
                self.connection.recv_bytes()
                self.connection.send_bytes(self._job)
            self._job, self.has_begun = b"", True
            self.deadline = math.inf if self._seconds is None else time.monotonic() + self._seconds
        elif self._starts < len(START_SECONDS):
            self.stop()
            self._spawn()
            self._ask_to_begin()
        else:
            self._kill()
            raise ToolError(
                f"A worker process hung at its start, and so did its replacement. Check that "
                f"{sys.executable} can import Tensorkiln.\n{self._output()}".rstrip()
            )

    def receive(self) -> bytes | Exception:
        while not self.has_begun:
            self.await_beginning()
        try:
            if not self.connection.poll(self.seconds_left):
                self._kill()
                return TimeLimitError(f"It was stopped after {self._seconds:.3g} s.")
            kind, content = self.connection.recv_bytes(), self.connection.recv_bytes()
        except (EOFError, OSError):
            return self._obituary()
        return content if kind == worker_main.RESULT else _error_from(kind, content.decode())

    def stop(self) -> None:
        self._kill()
        self._close_files()

    def _kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def disown(self) -> None:
        """Lets go of the parent's worker in a forked child, without disturbing it."""
        self._process.poll()  # Finds that it is no child of ours, and takes it for finished.
        self._close_files()

    def _close_files(self) -> None:
        self.connection.close()
        self._log.close()

    def _obituary(self) -> InternalError:
        status = self._process.wait()
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return InternalError(f"A worker process {ending}.\n{self._output()}".rstrip())

    def _output(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        return self._log.read().decode(errors="replace")


class _Pool:
    """Lends out workers, a job at a time, so that threads which compile at once share them."""

    def __init__(self) -> None:
        # Re-entrant, because collecting an abandoned iterator discards workers at any moment.
        self._lock = hold_across_fork(threading.RLock())
        self._workers: set[Worker] = set()
        self._idle: list[Worker] = []
        atexit.register(self._stop_idle)
        os.register_at_fork(after_in_child=self._start_afresh)

    def fill(self, size: int, target: str) -> None:
        """Starts workers until there are `size`. One of them is told the target, if it is known."""
        with self._lock:
            while len(self._workers) < size:
                worker = Worker(_PREPARE, "" if len(self._workers) < size - 1 else target)
                self._workers.add(worker)
                self._idle.insert(0, worker)  # The oldest is ready first, so it is lent first.

    def acquire(self, size: int, *, insist: bool) -> Worker | None:
        """Returns a free worker, or None if all `size` are busy.

        A caller that has none insists, and may exceed `size` rather than wait.
        """
        with self._lock:
            while self._idle:
                worker = self._idle.pop()
                if worker.is_alive:
                    return worker
                self.discard(worker)
            if len(self._workers) >= size and not insist:
                return None
            worker = Worker()
            self._workers.add(worker)
            return worker

    def release(self, worker: Worker, size: int) -> None:
        with self._lock:
            if len(self._idle) < size and worker.is_alive:
                self._idle.append(worker)
            else:
                self.discard(worker)

    def discard(self, worker: Worker) -> None:
        with self._lock:
            if worker in self._workers:
                self._workers.remove(worker)
                worker.stop()

    def _stop_idle(self) -> None:
        with self._lock:
            while self._idle:
                self.discard(self._idle.pop())

    def _start_afresh(self) -> None:
        for worker in self._workers:
            worker.disown()
        self._workers.clear()
        self._idle.clear()


_pool = _Pool()

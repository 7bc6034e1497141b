"""Runs jobs in worker processes, because llvmlite lets only one thread compile at a time.

Workers are fresh interpreters, not forks or re-imports of the user's script, so that script needs
no `__main__` guard. They start when first needed and stay for the next compile.
"""

import atexit
import os
import subprocess
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Pipe, wait

from tensorkiln.base import host
from tensorkiln.base.errors import InternalError
from tensorkiln.base.interpreter import python_command, python_environment
from tensorkiln.build import worker_main

MAX_WORKERS = 8
MIN_JOBS = 4
"""Fewer jobs than this finish sooner than a worker starts."""

_LOG_TAIL_BYTES = 4096


def run_jobs(
    function: Callable[[bytes], bytes], jobs: Sequence[bytes]
) -> Iterator[tuple[int, bytes]]:
    """Yields each job's position and result, in the order in which they finish.

    `function` must be defined at the top level of a module, and depend on its argument alone.
    """
    size = min(host.usable_cores(), MAX_WORKERS)
    if len(jobs) < MIN_JOBS or size == 1:
        return ((number, function(job)) for number, job in enumerate(jobs))
    return _run_in_workers(worker_main.name_of(function), jobs, size)


def _run_in_workers(
    function: bytes, jobs: Sequence[bytes], size: int
) -> Iterator[tuple[int, bytes]]:
    waiting = deque(range(len(jobs)))
    busy: dict[_Worker, int] = {}

    def hand_out() -> None:
        # Sending a large job waits for its worker to start, so start them all before sending any.
        hired = []
        while waiting and (worker := _pool.acquire(size, insist=not busy)):
            busy[worker] = waiting.popleft()
            hired.append(worker)
        for worker in hired:
            worker.send(function, jobs[busy[worker]])

    try:
        hand_out()
        while busy:
            ready = wait([worker.connection for worker in busy])
            worker = next(worker for worker in busy if worker.connection in ready)
            kind, content = worker.receive()
            position = busy.pop(worker)
            _pool.release(worker, size)
            if kind != worker_main.RESULT:
                raise _error_from(kind, content.decode())
            hand_out()
            yield position, content
    finally:
        # After an error, Ctrl-C or an abandoned iterator, these owe replies that nobody will read.
        for worker in busy:
            _pool.discard(worker)


def _error_from(kind: bytes, text: str) -> Exception:
    if kind == worker_main.CRASH:
        return InternalError(f"A compile worker failed:\n{text}")
    error: Exception = worker_main.find(kind)(text)
    return error


class _Worker:
    def __init__(self) -> None:
        # A file never fills up and blocks the worker, as a pipe that nobody reads would.
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.connection, far_end = Pipe()
        with far_end:
            self._process = subprocess.Popen(
                [*python_command(worker_main.__name__), str(far_end.fileno())],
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

    def send(self, function: bytes, job: bytes) -> None:
        try:
            self.connection.send_bytes(function)
            self.connection.send_bytes(job)
        except OSError:
            raise self._obituary() from None

    def receive(self) -> tuple[bytes, bytes]:
        try:
            return self.connection.recv_bytes(), self.connection.recv_bytes()
        except (EOFError, OSError):
            raise self._obituary() from None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._close_files()

    def disown(self) -> None:
        """In a forked child: lets go of the parent's worker without disturbing it."""
        self._process.poll()  # Finds that it is no child of ours, and takes it for finished.
        self._close_files()

    def _close_files(self) -> None:
        self.connection.close()
        self._log.close()

    def _obituary(self) -> InternalError:
        status = self._process.wait()
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        output = self._log.read().decode(errors="replace")
        return InternalError(f"A compile worker {ending}.\n{output}".rstrip())


class _Pool:
    """Lends out workers, a job at a time, so that threads which compile at once share them."""

    def __init__(self) -> None:
        # Re-entrant, because collecting an abandoned iterator discards workers at any moment.
        self._lock = threading.RLock()
        self._workers: set[_Worker] = set()
        self._idle: list[_Worker] = []
        atexit.register(self._stop_idle)
        os.register_at_fork(
            before=self._lock.acquire,
            after_in_parent=self._lock.release,
            after_in_child=self._start_afresh,
        )

    def acquire(self, size: int, *, insist: bool) -> _Worker | None:
        """A free worker. A caller that has none insists, and may exceed `size` rather than wait."""
        with self._lock:
            while self._idle:
                worker = self._idle.pop()
                if worker.is_alive:
                    return worker
                self.discard(worker)
            if len(self._workers) >= size and not insist:
                return None
            worker = _Worker()
            self._workers.add(worker)
            return worker

    def release(self, worker: _Worker, size: int) -> None:
        with self._lock:
            if len(self._idle) < size:
                self._idle.append(worker)
            else:
                self.discard(worker)

    def discard(self, worker: _Worker) -> None:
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
        self._lock.release()


_pool = _Pool()

"""Runs tasks on several threads, which helps where NumPy or LLVM does most of their work."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from tensorkiln.base import affinity, host

_MOST_THREADS = 4
"""More would only wait for memory, and each holds a task's temporaries."""


def run_in_threads(
    tasks: Sequence[Callable[[], object]], progress: Callable[[int, int], None]
) -> None:
    """Runs each task once, starting them in order. The first error stops those not yet begun.

    The calling thread takes part, and it alone calls `progress`.
    """
    waiting = deque(tasks)
    errors: list[BaseException] = []

    def work(after_each: Callable[[], None] = lambda: None) -> None:
        try:
            while not errors and (task := _next_of(waiting)):
                task()
                after_each()
        except BaseException as error:
            errors.append(error)

    helpers = []
    with suppress(RuntimeError), affinity.unpinned():  # If none can start, this one does it all.
        for _ in range(min(len(tasks), host.usable_cores(), _MOST_THREADS) - 1):
            (helper := threading.Thread(target=work, name="tensorkiln")).start()
            helpers.append(helper)
    work(lambda: progress(len(tasks) - len(waiting), len(tasks)))
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    progress(len(tasks), len(tasks))


def _next_of(waiting: deque[Callable[[], object]]) -> Callable[[], object] | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None

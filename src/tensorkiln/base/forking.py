"""Keeps a forked child from waiting for a lock whose holder exists only in its parent.

A lock that guards data is held across the fork, so that the child finds that data whole. One that
only makes threads take turns, perhaps for long, is a `ForkSafeLock`, which the child starts afresh.
"""

import functools
import logging  # noqa: F401 (its own hooks complain if it is imported while a fork waits)
import os
import sys
import threading
import time
import weakref
from types import FrameType
from typing import Any

_PACKAGE = __name__.partition(".")[0]
_IMPORT_SECONDS = 10.0
"""A fork waits no longer for an import, which could itself be waiting for the forking thread."""

_forking = threading.RLock()
_guards: list[Any] = [_forking]
_held: list[Any] = []
_fork_safe_locks: "weakref.WeakSet[ForkSafeLock]" = weakref.WeakSet()


def hold_across_fork(lock: "threading.RLock") -> "threading.RLock":
    """Makes every fork wait for the lock, and returns it."""
    _guards.append(lock)
    return lock


class ForkSafeLock:
    """Acts as a re-entrant lock, free in a forked child unless the forking thread holds it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _fork_safe_locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _forget_other_threads(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


def _before_fork() -> None:
    """Takes all the guards, but waits for none while it holds another.

    They have no order: a finaliser may take any of them inside any other.
    """
    _locking_properties(len(sys.modules))  # Here, the result serves every later child too.
    awaited, deadline = _forking, time.monotonic() + _IMPORT_SECONDS
    while True:
        taken = []
        try:
            awaited.acquire()
            taken.append(awaited)
            for awaited in _guards:
                if not awaited.acquire(blocking=False):
                    break
                taken.append(awaited)
            else:
                if time.monotonic() > deadline or not _is_importing_elsewhere():
                    _held[:], taken = taken, []
                    return
        finally:
            for lock in taken:
                lock.release()
        time.sleep(0.001)


def _is_importing_elsewhere() -> bool:
    """Says whether another thread is in an import that involves our code.

    Python leaves a half-imported module locked in the child, and we import on first use.
    """
    own = threading.get_ident()
    stacks = (_modules_of(top) for thread, top in sys._current_frames().items() if thread != own)
    return any({_PACKAGE, "importlib"} <= modules for modules in stacks)


def _modules_of(frame: FrameType | None) -> set[str]:
    packages = set()
    while frame:
        packages.add(str(frame.f_globals.get("__name__")).partition(".")[0])
        frame = frame.f_back
    return packages


def _release_guards() -> None:
    # A fork whose wait was interrupted holds none, and must not take another's list for its own.
    if _forking.acquire(blocking=False):
        held, _held[:] = [*_held, _forking], []
        for lock in held:
            lock.release()


def _in_child() -> None:
    _release_guards()
    for turns in _fork_safe_locks:
        turns._forget_other_threads()
    for each in _locking_properties(len(sys.modules)):
        each.lock = threading.RLock()
    if tempfile := sys.modules.get("tempfile"):  # It holds this while it first finds its folder.
        vars(tempfile)["_once_lock"] = threading.Lock()


@functools.lru_cache(maxsize=1)
def _locking_properties(module_count: int) -> list[Any]:
    """Finds our cached properties, each of which holds one lock as it computes before Python 3.12.

    The search takes milliseconds, so it is repeated only when the count of modules has changed.
    """
    modules = [x for name, x in sys.modules.copy().items() if name.startswith(f"{_PACKAGE}.")]
    classes = {x for module in modules for x in vars(module).copy().values() if isinstance(x, type)}
    members = (member for each in classes for member in vars(each).copy().values())
    return [x for x in members if type(x) is functools.cached_property and hasattr(x, "lock")]


os.register_at_fork(before=_before_fork, after_in_parent=_release_guards, after_in_child=_in_child)

"""Waits for a device in a way that Ctrl-C can end."""

import threading
import time
from collections.abc import Callable, Hashable

_MOST_LAUNCHES = 128
"""A loop could otherwise queue hours of work, which nothing can take back."""
_QUICK_SECONDS = 0.25
_MOST_REMEMBERED = 4096


class Backlog:
    """Tracks the launches of one context that the device may not have finished.

    Signal handlers cannot run while a driver blocks, so another thread does the blocking. That
    costs tens of microseconds, and is left out for a backlog that has been quick before.
    """

    def __init__(self, finish: Callable[[], None]) -> None:
        self._finish = finish
        self._launches = self._fingerprint = 0
        self._began = 0.0
        self._quick: set[int] = set()

    def add(self, launch: Hashable) -> None:
        """Notes a launch, and waits if too many are queued.

        `launch` holds whatever decides how long it takes.
        """
        if not self._launches:
            self._began = time.monotonic()
        self._launches += 1
        self._fingerprint = hash((self._fingerprint, launch))
        if self._launches >= _MOST_LAUNCHES:
            self.shorten()
            self._finish()

    def shorten(self) -> None:
        """Waits until a driver's call that waits for the device would not take long."""
        if self._launches and self._fingerprint not in self._quick:
            self._wait()
            if time.monotonic() - self._began < _QUICK_SECONDS:
                self._remember()
        self._launches = self._fingerprint = 0

    def _wait(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            self._finish()
            return
        errors: list[Exception] = []

        def block() -> None:
            try:
                self._finish()
            except Exception as error:
                errors.append(error)

        waiter = threading.Thread(target=block, name="tensorkiln-device", daemon=True)
        waiter.start()
        while waiter.is_alive():  # A signal that went to another thread would not wake this one.
            waiter.join(_QUICK_SECONDS)
        if errors:
            raise errors.pop()

    def _remember(self) -> None:
        if len(self._quick) >= _MOST_REMEMBERED:
            self._quick.clear()
        self._quick.add(self._fingerprint)

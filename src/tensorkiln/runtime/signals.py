"""Runs Python's signal handlers during a long native call, which stops if one of them raises.

No handler is installed or replaced. Generated code calls back now and then, on the main thread.
"""

import ctypes
import os
import threading
from collections.abc import Generator

from tensorkiln.runtime.abi import Watch

_Function = ctypes.CFUNCTYPE(ctypes.c_int64)
_run_handlers = ctypes.PYFUNCTYPE(ctypes.c_int)(("PyErr_CheckSignals", ctypes.pythonapi))


class _SignalWatch:
    def __init__(self) -> None:
        self._words = (ctypes.c_int64 * len(Watch))()
        self.address = ctypes.addressof(self._words)
        """What a context's `WATCH` holds."""
        self._error: BaseException | None = None
        self._still_called: object = None
        self._arm()
        os.register_at_fork(after_in_child=self._follow_main_thread)
        self._words[Watch.THREAD] = threading.main_thread().ident or 0

    def take_error(self) -> BaseException:
        """Gives what a handler raised, after a call that has been stopped."""
        error, self._error = self._error, None
        self._arm()
        return error or KeyboardInterrupt()

    def _arm(self) -> None:
        answers = self._answers()
        next(answers)
        function = _Function(answers.__next__)
        self._words[Watch.FUNCTION] = ctypes.cast(function, ctypes.c_void_p).value or 0
        self._function = function

    def _answers(self) -> Generator[int, None, None]:
        # A function would not do: handlers run as it is entered, before any `try`, and ctypes
        # drops what they raise. A generator resumes inside its `try`.
        try:
            yield 0
            while True:
                _run_handlers()
                yield 0
        except GeneratorExit:
            return
        except BaseException as error:
            self._error = error
        yield 1
        yield from self._answers()  # A second signal has kept the caller from `take_error`.

    def _follow_main_thread(self) -> None:
        if not self._words[Watch.THREAD]:  # The fork came while a handler ran.
            self._still_called = self._function
            self._arm()
        self._words[Watch.THREAD] = threading.get_ident()


watch = _SignalWatch()

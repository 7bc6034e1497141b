"""Brings a device's requests from generated code to Python, and exceptions back to the caller.

A callback cannot be a function. Signal handlers run as one is entered, before any `try`, and
ctypes drops what they raise. So each request resumes a generator, which is inside its `try`.
"""

import ctypes
import operator
import threading
from collections.abc import Callable, Generator
from typing import Any


class _Arguments(ctypes.Structure):
    """Holds a request's two arguments as the one value that a generator can be sent.

    Both architectures pass this as they would its two fields.
    """

    _fields_ = (("context", ctypes.c_void_p), ("request", ctypes.POINTER(ctypes.c_int64)))


class _Receiver(threading.local):
    """Forwards a call to this thread's `send`, with no Python code in between."""

    send: Any = None
    __call__: Any = property(operator.attrgetter("send"))


_receiver = _Receiver()
_callback = ctypes.CFUNCTYPE(None, _Arguments)(_receiver)
SERVER_ADDRESS = ctypes.cast(_callback, ctypes.c_void_p).value
"""What to link `abi.DEVICE` to."""


def serving(serve: Callable[[Any], None], native_call: Callable[[], int]) -> int:
    """Makes the call, and passes its requests to `serve`. Raises what that has raised, if it has.

    No request is served after that, so the call ends at the first whose `DEVICE_STATUS` is not set.
    """
    errors: list[BaseException] = []

    def requests() -> Generator[None, _Arguments, None]:
        try:
            arguments = yield
            while True:
                serve(arguments.request)
                arguments = yield
        except GeneratorExit:
            return
        except BaseException as error:
            errors.append(error)
        while True:
            yield

    generator, outer = requests(), _receiver.send  # A signal's handler may run a model too.
    next(generator)
    try:
        _receiver.send = generator.send
        status = native_call()
    finally:
        _receiver.send = outer
    if errors:
        raise errors.pop()
    return status

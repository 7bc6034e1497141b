"""Serves a parent's jobs, as the program that a worker process runs.

The parent sends the name of a function. An empty message answers that it is imported, and only
then comes its argument, so that a worker which hangs at its start cannot block the parent. The
reply is two messages: its kind and its content. The kind is `RESULT`, `CRASH`, or the name of a
`TensorkilnError` class.

    worker_main DESCRIPTOR [FUNCTION ARGUMENT...]

calls the function first, to prepare for jobs that have not come yet.
"""

import gc
import os
import pkgutil
import select
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from tensorkiln.base.errors import TensorkilnError
from tensorkiln.base.garbage import rare_collections

RESULT = b"result"
CRASH = b"crash"


def name_of(definition: Any) -> bytes:
    return f"{definition.__module__}:{definition.__qualname__}".encode()


def find(name: bytes) -> Any:
    """Returns the function or class that `name_of` gave this name."""
    return pkgutil.resolve_name(name.decode())


@rare_collections()
def _serve(descriptor: int, preparation: list[str]) -> None:
    threading.Thread(target=_exit_with_parent, args=(descriptor,), daemon=True).start()
    if preparation:
        with suppress(Exception):  # A job will meet the same error, and report it.
            find(preparation[0].encode())(*preparation[1:])
        gc.freeze()  # What was imported lasts, so no collection need look at it.
    parent = Connection(descriptor)
    while True:
        for message in _reply(parent, parent.recv_bytes()):
            parent.send_bytes(message)


def _reply(parent: Connection, function: bytes) -> tuple[bytes, bytes]:
    try:
        try:
            run = find(function)
        finally:  # The parent reads this before any reply, even that of a failed import.
            parent.send_bytes(b"")
            job = parent.recv_bytes()
        return RESULT, run(job)
    except TensorkilnError as error:
        return name_of(type(error)), str(error).encode(errors="backslashreplace")
    except Exception:
        return CRASH, traceback.format_exc().encode(errors="backslashreplace")


def _exit_with_parent(descriptor: int) -> None:
    """Ends this process when the parent's socket closes, even in the middle of a job.

    The socket closes however the parent ends.
    """
    hang_up = select.poll()
    hang_up.register(descriptor, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2:])

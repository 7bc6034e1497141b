"""Functions for workers to run. They import this module, so it stays light."""

import os
import signal
import sys
from pathlib import Path

from tensorkiln.base.errors import UnsupportedError


def process_id(job: bytes) -> bytes:
    return str(os.getpid()).encode()


def shout(job: bytes) -> bytes:
    print("What a job prints is no part of its reply.", flush=True)
    if job == b"refuse":
        raise UnsupportedError("No such operator: 卷积")
    if job == b"raise":
        raise KeyError("lost")
    if job == b"die":
        print("LLVM ERROR: last words", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if job == b"hang":
        signal.pause()
    return job.upper()


def hang_on_pipe(job: bytes) -> bytes:
    """Holds a named pipe open for as long as this process lives."""
    with Path(job.decode()).open("wb", buffering=0) as pipe:
        pipe.write(b".")
        signal.pause()
    return job

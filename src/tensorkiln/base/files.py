"""Writes files so that a reader sees the old content or the new, and never a part."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_write(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Opens a temporary file that takes the place of `path` if the block succeeds.

    The old file is replaced rather than overwritten, so whoever has it mapped keeps its content.
    `durable` waits for the disk first, so that a power cut cannot leave a part either.
    """
    if path.exists() and not path.is_file():
        # A pipe or a device such as /dev/null must stay what it is. A folder raises here.
        with path.open("wb") as stream:
            yield stream
        return

    destination = Path(os.path.realpath(path))
    temporary = destination.with_name(f".tensorkiln-{os.urandom(8).hex()}.tmp")
    try:
        # Unlike `tempfile`, a plain open honours the umask.
        with temporary.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(destination)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise

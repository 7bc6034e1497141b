"""Where Tensorkiln keeps its files, and how it writes them."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

TEMPORARY_PREFIX = ".tensorkiln-"


def cache_folder() -> Path:
    """The root of all that is kept between runs. It may not exist yet."""
    import platformdirs

    folder = os.environ.get("TENSORKILN_CACHE_DIR") or platformdirs.user_cache_dir("tensorkiln")
    return Path(folder).expanduser()


@contextlib.contextmanager
def atomic_write(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Opens a temporary file that takes the place of `path` if the block succeeds.

    A reader sees the old content or the new, never a part, and whoever has the old file mapped
    keeps it. `durable` waits for the disk first, so that a power cut cannot leave a part either.
    """
    if path.exists() and not path.is_file():
        # A pipe or a device such as /dev/null must stay what it is. A folder raises here.
        with path.open("wb") as stream:
            yield stream
        return

    destination = Path(os.path.realpath(path))
    temporary = destination.with_name(f"{TEMPORARY_PREFIX}{os.urandom(8).hex()}.tmp")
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

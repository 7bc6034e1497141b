"""Says where Tensorkiln keeps its files, and writes files atomically."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

TEMPORARY_PREFIX = ".tensorkiln-"

_DESCRIPTORS = Path("/proc/self/fd")


def cache_folder() -> Path:
    """Returns the root of all that is kept between runs. It may not exist yet."""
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
        # Unlike `tempfile`, both ways of opening honour the umask.
        nameless = _nameless_file(destination.parent)
        with nameless or temporary.open("xb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if nameless:  # A link cannot replace a file, so it takes a rename as well.
                _give_name(nameless, temporary)
        temporary.replace(destination)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def _nameless_file(folder: Path) -> BinaryIO | None:
    """Opens a file that vanishes with a process that is killed.

    It returns None where there are no such files, as on NFS.
    """
    if not _DESCRIPTORS.is_dir():
        return None
    try:
        return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError:
        return None


def _give_name(file: BinaryIO, path: Path) -> None:
    # Python follows the source's link only when it is given a folder's descriptor.
    descriptors = os.open(_DESCRIPTORS, os.O_PATH)
    try:
        os.link(str(file.fileno()), path, src_dir_fd=descriptors)
    finally:
        os.close(descriptors)

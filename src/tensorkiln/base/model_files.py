"""Reads a model's file, and finds the files of its external data."""

import os
import re
from pathlib import Path

from tensorkiln.base.errors import ModelError
from tensorkiln.base.snapshot import snapshot

LEAST_MAPPED_BYTES = 1 << 20
"""A mapping holds a file descriptor, and a model may have thousands of small files."""
_MOST_LINKS = 40
"""Linux follows no more."""


def file_contents(path: Path) -> memoryview:
    """Returns the file's bytes as they are now, mapped from a copy if there are many."""
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size >= LEAST_MAPPED_BYTES:
                return memoryview(snapshot(file))
            return memoryview(file.read())
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ModelError(f"cannot read {str(path)!r}: {reason}") from None


def data_file_path(model: Path, location: str) -> Path:
    """Returns the real file, which must belong to the model."""
    folder, relative = model.parent, Path(os.path.normpath(location))
    try:
        path = (folder / relative).resolve()
        is_own = _belongs_to(model, folder / relative)
        is_special = path.exists() and not path.is_file()
    except (OSError, ValueError, RuntimeError) as error:  # The last is a loop of links.
        raise ModelError(f"cannot find its external data {location!r}: {error}") from None
    if relative.is_absolute() or ".." in relative.parts or not is_own:
        raise ModelError(f"its external data {location!r} is outside the model's folder")
    if is_special:
        raise ModelError(f"its external data {location!r} is not a regular file")
    return path


def _belongs_to(model: Path, data: Path) -> bool:
    """Says whether the data lies under the model's folder, or one that the model links into.

    The Hugging Face cache has up to two links for each file. `REPOSITORY/snapshots/COMMIT/FILE`
    leads to `REPOSITORY/blobs/NAME`, and that may lead to `blobs/XX/HASH` beside the repository.
    All repositories share that last folder, so a file there must be reached through our own.
    """
    homes = [step.parent for step in _steps(model)]
    repositories = {x.parent for home in homes for x in (home, *home.parents) if _is_cached(x)}
    stores = {repository.parent / "blobs" for repository in repositories}
    homes = [home for home in homes if home.parent not in stores]
    blobs = [repository / "blobs" for repository in repositories]
    *links, file = _steps(data)
    if links and links[-1].parent in blobs and file.parent.parent in stores:
        return True
    return any(map(file.is_relative_to, homes + blobs))


def _is_cached(folder: Path) -> bool:
    """Says whether it is a part of a repository in the hub's cache."""
    is_repository = re.fullmatch("(model|dataset|space|kernel)s--.+", folder.parent.name)
    return folder.name in ("snapshots", "blobs") and bool(is_repository)


def _steps(path: Path) -> list[Path]:
    """Returns each link that the path goes through and then its end, all in their real folders."""
    steps, end = list[Path](), path.resolve()
    while path.is_symlink() and len(steps) < _MOST_LINKS:
        steps.append(path.parent.resolve() / path.name)
        path = steps[-1].parent / path.readlink()
    return [*steps, end]

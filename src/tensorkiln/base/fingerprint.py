"""Names the compiler by the contents of its files, and imports none of it to do so."""

import hashlib
import os
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tensorkiln.base.first_import import FIRST_IMPORT_NS
from tensorkiln.base.note_cache import NoteCache
from tensorkiln.base.stamps import stamp_of

_SOURCE = Path(__file__).parents[1]
_DEPENDENCIES = ("llvmlite", "ml_dtypes", "numpy", "onnx")
"""Those that have a say in a package: by its code, folded constants or operators' definitions."""


@cache
def source_fingerprint() -> str:
    """Returns a text that is the same wherever Tensorkiln's own files are the same."""
    notes, stamps = NoteCache(), _source_stamps()
    key = f"source {stamps}" if all(stamps.values()) else None
    if key and (known := notes.get(key)):
        return known.decode()
    digest = hashlib.sha256()
    for name in stamps:
        content = Path(name).read_bytes()
        digest.update(f"{name.removeprefix(str(_SOURCE))} {len(content)}\n".encode() + content)
    if key and stamps == _source_stamps():
        notes.put(key, digest.hexdigest().encode())
    return digest.hexdigest()


@cache
def installation_fingerprint() -> str:
    """Returns a text that changes with Tensorkiln, with Python, and with what they compile with."""
    digest = hashlib.sha256(f"{source_fingerprint()} {sys.version}".encode())
    for path in _dependency_files():
        digest.update(os.fsencode(path.parent.name) + path.read_bytes())
    return digest.hexdigest()


def is_running_what_is_installed() -> bool:
    """Says whether no file of the installation has changed since this process began to use it.

    Otherwise the process may run a mixture of old and new modules, which no fingerprint names.
    """
    try:
        statuses = [entry.stat() for entry in _files_under(str(_SOURCE))]
        # An installer may link a module from its own cache, and every further link changes it.
        statuses += (path.stat() for path in _dependency_files() if path.suffix != ".py")
    except OSError:
        return False
    return all(status.st_ctime_ns < FIRST_IMPORT_NS for status in statuses)


def _source_stamps() -> dict[str, str | None]:
    return dict(sorted((x.path, stamp_of(x.stat())) for x in _files_under(str(_SOURCE))))


def _files_under(folder: str) -> Iterator[os.DirEntry[str]]:
    for entry in list(os.scandir(folder)):  # Several times as fast as `Path.rglob`.
        if entry.is_file():
            yield entry
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _files_under(entry.path)


@cache
def _dependency_files() -> tuple[Path, ...]:
    """Finds each dependency's first module, and the record that has the hashes of all its files.

    `importlib.metadata` would take longer to import than a small model takes to load.
    """
    specs = filter(None, map(find_spec, _DEPENDENCIES))
    modules = [Path(spec.origin) for spec in specs if spec.origin]
    records = (
        Path(entry.path, "PKG-INFO" if entry.name.endswith(".egg-info") else "RECORD")
        for folder in {module.parents[1] for module in modules}
        for entry in list(os.scandir(folder))
        if entry.name.endswith("-info") and entry.name.partition("-")[0] in _DEPENDENCIES
    )
    return *modules, *sorted(filter(Path.is_file, records))

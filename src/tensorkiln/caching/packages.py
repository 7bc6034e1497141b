"""Keeps whole packages on disk.

An entry is an ordinary package. The note of its compile has its header, and so its checksums.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from tensorkiln.base import host
from tensorkiln.base.disk_cache import DiskCache
from tensorkiln.base.errors import PackageError
from tensorkiln.base.fingerprint import installation_fingerprint, is_running_what_is_installed
from tensorkiln.base.input_facts import NeedsSpecialisingError
from tensorkiln.base.note_cache import LIMIT_VARIABLE, package_limit_bytes
from tensorkiln.base.remembering import remembered
from tensorkiln.base.target import Target
from tensorkiln.base.target_syntax import KINDS
from tensorkiln.runtime.manifest import Package
from tensorkiln.runtime.package_file import package_parts, read_package

_SETTINGS_OF_THE_PROCESS = ("TENSORKILN_CACHE_DIR", "TENSORKILN_TRACEBACK", LIMIT_VARIABLE)
"""These cannot change a build. Any other variable of ours is taken to."""
_BACKGROUND_BYTES = 16 << 20
"""A larger entry is written while the caller goes on. Python waits for that before it exits."""

_writers: list[threading.Thread] = []


class PackageCache(DiskCache):
    def __init__(self) -> None:
        super().__init__("package", package_limit_bytes())

    def store(self, key: str, package: Package) -> bytes:
        """Writes an entry, or begins to, and returns its header."""
        parts = package_parts(package)
        size = sum(map(len, parts))
        write = partial(self.write, key, size, lambda file: file.writelines(parts))
        if size < _BACKGROUND_BYTES or not _started(write):
            write()
        return parts[0]


def _started(write: Callable[[], object]) -> bool:
    finish_writing()
    try:
        (writer := threading.Thread(target=write, name="tensorkiln cache", daemon=False)).start()
    except RuntimeError:  # Python is exiting, or the system allows no more threads.
        return False
    _writers.append(writer)
    return True


def finish_writing() -> None:
    """Waits until this process has written every entry that it began."""
    for writer in list(_writers):
        writer.join()
        with suppress(ValueError):  # Another thread has waited for it too.
            _writers.remove(writer)


os.register_at_fork(before=finish_writing)  # A child would inherit the half-written file.


def build_setting(target: Target) -> list[Any] | None:
    """Returns what decides a build besides the model, its options and the installation.

    It is None for a library or a kind from elsewhere, whose code can change without our knowing.
    """
    if target.libs or target.kind not in KINDS.built_in:
        return None
    tools = ""
    if target.has_device:
        from tensorkiln.targets.kind import kind_of

        tools = kind_of(target).toolchain(target)
    variables = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith("TENSORKILN_") and name not in _SETTINGS_OF_THE_PROCESS
    )
    # The importer, too, looks at this machine: to guess how ONNX Runtime laid out weights here.
    machine = [host.architecture(), sorted(host.cpu_features())]
    return [target.to_resolved_json(), tools, machine, variables]


def cached_package(question: str | None, build: Callable[[], Package]) -> Package:
    """Returns what `build` returned for this question before, or else calls it and keeps that.

    Its warnings come again, and so does a `NeedsSpecialisingError`, which is an outcome like any
    other. With None for `question`, it only builds.
    """
    if question is None:
        return build()
    cache, key = PackageCache(), f"{installation_fingerprint()} {question}"
    package: Package | None = None

    def is_usable(note: dict[str, Any]) -> bool:
        nonlocal package
        if "header" in note:
            finish_writing()
            with suppress(PackageError):
                package = read_package(cache.use(key), bytes.fromhex(note["header"]))
        return package is not None or "needs" in note

    def build_and_store() -> dict[str, Any]:
        nonlocal package
        try:
            package = build()
        except NeedsSpecialisingError as error:
            return {"needs": error.to_json()}
        if not cache.can_hold(package.weights.nbytes) or not is_running_what_is_installed():
            return {}
        return {"header": cache.store(key, package).hex()}

    note = remembered(question, build_and_store, is_usable)
    if package is None:
        raise NeedsSpecialisingError.from_json(note["needs"])
    return package

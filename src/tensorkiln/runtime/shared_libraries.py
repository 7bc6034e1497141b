"""Finds the files of the shared libraries that a package needs."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from tensorkiln.base.errors import PackageError
from tensorkiln.base.files import atomic_write, cache_folder
from tensorkiln.runtime.elf import architecture_of
from tensorkiln.runtime.manifest import Manifest, SharedLibrary

SEARCH_PATH = "TENSORKILN_LIBRARY_PATH"


def library_files(manifest: Manifest) -> list[Path]:
    """Returns the libraries' files in load order, or raises `PackageError` with what to install."""
    return [locate(library, manifest.architecture) for library in manifest.libraries]


def locate(library: SharedLibrary, architecture: str) -> Path:
    """Finds a library's file, named by its soname.

    One that travels in the package is written to the cache.
    """
    if library.content is not None:
        return _unpacked(library.soname, library.content)
    for path in _candidates(library, architecture):
        if architecture_of(path) == architecture:
            return path
    raise PackageError(
        f"{library.soname} for {architecture} is not installed. {library.advice} If it is "
        f"somewhere unusual, add its folder to {SEARCH_PATH}."
    )


def folders_under(prefix: Path, architecture: str) -> list[Path]:
    """Lists the folders where an installation, or a built source tree, keeps its libraries."""
    return [prefix / name for name in (f"lib/{architecture}-linux-gnu", "lib64", "lib", "build")]


def _candidates(library: SharedLibrary, architecture: str) -> Iterator[Path]:
    if library.prefix_variable and (prefix := os.environ.get(library.prefix_variable)):
        folders = folders_under(Path(prefix).expanduser().absolute(), architecture)
        yield from (folder / library.soname for folder in folders)
    yield from (folder / library.soname for folder in _folders_in(SEARCH_PATH))
    if library.distribution:
        from importlib import metadata

        with contextlib.suppress(metadata.PackageNotFoundError):
            files = metadata.files(library.distribution) or ()
            named = (Path(str(file.locate())) for file in files if file.name == library.soname)
            yield from (path.parent.resolve() / path.name for path in named)
    triple = f"{architecture}-linux-gnu"
    system = [f"{sys.prefix}/lib", "/usr/local/lib", f"/usr/lib/{triple}", f"/lib/{triple}"]
    system += [f"/usr/{triple}/lib", "/usr/lib64", "/usr/lib"]
    folders = [*_folders_in("LD_LIBRARY_PATH"), *map(Path, system)]
    yield from (folder / library.soname for folder in folders)


def _folders_in(variable: str) -> list[Path]:
    return [Path(x).absolute() for x in os.environ.get(variable, "").split(os.pathsep) if x]


def _unpacked(soname: str, content: bytes) -> Path:
    path = cache_folder() / "libraries" / hashlib.sha256(content).hexdigest()[:32] / soname
    with contextlib.suppress(OSError):
        if path.read_bytes() == content:
            return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(content)
    except OSError as error:
        raise PackageError(
            f"Cannot write {path}: {error.strerror}. Set TENSORKILN_CACHE_DIR to a writable folder."
        ) from None
    return path

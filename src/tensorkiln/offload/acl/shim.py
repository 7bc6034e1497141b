"""Builds `shim.cpp` against an installation of the library, and keeps the result."""

from __future__ import annotations

import contextlib
import hashlib
import shutil
import tempfile
from importlib.resources import files
from pathlib import Path

from tensorkiln.base import host
from tensorkiln.base.errors import ToolError
from tensorkiln.base.files import atomic_write, cache_folder
from tensorkiln.export.toolchain import Compiler
from tensorkiln.offload import SharedLibrary
from tensorkiln.offload.acl.installation import MULTIARCH, Installation

_FLAGS = (
    *("-std=c++17", "-O1", "-w", "-s", "-fPIC", "-shared", "-pthread", "-fvisibility=hidden"),
    "-Wl,-z,defs",
    # Its symbols carry its name, so that exports with different shims can share a process.
    "-Wl,--default-symver",
)
_SOURCES = ("shim.cpp", "plan.h", "mending.h")
_DIGEST_BYTES = 32


def shim_for(installation: Installation) -> SharedLibrary:
    sources = {name: files(__package__).joinpath(name).read_text() for name in _SOURCES}
    stamps = [(path.stat().st_size, path.stat().st_mtime_ns) for path in installation.libraries]
    key = hashlib.sha256(repr((sources, _FLAGS, installation, stamps)).encode()).hexdigest()
    soname = f"libtensorkiln_acl_{key[:16]}.so"
    entry = cache_folder() / "shims" / key
    with contextlib.suppress(OSError):
        kept = entry.read_bytes()
        if kept[:_DIGEST_BYTES] == hashlib.sha256(kept[_DIGEST_BYTES:]).digest():
            return SharedLibrary(soname, content=kept[_DIGEST_BYTES:])
    content = _build(sources, soname, installation)
    with contextlib.suppress(OSError):  # Unpacking the shim reports a cache that is not writable.
        entry.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(entry) as file:
            file.write(hashlib.sha256(content).digest() + content)
    return SharedLibrary(soname, content=content)


def cxx_compiler() -> Compiler:
    is_native = host.architecture() == "aarch64"
    for name in (f"{MULTIARCH}-g++", *(("g++", "c++") if is_native else ())):
        if path := shutil.which(name):
            return Compiler(name, (str(Path(path).absolute()),))
    raise ToolError(
        "Its shim needs a C++ compiler for aarch64. Install one (on Debian, "
        f"`apt-get install {'g++' if is_native else f'g++-{MULTIARCH}'}`)."
    )


def _build(sources: dict[str, str], soname: str, installation: Installation) -> bytes:
    compiler = cxx_compiler()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, text in sources.items():
            (folder / name).write_text(text)
        arguments = (
            *(*_FLAGS, "shim.cpp", f"-Wl,-soname,{soname}", "-o", soname),
            *(f"-I{headers}" for headers in installation.header_folders),
            f"-L{installation.library_folder}",
            *(f"-l:{library.name}" for library in installation.libraries),
        )
        try:
            compiler.run(folder, *arguments)
        except ToolError as error:
            raise ToolError(
                f"Its shim does not build against release {installation.release} in "
                f"{installation.library_folder}. Install the headers that match it. {error}"
            ) from None
        return (folder / soname).read_bytes()

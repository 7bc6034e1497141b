"""Finds the library on this machine, and reads its version."""

from __future__ import annotations

import mmap
import os
import re
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.base.errors import TargetError
from tensorkiln.offload import SharedLibrary
from tensorkiln.runtime.elf import architecture_of, soname_of
from tensorkiln.runtime.shared_libraries import folders_under

ROOT_VARIABLE = "TENSORKILN_ACL_ROOT"
MULTIARCH = "aarch64-linux-gnu"
SYSTEM_PREFIXES = (Path("/usr/local"), Path("/usr"), Path("/usr") / MULTIARCH)
OLDEST = (20, 8)

_HEADER_FOLDERS = (f"include/{MULTIARCH}", "include", ".")
_HOW_TO_INSTALL = (
    "Install Debian's libarm-compute-dev:arm64, or set "
    f"{ROOT_VARIABLE} to the folder that holds an AArch64 build's lib/ and include/."
)


@dataclass(frozen=True)
class Installation:
    library_folder: Path
    header_folders: tuple[Path, ...]
    version: tuple[int, int]
    """The year and the month of the release."""

    @property
    def libraries(self) -> list[Path]:
        """Lists the library's files. Later releases have the core inside the main one."""
        paths = (self.library_folder / f"libarm_compute{part}.so" for part in ("_core", ""))
        return [path for path in paths if path.exists()]

    @property
    def release(self) -> str:
        return "{}.{:02}".format(*self.version)

    def shared_libraries(self) -> list[SharedLibrary]:
        advice = (
            f"Install Arm Compute Library {self.release}, or set {ROOT_VARIABLE} to the folder "
            "that holds its lib/."
        )
        sonames = (soname_of(path) or path.name for path in self.libraries)
        return [SharedLibrary(name, advice, prefix_variable=ROOT_VARIABLE) for name in sonames]


def find_installation() -> Installation:
    """Finds the library, or raises `TargetError`.

    If the user names a folder, it looks only there.
    """
    named = os.environ.get(ROOT_VARIABLE)
    prefixes = (Path(named).expanduser().absolute(),) if named else SYSTEM_PREFIXES
    problem = f"Arm Compute Library is not in {' or '.join(map(str, prefixes))}."
    for prefix in prefixes:
        headers = tuple(prefix / name for name in _HEADER_FOLDERS if (prefix / name).is_dir())
        for folder in folders_under(prefix, "aarch64"):
            library = folder / "libarm_compute.so"
            if not library.is_file():
                continue
            if architecture_of(library) != "aarch64":
                problem = f"{library} is not a readable library for aarch64."
            elif not any((each / "arm_compute/runtime").is_dir() for each in headers):
                problem = f"{library} has no headers in {prefix / 'include'}."
            elif (version := _version_in(library)) is None:
                problem = f"{library} does not say which release it is."
            elif version < OLDEST:
                problem = f"{library} is older than release 20.08."
            else:
                # A cross compiler must not see the host's own headers.
                own = tuple(filter(_holds_library_headers, headers))
                return Installation(folder, own, version)
    raise TargetError(f"{problem} {_HOW_TO_INSTALL}")


def _holds_library_headers(folder: Path) -> bool:
    return (folder / "arm_compute").is_dir() or (folder / "half/half.hpp").is_file()


def _version_in(library: Path) -> tuple[int, int] | None:
    """Reads the release from the text of `build_information()` in the library's file.

    That function cannot be called when cross-compiling.
    """
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        found = re.search(rb"arm_compute_version=v(\d+)\.(\d+)", image)
        return (int(found[1]), int(found[2])) if found else None

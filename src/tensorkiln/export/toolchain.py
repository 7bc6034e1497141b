"""Finds a C compiler for an architecture, and links a package's code with it."""

import importlib.util
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from tensorkiln.base import host
from tensorkiln.base.errors import ToolError
from tensorkiln.base.interpreter import python_command
from tensorkiln.runtime.manifest import Manifest, Package
from tensorkiln.runtime.shared_libraries import locate

BESIDE_ITSELF = ("-Wl,-rpath,$ORIGIN", "-Wl,--allow-shlib-undefined")
"""For what links to shared libraries. Their own needs are met where they run, not here."""

_ALWAYS_LINKED = ("libc.so.6", "libm.so.6", "libpthread.so.0")
_OLDEST_GLIBC = "2.17"
_DIAGNOSTIC_LINES = 20


@dataclass(frozen=True)
class Compiler:
    """Runs a C compiler that takes GCC's flags, and links."""

    name: str
    command: tuple[str, ...]

    def run(self, folder: Path, *arguments: str) -> None:
        """Runs the compiler in `folder`, so that no user's path has to survive its quoting."""
        # Zig's own cache would keep a copy of the weights, and not notice when they change.
        environment = {**os.environ, "ZIG_LOCAL_CACHE_DIR": str(folder.absolute() / "zig-cache")}
        try:
            outcome = subprocess.run(
                [*self.command, *arguments],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                check=False,
            )
        except OSError as error:
            raise ToolError(f"Cannot run {self.name}: {error.strerror}.") from None
        if outcome.returncode:
            said = "\n".join(outcome.stderr.splitlines()[-_DIAGNOSTIC_LINES:])
            raise ToolError(f"Linking with {self.name} failed:\n{said}")


def system_compiler(architecture: str) -> Compiler | None:
    names = [f"{architecture}-linux-gnu-gcc"]
    if architecture == host.architecture():
        names = ["cc", "gcc", "clang", *names]
    for name in names:
        if path := shutil.which(name):
            return Compiler(name, (str(Path(path).absolute()),))
    return None


def find_compiler(architecture: str) -> Compiler:
    """Returns the system's compiler, or else the one in the `export` extra."""
    if compiler := system_compiler(architecture):
        return compiler
    if importlib.util.find_spec("ziglang"):
        triple = f"{architecture}-linux-gnu.{_OLDEST_GLIBC}"
        # Our code calls nothing in Zig's own libraries, which take it half a minute to build.
        flags = ("-target", triple, "-rtlib=none", "-fno-sanitize=undefined", "-s")
        return Compiler("zig", (*python_command("ziglang"), "cc", *flags))
    is_native = architecture == host.architecture()
    debian = "gcc" if is_native else f"g++-{architecture.replace('_', '-')}-linux-gnu"
    raise ToolError(
        f"No C compiler for {architecture} was found to link with. Install one (on Debian, "
        f"`apt-get install {debian}`), or `pip install 'tensorkiln[export]'`."
    )


def c_source(name: str) -> str:
    return files(__package__).joinpath("c", name).read_text()


def link_arguments(package: Package, folder: Path) -> Sequence[str]:
    """Puts the package's objects and libraries into `folder`, and names them to a linker there.

    What is linked looks for those libraries beside itself first.
    """
    names = [f"object{number}.o" for number in range(len(package.objects))]
    for name, image in zip(names, package.objects, strict=True):
        (folder / name).write_bytes(image)
    if libraries := linked_libraries(package.manifest):
        for soname, path in libraries.items():
            (folder / soname).symlink_to(path.resolve())
        # A search path serves only direct needs, so those of the libraries are made direct too.
        names += ["-Wl,--no-as-needed", *libraries, *BESIDE_ITSELF]
    return [*names, "-pthread", "-lm", "-Wl,-z,noexecstack"]


def linked_libraries(manifest: Manifest) -> dict[str, Path]:
    """Returns each library's file by soname, but for the parts of glibc that every link has."""
    others = [library for library in manifest.libraries if library.soname not in _ALWAYS_LINKED]
    return {library.soname: locate(library, manifest.architecture) for library in others}

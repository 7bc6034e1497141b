"""Turns a package into a shared library with a C header, and an example program."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from tensorkiln.base.errors import TensorkilnError, UnsupportedError
from tensorkiln.base.files import atomic_write
from tensorkiln.base.target_syntax import has_device
from tensorkiln.base.text import quote_all
from tensorkiln.export.description import INTERFACE_FILE, describe
from tensorkiln.export.names import check_name, public_symbols
from tensorkiln.export.toolchain import (
    BESIDE_ITSELF,
    Compiler,
    c_source,
    find_compiler,
    link_arguments,
    linked_libraries,
)
from tensorkiln.runtime.manifest import Package
from tensorkiln.runtime.results import output_specs

_RESULTS = "results"
"""They have a scratch folder to themselves, as the user's name could be that of any source."""
_PART_OF_THE_SYSTEM = ("libdl.so.2", "librt.so.1", "libgcc_s.so.1", "libstdc++.so.6")
"""A copy of one of these would displace the version that the rest of the program needs."""


@dataclass(frozen=True)
class Exported:
    library: Path
    header: Path
    example_source: Path
    example: Path
    dependencies: tuple[Path, ...] = ()
    """Copies of the shared libraries that an offloaded model calls."""

    @classmethod
    def at(cls, folder: Path, name: str, dependencies: Iterable[str] = ()) -> "Exported":
        files = (f"lib{name}.so", f"{name}.h", f"{name}_example.c", f"{name}_example")
        library, header, source, example = (folder / file for file in files)
        return cls(library, header, source, example, tuple(folder / file for file in dependencies))

    @property
    def paths(self) -> tuple[Path, ...]:
        """Lists the files, with the library after what it needs."""
        return (*self.dependencies, self.library, self.header, self.example_source, self.example)


def check_export(target: Mapping[str, Any], architecture: str, folder: Path, name: str) -> None:
    """Raises an error for any obstacle to an export that is known before the model is compiled."""
    if has_device(target):
        raise UnsupportedError(
            f"A model for the target {target['kind']!r} cannot be exported, as Python drives its "
            "device. Export it for an 'llvm' target."
        )
    check_name(name)
    if folder.exists() and not folder.is_dir():
        raise TensorkilnError(f"Cannot export to {folder}: it is not a folder.")
    if not folder.parent.is_dir():
        raise TensorkilnError(f"Cannot export to {folder}: there is no folder {folder.parent}.")
    for path in Exported.at(folder, name).paths:
        if path.is_dir():
            raise TensorkilnError(f"Cannot write {path}: it is a folder.")
    find_compiler(architecture)


def export_package(package: Package, folder: Path, name: str) -> Exported:
    """Writes a package into `folder` as a shared library, a header and an example.

    Nothing in `folder` changes until all is built. Other files there stay.
    """
    manifest = package.manifest
    check_export(manifest.target, manifest.architecture, folder, name)
    if others := [spec.name for spec in output_specs(manifest) if spec.kind != "tensor"]:
        raise UnsupportedError(
            f"The C interface has only tensors, and cannot return the sequence or optional "
            f"{quote_all(others)}. Run this model from Python."
        )
    if others := [result.name for result in manifest.results if result.form == "choice"]:
        raise UnsupportedError(
            f"The C interface has only fixed ranks, but that of {quote_all(others)} depends on "
            "data. Run this model from Python."
        )
    if others := [state.input for state in manifest.state if state.layout]:
        raise UnsupportedError(
            f"The C interface has only dense tensors, but the state {quote_all(others)} lies in "
            "blocks, for streams. Export the ONNX model, or a package compiled without state."
        )

    libraries = linked_libraries(manifest)
    copied = {
        soname: path for soname, path in libraries.items() if soname not in _PART_OF_THE_SYSTEM
    }
    exported, is_new = Exported.at(folder, name, copied), not folder.exists()
    if exported.library.name in libraries:
        raise TensorkilnError(
            f"The model calls a library named {exported.library.name}. Choose another --name."
        )
    try:
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="tensorkiln-") as scratch:
            built = Exported.at(Path(scratch, _RESULTS), name, copied)
            _build(package, name, find_compiler(manifest.architecture), Path(scratch))
            for source, copy in zip(copied.values(), built.dependencies, strict=True):
                shutil.copyfile(source, copy)
            _publish(built, exported)
    except BaseException as error:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        if isinstance(error, OSError):
            raise TensorkilnError(f"Cannot export to {folder}: {error.strerror}.") from None
        raise
    return exported


def _publish(built: Exported, exported: Exported) -> None:
    """Writes every file before the first takes its place. The stack ends them in reverse."""
    with contextlib.ExitStack() as writes:
        for source, destination in zip(built.paths[::-1], exported.paths[::-1], strict=True):
            copy = writes.enter_context(atomic_write(destination))
            with source.open("rb") as original:
                shutil.copyfileobj(original, copy)
            copy.flush()
            os.fchmod(copy.fileno(), source.stat().st_mode)


def _build(package: Package, name: str, compiler: Compiler, scratch: Path) -> None:
    results = Exported.at(Path(_RESULTS), name)
    (scratch / _RESULTS).mkdir()
    header, example = (
        Template(c_source(template)).substitute(name=name)
        for template in ("interface.h.in", "example.c.in")
    )
    sources: dict[str | Path, str] = {
        results.header: header,
        results.example_source: example,
        INTERFACE_FILE: header,
        **{file: c_source(file) for file in ("library.c", "machine.h", "weights.ld")},
        "description.h": describe(package.manifest, name),
        # All else is local, or two models in one process would call each other's kernels.
        "symbols.map": f"{{ global: {'; '.join(public_symbols(name))}; local: *; }};\n",
    }
    for path, text in sources.items():
        (scratch / path).write_text(text)
    (scratch / "weights.bin").write_bytes(np.ascontiguousarray(package.weights).data)

    compiler.run(
        scratch,
        *("-std=gnu11", "-O1", "-fPIC", "-shared", "library.c", "-o", str(results.library)),
        *link_arguments(package, scratch),
        f"-Wl,-soname,{results.library.name}",
        "-Wl,--version-script=symbols.map",
        "-Wl,-T,weights.ld",
        "-Wl,-z,defs",
        # A library's own threads may outlive `destroy`, and would crash if `dlclose` unloaded it.
        *(["-Wl,-z,nodelete"] if package.manifest.libraries else []),
    )
    compiler.run(
        scratch,
        *("-std=gnu11", str(results.example_source), str(results.library)),
        *(*BESIDE_ITSELF, "-o", str(results.example)),
    )

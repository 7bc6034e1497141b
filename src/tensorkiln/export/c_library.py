"""Turns a package into a shared library with a C header, and an example program."""

import contextlib
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from tensorkiln.base.errors import TensorkilnError, UnsupportedError
from tensorkiln.base.files import TEMPORARY_PREFIX
from tensorkiln.base.text import quote_all
from tensorkiln.export.description import INTERFACE_FILE, describe
from tensorkiln.export.names import check_name, public_symbols
from tensorkiln.export.toolchain import Compiler, c_source, find_compiler, link_arguments
from tensorkiln.runtime.manifest import Package
from tensorkiln.runtime.results import output_specs


@dataclass(frozen=True)
class Exported:
    library: Path
    header: Path
    example_source: Path
    example: Path

    @classmethod
    def at(cls, folder: Path, name: str) -> "Exported":
        files = (f"lib{name}.so", f"{name}.h", f"{name}_example.c", f"{name}_example")
        return cls(*(folder / file for file in files))

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(vars(self).values())


def check_export(target: Mapping[str, Any], architecture: str, folder: Path, name: str) -> None:
    """Raises whatever is known before the model is compiled to stand in the way."""
    if target["kind"] != "llvm":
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
    """Nothing in `folder` changes until all is built. Other files there stay."""
    manifest = package.manifest
    check_export(manifest.target, manifest.architecture, folder, name)
    if others := [spec.name for spec in output_specs(manifest) if spec.kind != "tensor"]:
        raise UnsupportedError(
            f"The C interface has only tensors, and cannot return the sequence or optional "
            f"{quote_all(others)}. Run this model from Python."
        )

    exported, is_new = Exported.at(folder, name), not folder.exists()
    try:
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=folder) as scratch:
            built = _build(package, name, find_compiler(manifest.architecture), Path(scratch))
            for source, destination in zip(built.paths, exported.paths, strict=True):
                source.replace(destination)
    except BaseException as error:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        if isinstance(error, OSError):
            raise TensorkilnError(f"Cannot export to {folder}: {error.strerror}.") from None
        raise
    return exported


def _build(package: Package, name: str, compiler: Compiler, scratch: Path) -> Exported:
    # The results have a folder to themselves, as the user's name could be that of any source.
    results = Exported.at(Path("results"), name)
    (scratch / "results").mkdir()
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
    )
    compiler.run(
        scratch,
        *("-std=gnu11", str(results.example_source), str(results.library)),
        *("-Wl,-rpath,$ORIGIN", "-o", str(results.example)),
    )
    return Exported.at(scratch / "results", name)

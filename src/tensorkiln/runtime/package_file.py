"""Reads and writes `.tkm` files. docs/package-format.md describes the layout."""

import os
import struct
import zlib
from io import BufferedReader
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from tensorkiln.base.errors import PackageError
from tensorkiln.base.files import atomic_write
from tensorkiln.base.stretches import checksum_of
from tensorkiln.runtime.manifest import Package
from tensorkiln.runtime.manifest_json import decode_manifest, encode_manifest
from tensorkiln.runtime.weight_reading import read_weights

MAGIC = b"\x89TKM\r\n\x1a\n"
FORMAT_VERSION = 2

_PAGE_BYTES = 4096
_PREAMBLE = struct.Struct("<8sII")
"""The magic, the format version, and the checksum of all that lies between it and the weights."""
_LAYOUT = struct.Struct("<QQIIQ")
"""The weights' offset, size and checksum, the number of objects, and the manifest's size."""
_HEADER_BYTES = _PREAMBLE.size + _LAYOUT.size


def write_package(package: Package, path: Path) -> None:
    parts = package_parts(package)
    try:
        with atomic_write(path, durable=True) as file:
            file.writelines(parts)
    except OSError as error:
        raise PackageError(f"Cannot write the package {path}: {error.strerror}.") from None


def package_parts(package: Package) -> tuple[bytes, bytes, memoryview]:
    """Returns the file in three parts: its header, its manifest and code, and its weights."""
    manifest = encode_manifest(package.manifest)
    weights = np.ascontiguousarray(package.weights).view(np.uint8).data
    sizes = struct.pack(f"<{len(package.objects)}Q", *map(len, package.objects))
    body = b"".join([sizes, manifest, *package.objects])
    body += bytes(-(_HEADER_BYTES + len(body)) % _PAGE_BYTES)
    layout = _LAYOUT.pack(
        _HEADER_BYTES + len(body),
        weights.nbytes,
        checksum_of(weights),
        len(package.objects),
        len(manifest),
    )
    preamble = _PREAMBLE.pack(MAGIC, FORMAT_VERSION, zlib.crc32(layout + body))
    return preamble + layout, body, weights


def read_package(path: Path, cached_header: bytes | None = None) -> Package:
    """Reads a package, and verifies the whole file. Nothing that happens to it afterwards shows.

    With `cached_header`, it is an entry of the cache, which must start with those bytes. Such a
    file is never changed in place, so none of it is copied only to be mapped.
    """
    try:
        with path.open("rb") as file:
            _check_preamble(path, preamble := file.read(_PREAMBLE.size))
            layout = file.read(_LAYOUT.size)
            if cached_header not in (None, preamble + layout):
                raise ValueError("it is not the one that was cached")
            return _read(file, layout, _PREAMBLE.unpack(preamble)[2], cached_header is None)
    except MemoryError as error:
        raise PackageError(f"There is no memory to load the package {path}. {error}") from None
    except OSError as error:
        raise PackageError(f"Cannot read the package {path}: {error.strerror}.") from None
    except (ValueError, struct.error) as error:
        raise PackageError(
            f"The package {path} is damaged: {error}. Copy it again, or compile the model again."
        ) from None


def is_package(path: Path) -> bool:
    """Says whether a file, damaged or not, is meant as a package, by its name or first bytes."""
    if path.suffix == ".tkm":
        return True
    try:
        if not path.is_file():  # Peeking into a pipe would take the bytes from its real reader.
            return False
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def _check_preamble(path: Path, preamble: bytes) -> None:
    if not preamble:
        raise PackageError(f"The package {path} is empty.")
    if preamble.startswith(b"version https://"):
        raise PackageError(f"{path} is a Git LFS pointer. Fetch the package with `git lfs pull`.")
    if not MAGIC.startswith(preamble[: len(MAGIC)]):
        advice = " Compile an ONNX model before loading it." if path.suffix == ".onnx" else ""
        raise PackageError(f"{path} is not a Tensorkiln package.{advice}")
    if len(preamble) < _PREAMBLE.size:
        raise ValueError("it ends inside its header")
    _, version, _ = _PREAMBLE.unpack(preamble)
    if version > FORMAT_VERSION:
        raise PackageError(
            f"The package {path} has format version {version}, and this release of Tensorkiln "
            f"reads up to version {FORMAT_VERSION}. Upgrade Tensorkiln, or compile the model again."
        )
    if version == 0:
        raise ValueError("its format version is 0")


def _read(file: BufferedReader, layout: bytes, checksum: int, may_change: bool) -> Package:
    size = os.fstat(file.fileno()).st_size
    if len(layout) < _LAYOUT.size:
        raise ValueError("it ends inside its header")
    start, weights_bytes, weights_checksum, object_count, manifest_bytes = _LAYOUT.unpack(layout)
    if size != start + weights_bytes:
        raise ValueError(f"it has {size:,} bytes, and its header says {start + weights_bytes:,}")
    body = file.read(max(start - _HEADER_BYTES, 0))
    if zlib.crc32(layout + body) != checksum:
        raise ValueError("its manifest and code do not match their checksum")

    sizes = struct.Struct(f"<{object_count}Q")
    ends = list(accumulate((sizes.size, manifest_bytes, *sizes.unpack_from(body))))
    if ends[-1] > len(body) or start % _PAGE_BYTES:
        raise ValueError("its weights are misplaced")
    text, *objects = (body[first:end] for first, end in pairwise(ends))
    manifest = decode_manifest(text)

    weights, found = read_weights(file, start, weights_bytes, manifest, may_change)
    if (weights.size, found) != (weights_bytes, weights_checksum):
        raise ValueError("its weights do not match their checksum")
    return Package(manifest, tuple(objects), weights)

"""Reads and writes `.tkm` files. docs/package-format.md describes the layout."""

import mmap
import os
import struct
import zlib
from io import BufferedReader
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from tensorkiln.base.errors import PackageError
from tensorkiln.base.files import atomic_write
from tensorkiln.base.snapshot import snapshot
from tensorkiln.runtime.manifest import Manifest, Package
from tensorkiln.runtime.manifest_json import decode_manifest, encode_manifest
from tensorkiln.runtime.memory import weight_memory

MAGIC = b"\x89TKM\r\n\x1a\n"
FORMAT_VERSION = 2

_PAGE_BYTES = 4096
_STRETCH_BYTES = 4 << 20
_MOST_TABLES = 0.2
_PREAMBLE = struct.Struct("<8sII")
"""The magic, the format version, and the checksum of all that lies between it and the weights."""
_LAYOUT = struct.Struct("<QQIIQ")
"""The weights' offset, size and checksum, the number of objects, and the manifest's size."""
_HEADER_BYTES = _PREAMBLE.size + _LAYOUT.size


def write_package(package: Package, path: Path) -> None:
    manifest = encode_manifest(package.manifest)
    weights = np.ascontiguousarray(package.weights).data
    sizes = struct.pack(f"<{len(package.objects)}Q", *map(len, package.objects))
    body = b"".join([sizes, manifest, *package.objects])
    body += bytes(-(_HEADER_BYTES + len(body)) % _PAGE_BYTES)
    layout = _LAYOUT.pack(
        _HEADER_BYTES + len(body),
        weights.nbytes,
        zlib.crc32(weights),
        len(package.objects),
        len(manifest),
    )
    preamble = _PREAMBLE.pack(MAGIC, FORMAT_VERSION, zlib.crc32(layout + body))
    try:
        with atomic_write(path, durable=True) as file:
            file.writelines([preamble, layout, body, weights])
    except OSError as error:
        raise PackageError(f"Cannot write the package {path}: {error.strerror}.") from None


def read_package(path: Path) -> Package:
    """Reads a package, and verifies the whole file.

    The weights are a copy, which nothing can change. It is on huge pages if runs stream through it.
    If much of it is tables, it is mapped, so that the rows which no run reads take no memory.
    """
    try:
        with path.open("rb") as file:
            _check_preamble(path, preamble := file.read(_PREAMBLE.size))
            return _read(file, _PREAMBLE.unpack(preamble)[2])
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


def _checksum_from(mapping: mmap.mmap, start: int) -> int:
    """Returns the checksum of a mapping from `start` to its end.

    It lets go of each stretch after reading it: a run may never touch most rows of a table.
    """
    checksum = 0
    for position in range(start, len(mapping), _STRETCH_BYTES):
        checksum = zlib.crc32(memoryview(mapping)[position : position + _STRETCH_BYTES], checksum)
        mapping.madvise(mmap.MADV_DONTNEED)
    return checksum


def _read(file: BufferedReader, checksum: int) -> Package:
    layout, size = file.read(_LAYOUT.size), os.fstat(file.fileno()).st_size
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

    if _is_streamed(manifest, weights_bytes):
        weights = weight_memory(weights_bytes)
        found = zlib.crc32(weights.data) if file.readinto(weights.data) == weights_bytes else None
    else:
        mapping = snapshot(file)
        weights = np.frombuffer(memoryview(mapping)[start:], np.uint8)
        found = _checksum_from(mapping, start) if weights.size == weights_bytes else None
    if found != weights_checksum:
        raise ValueError("its weights do not match their checksum")
    return Package(manifest, tuple(objects), weights)


def _is_streamed(manifest: Manifest, weights_bytes: int) -> bool:
    """Says whether each run on this CPU reads nearly all the weights."""
    if manifest.table_bytes is None or manifest.has_device:
        return False
    return manifest.table_bytes <= _MOST_TABLES * weights_bytes

"""Reads and writes `.npz` files with any array names, even those of `numpy.savez`'s options."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from numpy.lib import format as npy

from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import InputError, TensorkilnError
from tensorkiln.base.files import atomic_write


def read_npz(path: Path) -> dict[str, Array]:
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                with archive.open(member) as file:
                    name = member.filename.removesuffix(".npy")
                    arrays[name] = npy.read_array(file, allow_pickle=False)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise InputError(
            f"{path} is not an .npz file of numeric arrays, as numpy.savez writes them: {error}."
        ) from None
    return arrays


def _storable(array: Array) -> Array:
    """Views an array of an `ml_dtypes` type as raw bytes, as the format has no name for that."""
    return array.view(f"V{array.itemsize}") if array.dtype.type.__module__ == "ml_dtypes" else array


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    for name in arrays:
        if "\0" in name:
            raise TensorkilnError(f"An .npz file cannot hold the name {name!r}.")
    try:
        with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, _storable(array), allow_pickle=False)
    except OSError as error:
        raise TensorkilnError(f"Cannot write {path}: {error.strerror}.") from None

"""Turns `hf://OWNER/REPO/FILE` into a local file, downloading it from Hugging Face if need be."""

import mmap
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from tensorkiln.base.errors import ModelError
from tensorkiln.base.files import cache_folder

_SCHEME = "hf://"
_LOCATION_KEY = b"\n\x08location"
"""How protobuf spells the key that every tensor with external data has."""


def local_path(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, str) or not source.startswith(_SCHEME):
        return Path(source)

    parts = source.removeprefix(_SCHEME).split("/")
    if len(parts) < 3 or {"", ".", ".."}.intersection(parts):
        raise ModelError(f"Expected hf://OWNER/REPO/FILE, not {source!r}.")
    repository, file = "/".join(parts[:2]), PurePosixPath(*parts[2:])
    path = _download(repository, file)
    data_files = _external_data_files(path)
    if not data_files:
        return path

    # The hub's own cache is made of links that lead out of the model's folder, and no ONNX reader
    # may follow those to external data. So such a model gets a folder of real files.
    folder = cache_folder() / "models" / repository
    for data_file in data_files:
        _download(repository, file.parent / data_file, folder)
    return _download(repository, file, folder)


def _download(repository: str, file: PurePosixPath, folder: Path | None = None) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.hf_hub_download(repository, str(file), local_dir=folder))
    except errors.LocalEntryNotFoundError:
        reason = "it is not in the cache, and Hugging Face is out of reach or refused the request"
    except errors.EntryNotFoundError:
        reason = "the repository has no such file"
    except errors.RepositoryNotFoundError:
        reason = "the repository does not exist, or needs a token (set HF_TOKEN)"
    except Exception as error:  # Its HTTP client's errors, which vary by release, come through too.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    raise ModelError(f"Cannot download {_SCHEME}{repository}/{file}: {reason}.")


def _external_data_files(path: Path) -> list[PurePosixPath]:
    """The files that a model refers to. What is malformed is left for the front end to report."""
    if path.suffix == ".tkm" or not _contains(path, _LOCATION_KEY):
        return []
    import onnx

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception:
        return []
    files = {PurePosixPath(location) for location in _locations_in(model)}
    return sorted(file for file in files if not file.is_absolute() and ".." not in file.parts)


def _contains(path: Path, text: bytes) -> bool:
    """Several times cheaper than parsing a model that has its weights inside."""
    if path.stat().st_size == 0:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(text) >= 0


def _locations_in(message: Any) -> Iterator[str]:
    """Tensors also sit in attributes, subgraphs and functions, so this walks every message."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _locations_in(child)

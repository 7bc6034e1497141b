"""Turns an `hf://` address into a file in Hugging Face's cache, downloading it if need be."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from tensorkiln.base.errors import ModelError
from tensorkiln.base.model_files import data_file_path
from tensorkiln.base.remembering import question_of, remembered
from tensorkiln.base.stamps import stamp_of

if TYPE_CHECKING:
    from huggingface_hub import HfUri

_SCHEME = "hf://"
_LOCATION_KEY = b"\n\x08location"
"""How protobuf spells the key that every tensor with external data has."""


def local_path(source: str | os.PathLike[str]) -> Path:
    if not is_on_hub(source):
        return Path(source)
    repository = HubRepository(str(source), needs_file=True)
    return repository.model(repository.path)


def is_on_hub(source: str | os.PathLike[str]) -> bool:
    return isinstance(source, str) and source.startswith(_SCHEME)


class HubRepository:
    """Downloads files of one repository as they are asked for, all from one commit."""

    def __init__(self, source: str, needs_file: bool = False) -> None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        self._address = _parsed(source, needs_file)
        self.path = PurePosixPath(self._address.path_in_repo)
        """The file or folder that the address names."""

    def model(self, file: PurePosixPath) -> Path:
        """Downloads a model with its external data."""
        path = self._file(file)
        for data_file in _external_data_files(path):
            self._file(file.parent / data_file)
        return path

    def find(self, file: PurePosixPath) -> Path | None:
        """Downloads a file that the repository need not have."""
        from huggingface_hub import _CACHED_NO_EXIST, constants, try_to_load_from_cache

        try:
            return self._file(file)
        except _NoSuchFileError:
            return None
        except ModelError:
            # A broken connection must not pass for an absent file, which would change the result.
            address = self._address
            cached = try_to_load_from_cache(
                address.id, str(file), revision=address.revision, repo_type=address.type
            )
            if constants.HF_HUB_OFFLINE or cached is _CACHED_NO_EXIST:
                return None
            raise

    def _file(self, file: PurePosixPath) -> Path:
        path = _download(replace(self._address, path_in_repo=str(file)))
        # A snapshot is named for its commit. A branch could move between one file and the next.
        self._address = replace(self._address, revision=path.parents[len(file.parts) - 1].name)
        return path


class _NoSuchFileError(ModelError):
    """Reports that the server answered, and has no such file."""


@contextmanager
def without_links(model: Path) -> Iterator[Path]:
    """Gives the model with real files as its data, as other engines refuse the cache's links."""
    import shutil
    import tempfile

    files = _external_data_files(model)
    if not any((model.parent / file).is_symlink() for file in files):
        yield model
        return
    sources = {file: data_file_path(model, str(file)) for file in files}
    with tempfile.TemporaryDirectory() as folder:
        for file, source in {**sources, PurePosixPath(model.name): model}.items():
            Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, Path(folder, file))
        yield Path(folder, model.name)


def _parsed(source: str, needs_file: bool) -> HfUri:
    try:
        from huggingface_hub import errors, parse_hf_uri
    except ImportError:
        raise ModelError(
            f"{source!r} needs huggingface_hub 1.13 or later. Upgrade it, or give a local path."
        ) from None

    rest = "/FILE" if needs_file else "[/PATH]"
    expected = f"Expected hf://OWNER/REPO{rest} or hf://OWNER/REPO@REVISION{rest}, not {source!r}"
    try:
        address = parse_hf_uri(source)
    except errors.HfUriError as error:
        raise ModelError(f"{expected}: {error.msg}") from None
    parts = address.path_in_repo.split("/") if address.path_in_repo or needs_file else []
    if address.is_bucket or {"", ".", ".."}.intersection(parts):
        raise ModelError(f"{expected}.")
    return address


def _download(address: HfUri) -> Path:
    from huggingface_hub import errors, hf_hub_download

    kind = ModelError
    try:
        return Path(
            hf_hub_download(
                address.id, address.path_in_repo, repo_type=address.type, revision=address.revision
            )
        )
    except errors.LocalEntryNotFoundError as error:
        reason = "it is not in the cache, and Hugging Face is out of reach or refused the request"
        # A mirror's answer for an absent file lacks the header by which the library knows it.
        cause = error.__cause__
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
            kind, reason = _NoSuchFileError, "the server has no such file"
    except errors.EntryNotFoundError:
        kind, reason = _NoSuchFileError, "the repository has no such file"
    except errors.RevisionNotFoundError:
        reason = "the repository has no such branch, tag or commit"
    except errors.RepositoryNotFoundError:
        reason = "the repository does not exist, or needs a token (set HF_TOKEN)"
    except Exception as error:  # Its HTTP client's errors, which vary by release, come through too.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    raise kind(f"Cannot download {address.to_uri()}: {reason}.")


def _external_data_files(path: Path) -> list[PurePosixPath]:
    """Lists the files that a model refers to.

    What is malformed is left for the front end to report.
    """
    if path.suffix == ".tkm":
        return []
    question = question_of("locations", stamp_of(path.stat()))
    locations = remembered(question, lambda: _read_locations(path))
    files = {PurePosixPath(os.path.normpath(location)) for location in locations}
    return sorted(x for x in files if x.name and not x.is_absolute() and ".." not in x.parts)


def _read_locations(path: Path) -> list[str]:
    if not _contains(path, _LOCATION_KEY):
        return []
    import onnx

    from tensorkiln.frontend.external_data import locations_in

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception:
        return []
    return sorted({location for location in locations_in(model) if isinstance(location, str)})


def _contains(path: Path, text: bytes) -> bool:
    """Searches a file's bytes, which is several times cheaper than parsing a model with weights."""
    if path.stat().st_size == 0:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(text) >= 0

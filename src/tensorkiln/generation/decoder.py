"""Opens a decoder, and runs it one step after another."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.base.dtypes import DTYPES, Array
from tensorkiln.base.errors import DatabaseError, InputError, PackageError
from tensorkiln.base.target import Target
from tensorkiln.generation.config import DecoderConfig
from tensorkiln.generation.files import DecoderFiles
from tensorkiln.generation.request import GenerationRequest
from tensorkiln.generation.roles import cache_shape, roles_of
from tensorkiln.recipe import recipe_for
from tensorkiln.runtime.manifest import Package, StateSpec
from tensorkiln.runtime.model import Model, check_threads, executable_of
from tensorkiln.runtime.package_file import is_package, read_package
from tensorkiln.runtime.results import output_specs

if TYPE_CHECKING:
    from tensorkiln.pipeline import Progress

PROMPT_CHUNK = 128
"""How many tokens of a prompt one run reads, which bounds the memory of its activations."""


@dataclass
class GenerationRecord:
    """Tells how a generation has gone so far. Its times leave out the caller's between tokens."""

    tokens: list[int]
    prompt_seconds: float = 0
    """Until the first token is chosen."""
    steps: int = 0
    step_seconds: float = 0
    """Of the runs after that, each of which reads one token and chooses the next."""
    ending: str | None = None
    """`stop`, `max_new_tokens` or `context`."""


class CompiledDecoder:
    """Generates tokens. Each generation has a stream of its own, so threads may share it."""

    def __init__(self, package: Package, config: DecoderConfig, threads: int | None) -> None:
        manifest = package.manifest
        inputs, outputs = [x for x in manifest.inputs if not x.default], output_specs(manifest)
        pairs = {state.input: state.output for state in manifest.state}
        self._roles = roles = roles_of(inputs, outputs, config, pairs)
        if not pairs:  # It was compiled without state, which a stream then carries by copying.
            state = tuple(
                StateSpec(spec.name, output, tuple(n or 0 for n in cache_shape(spec, config)))
                for spec, output in roles.cache.items()
            )
            package = replace(package, manifest=replace(manifest, state=state))
        self.model = Model(package, threads)
        returned = [spec.name for spec in outputs if spec.name not in roles.cache.values()]
        self._logits_position = returned.index(roles.logits.name)
        self._context = _least(config.context, *(x.index_limit for x in roles.positions))
        self._vocabulary = roles.ids.index_limit or _least(*roles.logits.shape[-1:])

    def generate(self, request: GenerationRequest, record: GenerationRecord) -> Iterator[int]:
        """Checks the request against the model now, and runs the model as tokens are asked for."""
        request.check_room(self._context)
        for token in (min(request.prompt), max(request.prompt)):
            if token < 0 or (self._vocabulary and token >= self._vocabulary):
                last = self._vocabulary - 1 if self._vocabulary else "the vocabulary's last"
                raise InputError(f"The prompt has the token {token}, and ids go from 0 to {last}.")
        executable_of(self.model)  # One for another machine can be saved, but not run.
        return self._tokens(request, record)

    def _tokens(self, request: GenerationRequest, record: GenerationRecord) -> Iterator[int]:
        new, seen = request.prompt, 0
        room = None if self._context is None else self._context - len(new)
        most = _least(request.max_new_tokens, room)
        stream = self.model.stream()
        while len(record.tokens) != most:
            start = time.perf_counter()
            for chunk in self._chunks(new):
                logits = stream.run(self._feeds(chunk, seen))[self._logits_position]
                seen += len(chunk)
            last = logits.reshape(-1, logits.shape[-1])[-1]
            token = request.sampler.choose(last.astype(np.float32, copy=False))
            if record.tokens:
                record.steps += 1
                record.step_seconds += time.perf_counter() - start
            else:
                record.prompt_seconds = time.perf_counter() - start
            if token in request.stop:
                record.ending = "stop"
                return
            record.tokens.append(token)
            yield token
            new = [token]
        record.ending = "max_new_tokens" if most == request.max_new_tokens else "context"

    def _chunks(self, ids: Sequence[int]) -> list[Sequence[int]]:
        size = 1 if self._roles.ids.shape[1] == 1 else PROMPT_CHUNK
        # A merged export's graph with a past was traced for one token, and may have no causal mask.
        if len(ids) <= size or (self._roles.uses_cache and size > 1):
            return [ids]
        return [ids[start : start + size] for start in range(0, len(ids), size)]

    def _feeds(self, ids: Sequence[int], seen: int) -> dict[str, Array]:
        roles, total = self._roles, seen + len(ids)
        feeds = {roles.ids.name: np.array([ids], DTYPES[roles.ids.dtype].numpy)}
        if spec := roles.mask:
            feeds[spec.name] = np.ones((1, total), DTYPES[spec.dtype].numpy)
        for spec in roles.positions:
            positions = np.arange(seen, total, dtype=DTYPES[spec.dtype].numpy)
            feeds[spec.name] = positions[None] if len(spec.shape) == 2 else positions
        for spec, value in ((roles.uses_cache, seen > 0), (roles.logits_to_keep, 1)):
            if spec:
                feeds[spec.name] = np.full((1,) * len(spec.shape), value, DTYPES[spec.dtype].numpy)
        return feeds


def open_decoder(
    files: DecoderFiles,
    config: DecoderConfig,
    target: str | Mapping[str, Any] | Target,
    threads: int | None,
    database: str | os.PathLike[str] | None,
    watch: Callable[[], AbstractContextManager[Progress | None]] = nullcontext,
) -> CompiledDecoder:
    """Loads the decoder's package, or else compiles its ONNX file inside `watch`."""
    check_threads(threads)
    must_compile = database is not None or (target != "llvm" and Target(target) != Target())
    path = files.model(config.filename, must_compile)
    if is_package(path):
        if must_compile:
            raise PackageError(
                f"A target or a database needs the ONNX model, and {path} is a package that is "
                "already compiled."
            )
        return CompiledDecoder(read_package(path), config, threads)

    parsed = Target(target)
    if threads is not None and parsed.num_cores is None and not parsed.has_device:
        parsed = Target({**parsed.to_json(), "num-cores": int(threads)})
    with watch() as progress:
        package = _package_for(path, config, parsed, database, progress)
    return CompiledDecoder(package, config, threads)


def _package_for(
    path: Path,
    config: DecoderConfig,
    target: Target,
    database: str | os.PathLike[str] | None,
    progress: Progress | None,
) -> Package:
    if not isinstance(database, str | os.PathLike | None):
        raise DatabaseError(f"A folder is given as a path, not as {type(database).__name__}.")
    recipe = recipe_for(path, target, None, None if database is None else Path(database))

    def build() -> Package:
        from tensorkiln.generation.compiling import compile_decoder

        loaded = recipe.source.loaded()
        return compile_decoder(loaded, config, target, recipe.records(), progress).package

    return recipe.cached(build, "decoder", config)


def _least(*sizes: int | str | None) -> int | None:
    return min((int(x) for x in sizes if x is not None and not isinstance(x, str)), default=None)

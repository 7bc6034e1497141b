"""Compiles an ONNX decoder for one sequence, with its cache as state and only its last logits."""

from __future__ import annotations

import os
from pathlib import Path

from tensorkiln.base.errors import DatabaseError
from tensorkiln.base.target import Target
from tensorkiln.database.store import Database
from tensorkiln.from_onnx import compile_model
from tensorkiln.frontend.interface import (
    InputAllowances,
    InputFacts,
    declared_output,
    declared_spec,
    fed_inputs,
)
from tensorkiln.frontend.loading import load_model
from tensorkiln.generation.config import DecoderConfig
from tensorkiln.generation.roles import DecoderRoles, cache_shape, roles_of
from tensorkiln.pipeline import Progress, no_progress
from tensorkiln.runtime.manifest import Package


def compile_decoder(
    path: Path,
    config: DecoderConfig,
    target: Target,
    database: str | os.PathLike[str] | None,
    progress: Progress | None,
) -> Package:
    if not isinstance(database, str | os.PathLike | None):
        raise DatabaseError(f"A folder is given as a path, not as {type(database).__name__}.")
    loaded = load_model(path)
    graph = loaded.proto.graph
    inputs = [declared_spec(info) for info in fed_inputs(graph)]
    roles = roles_of(inputs, [declared_output(info) for info in graph.output], config)
    shapes = {spec.name: cache_shape(spec, config) for spec in roles.cache}
    for spec in filter(None, (roles.ids, roles.mask, *roles.positions)):
        if len(spec.shape) == 2:
            shapes[spec.name] = (1, None)
    return compile_model(
        loaded,
        target,
        shapes,
        known=InputFacts(
            allowances=InputAllowances(unequal=_reused_names(roles)), has_private_caches=True
        ),
        database=None if database is None else Database.open(Path(database)),
        progress=progress or no_progress,
        state={spec.name: output for spec, output in roles.cache.items()},
        last_logits_of=roles.logits.name,
    ).package


def _reused_names(roles: DecoderRoles) -> frozenset[str]:
    """Returns the names that the exporter gave to more than one of the three lengths.

    Those are of the new tokens, of the past, and of both together.
    """
    new, both = roles.ids.shape[1], roles.mask.shape[1] if roles.mask else None
    past = {size for spec in roles.cache for size in spec.shape}
    reused = past & {new, both} | {new} & {both}
    return frozenset(name for name in reused if isinstance(name, str))

"""Compiles an ONNX decoder for one sequence, with its cache as state and only its last logits."""

from __future__ import annotations

from tensorkiln.base.input_facts import InputAllowances, InputFacts
from tensorkiln.base.target import Target
from tensorkiln.database.store import Database
from tensorkiln.from_onnx import compile_model
from tensorkiln.frontend.interface import declared_output, declared_spec, fed_inputs
from tensorkiln.frontend.loading import LoadedModel
from tensorkiln.generation.config import DecoderConfig
from tensorkiln.generation.roles import DecoderRoles, cache_shape, roles_of
from tensorkiln.pipeline import Compiled, Progress, no_progress


def compile_decoder(
    loaded: LoadedModel,
    config: DecoderConfig,
    target: Target,
    database: Database | None,
    progress: Progress | None,
) -> Compiled:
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
        database=database,
        progress=progress or no_progress,
        state={spec.name: output for spec, output in roles.cache.items()},
        last_logits_of=roles.logits.name,
    )


def _reused_names(roles: DecoderRoles) -> frozenset[str]:
    """Returns the names that the exporter gave to more than one of the three lengths.

    Those are of the new tokens, of the past, and of both together.
    """
    new, both = roles.ids.shape[1], roles.mask.shape[1] if roles.mask else None
    past = {size for spec in roles.cache for size in spec.shape}
    reused = past & {new, both} | {new} & {both}
    return frozenset(name for name in reused if isinstance(name, str))

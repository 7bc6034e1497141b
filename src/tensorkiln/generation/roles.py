"""Works out what each input and output of a decoder is for, and refuses a model that is none."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.base.errors import ModelError
from tensorkiln.base.text import format_shape, quote_all
from tensorkiln.generation.config import DecoderConfig
from tensorkiln.runtime.manifest import TensorSpec

_CACHE_WORD = re.compile("(past|present)(_key_values)?")


@dataclass(frozen=True)
class DecoderRoles:
    """Holds a decoder's inputs and outputs by their purpose."""

    ids: TensorSpec
    mask: TensorSpec | None
    positions: tuple[TensorSpec, ...]
    uses_cache: TensorSpec | None
    """The switch between the two graphs in a merged export."""
    logits_to_keep: TensorSpec | None
    cache: Mapping[TensorSpec, str]
    """For each input of the cache, the output that feeds it next."""
    logits: TensorSpec


def roles_of(
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    config: DecoderConfig,
    pairs: Mapping[str, str] | None = None,
) -> DecoderRoles:
    """Assigns the roles. `pairs` is the state of a package that was compiled with one."""
    pairs = pairs or _cache_pairs(inputs, outputs, config.names)
    rest = {spec.name: spec for spec in inputs if spec.name not in pairs}
    results = {spec.name: spec for spec in outputs if spec.name not in pairs.values()}

    def take(usual: str) -> TensorSpec | None:
        return rest.pop(config.names.get(usual, usual), None) or rest.pop(usual, None)

    mask, uses_cache = take("attention_mask"), take("use_cache_branch")
    positions = tuple(filter(None, map(take, ("position_ids", "cache_position"))))
    logits_to_keep = take("num_logits_to_keep") or take("logits_to_keep")
    ids = take("input_ids") or (rest.popitem()[1] if len(rest) == 1 else None)
    logits = results.get(config.names.get("logits", "logits")) or (
        results.popitem()[1] if len(results) == 1 else None
    )

    if not ids or ids.dtype not in ("int32", "int64") or len(ids.shape) != 2:
        names = quote_all(spec.name for spec in inputs) or "none"
        raise _no_decoder(f"it takes no matrix of token ids. Its inputs are {names}")
    if not pairs:
        raise _no_decoder("it has no cache, as in inputs named past and outputs named present")
    if rest:
        raise _no_decoder(f"besides tokens and a cache, it needs {quote_all(rest)}")
    if not (logits and logits.shape and ("float" in logits.dtype or logits.dtype == "?")):
        raise _no_decoder("it has no floating-point output named 'logits'")
    for spec in filter(None, (ids, mask, *positions)):
        takes_one_token = spec is not mask and spec.shape[-1:] == (1,)
        if len(spec.shape) not in ((1, 2) if spec in positions else (2,)) or not (
            isinstance(spec.shape[-1], str) or takes_one_token
        ):
            raise _no_decoder(
                f"{spec.name!r} has shape {format_shape(spec.shape)}, in place of a batch and an "
                "open length"
            )
    cache = {spec: pairs[spec.name] for spec in inputs if spec.name in pairs}
    return DecoderRoles(ids, mask, positions, uses_cache, logits_to_keep, cache, logits)


def cache_shape(spec: TensorSpec, config: DecoderConfig) -> tuple[int | None, ...]:
    """Returns the shape of a part of the cache for one sequence, with None for its length."""
    usual: dict[int, tuple[int | None, ...]] = {
        4: (1, config.cache_heads, None, config.head_size),
        5: (2, 1, config.cache_heads, None, config.head_size),
    }
    rank = len(spec.shape)
    guesses = usual.get(rank, (1, *[None] * rank)[:rank])
    shape = [x if isinstance(x, int) else y for x, y in zip(spec.shape, guesses, strict=True)]
    if rank in usual and isinstance(spec.shape[-2], int) and isinstance(spec.shape[-1], str):
        shape[-1] = None  # Keys that are stored transposed.
    if shape.count(None) > 1:
        raise ModelError(
            f"The cache {spec.name!r} has shape {format_shape(spec.shape)}, and no config gives "
            "the number and size of its heads. Put genai_config.json or config.json beside it."
        )
    return tuple(shape)


def _cache_pairs(
    inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], names: Mapping[str, str]
) -> dict[str, str]:
    """Pairs inputs with outputs by the config's patterns, or else as past and present."""
    given = {spec.name for spec in outputs}
    presents = {_CACHE_WORD.sub("", name): name for name in sorted(given) if "present" in name}
    configured = {
        pattern.replace("%d", str(layer)): names[later].replace("%d", str(layer))
        for word, pattern in names.items()
        if "past" in word and (later := word.replace("past", "present")) in names
        for layer in range(len(inputs))
    }
    pairs = {}
    for name in (spec.name for spec in inputs):
        if configured.get(name) in given:
            pairs[name] = configured[name]
        elif "past" in name and (present := presents.get(_CACHE_WORD.sub("", name))):
            pairs[name] = present
    return pairs


def _no_decoder(reason: str) -> ModelError:
    return ModelError(f"The model is no decoder that can generate text: {reason}.")

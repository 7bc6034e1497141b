"""Takes a run's inputs in the forms that ONNX Runtime does, and gives those that a model does."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.base.text import quote_all
from tensorkiln.onnxruntime.description import DeclaredValue
from tensorkiln.onnxruntime.element_types import numpy_type
from tensorkiln.onnxruntime.values import content_of


class FeedConverter:
    """Converts forms only. Whether types and shapes fit is for the model to say."""

    def __init__(
        self, inputs: Sequence[DeclaredValue], initialised: Sequence[DeclaredValue]
    ) -> None:
        self._declared = {x.name: x for x in (*inputs, *initialised)}
        self._empty_optionals = {x.name: None for x in inputs if x.type.startswith("optional")}
        self._required = {x.name for x in inputs}.difference(self._empty_optionals)
        self._scalars = [x.name for x in self._declared.values() if x.shape == ()]

    def convert(self, given: Mapping[str, Any]) -> dict[str, Any]:
        feeds = {**self._empty_optionals, **given}
        if not feeds.keys() >= self._required:
            missing = sorted(self._required.difference(feeds))
            raise ValueError(f"Required inputs ({quote_all(missing)}) are missing from the feed.")
        for name, value in given.items():
            if type(value) is not np.ndarray:
                feeds[name] = self._converted(name, value)
        # ONNX Runtime does not check a scalar's rank, and callers give one as `[16000]`.
        for name in self._scalars:
            value = feeds.get(name)
            if isinstance(value, np.ndarray) and value.ndim and value.size == 1:
                feeds[name] = value.reshape(())
        return feeds

    def _converted(self, name: str, value: object) -> object:
        declared = self._declared.get(name)
        if not isinstance(value, list) or declared is None or "seq(" in declared.type:
            return content_of(value)
        if (dtype := numpy_type(declared.element_code)) is None:
            return value
        try:
            return np.array(value, dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise RuntimeError(f"Input {name!r} is not a tensor of {dtype}: {error}") from None

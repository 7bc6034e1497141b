"""Holds what a user may ask of a compile beyond its target: to quantise, pack and place."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln.base.errors import TensorkilnError


@dataclass(frozen=True, eq=False)
class CompileOptions:
    """Holds the arguments of `tensorkiln.compile` that have the same names as its fields."""

    calibration: Iterable[Mapping[str, Any]] | Mapping[str, Any] | None = None
    float_layers: Sequence[str] | None = None
    graph_pack: Sequence[str | None] | None = None
    device_annot: bool = False
    annot_start_name: str | None = None
    annot_end_name: str | None = None

    def __post_init__(self) -> None:
        if self.float_layers is not None and not _is_list_of(self.float_layers, str):
            raise TensorkilnError(f"float_layers is a list of names, not {self.float_layers!r}.")
        if self.float_layers is not None and self.calibration is None:
            raise TensorkilnError("float_layers has no effect without calibration.")
        ends = self.graph_pack
        if ends is not None and not (_is_list_of(ends, str | None) and len(ends) == 2):
            raise TensorkilnError(f"graph_pack is a pair of a start and a stop name, not {ends!r}.")
        for name in (self.annot_start_name, self.annot_end_name):
            if not isinstance(name, str | None):
                raise TensorkilnError(f"An operator is named by text, not by {name!r}.")

    @property
    def annotates(self) -> bool:
        return (
            bool(self.device_annot) or (self.annot_start_name, self.annot_end_name) != (None,) * 2
        )

    def __bool__(self) -> bool:
        return self.calibration is not None or self.graph_pack is not None or self.annotates


NO_OPTIONS = CompileOptions()


def _is_list_of(items: object, kind: Any) -> bool:
    return isinstance(items, list | tuple) and all(isinstance(item, kind) for item in items)

"""Finds a named extension: one of our own, or else an installed distribution's entry point."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorkiln.base.errors import TensorkilnError


@dataclass(frozen=True)
class Plugins:
    group: str
    """The group of entry points in which a distribution adds its own."""
    built_in: Mapping[str, str]
    """Each value is `module:object`. A module is imported only once its name is asked for."""
    error: type[TensorkilnError]

    def names(self) -> list[str]:
        return list({**self.built_in, **self._installed()})

    def load(self, name: str) -> Any:
        """Returns the object of this name, or None if there is none."""
        if name in self.built_in:
            return pkgutil.resolve_name(self.built_in[name])
        if (reference := self._installed().get(name)) is None:
            return None
        try:
            return pkgutil.resolve_name(reference)
        except (ImportError, AttributeError, ValueError) as error:
            raise self.error(
                f"Cannot load {reference} for {name!r}: {error}. Install its package again."
            ) from None

    def _installed(self) -> dict[str, str]:
        from importlib.metadata import entry_points  # It is slow to import, and seldom needed.

        return {entry.name: entry.value for entry in entry_points(group=self.group)}

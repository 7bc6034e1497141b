"""Finds a named extension: one of our own, or else an installed distribution's entry point."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorkiln.base.errors import TensorkilnError


class Plugins(NamedTuple):
    group: str
    """The group of entry points in which a distribution adds its own."""
    built_in: Mapping[str, str]
    """Each value is `module:object`. A module is imported only once its name is asked for."""
    error: type[TensorkilnError]

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.built_in, *sorted(self._installed().names)]))

    def load(self, name: str) -> Any:
        """Returns the object of this name, or None if there is none."""
        if name in self.built_in:
            import pkgutil  # A cached model for the host starts without it.

            return pkgutil.resolve_name(self.built_in[name])
        found = {entry.value: entry for entry in self._installed().select(name=name)}
        if len(found) > 1:
            raise self.error(f"{name!r} could be {' or '.join(sorted(found))}. Uninstall one.")
        try:
            return next((entry.load() for entry in found.values()), None)
        except (ImportError, AttributeError) as error:
            raise self.error(
                f"{name!r} cannot load {min(found)}: {error}. Install its package again."
            ) from None

    def _installed(self) -> Any:
        from importlib.metadata import entry_points  # It is slow to import, and seldom needed.

        return entry_points(group=self.group)

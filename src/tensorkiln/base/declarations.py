"""Gathers what modules declare into tables, so that importing a module need register nothing."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import import_module
from types import MappingProxyType
from typing import TypeVar

from tensorkiln.base.errors import InternalError

Key = TypeVar("Key")
T = TypeVar("T")


def declared(kind: type[T], package: str) -> Iterator[T]:
    """Yields the globals of this class, alone or in lists, of the package's `MODULES`."""
    for name in import_module(package).MODULES:
        for value in list(vars(import_module(f"{package}.{name}")).values()):
            members = value if isinstance(value, list) else [value]
            yield from (member for member in members if isinstance(member, kind))


def table(declarations: Iterable[T], key: Callable[[T], Key]) -> Mapping[Key, T]:
    """Returns a read-only mapping. One declaration may come twice, as modules import each other."""
    entries: dict[Key, T] = {}
    for each in declarations:
        if entries.setdefault(key(each), each) is not each:
            raise InternalError(f"{key(each)} is declared twice")
    return MappingProxyType(entries)

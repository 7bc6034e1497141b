"""Says where a node runs, and why it does not run somewhere that comes first."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum


class Site(Enum):
    HOST = "host"
    DEVICE = "device"
    LIBRARY = "library"


@dataclass(frozen=True)
class Place:
    """Says where a node runs, and why the device or a library did not take it."""

    site: Site = Site.HOST
    library: str | None = None
    reason: str | None = None
    """Why the target's device leaves the node to the host. It is None if there is no device."""
    declines: Mapping[str, str] = field(default_factory=dict)
    """The reason of each library that was asked, and did not take the node."""
    is_packed: bool = False
    """Whether the user wants its result in the device's layout, though the host computes it."""


ON_HOST, ON_DEVICE = Place(), Place(Site.DEVICE)

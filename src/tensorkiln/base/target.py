"""Describes the machine that a model is compiled for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorkiln.base import host
from tensorkiln.base.cpu import Cpu, resolve_cpu
from tensorkiln.base.errors import TargetError
from tensorkiln.base.target_syntax import (
    CPU_OPTIONS,
    HOST_KIND,
    format_target,
    has_device,
    parse_target,
    syntax_of,
)

__all__ = ["Cpu", "Target"]


@dataclass(frozen=True, init=False, repr=False)
class Target:
    """Holds a parsed, immutable target. `Target()` is this CPU with all its usable cores.

    The description is a string such as `llvm -mcpu=skylake-avx512 -num-cores=4`, the same as JSON
    text or as a dict, or another target. One that cannot be met raises `TargetError`.
    """

    kind: str
    cpu: Cpu
    """With a device, this is the CPU of its host."""
    cores: int
    """How many cores to schedule for: `-num-cores`, else those that this process may use."""
    _options: tuple[tuple[str, Any], ...]

    def __init__(self, description: str | Mapping[str, Any] | Target = "llvm") -> None:
        if isinstance(description, Target):
            vars(self).update(vars(description))
            return
        if not isinstance(description, str | Mapping):
            raise TargetError(
                f"A target is a string, a dict or a Target, not {type(description).__name__}."
            )
        kind, options = parse_target(description)
        if _has_baseline_host(kind):
            triple = options.get("mtriple", f"{host.architecture()}-linux-gnu")
            self._initialise(kind, options, resolve_cpu(triple, None, ()), 1)
            return
        cpu = resolve_cpu(options.get("mtriple"), options.get("mcpu"), options.get("mattr", ()))
        self._initialise(kind, options, cpu, options.get("num-cores") or host.usable_cores())

    def _initialise(self, kind: str, options: dict[str, Any], cpu: Cpu, cores: int) -> None:
        vars(self).update(kind=kind, cpu=cpu, cores=cores, _options=tuple(options.items()))

    @property
    def has_device(self) -> bool:
        """Says whether there is a device beside the host. Internal use only."""
        return has_device({"kind": self.kind})

    @property
    def host(self) -> Target:
        """Gives the target of the kernels that are left to its CPU. Internal use only."""
        if not self.has_device:
            return self
        options = {name: value for name, value in self._options if name in CPU_OPTIONS}
        if _has_baseline_host(self.kind):
            options |= {"mtriple": self.cpu.triple, "num-cores": self.cores}
        found = Target.__new__(Target)
        found._initialise(HOST_KIND, dict(sorted(options.items())), self.cpu, self.cores)
        return found

    @property
    def num_cores(self) -> int | None:
        """Gives `-num-cores`, or None if it was not given."""
        return self.cores if "num-cores" in dict(self._options) else None

    @property
    def libs(self) -> tuple[str, ...]:
        """Lists the libraries to offload to, in priority order. Only compiling looks them up."""
        return tuple(dict.fromkeys(dict(self._options).get("libs", ())))

    @property
    def is_fast(self) -> bool:
        """Says whether `-precision=fast` allows products in 16 bits. Internal use only."""
        return dict(self._options).get("precision") == "fast"

    @property
    def insists_on_full(self) -> bool:
        """Says whether `-precision=full` was given, which overrules a model. Internal use only."""
        return dict(self._options).get("precision") == "full"

    def for_half_model(self) -> Target:
        """Returns the target for a 16-bit model: fast, unless told otherwise. Internal use only.

        A target with a device is returned as it is.
        """
        if self.has_device or "precision" in dict(self._options):
            return self
        fast = {**self.to_json(), "precision": "fast"}
        return Target.from_resolved_json({**self.to_resolved_json(), "target": fast})

    def __str__(self) -> str:
        return format_target(self.to_json())

    def __repr__(self) -> str:
        return f"Target({str(self)!r})"

    def to_json(self) -> dict[str, Any]:
        """Returns the kind and options as one flat object, which `Target` accepts again."""
        fields: dict[str, Any] = {"kind": self.kind}
        for option, value in self._options:
            fields[option] = list(value) if isinstance(value, tuple) else value
        return fields

    def to_resolved_json(self) -> dict[str, Any]:
        """Returns the target with all that was found out about it, for keys and for workers.

        Internal use only.
        """
        return {"target": self.to_json(), "cpu": self.cpu.to_json(), "cores": self.cores}

    @classmethod
    def from_resolved_json(cls, data: Mapping[str, Any]) -> Target:
        """Undoes `to_resolved_json` without asking LLVM or this machine. Internal use only."""
        target = cls.__new__(cls)
        kind, options = parse_target(data["target"])
        target._initialise(kind, options, Cpu.from_json(data["cpu"]), data["cores"])
        return target


def _has_baseline_host(kind: str) -> bool:
    return "mcpu" not in syntax_of(kind).options

"""Describes a processor by what scheduling and code generation need to know of it."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorkiln.base import host
from tensorkiln.base.cpu_features import FEATURE_PLACES
from tensorkiln.base.errors import InternalError, TargetError
from tensorkiln.base.remembering import question_of, remembered
from tensorkiln.base.text import did_you_mean

if TYPE_CHECKING:
    import subprocess

_KIB = 1024


@dataclass(frozen=True)
class Cpu:
    """Describes a processor, as plain data.

    Code is compiled for `baseline` plus exactly `features`, and tuned for `name`.
    """

    architecture: str
    triple: str
    name: str
    baseline: str
    features: tuple[str, ...]
    """Sorted LLVM names, and everything that they imply."""
    vector_bytes: int
    vector_registers: int
    has_fma: bool
    l1_bytes: int
    l2_bytes: int

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "features": list(self.features)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Cpu:
        return cls(**{**data, "features": tuple(data["features"])})


class _Architecture(NamedTuple):
    name: str
    baseline: str
    required_feature: str
    """The baseline's vector unit, which generated code cannot do without."""
    features: tuple[str, ...]
    """What generated code may use. A package never demands more of the machine that loads it."""

    @property
    def triple(self) -> str:
        return f"{self.name}-unknown-linux-gnu"


_ARCHITECTURES = {
    "x86_64": _Architecture("x86_64", "x86-64", "sse2", tuple(FEATURE_PLACES["x86_64"])),
    "aarch64": _Architecture("aarch64", "generic", "neon", tuple(FEATURE_PLACES["aarch64"])),
}

_TRIPLE = re.compile(r"(x86_64|aarch64)(-(unknown|pc|none))?-linux(-gnu)?")
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]*"


@cache
def resolve_cpu(mtriple: str | None, mcpu: str | None, mattr: tuple[str, ...]) -> Cpu:
    """Returns the processor that a target's options describe: this one, with no triple or name."""
    architecture = _architecture_of(mtriple)
    for attribute in mattr:
        if not re.fullmatch(f"[+-]{_NAME}", attribute):
            raise TargetError(f"-mattr takes entries such as +avx2 or -avx512f, not {attribute!r}.")

    if mcpu == "native" or (mcpu is None and mtriple is None):
        return _this_cpu(architecture, mattr)
    name = mcpu or architecture.baseline
    return _describe(architecture, name, _probe(architecture, name, mattr))


def _architecture_of(mtriple: str | None) -> _Architecture:
    if mtriple is None:
        if host.architecture() not in _ARCHITECTURES:
            raise TargetError(
                f"This machine is {host.architecture()}, and Tensorkiln generates code only for "
                "x86_64 and aarch64. Name one of them with -mtriple to cross-compile."
            )
        return _ARCHITECTURES[host.architecture()]
    match = _TRIPLE.fullmatch(mtriple)
    if match is None:
        raise TargetError(
            f"The triple {mtriple!r} is not offered. Use x86_64-linux-gnu or aarch64-linux-gnu."
        )
    return _ARCHITECTURES[match[1]]


def _this_cpu(architecture: _Architecture, mattr: tuple[str, ...]) -> Cpu:
    if architecture.name != host.architecture():
        raise TargetError(
            f"-mcpu=native means this {host.architecture()} machine, but -mtriple asks for "
            f"{architecture.name}. Name the CPU instead."
        )
    features = host.cpu_features().intersection(architecture.features)
    if mattr:
        own = tuple(f"+{feature}" for feature in sorted(features))
        features = _probe(architecture, architecture.baseline, own + mattr)
    l1_bytes, l2_bytes = host.data_cache_bytes(1), host.data_cache_bytes(2)
    return _describe(architecture, _name_of_this_cpu(), features, l1_bytes, l2_bytes)


def _name_of_this_cpu() -> str:
    return remembered(question_of("CPU name", host.cpu_model(), host.cpu_features()), host.cpu_name)


def _describe(
    architecture: _Architecture,
    name: str,
    features: frozenset[str],
    l1_bytes: int | None = None,
    l2_bytes: int | None = None,
) -> Cpu:
    has_32_registers = "avx512f" in features or "neon" in features
    return Cpu(
        architecture=architecture.name,
        triple=architecture.triple,
        name=name,
        baseline=architecture.baseline,
        features=tuple(sorted(features)),
        vector_bytes=64 if "avx512f" in features else 32 if "avx" in features else 16,
        vector_registers=32 if has_32_registers else 16,
        has_fma="fma" in features or "neon" in features,
        # Guess low: a tile that is too small costs a little, and one that overflows costs a lot.
        l1_bytes=l1_bytes or 32 * _KIB,
        l2_bytes=l2_bytes or (512 if has_32_registers else 256) * _KIB,
    )


def _probe(architecture: _Architecture, name: str, mattr: tuple[str, ...]) -> frozenset[str]:
    """Returns the usable features of the CPU `name`, after `mattr` and all that it implies."""
    question = question_of("CPU features", architecture.name, name, mattr)
    return frozenset(remembered(question, lambda: sorted(_probe_now(architecture, name, mattr))))


def _probe_now(architecture: _Architecture, name: str, mattr: tuple[str, ...]) -> frozenset[str]:
    # LLVM reads these two words as a request for its list of names.
    if name == "help" or not re.fullmatch(_NAME, name):
        raise _unknown_cpu(architecture, name)
    if asks_for_list := {"+help", "+cpuhelp"}.intersection(mattr):
        raise _unknown_feature(architecture, asks_for_list.pop()[1:])

    answer = _ask_llvm(architecture, name, mattr)
    if "is not a recognized processor" in answer.stderr:
        raise _unknown_cpu(architecture, name)
    if unknown := re.search(r"'[+-](\S+)' is not a recognized feature", answer.stderr):
        raise _unknown_feature(architecture, unknown[1])
    if refusal := re.search(r"LLVM ERROR: (.*)", answer.stderr):
        raise TargetError(f"LLVM cannot generate {architecture.name} code for {name}: {refusal[1]}")
    if answer.returncode:
        raise InternalError(f"Asking LLVM about the CPU {name} failed:\n{answer.stderr}")

    features = frozenset(answer.stdout.split())
    if architecture.required_feature not in features:
        raise TargetError(
            f"Code for {architecture.name} needs the feature {architecture.required_feature}, "
            "which this -mcpu and -mattr leave out."
        )
    return features.intersection(architecture.features)


def _ask_llvm(
    architecture: _Architecture, name: str, mattr: tuple[str, ...]
) -> subprocess.CompletedProcess[str]:
    from tensorkiln.base.interpreter import run_module

    features = (architecture.required_feature, *architecture.features)
    arguments = (architecture.triple, name, ",".join(mattr), *features)
    return run_module("tensorkiln.base.cpu_probe", *arguments)


@cache
def _known_names(architecture: _Architecture) -> tuple[list[str], list[str]]:
    """Lists every CPU and every feature that LLVM knows."""
    listing = _ask_llvm(architecture, "help", ()).stderr
    cpus, _, features = listing.partition("Available features")
    entry = re.compile(r"^  (\S+) +- ", re.MULTILINE)
    return sorted(set(entry.findall(cpus))), sorted(set(entry.findall(features)))


def _unknown_cpu(architecture: _Architecture, name: str) -> TargetError:
    problem = f"LLVM knows no {architecture.name} CPU named {name!r}."
    for other in _ARCHITECTURES.values():
        if other is not architecture and name in _known_names(other)[0]:
            return TargetError(f"{problem} For that one, use -mtriple={other.name}-linux-gnu.")
    return TargetError(problem + did_you_mean(name, _known_names(architecture)[0]))


def _unknown_feature(architecture: _Architecture, name: str) -> TargetError:
    return TargetError(
        f"LLVM knows no {architecture.name} feature named {name!r}."
        + did_you_mean(name, _known_names(architecture)[1])
    )

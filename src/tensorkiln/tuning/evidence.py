"""Saves what is needed to look into a record that failed validation."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tensorkiln.assemble.kernels import KernelRequest, attempt_kernels
from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import TensorkilnError
from tensorkiln.base.npz import write_npz


@dataclass
class Evidence:
    """Holds the baseline that a workload's records, at one set of sizes, are checked against."""

    baseline: KernelRequest
    sizes: tuple[int, ...]
    operands: list[Array]
    expected: list[Array] = field(default_factory=list)
    seconds: float = 0


def save_evidence(
    root: Path,
    name: str,
    request: KernelRequest,
    actual: Sequence[Array] | None,
    evidence: Evidence,
    fault: str,
) -> Path:
    folder = root / re.sub(r"\W+", "-", name.replace(".json", ""))
    kernels, _ = attempt_kernels([request, evidence.baseline], listings=True)
    texts = {
        "fault.txt": fault,
        "trace.json": request.trace or "null",
        "workload.json": json.dumps(json.loads(request.problem.workload.text), indent=1),
    }
    for stem, each in (("record", request), ("baseline", evidence.baseline)):
        listings = kernels[each].listings if each in kernels else {}
        texts |= {f"{stem}.{form}": text for form, text in listings.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in texts.items():
            (folder / file).write_text(text + "\n", errors="backslashreplace")
    except OSError as error:
        raise TensorkilnError(f"Cannot save a failure in {folder}: {error.strerror}.") from None
    arrays = {"inputs": evidence.operands, "expected": evidence.expected, "actual": actual}
    for stem, each_array in arrays.items():
        if each_array is not None:
            write_npz(folder / f"{stem}.npz", {str(n): x for n, x in enumerate(each_array)})
    return folder

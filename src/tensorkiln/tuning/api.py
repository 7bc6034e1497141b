"""Implements `tensorkiln.tune` and `tensorkiln.validate`, behind their argument handling."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from tensorkiln.base.compile_options import CompileOptions
from tensorkiln.base.errors import TensorkilnError
from tensorkiln.base.target import Target
from tensorkiln.database.store import Database
from tensorkiln.frontend.loading import Source
from tensorkiln.tuning.cluster import open_device
from tensorkiln.tuning.cluster_address import Cluster
from tensorkiln.tuning.devices import LocalDevice
from tensorkiln.tuning.plot import PLOT_NAME, require_plotting, write_plot
from tensorkiln.tuning.tuned_model import Shapes, TunedModel
from tensorkiln.tuning.tuner import Observer, Report, Settings, Tuner
from tensorkiln.tuning.validation import Checks, Validator


def tune_model(
    source: Source,
    folder: Path,
    target: Target,
    settings: Settings,
    *,
    input_shapes: Shapes | None,
    sample_shapes: Shapes | None,
    inputs: Mapping[str, Any] | None,
    cluster: Cluster | None,
    options: CompileOptions,
    observer: Observer = lambda stage, tasks: None,
) -> Report:
    started, search = time.monotonic(), settings.make_search()
    require_plotting()
    with open_device(cluster) as device:
        device.require(target)
        observer("Compiling the model", [])
        tuned_model = TunedModel(
            source, target, device, input_shapes, sample_shapes, inputs, options
        )
        database = Database.open(folder, create=True)
        report = Tuner(tuned_model, device, database, settings, search, started, observer).run()
    write_plot(report, folder / PLOT_NAME)
    return report | {"plot": str(folder / PLOT_NAME)}


def validate_records(
    database: Database,
    checks: Checks,
    cluster: Cluster | None,
    prune: Path | None,
    observer: Callable[[Report], None] = lambda line: None,
) -> Report:
    _check_numbers(checks)
    if prune and prune.exists() and (not prune.is_dir() or any(prune.iterdir())):
        raise TensorkilnError(f"A pruned copy goes into a new or empty folder, and {prune} is not.")
    with open_device(cluster) as device, LocalDevice() as local:
        validator = Validator(database, checks, device, local if cluster else device)
        report = validator.run(observer)
    if prune:
        database.write_copy(prune, validator.sound_entries())
    return report | {"pruned": prune and str(prune)}


def _check_numbers(checks: Checks) -> None:
    counts = {"top_k": checks.top_k, "number": checks.timing.runs, "repeat": checks.timing.turns}
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and count > 0):
            raise TensorkilnError(f"{name} is a whole number above 0, not {count!r}.")
    tolerance = checks.tolerance
    amounts = {"rtol": tolerance.rtol, "atol": tolerance.atol, "timeout": checks.timeout}
    for name, amount in (amounts | {"min_repeat_ms": checks.timing.seconds * 1e3}).items():
        if not (isinstance(amount, Real) and 0 <= amount < math.inf):
            raise TensorkilnError(f"{name} is a finite number, 0 or more, not {amount!r}.")

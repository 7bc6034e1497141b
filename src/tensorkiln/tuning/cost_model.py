"""Predicts how fast a schedule is, as a share of the speed of the best one for its kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import TensorkilnError
from tensorkiln.tuning.space import Features

_LEAST_SAMPLES = 10
_GROWTH = 1.1
"""Training waits until there are this many times as many samples as last time."""
_TREES = 60
_PARAMETERS = {"max_depth": 6, "eta": 0.15, "min_child_weight": 0.5, "colsample_bynode": 0.5}


class CostModel:
    """Scores the schedules of every task, so that what one kernel shows helps with the next."""

    def __init__(self, seed: int) -> None:
        try:
            import xgboost
        except ImportError:
            raise TensorkilnError(
                "Guided search needs XGBoost. Install Tensorkiln with its `tune` extra."
            ) from None
        self._xgboost: Any = xgboost
        self._seed, self._trained_on = seed, 0
        self._booster: Any = None
        self._columns: dict[str, int] = {}

    @property
    def is_trained(self) -> bool:
        return self._booster is not None

    def learn(self, samples: Sequence[tuple[Features, float]]) -> None:
        if len(samples) < max(
            _LEAST_SAMPLES, min(self._trained_on * _GROWTH, self._trained_on + 60)
        ):
            return
        rows, speeds = [row for row, _ in samples], np.array([speed for _, speed in samples])
        names = sorted({name for row in rows for name in row})
        self._columns = {name: column for column, name in enumerate(names)}
        # What matters is the order among the fast ones.
        weights = 0.05 + speeds**2
        data = self._xgboost.DMatrix(self._matrix(rows), speeds, weight=weights, nthread=1)
        parameters = {**_PARAMETERS, "seed": self._seed, "nthread": 1, "max_bin": 64}
        self._booster = self._xgboost.train(parameters, data, _TREES)
        self._trained_on = len(samples)

    def predict(self, rows: Sequence[Features]) -> list[float]:
        return list(self._booster.inplace_predict(self._matrix(rows)).tolist()) if rows else []

    def _matrix(self, rows: Sequence[Features]) -> Array:
        matrix = np.full((len(rows), len(self._columns)), np.nan, np.float32)
        for number, row in enumerate(rows):
            known = [name for name in row if name in self._columns]
            matrix[number, [self._columns[name] for name in known]] = [row[name] for name in known]
        return matrix

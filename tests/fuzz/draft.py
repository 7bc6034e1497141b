"""A graph under construction, which takes a node only if its results can be judged fairly.

Every value is worked out as it is added, for each of a few runs. A node is turned away if either
oracle refuses it, if the two disagree, or if rounding errors could move its result by more than a
tenth of the tolerance. So no shape rule is written here, and no comparison is ill-conditioned.
"""

import warnings
from dataclasses import dataclass

import numpy as np

from tensorkiln.base.target_syntax import FAST_TOLERANCE
from tests.support.models import assert_matches, make_model, node, onnx_runtime, reference

RUNS = 2
TOLERANCES = {"float32": 1e-4, "float64": 1e-11}
MOST_ELEMENTS = 150_000
_ROUNDED_WHEN_FAST = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_FAST_STEP = 3e-5
"""Stands for float32's epsilon in those operators, in a graph that is for `-precision=fast`."""

Dim = tuple[int, ...]
"""An extent in each run. It is symbolic if they differ."""


class Rejected(Exception):
    """The attempt would not have been a valid, fair test."""


def fixed(*extents):
    return tuple((int(extent),) * RUNS for extent in extents)


def is_fixed(*dims):
    return all(len(set(dim)) == 1 for dim in dims)


@dataclass(eq=False)
class Value:
    name: str
    arrays: list[np.ndarray]
    """One for each run."""
    shadows: list[np.ndarray] | None = None
    """The same with made-up rounding errors, or None if every engine must get these very bits."""

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def dims(self) -> tuple[Dim, ...]:
        return tuple(zip(*(array.shape for array in self.arrays), strict=True))

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def is_float(self):
        return self.dtype.kind == "f"

    @property
    def is_exact(self):
        return self.shadows is None

    @property
    def is_finite(self):
        return all(np.isfinite(array).all() for array in self.arrays)


def assert_close(results, expected, share=1.0, is_fast=False):
    tolerances = TOLERANCES | {"float32": FAST_TOLERANCE} if is_fast else TOLERANCES
    for result, wanted in zip(results, expected, strict=True):
        assert_matches([result], [wanted], share * tolerances.get(wanted.dtype.name, 0))


class Draft:
    def __init__(self, seed, is_fast=False):
        self.is_fast = is_fast
        self.rng = np.random.default_rng(seed)
        self.nodes, self.inputs, self.constants, self.results = [], [], [], []
        self._names = (f"v{number}" for number in range(1 << 30))

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high):
        """Both ends are included."""
        if high < low:
            raise Rejected
        return int(self.rng.integers(low, high + 1))

    def constant(self, array, dtype=np.int64):
        self.constants.append(Value(next(self._names), [np.asarray(array, dtype)] * RUNS))
        return self.constants[-1]

    def source(self, dims, dtype, draw, fed):
        """An input, or a constant if it can be one. `draw` makes an array of a shape."""
        shapes = [tuple(dim[run] for dim in dims) for run in range(RUNS)]
        if max(np.prod(shape, dtype=float) for shape in shapes) > MOST_ELEMENTS:
            raise Rejected
        if is_fixed(*dims) and not fed:
            return self.constant(draw(shapes[0]), dtype)
        self.inputs.append(Value(next(self._names), [np.asarray(draw(s), dtype) for s in shapes]))
        return self.inputs[-1]

    def add(self, op_type, *operands, results=1, exact=False, **attributes):
        """`exact` says that the operator never rounds. Returns the first result."""
        names = [next(self._names) for _ in range(results)]
        proto = node(op_type, [x.name if x else "" for x in operands], names, **attributes)
        operands = [x for x in operands if x]
        runs = [{x.name: x.arrays[run] for x in operands} for run in range(RUNS)]
        arrays = [_agreed(proto, feeds) for feeds in runs]
        values = [Value(name, list(each)) for name, *each in zip(names, *arrays, strict=True)]
        if values[0].is_float and not (exact and all(x.is_exact for x in operands)):
            shadows = [self._shadow(proto, operands, run, arrays[run]) for run in range(RUNS)]
            for value, *each in zip(values, *shadows, strict=True):
                value.shadows = each
        elif not all(x.is_exact for x in operands) and op_type != "Shape":
            raise Rejected  # A rounding error could change a comparison, or an integer.
        self.nodes.append(proto)
        self.results += values
        return values[0]

    def attempt(self, build, *arguments):
        """Returns what `build` does, or None with the graph as it was."""
        lists = (self.nodes, self.inputs, self.constants, self.results)
        lengths = list(map(len, lists))
        try:
            return build(self, *arguments)
        except Rejected:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            return None

    def _shadow(self, proto, operands, run, expected):
        feeds = {x.name: self._rounded((x.shadows or x.arrays)[run]) for x in operands}
        step = None
        if self.is_fast and proto.op_type in _ROUNDED_WHEN_FAST and operands[0].dtype == np.float32:
            if not all(x.is_finite for x in operands):
                raise Rejected  # Rounding turns an infinity into NaN.
            step = _FAST_STEP
        shadows = [self._rounded(x, True, step) for x in _alone(onnx_runtime, proto, feeds)]
        _require_close(shadows, expected, self.is_fast)
        return shadows

    def _rounded(self, array, of_largest=False, step=None):
        if array.dtype.kind != "f":
            return array
        sizes = np.where(np.isfinite(array), np.abs(array), 0)
        error = self.rng.choice([-3.0, -2.0, 2.0, 3.0], array.shape) * (
            step or np.finfo(array.dtype).eps
        )
        scale = sizes.max(initial=0) if of_largest else sizes
        return np.asarray(array + error * scale, array.dtype)


def _alone(oracle, proto, feeds):
    try:
        with warnings.catch_warnings(action="ignore"):
            results = oracle(make_model([proto], feeds, list(proto.output)), feeds)
    except Exception:  # The oracles' refusals have no common base.
        raise Rejected from None
    return list(map(np.asarray, results))


def _agreed(proto, feeds):
    results = _alone(onnx_runtime, proto, feeds)
    if any(result.size > MOST_ELEMENTS for result in results):
        raise Rejected
    _require_close(_alone(reference, proto, feeds), results)
    return results


def _require_close(results, expected, is_fast=False):
    try:
        assert_close(results, expected, share=0.1, is_fast=is_fast)
    except AssertionError:
        raise Rejected from None

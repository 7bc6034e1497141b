"""Seeds operands for a workload, on which its results are finite and tell right from wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.base.dtypes import FLOAT32, Array, DType
from tensorkiln.graph.operator import Kind
from tensorkiln.graph.workload import Step, Workload
from tensorkiln.ir.evaluate import evaluate
from tensorkiln.ir.index import Index, product
from tensorkiln.ir.node import substitute
from tensorkiln.ir.tensor import Tensor
from tensorkiln.ops.rounding import rounded_rows
from tensorkiln.targets.common.algorithm import Sizer

_PRODUCTS = ("matmul", "conv", "integer_matmul", "integer_conv", "rounded_matmul")
_KEEP_RANGE = ("cast", "copy", "concat", "pad", "extend", "min", "max")
_KEEP_SIGN = ("add", "mul", "div", "sqrt", "reduce", "pool", "fma")
_BYTE_DEVIATION = 74
"""Of a uniform byte."""


@dataclass(frozen=True)
class Distribution:
    """Describes values: uniform between two bounds, or else normal with a deviation of `scale`."""

    bounds: tuple[float, float] | None = None
    scale: float = 1
    is_zero_point: bool = False


_POSITIVE = Distribution((0.5, 1.5))
_FUNCTION_DOMAINS = {
    **dict.fromkeys(("sqrt", "log", "log1p", "pow"), _POSITIVE),
    **dict.fromkeys(("asin", "acos", "atanh", "tan"), Distribution((-0.9, 0.9))),
    "acosh": Distribution((1.1, 3)),
    "decay": Distribution((-5, 0)),
    "decode_blocks": Distribution((0, 0x3B)),  # No scale that is made of such bytes is huge or NaN.
}


def sizer(workload: Workload, sizes: Sequence[int]) -> Sizer:
    values: dict[Index, int] = dict(zip(workload.symbols, sizes, strict=True))

    def size(extent: Index) -> int:
        found = extent if isinstance(extent, int) else substitute(extent, values)
        assert isinstance(found, int)
        return found

    return size


def seeded_operands(workload: Workload, sizes: Sequence[int], seed: int = 0) -> list[Array]:
    size, expression = sizer(workload, sizes), workload.reference
    domains, generator = _domains(expression.steps, size), np.random.default_rng(seed)
    products = (step.operands for step in expression.steps if step.op.name == "rounded_matmul")
    depths = {codes: w.shape[0] for codes, w in products}

    def operand(x: Tensor) -> Array:
        if x not in depths:
            return _draw(
                generator, x.dtype, tuple(map(size, x.shape)), domains.get(x, Distribution())
            )
        # Codes that were drawn at random would overflow their sums, and have wild scales.
        shape = tuple(map(size, (*x.shape[:-2], depths[x])))
        rows = Tensor("rows", shape, FLOAT32)
        return evaluate(
            [rounded_rows(rows)], {rows: _draw(generator, FLOAT32, shape, Distribution())}
        )[0]

    return list(map(operand, expression.inputs))


def _domains(steps: Sequence[Step], size: Sizer) -> dict[Tensor, Distribution]:
    """Works out what each tensor should hold, back from the operators that read it."""
    sums: dict[Tensor, float] = {}
    for step in steps:
        if step.op.name in ("integer_matmul", "integer_conv"):
            sums[step.results[0]] = _BYTE_DEVIATION**2 * math.sqrt(_fan_in(step, size))
        elif step.op.name in ("cast", "add", "sub") and not sums.keys().isdisjoint(step.operands):
            sums[step.results[0]] = max(sums.get(x, 0) for x in step.operands)
    averages = {step.results[0] for step in steps if step.op.name == "softmax"}

    domains: dict[Tensor, Distribution] = {}
    for step in reversed(steps):
        wanted = domains.get(step.results[0])
        for operand, domain in _demands(step, wanted, sums, averages.__contains__, size):
            known = domains.get(operand)
            if known and known.bounds and domain.bounds:
                low, high = zip(known.bounds, domain.bounds, strict=True)
                domain = Distribution((max(low), min(high))) if max(low) <= min(high) else known
            if not known or not known.bounds or domain.bounds:
                domains[operand] = domain
    return domains


def _demands(
    step: Step,
    wanted: Distribution | None,
    sums: dict[Tensor, float],
    is_average: Callable[[Tensor], bool],
    size: Sizer,
) -> Iterator[tuple[Tensor, Distribution]]:
    name, operands = step.attributes.get("by", step.op.name), step.operands
    magnitude = max((sums.get(x, 0) for x in operands), default=0)
    if name in _FUNCTION_DOMAINS:
        yield operands[0], _FUNCTION_DOMAINS[name]
    elif name in ("gather", "gather_elements", "scatter_elements", "gather_nd", "scatter_nd"):
        first = step.attributes.get("axis", step.attributes.get("batch_axes", 0))
        count = size(operands[1].shape[-1]) if name.endswith("_nd") else 1
        rows = min(map(size, operands[0].shape[first : first + count]), default=1)
        yield operands[1], Distribution((0, max(rows - 1, 0)))
        yield from [(operands[0], wanted)] if wanted else []
    elif name in _PRODUCTS:
        if operands[1].dtype.is_float and not is_average(operands[0]):
            yield operands[1], Distribution(scale=1 / math.sqrt(_fan_in(step, size)))
        yield from ((zero, Distribution(is_zero_point=True)) for zero in operands[2:])
    elif name in ("block_weights", "block_matmul"):
        x, (_, scales, *zeros) = step.results[0], operands[name == "block_matmul" :]
        depth = size((operands[0] if name == "block_matmul" else x).shape[-1])
        codes = 1 << step.attributes["bits"]
        yield scales, Distribution(scale=1 / (codes * math.sqrt(max(depth, 1))))
        yield from ((zero, Distribution((0, codes - 1))) for zero in zeros)
    elif name in ("quantise", "dequantise"):
        unit = 1 / (magnitude or _BYTE_DEVIATION / 2)
        yield operands[1], Distribution((unit / 2, unit * 1.5))
        yield operands[2], Distribution(is_zero_point=True)
    elif name == "mul" and magnitude:  # A scale that leaves integer sums near 1, as a model's does.
        yield from (
            (x, Distribution((0.5 / magnitude, 1.5 / magnitude))) for x in operands if x not in sums
        )
    elif name == "shr" and magnitude:  # A shift that leaves most sums inside a byte.
        bits = max(math.log2(magnitude / _BYTE_DEVIATION), 0)
        yield operands[1], Distribution((bits, bits + 2))
    elif name == "add" and magnitude and operands[0].dtype.is_integer:
        yield from ((x, Distribution((-magnitude, magnitude))) for x in operands if x not in sums)
    elif name == "shl" and wanted and wanted.bounds:
        bits = math.log2(max(wanted.bounds[1] / _BYTE_DEVIATION, 4))
        yield operands[1], Distribution((bits - 2, bits))
    elif name in ("shl", "shr"):
        yield operands[1], Distribution((0, 7))
    elif name in ("div", "rem"):
        yield operands[1], _POSITIVE if operands[1].dtype.is_float else Distribution((1, 9))
        yield from [(operands[0], wanted)] if wanted else []
    elif wanted and (step.op.kind is Kind.VIEW or name in _KEEP_RANGE):
        yield from ((x, wanted) for x in operands)
    elif wanted and name == "select":
        yield from ((x, wanted) for x in operands[1:])
    elif wanted and name == "mul" and not wanted.bounds:
        yield operands[0], wanted
    elif wanted and wanted.bounds and name in _KEEP_SIGN and len(set(operands)) == len(operands):
        low, high = wanted.bounds
        share = replace(wanted, bounds=(low / 2, high / 2)) if name == "add" else wanted
        is_factor = name == "mul" and operands[0].dtype.is_float
        yield from ((x, _POSITIVE if n and is_factor else share) for n, x in enumerate(operands))


def _fan_in(step: Step, size: Sizer) -> int:
    is_matrix, (_, right, *_) = step.op.name.endswith("matmul"), step.operands
    return max(size(right.shape[-2] if is_matrix else product(right.shape[1:])), 1)


def _draw(
    generator: np.random.Generator, dtype: DType, shape: tuple[int, ...], domain: Distribution
) -> Array:
    values: object
    if dtype.is_float and domain.bounds:
        values = generator.uniform(*domain.bounds, shape)
    elif dtype.is_float:
        values = generator.standard_normal(shape, np.float32) * np.float32(domain.scale)
    elif not dtype.is_integer:
        values = generator.random(shape) < 0.75
    else:
        lowest, highest = int(dtype.lowest), int(dtype.highest)
        middle = (lowest + highest + 1) // 2 if dtype.bits <= 8 else 0
        spread = 2 if domain.is_zero_point else 128
        low, high = domain.bounds or (middle - spread, middle + spread)
        low = min(max(math.ceil(low), lowest), highest)
        values = generator.integers(low, max(min(int(high), highest), low), shape, endpoint=True)
    return np.asarray(values).astype(dtype.numpy)

"""Lays out a schedule's constant operands, which may be stored in a narrower form."""

from __future__ import annotations

from tensorkiln import schedule as step
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.index import high, product
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Tensor
from tensorkiln.schedule import Schedule
from tensorkiln.schedule.stored_forms import is_widened, sources_of, stored_form


def pack_constant(s: Schedule, constant: Tensor, layout: Layout) -> list[str]:
    """Has a constant packed at compile time, and returns the buffers that then hold it.

    One that is decoded from a narrower form keeps its stage, which decodes those buffers. There
    are none if packing would make it larger: the stage then reads it as the model stored it.
    """
    if not is_widened(constant):
        step.precompute(s, constant.name, str(layout))
        return [constant.name]
    if stored_form(constant, layout.order):
        return step.precompute_stored(s, constant.name, str(layout))
    return []


def is_encoded(workload: Workload, operand: Tensor) -> bool:
    """Says whether an operand in a workload's reference is decoded from narrower constants."""
    is_fixed = all(isinstance(extent, int) for extent in operand.shape)
    return is_fixed and is_widened(operand) and workload.reference.constants >= sources_of(operand)


def stored_size(workload: Workload, operand: Tensor) -> float:
    """Gives the bytes that are read from memory for each element of an operand."""
    if not is_encoded(workload, operand):
        return operand.dtype.size
    stored = sum(high(product(x.shape)) * x.dtype.size for x in sources_of(operand))
    return min(stored / high(product(operand.shape)), operand.dtype.size)

"""Describes a matrix product and a convolution in the terms of a padded product."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tensorkiln.ir.index import Index, product
from tensorkiln.targets.common.access import innermost_axis
from tensorkiln.targets.common.byte_products import ColumnOf, Multiply, filter_column, matrix_column
from tensorkiln.targets.common.extents import parts, typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import has_work
from tensorkiln.targets.gpu import forms
from tensorkiln.targets.gpu.forms import ProductForm

_MOST_DEPTH_PARTS = 32


class Axes(NamedTuple):
    """Says which axes of a product's result are its batch, its rows and its column."""

    batch: list[int]
    rows: list[int]
    column: int


@dataclass(frozen=True)
class GpuProductSizes:
    batch: Index
    rows: Index
    columns: Index
    depth: Index
    widest: tuple[int, int]
    """The largest tiles of the rows and of the columns."""
    depth_multiple: int

    @property
    def depth_parts(self) -> list[int]:
        """Lists the numbers of blocks that may share each sum.

        A deep product with few results fills the device only if blocks share each sum too.
        """
        if not all(isinstance(x, int) for x in (self.batch, self.rows, self.columns, self.depth)):
            return [1]
        slabs, counts = (
            parts(typical(self.depth), self.depth_multiple),
            range(_MOST_DEPTH_PARTS + 1),
        )
        return [n for n in counts[1:] if n == 1 or (slabs % n == 0 and slabs > n)]


class ProductLayer(ABC):
    def __init__(self, operator: str, suffix: str, column_of: ColumnOf) -> None:
        """Takes the float operator's name, and what ends the names of the layer's algorithms."""
        self.operator, self.suffix, self.column_of = operator, suffix, column_of

    def is_anchor_of(self, problem: Problem) -> bool:
        names = self.operator, f"integer_{self.operator}"
        return any(map(problem.has_anchors, names)) and has_work(problem)

    @abstractmethod
    def axes(self, problem: Problem) -> Axes: ...

    @abstractmethod
    def depth(self, problem: Problem) -> Index: ...

    @abstractmethod
    def multiply(self, problem: Problem, form: ProductForm) -> Multiply: ...

    def groups(self, problem: Problem) -> int:
        return int(problem.anchors[0].attributes.get("groups", 1))

    def sizes(self, problem: Problem, form: ProductForm) -> GpuProductSizes:
        shape, axes = problem.anchors[0].results[0].shape, self.axes(problem)
        batch, rows = (product(shape[axis] for axis in each) for each in axes[:2])
        groups = self.groups(problem)
        columns = shape[axes.column] // groups
        widest = form.widest_tile(rows), form.widest_filters(columns, groups)
        depth = self.depth(problem)
        return GpuProductSizes(batch * groups, rows, columns, depth, widest, form.depth)


class MatmulLayer(ProductLayer):
    def axes(self, problem: Problem) -> Axes:
        (a, b, *_), rank = problem.anchors[0].operands, problem.anchors[0].results[0].rank
        first = forms.first_row_axis(a.shape, b.shape, flatten=True)
        return Axes(list(range(first)), list(range(first, rank - 1)), rank - 1)

    def depth(self, problem: Problem) -> Index:
        return problem.anchors[0].operands[0].shape[-1]

    def multiply(self, problem: Problem, form: ProductForm) -> Multiply:
        return partial(forms.matmul_as_product, flatten=True, form=form)


class ConvLayer(ProductLayer):
    def is_anchor_of(self, problem: Problem) -> bool:
        if not super().is_anchor_of(problem):
            return False
        return self.groups(problem) == 1 or isinstance(problem.anchors[0].results[0].shape[1], int)

    def axes(self, problem: Problem) -> Axes:
        shape = problem.anchors[0].results[0].shape
        pixels = [0, *range(2, len(shape))]
        first = forms.first_flattened([shape[axis] for axis in pixels])
        return Axes(pixels[:first], pixels[first:], 1)

    def depth(self, problem: Problem) -> Index:
        return product(problem.anchors[0].operands[1].shape[1:])

    def multiply(self, problem: Problem, form: ProductForm) -> Multiply:
        expression, image = problem.workload.reference, problem.anchors[0].operands[0]
        operands = zip(expression.inputs, problem.input_layouts, strict=True)
        layout = next((layout for x, layout in operands if x.shape == image.shape), None)
        is_last = layout is not None and innermost_axis(layout, image.shape) == 1
        return partial(forms.conv_as_product, channels_last=is_last, form=form)


MATMUL, CONV = (
    MatmulLayer("matmul", "gemm", matrix_column),
    ConvLayer("conv", "conv", filter_column),
)

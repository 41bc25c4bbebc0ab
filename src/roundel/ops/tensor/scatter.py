"""Declares the scatters and SEGMENT_SUM. Indices are checked, and negative ones do not wrap."""

from math import prod

import numpy as np

from roundel.ir import Array, Dim, DType, Shape, Tensor
from roundel.ir.dims import format_shape, product
from roundel.ir.guards import must_equal
from roundel.ir.tensor import MAX_RANK
from roundel.ops.core.checks import (
    MOVABLE_TYPES,
    expect,
    expect_equal,
    expect_one_element,
    expect_rank,
    known,
    known_dims,
)
from roundel.ops.core.declaration import InferredShape, Operator, require_static
from roundel.ops.core.faults import Fault, index_out_of_range
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Support
from roundel.ops.core.value import Gradients, Value, int32s, where
from roundel.ops.tensor.base import DATA, INDEX, each_type, filled
from roundel.ops.tensor.gather import flat_indices

_SUMMED = [dtype for dtype in MOVABLE_TYPES if dtype is not DType.FLOAT16]


class ScatterBase(Operator):
    @property
    def positions(self) -> Tensor:
        """The input that holds the tuples of indices."""
        raise NotImplementedError

    @property
    def tuples(self) -> tuple[Dim, int]:
        """The number of index tuples, and how many leading axes of the output each indexes."""
        raise NotImplementedError

    @property
    def fault(self) -> Fault:
        return index_out_of_range(self.positions, self.output)

    def numbers(self, indices: Array) -> Array:
        count, depth = self.tuples
        lengths = self.output.static_shape[:depth]
        return flat_indices(indices.reshape(require_static(count), depth), lengths, 0, self.fault)

    def summed(self, indices: Array, updates: Array) -> Array:
        """Scatter-adds the updates in the order given, in the output's own type."""
        sums = np.zeros(self.output.static_shape, updates.dtype)
        if sums.size:
            width = prod(sums.shape[self.tuples[1] :])
            np.add.at(sums.reshape(-1, width), self.numbers(indices), updates.reshape(-1, width))
        return sums


@operator("SCATTER_ND", options="ScatterNdOptions")
class ScatterNd(ScatterBase):
    """Adds slices to stored zeros, at the positions that the rows of `indices` give."""

    indices: Tensor
    updates: Tensor
    shape: Tensor

    signatures = each_type(INDEX, DATA, INDEX, DATA, among=_SUMMED)
    shape_inputs = ("shape",)
    ignores_scales = True
    litert = Support("float32 8 u8 int32 int64 bool")

    @property
    def positions(self) -> Tensor:
        return self.indices

    @property
    def tuples(self) -> tuple[Dim, int]:
        return product(self.indices.shape[:-1]), require_static(self.indices.shape[-1])

    def check(self) -> None:
        expect_rank(self.indices, 1, MAX_RANK)
        expect_rank(self.shape, 1)
        require_static(self.indices.shape[-1])

    def infer(self) -> InferredShape:
        shape, (_, depth) = known_dims(self.shape), self.tuples
        wanted = [*self.indices.shape[:-1], *shape[depth:]]
        expect(
            depth <= len(shape)
            and self.updates.rank == len(wanted)
            and all(map(must_equal, self.updates.shape, wanted)),
            f"tensors {self.indices} and {self.updates} "
            f"do not describe slices of the shape {format_shape(shape[:16])}",
        )
        return shape

    def evaluate(self, indices: Array, updates: Array, shape: Array) -> Array:
        return self.summed(indices, updates)

    def vjp(self, g: Value, y: Value, indices: Value, updates: Value, shape: Value) -> Gradients:
        return [None, g.apply("GATHER_ND", indices).reshape(updates.shape)]


@operator("SEGMENT_SUM", options="SegmentSumOptions")
class SegmentSum(ScatterBase):
    """Row i is the sum of the rows of `updates` whose id is i. The ids must not decrease."""

    updates: Tensor
    ids: Tensor

    signatures = each_type(DATA, INDEX, DATA, among=(DType.FLOAT32, *INDEX))
    shape_inputs = ("ids",)
    litert = Support("float32 int32")

    @property
    def positions(self) -> Tensor:
        return self.ids

    @property
    def tuples(self) -> tuple[Dim, int]:
        return self.ids.size, 1

    def check(self) -> None:
        expect_rank(self.updates, 1, MAX_RANK)
        expect_rank(self.ids, 1)
        rows = self.updates.shape[0]
        expect_equal("the number of rows", self.updates, rows, self.ids, self.ids.size)

    def infer(self) -> InferredShape:
        ids = known(self.ids)
        expect(
            (ids >= 0).all() and (ids[1:] >= ids[:-1]).all(),
            f"the ids in tensor {self.ids} must be sorted and not negative",
        )
        return [int(ids.max(initial=-1)) + 1, *self.updates.shape[1:]]

    def computed_shape(self, updates: Value, ids: Value) -> tuple[Value, Shape]:
        ids = ids.astype(DType.INT64)
        padded = ids.apply("PAD", int32s([[1, 0]]))
        previous = padded.apply("STRIDED_SLICE", int32s([0]), int32s([-1]), int32s([1]))
        is_sorted = ~(ids < previous).reduce("REDUCE_ANY", 0)
        count = (ids + 1).apply("PAD", int32s([[1, 0]])).reduce("REDUCE_MAX", 0)
        return where(is_sorted, count, -1), updates.shape[1:]

    def evaluate(self, updates: Array, ids: Array) -> Array:
        return self.summed(ids, updates)


@operator("SPARSE_TO_DENSE", options="SparseToDenseOptions")
class SparseToDense(ScatterBase):
    """`default` with `values`, or one value, at the given positions. Of repeats, the last holds."""

    indices: Tensor
    shape: Tensor
    values: Tensor
    default: Tensor

    signatures = each_type(INDEX, INDEX, DATA, DATA, DATA)
    shape_inputs = ("shape",)
    litert = Support("float32 8 u8 int32 int64")

    @property
    def positions(self) -> Tensor:
        return self.indices

    @property
    def tuples(self) -> tuple[Dim, int]:
        count, depth, *_ = *self.indices.shape, 1, 1
        return count, require_static(depth)

    def check(self) -> None:
        expect_rank(self.indices, 0, 2)
        expect_rank(self.shape, 1)
        expect_rank(self.values, 0, 1)
        expect_one_element(self.default)
        count, depth = self.tuples
        expect_equal("the rank", self.indices, depth, self.shape, self.shape.size)
        if self.values.rank:
            expect_equal("the count", self.indices, count, self.values, self.values.size)

    def infer(self) -> InferredShape:
        return known_dims(self.shape)

    def evaluate(self, indices: Array, shape: Array, values: Array, default: Array) -> Array:
        dense = filled(self.output, default)
        if dense.size:
            numbers = self.numbers(indices)
            places, lasts = np.unique(numbers[::-1], return_index=True)
            dense.reshape(-1)[places] = np.broadcast_to(values, numbers.shape)[::-1][lasts]
        return dense

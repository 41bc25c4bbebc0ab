"""Declares the scatters that update an existing tensor, as ONNX's and PyTorch's do."""

from collections.abc import Sequence
from enum import IntEnum
from math import prod

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.guards import must_be_at_most, must_equal
from roundel.ir.tensor import MAX_RANK
from roundel.ops.core.checks import MOVABLE_TYPES, expect, expect_rank, resolve_axis
from roundel.ops.core.declaration import InferredShape, Operator, require_static
from roundel.ops.core.faults import Fault, index_out_of_range
from roundel.ops.core.registry import custom_operator
from roundel.ops.core.value import Value, concatenate, int32s, where
from roundel.ops.tensor.base import DATA, INDEX, each_type
from roundel.ops.tensor.gather import flat_indices

SCATTER_SLICES_CODE = "RoundelScatterSlices"
SCATTER_ELEMENTS_CODE = "RoundelScatterElements"


class Combine(IntEnum):
    """How an update meets the value that is there. With NONE, the last update holds."""

    NONE = 0
    ADD = 1
    MUL = 2
    MAX = 3
    MIN = 4


UFUNCS: dict[Combine, np.ufunc] = {
    Combine.ADD: np.add,
    Combine.MUL: np.multiply,
    Combine.MAX: np.maximum,
    Combine.MIN: np.minimum,
}


def iota(like: Value, dims: Sequence[Dim], axis: int) -> Value:
    """Returns each element's index along an axis, with a last axis to concatenate on."""
    if isinstance(dim := dims[axis], int):
        numbers = like.coerce(0).apply("RANGE", dim, 1)
    else:
        # Inference follows a symbolic dimension through BROADCAST_TO, but not RANGE.
        numbers = like.coerce(1).broadcast_to([dim]).apply("CUMSUM", int32s(0), exclusive=True)
    return numbers.reshape([dim, *[1] * (len(dims) - axis)]).broadcast_to([*dims, 1])


def element_coordinates(indices: Value, axis: int) -> Value:
    """Returns full coordinates: the indices along one axis, and their own along the others."""
    parts = [
        indices.expand_dims(-1) if n == axis else iota(indices, indices.shape, n)
        for n in range(indices.rank)
    ]
    return concatenate(parts, indices.rank)


class ScatterInto(Operator):
    """Updates apply in order. Negative indices count from the end, and others are checked."""

    x: Tensor
    indices: Tensor
    updates: Tensor

    combine: Combine = Combine.NONE

    signatures = each_type(DATA, INDEX, DATA, DATA, among=MOVABLE_TYPES)
    ignores_scales = True
    exact_in_floats = True

    def check(self) -> None:
        expect_rank(self.x, 1, MAX_RANK)
        if self.combine and self.x.dtype not in (DType.FLOAT32, *INDEX):
            raise UnsupportedError(f"with {self.combine.name} on {self.x.dtype}")

    def infer(self) -> InferredShape:
        return self.x.shape

    @property
    def fault(self) -> Fault:
        return index_out_of_range(self.indices, self.x)

    def scattered(self, x: Array, tuples: Array, updates: Array) -> Array:
        """Applies updates at a matrix of coordinates along the first axes."""
        if not updates.size:
            return x.copy()
        dims = np.array(x.shape[: tuples.shape[1]], np.int64)
        tuples = np.where((tuples < 0) & (tuples >= -dims), tuples + dims, tuples)
        places = flat_indices(tuples, dims.tolist(), 0, self.fault)
        rows, updates = x.reshape(prod(dims), -1).copy(), updates.reshape(len(places), -1)
        if self.combine:
            UFUNCS[self.combine].at(rows, places, updates)
        else:
            written, lasts = np.unique(places[::-1], return_index=True)
            rows[written] = updates[::-1][lasts]
        return rows.reshape(x.shape)

    def by_sums(self, x: Value, tuples: Value, updates: Value) -> Value:
        """Decomposes into SCATTER_ND, which sums. So repeated updates must agree under NONE."""
        if self.combine not in (Combine.NONE, Combine.ADD):
            raise UnsupportedError(f"with {self.combine.name}")
        indexed = x.shape[: require_static(tuples.shape[-1])]
        tuples = tuples.clip(-(2**31), 2**31 - 1).astype(DType.INT32)
        tuples = where(tuples < 0, tuples + x.builder.shape_value(indexed), tuples)

        def summed(values: Value, dims: Sequence[Dim]) -> Value:
            shape = x.builder.shape_value(dims)
            return tuples.apply("SCATTER_ND", values, shape, dtype=values.dtype, shape=dims)

        if self.combine:
            return x + summed(updates, x.shape)
        wide = x.dtype if x.dtype in (DType.FLOAT32, DType.INT64) else DType.INT32
        counts = summed(x.builder.value(1, wide).broadcast_to(tuples.shape[:-1]), indexed)
        counts = counts.reshape([*indexed, *[1] * (x.rank - len(indexed))])
        written = summed(updates.astype(wide), x.shape) / counts.maximum(1)
        return where(counts > 0, written.astype(x.dtype), x)


@custom_operator(SCATTER_SLICES_CODE)
class ScatterSlices(ScatterInto):
    """x with slices replaced by, or combined with, `updates` where the rows of `indices` point."""

    def check(self) -> None:
        super().check()
        expect_rank(self.indices, 1, MAX_RANK)
        depth = require_static(self.indices.shape[-1])
        wanted = [*self.indices.shape[:-1], *self.x.shape[depth:]]
        expect(
            0 < depth <= self.x.rank
            and self.updates.rank == len(wanted)
            and all(map(must_equal, self.updates.shape, wanted)),
            f"tensors {self.indices} and {self.updates} do not describe slices of tensor {self.x}",
        )

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        return self.scattered(x, indices.reshape(-1, indices.shape[-1]), updates)

    def decompose(self, x: Value, indices: Value, updates: Value) -> Sequence[Value]:
        return [self.by_sums(x, indices, updates)]


@custom_operator(SCATTER_ELEMENTS_CODE)
class ScatterElements(ScatterInto):
    """x with elements replaced by, or combined with, `updates` at `indices` along one axis."""

    axis: int = 0

    @property
    def resolved_axis(self) -> int:
        return resolve_axis(self.axis, self.x)

    def check(self) -> None:
        super().check()
        expect_rank(self.indices, self.x.rank)
        expect_rank(self.updates, self.x.rank)
        expect(
            all(map(must_equal, self.indices.shape, self.updates.shape)),
            f"tensors {self.indices} and {self.updates} must have one shape",
        )
        for axis, (part, whole) in enumerate(zip(self.indices.shape, self.x.shape, strict=True)):
            expect(
                axis == self.resolved_axis or must_be_at_most(part, whole),
                f"tensor {self.indices} does not fit into tensor {self.x}",
            )

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        coordinates = np.indices(indices.shape)
        coordinates[self.resolved_axis] = indices
        return self.scattered(x, coordinates.reshape(x.ndim, -1).T, updates)

    def decompose(self, x: Value, indices: Value, updates: Value) -> Sequence[Value]:
        return [self.by_sums(x, element_coordinates(indices, self.resolved_axis), updates)]

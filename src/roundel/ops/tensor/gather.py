"""Declares the gathers. Indices are checked, and negative ones do not wrap."""

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from roundel.ir import Array, DType, Shape, Tensor
from roundel.ir.dims import shape_hint
from roundel.ir.tensor import MAX_RANK
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import (
    QUANTIZED_TYPES,
    expect,
    expect_equal,
    expect_quantized_weights,
    expect_rank,
    resolve_axis,
)
from roundel.ops.core.declaration import InferredShape, require_static
from roundel.ops.core.faults import Fault, index_out_of_range
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import AxisOrder, Changes, Forms, ScaleRule, Support
from roundel.ops.core.value import Gradients, Value, concatenate, int32s
from roundel.ops.tensor.base import DATA, INDEX, DataMovement, each_type

_INDEX = (DType.INT16, *INDEX)


def flat_indices(tuples: Array, lengths: Sequence[int], first_axis: int, fault: Fault) -> Array:
    """Returns the row-major position of each index tuple, which lies along the last axis."""
    for place in np.argwhere((tuples < 0) | (tuples >= np.array(lengths, np.int64)))[:1]:
        raise fault.error(int(tuples[tuple(place)]), first_axis + place[-1], lengths[place[-1]])
    strides = np.array([prod(lengths[entry + 1 :]) for entry in range(len(lengths))], np.int64)
    return np.asarray(tuples @ strides)


class GatherBase(DataMovement):
    if TYPE_CHECKING:
        # The operators declare these, since they differ in the order.
        params: Tensor
        indices: Tensor

    @property
    def sources(self) -> Sequence[Tensor]:
        return [self.params]

    def check(self) -> None:
        super().check()
        expect_rank(self.params, 1, MAX_RANK)

    @property
    def batch_rank(self) -> int:
        """The leading axes that params and indices share."""
        return 0

    @property
    def indexed_axes(self) -> range:
        """The axes of params that one tuple of indices selects along."""
        raise NotImplementedError

    @property
    def picks(self) -> Shape:
        """The shape of the array of index tuples within one batch."""
        raise NotImplementedError

    @property
    def fault(self) -> Fault:
        return index_out_of_range(self.indices, self.params)

    def infer(self) -> InferredShape:
        axes, shape = self.indexed_axes, self.params.shape
        return [*shape[: axes.start], *self.picks, *shape[axes.stop :]]

    def gathered(self, params: Array, indices: Array) -> Array:
        shape = shape_hint(self.output.shape)
        if 0 in shape:
            return np.empty(shape, params.dtype)
        axes = self.indexed_axes
        lengths = params.shape[axes.start : axes.stop]
        batches = prod(params.shape[: self.batch_rank])
        picks = prod(shape[axes.start :][: len(self.picks)])
        tuples = indices.reshape(batches, picks, len(axes))
        numbers = flat_indices(tuples, lengths, axes.start, self.fault)
        slices = params.reshape(batches, -1, prod(lengths), prod(params.shape[axes.stop :]))
        chosen = numbers[:, np.newaxis, :, np.newaxis]
        picked = np.take_along_axis(slices, chosen, axis=2).reshape(shape)
        return self.requantized(picked, self.params, self.output)

    def vjp(self, g: Value, y: Value, *_: Value) -> Gradients:
        """Each slice of the gradient is added where its slice of the table came from."""
        axes, shape = self.indexed_axes, self.params.static_shape
        batches, outer = prod(shape[: self.batch_rank]), prod(shape[self.batch_rank : axes.start])
        lengths, inner = shape[axes.start : axes.stop], prod(shape[axes.stop :])
        picks = require_static(g.size) // (batches * outer * inner)
        places = (
            g.builder.value(self.indices).astype(DType.INT32).reshape([batches * picks, len(axes)])
        )
        if batches > 1:
            numbers = int32s(np.repeat(np.arange(batches), picks)[:, np.newaxis])
            places = concatenate([g.builder.value(numbers), places], 1)
        slices = g.reshape([batches, outer, picks, inner]).transpose([0, 2, 1, 3])
        sums = g.builder.apply(
            "SCATTER_ND",
            places,
            slices.reshape([batches * picks, outer * inner]),
            int32s([*[batches] * (batches > 1), *lengths, outer * inner]),
            dtype=DType.FLOAT32,
        )
        table = sums.reshape([batches, prod(lengths), outer, inner]).transpose([0, 2, 1, 3])
        return [table.reshape(shape) if t is self.params else None for t in self.inputs]


@operator("GATHER", options="GatherOptions")
class Gather(GatherBase):
    """Replaces one axis of params by the entries that the indices name."""

    params: Tensor
    indices: Tensor
    axis: int = 0
    batch_dims: int = 0

    signatures = each_type(DATA, _INDEX, DATA)
    learned_inputs = ("params",)
    quantized_forms = Forms.INT8 | Forms.ONE
    one_scale = ScaleRule.FROM_INPUT
    litert = Support("numbers float16 bool string", indices="int16 int64")
    tflite_micro = Support("float32 8")

    def check(self) -> None:
        super().check()
        axis = self.indexed_axes.start
        expect(
            0 <= self.batch_rank <= min(axis, self.indices.rank),
            f"option `batch_dims` is {self.batch_dims}, but it may not pass the axis, {axis}, "
            f"nor the rank of tensor {self.indices}",
        )
        for shared in range(self.batch_rank):
            ours, theirs = self.params.shape[shared], self.indices.shape[shared]
            expect_equal(f"batch axis {shared}", self.params, ours, self.indices, theirs)

    @property
    def batch_rank(self) -> int:
        return self.batch_dims + self.indices.rank if self.batch_dims < 0 else self.batch_dims

    @property
    def indexed_axes(self) -> range:
        axis = resolve_axis(self.axis, self.params)
        return range(axis, axis + 1)

    @property
    def picks(self) -> Shape:
        return self.indices.shape[self.batch_rank :]

    def evaluate(self, params: Array, indices: Array) -> Array:
        return self.gathered(params, indices)

    @property
    def permutable_inputs(self) -> Sequence[int]:
        is_simple = self.indices.rank <= 1 and not self.batch_dims
        return [0] if is_simple and self.params.data is None else []

    def permuted(self, order: AxisOrder) -> Changes:
        return {"axis": order.index(self.indexed_axes.start)}

    @property
    def dropped_axes(self) -> tuple[int, ...]:
        return () if self.indices.rank else tuple(self.indexed_axes)

    def vmap(self, batch: Batch) -> BatchResults:
        axis = self.indexed_axes.start
        if batch.varies_only(self, self.indices) and axis == 0:
            return batch.apply(self, indices=batch.operand(self.indices))
        if batch.varies_only(self, self.params) and not self.batch_rank and self.node.options:
            params = batch.operand(self.params, axis == 0)
            return batch.apply(self, {"axis": max(axis, 1)}, params=params)
        return None


@operator("GATHER_ND", options="GatherNdOptions")
class GatherNd(GatherBase):
    """Each row of the indices is a position along the leading axes of params."""

    params: Tensor
    indices: Tensor

    signatures = each_type(DATA, _INDEX, DATA)
    rescales = True
    quantized_forms = Forms.INT8 | Forms.ONE
    litert = Support("numbers float16 bool string", indices="int16 int64")
    tflite_micro = Support("float32 8")

    def check(self) -> None:
        super().check()
        expect_rank(self.indices, 1, MAX_RANK)
        expect(
            len(self.indexed_axes) <= self.params.rank,
            f"the rows of tensor {self.indices} are longer than the rank of tensor {self.params}",
        )

    @property
    def indexed_axes(self) -> range:
        return range(require_static(self.indices.shape[-1]))

    @property
    def picks(self) -> Shape:
        return self.indices.shape[:-1]

    def evaluate(self, params: Array, indices: Array) -> Array:
        return self.gathered(params, indices)


@operator("EMBEDDING_LOOKUP")
class EmbeddingLookup(GatherBase):
    """The rows of a table. An integer table, with one scale or one for each row, can give floats.

    As in TFLite, a uint8 table that has no zero point then holds int8 values.
    """

    indices: Tensor
    params: Tensor

    signatures = (*each_type(_INDEX, DATA, DATA), (_INDEX, QUANTIZED_TYPES, DType.FLOAT32))
    rescales = True
    learned_inputs = ("params",)
    quantized_forms = Forms.INT8 | Forms.ONE
    litert = Support("any", ranks=(2, 8))
    tflite_micro = Support("float32 8", ranks=(2, 8))

    @property
    def is_hybrid(self) -> bool:
        return self.params.dtype is not self.output.dtype

    def check(self) -> None:
        super().check()
        if self.is_hybrid:
            expect_quantized_weights(self.params, 0)
            low, high = self.params.dtype.limits
            expect(
                self.zero_points.size in (1, self.params.scales.size)
                and low <= self.zero_points.min() <= self.zero_points.max() <= high,
                f"the zero points of tensor {self.params} do not suit its scales or its type",
            )

    @property
    def zero_points(self) -> Array:
        assert self.params.quantization is not None
        zero_points = self.params.quantization.zero_points
        return zero_points if zero_points.any() else np.zeros(1, np.int64)

    @property
    def stored_type(self) -> DType:
        is_signed = self.params.dtype is DType.UINT8 and not self.zero_points.any()
        return DType.INT8 if is_signed else self.params.dtype

    @property
    def indexed_axes(self) -> range:
        return range(1)

    @property
    def picks(self) -> Shape:
        return self.indices.shape

    def evaluate(self, indices: Array, params: Array) -> Array:
        rows = self.gathered(params, indices)
        if not self.is_hybrid or not rows.size:
            return rows.astype(self.output.dtype.numpy)
        scales, zero_points = (
            np.broadcast_to(numbers, len(params))[indices.reshape(-1), np.newaxis]
            for numbers in (self.params.scales, self.zero_points)
        )
        quantized = rows.view(self.stored_type.numpy).reshape(indices.size, -1) - zero_points
        return np.asarray(quantized.astype(np.float32) * scales).reshape(rows.shape)

    def vmap(self, batch: Batch) -> BatchResults:
        if not batch.varies_only(self, self.indices):
            return None
        return batch.apply(self, indices=batch.operand(self.indices))

"""Declares the operators that tile, broadcast or reverse a tensor."""

from collections.abc import Sequence

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ir.dims import format_shape, product
from roundel.ir.tensor import MAX_RANK
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import (
    expect,
    expect_equal,
    expect_rank,
    known,
    known_dims,
    known_list,
    known_sizes,
    resolve_axes,
    resolve_axis,
)
from roundel.ops.core.declaration import InferredShape
from roundel.ops.core.faults import Fault, quoted
from roundel.ops.core.registry import custom_operator, operator
from roundel.ops.core.shapes import must_broadcast_to
from roundel.ops.core.traits import AxisOrder, Changes, Forms, Support, ValueFlow, Versions
from roundel.ops.core.value import Gradients, Value, int32s
from roundel.ops.tensor.base import DATA, INDEX, UnaryDataMovement, each_type
from roundel.ops.tensor.slicing import expect_entry_for_each_axis


@operator("TILE", options="TileOptions")
class Tile(UnaryDataMovement):
    """Repeats the whole input along each axis."""

    multiples: Tensor

    signatures = each_type(DATA, INDEX, DATA)
    shape_inputs = ("multiples",)
    rescales = True
    litert = Support(indices="int64")
    tflite_versions = Versions(string=2, int8=3)

    def check(self) -> None:
        super().check()
        expect_entry_for_each_axis(self.multiples, self.x)

    def infer(self) -> InferredShape:
        multiples = known_sizes(self.multiples)
        return [dim * times for dim, times in zip(self.x.shape, multiples, strict=True)]

    def arrange(self, x: Array, multiples: Array) -> Array:
        return np.tile(x, multiples)

    def vjp(self, g: Value, y: Value, x: Value, *_: Value) -> Gradients:
        for axis, length in enumerate(x.shape):
            if g.shape[axis] == length:
                continue
            before, after = g.shape[:axis], g.shape[axis + 1 :]
            copies = g.reshape([product(before), -1, length * product(after)])
            g = copies.sum(1, keepdims=True).reshape([*before, length, *after])
        return [g]

    @property
    def permutable_inputs(self) -> Sequence[int]:
        return [0]

    def permuted(self, order: AxisOrder) -> Changes:
        return {"multiples": known(self.multiples)[list(order)]}


@operator("BROADCAST_TO", options="BroadcastToOptions")
class BroadcastTo(UnaryDataMovement):
    """Repeats dimensions of 1, and adds leading ones, to reach a shape."""

    shape: Tensor

    signatures = each_type(DATA, INDEX, DATA)
    shape_inputs = ("shape",)
    rescales = True
    litert = Support("any", indices="int64")
    tflite_micro = Support(
        "numbers float16 uint32 uint64 bool complex64", ranks=(1, 5), indices="int64"
    )

    def check(self) -> None:
        super().check()
        expect_rank(self.shape, 1)

    def infer(self) -> InferredShape:
        shape = known_dims(self.shape)
        pairs = zip(reversed(self.x.shape), reversed(shape), strict=False)
        fits = (must_broadcast_to(a, b) for a, b in pairs)
        expect(
            len(shape) >= self.x.rank and all(fits),
            f"tensor {self.x} cannot be broadcast to {format_shape(shape[:16])}",
        )
        return shape

    def arrange(self, x: Array, shape: Array) -> Array:
        return np.broadcast_to(x, self.output.static_shape)

    def vjp(self, g: Value, y: Value, x: Value, *_: Value) -> Gradients:
        return [g]

    def vmap(self, batch: Batch) -> BatchResults:
        shape, ones = self.output.static_shape, [1] * (self.output.rank - self.x.rank)
        if self.x.rank and not ones and self.x.shape[0] == shape[0]:
            return [batch.operand(self.x).broadcast_to(batch.batched_shape(self.output))]
        aligned = batch.operand(self.x).reshape([batch.copies, *ones, *self.x.static_shape])
        return [aligned.broadcast_to([batch.copies, *shape])]


@custom_operator("BroadcastTo")
class CustomBroadcastTo(BroadcastTo):
    """BROADCAST_TO, as files from before it was a builtin have it."""

    value_flow = ValueFlow.COMPUTED
    quantized_forms = Forms.NONE


@operator("REVERSE_V2", options="ReverseV2Options")
class Reverse(UnaryDataMovement):
    """Reverses the listed axes."""

    axes: Tensor

    signatures = each_type(DATA, INDEX, DATA)
    rescales = True
    litert = Support("numbers float16 bool")
    tflite_micro = Support("numbers bool", ranks=(1, 6))
    tflite_versions = Versions(bool=2, int8=3)

    @property
    def fault(self) -> Fault:
        """The error for an axis that is out of range. It takes the axis."""
        return Fault(f"axis {{0}} is outside tensor {quoted(self.x)}")

    def check(self) -> None:
        super().check()
        expect_rank(self.x, 1, MAX_RANK)
        expect_rank(self.axes, 0, 1)

    def infer(self) -> InferredShape:
        if self.axes.value is not None:
            resolve_axes(known_list(self.axes), self.x)
        return self.x.shape

    def arrange(self, x: Array, axes: Array) -> Array:
        return np.flip(x, resolve_axes(known_list(self.axes), self.x))

    def vjp(self, g: Value, y: Value, x: Value, axes: Value) -> Gradients:
        return [g.apply(self.name, axes)]

    @property
    def permutable_inputs(self) -> Sequence[int]:
        return [] if self.axes.value is None else [0]

    def permuted(self, order: AxisOrder) -> Changes:
        axes = resolve_axes(known_list(self.axes), self.x)
        return {"axes": int32s(sorted(map(order.index, axes)))}


@operator("REVERSE_SEQUENCE", options="ReverseSequenceOptions")
class ReverseSequence(UnaryDataMovement):
    """Reverses the first lengths[i] entries of `seq_dim`, for each entry i of `batch_dim`."""

    lengths: Tensor
    seq_dim: int = 0
    batch_dim: int = 0

    signatures = each_type(DATA, (DType.INT16, *INDEX), DATA)
    rescales = True
    quantized_forms = Forms.ONE
    litert = Support("float32 u8 16 int32 int64", indices="int64")

    @property
    def axes(self) -> tuple[int, int]:
        return resolve_axis(self.batch_dim, self.x), resolve_axis(self.seq_dim, self.x)

    @property
    def fault(self) -> Fault:
        """The error for a bad sequence length. It takes the length and its maximum."""
        return Fault(
            f"tensor {quoted(self.lengths)} holds the length {{0}}",
            remedy="keep lengths from 0 to {1}",
        )

    def check(self) -> None:
        super().check()
        batch, sequence = self.axes
        expect(batch != sequence, "options `seq_dim` and `batch_dim` name the same axis")
        expect_rank(self.lengths, 1)
        expect_equal("the batch", self.x, self.x.shape[batch], self.lengths, self.lengths.size)

    def infer(self) -> InferredShape:
        return self.x.shape

    def arrange(self, x: Array, lengths: Array) -> Array:
        result = x.copy()
        sequences = np.moveaxis(result, self.axes, (0, 1))
        for sequence, length in zip(sequences, lengths.tolist(), strict=True):
            if not 0 <= length <= len(sequence):
                raise self.fault.error(length, len(sequence))
            sequence[:length] = sequence[:length][::-1].copy()
        return result

    def vjp(self, g: Value, y: Value, x: Value, lengths: Value) -> Gradients:
        return [g.apply(self.name, lengths, seq_dim=self.seq_dim, batch_dim=self.batch_dim)]

"""Declares the operators that concatenate or stack tensors."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from roundel.errors import ModelError, UnsupportedError
from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.guards import must_equal
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import (
    QUANTIZED_TYPES,
    expect,
    expect_quantized,
    resolve_axis,
)
from roundel.ops.core.declaration import InferredShape
from roundel.ops.core.fused_activation import Activated, Activation
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import (
    AxisOrder,
    Changes,
    ScaleRule,
    Support,
    ValueFlow,
    Versions,
)
from roundel.ops.core.value import Gradients, Value
from roundel.ops.numerics.fixed_point import round_half_away
from roundel.ops.tensor.base import DATA, DataMovement, each_type
from roundel.ops.tensor.reshape import resolve_new_axis


class ConcatBase(DataMovement):
    """The base of CONCATENATION and PACK."""

    values: tuple[Tensor, ...]
    axis: int = 0

    signatures = each_type(DATA, DATA)
    rescales = True
    value_flow = ValueFlow.MERGED
    tflite_scale = ScaleRule.FROM_OUTPUT
    one_scale = ScaleRule.FROM_OUTPUT

    @property
    def sources(self) -> Sequence[Tensor]:
        return self.values

    @property
    def concat_axis(self) -> int:
        """The axis of the output along which the inputs are joined."""
        raise NotImplementedError

    def check(self) -> None:
        expect(self.values, "has no inputs")
        super().check()

    def shared_shape(self, free_axis: int | None = None) -> list[Dim]:
        """Returns the shape that the inputs agree on, static wherever any of them is."""
        shape = list(self.values[0].shape)
        for tensor in self.values:
            lengths = list(enumerate(zip(shape, tensor.shape, strict=False)))
            if tensor.rank != len(shape) or any(
                not must_equal(*both) for axis, both in lengths if axis != free_axis
            ):
                raise ModelError(f"tensors {self.values[0]} and {tensor} do not fit together")
            shape = [ours if isinstance(ours, int) else theirs for _, (ours, theirs) in lengths]
        return shape

    def requantize_inputs(self, values: Sequence[Array]) -> list[Array]:
        return [
            self.requantized(*both, self.output) for both in zip(values, self.values, strict=True)
        ]

    def vmap(self, batch: Batch) -> BatchResults:
        axis = self.concat_axis
        if not self.values[0].rank or not self.node.options:
            return None
        values = [batch.operand(value, axis == 0).tensor for value in self.values]
        return batch.apply_to(self, values, {"axis": max(axis, 1)})


@operator("CONCATENATION", options="ConcatenationOptions")
class Concatenation(ConcatBase, Activated):
    """Joins tensors along an axis. Scalars make a vector."""

    litert = Support("numbers float16 uint32 bool", ranks=(1, 8))
    tflite_micro = Support("float32 8 16 int32 int64 bool", ranks=(1, 6))
    tflite_versions = Versions(int8=2, int16=3, uint32=4)

    @property
    def is_activated(self) -> bool:
        return self.fused_activation_function is not Activation.NONE

    def check(self) -> None:
        super().check()
        Activated.check(self)
        if self.is_activated and self.output.dtype in QUANTIZED_TYPES:
            expect_quantized(self.output)
        elif self.is_activated and self.output.dtype is not DType.FLOAT32:
            raise UnsupportedError(f"with a fused activation on {self.output.dtype}")

    @property
    def concat_axis(self) -> int:
        first = self.values[0]
        return resolve_axis(self.axis, first) if first.rank else resolve_new_axis(self.axis, first)

    def infer(self) -> InferredShape:
        axis = self.concat_axis
        shape = self.shared_shape(axis)
        if not shape:
            return [len(self.values)]
        shape[axis] = sum(tensor.shape[axis] for tensor in self.values)
        return shape

    def requantized(self, x: Array, source: Tensor, output: Tensor) -> Array:
        """TFLite requantizes uint8, and only uint8. It does so in float32."""
        if output.dtype is not DType.UINT8 or not self.converts(source, output):
            return super().requantized(x, source, output)
        if source.scale >= 2**20 * output.scale or output.scale < np.finfo(np.float32).tiny:
            # Float32 would overflow, or lose the zero point.
            return super().requantized(x, source, output)
        factor = np.float32(source.scale) * (np.float32(1) / np.float32(output.scale))
        quantized = x.astype(np.float32) * factor + np.float32(-source.zero_point) * factor
        stored = round_half_away(np.nan_to_num(quantized)) + output.zero_point
        return np.asarray(np.clip(stored, 0, 255), np.uint8)

    def evaluate(self, *values: Array) -> Array:
        parts = [np.atleast_1d(part) for part in self.requantize_inputs(values)]
        joined = np.concatenate(parts, self.concat_axis)
        return self.activate(joined) if self.is_activated else joined

    def vjp(self, g: Value, y: Value, *values: Value) -> Gradients:
        axis = self.concat_axis
        lengths = [value.shape[axis] if value.rank else 1 for value in values]
        parts = zip(values, accumulate(lengths, initial=0), lengths, strict=False)
        return [
            g.narrow(axis, first, length).reshape(value.shape) for value, first, length in parts
        ]

    @property
    def permutable_inputs(self) -> Sequence[int]:
        return range(len(self.values))

    def permuted(self, order: AxisOrder) -> Changes:
        return {"axis": order.index(self.concat_axis)}


@operator("PACK", options="PackOptions")
class Pack(ConcatBase):
    """Joins tensors of one shape along a new axis."""

    values_count: int = 0

    litert = Support("numbers uint32")
    tflite_micro = Support("float32 8 16 int32 int64")
    tflite_versions = Versions(int8=2, int16=3, uint32=4)

    def check(self) -> None:
        super().check()
        expect(
            self.values_count == len(self.values),
            f"option `values_count` is {self.values_count}, but it has {len(self.values)} inputs",
        )

    @property
    def concat_axis(self) -> int:
        return resolve_new_axis(self.axis, self.values[0])

    def infer(self) -> InferredShape:
        shape = self.shared_shape()
        shape.insert(self.concat_axis, len(self.values))
        return shape

    def evaluate(self, *values: Array) -> Array:
        return np.stack(self.requantize_inputs(values), self.concat_axis)

    def vjp(self, g: Value, y: Value, *values: Value) -> Gradients:
        return [part.reshape(values[0].shape) for part in g.split(len(values), self.concat_axis)]

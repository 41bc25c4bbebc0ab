"""Declares the operators that concatenate or stack tensors, and that split or unstack one."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from roundel.errors import ModelError, UnsupportedError
from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.dims import format_shape, is_negative
from roundel.ir.guards import must_be_at_most, must_equal
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import (
    QUANTIZED_TYPES,
    expect,
    expect_one_element,
    expect_quantized,
    known_dims,
    known_list,
    resolve_axis,
)
from roundel.ops.core.declaration import InferredShape, require_static
from roundel.ops.core.dim_cases import is_read_from_data, usually_at_most
from roundel.ops.core.fused_activation import Activated, Activation
from roundel.ops.core.registry import custom_operator, operator
from roundel.ops.core.traits import (
    AxisOrder,
    Changes,
    Forms,
    ScaleRule,
    Support,
    ValueFlow,
    Versions,
)
from roundel.ops.core.value import Gradients, Value, concatenate, int32s
from roundel.ops.numerics.fixed_point import round_half_away
from roundel.ops.tensor.base import DATA, INDEX, DataMovement, each_type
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


class SplitBase(DataMovement):
    """The base of operators whose outputs are consecutive slices of one input along an axis."""

    output_count: ClassVar[int | None] = None
    one_scale = ScaleRule.FROM_INPUT

    @property
    def split_axis(self) -> int:
        raise NotImplementedError

    @property
    def lengths(self) -> list[Dim]:
        """The size of each slice along the axis, once the outputs have their shapes."""
        axis = self.split_axis
        return [output.shape[axis] for output in self.outputs]

    def expect_outputs(self, option: str, count: int) -> None:
        expect(
            count == len(self.outputs) > 0,
            f"option `{option}` is {count}, but it has {len(self.outputs)} outputs",
        )

    def shapes_with(self, lengths: Sequence[Dim | None]) -> list[InferredShape]:
        axis, shape = self.split_axis, self.sources[0].shape
        return [[*shape[:axis], length, *shape[axis + 1 :]] for length in lengths]

    def pieces(self, x: Array) -> list[Array]:
        cuts = list(accumulate(self.lengths))[:-1]
        return [
            self.requantized(piece, self.sources[0], output).reshape(output.static_shape)
            for piece, output in zip(
                np.split(x, np.array(cuts, int), self.split_axis), self.outputs, strict=True
            )
        ]

    def vjp(self, g: list[Value], y: list[Value], *_: Value) -> Gradients:
        (x,), axis = self.sources, self.split_axis
        before, after = x.static_shape[:axis], x.static_shape[axis + 1 :]
        first, *others = (
            part.reshape([*before, require_static(length), *after])
            for part, length in zip(g, self.lengths, strict=True)
            if length
        )
        return [
            concatenate([first, *others], axis) if tensor is x else None for tensor in self.inputs
        ]


def _known_axis(axis: Tensor, x: Tensor) -> int:
    expect_one_element(axis)
    return resolve_axis(known_list(axis)[0], x)


@operator("UNPACK", options="UnpackOptions")
class Unpack(SplitBase):
    """An output for each entry of an axis."""

    x: Tensor
    num: int = 0
    axis: int = 0

    signatures = each_type(DATA, DATA)
    rescales = True
    litert = Support("float32 float16 8 u8 16 int32 bool")
    tflite_micro = Support("float32 8 16 int32")
    tflite_versions = Versions(int8=2, uint8=2, bool=3, int16=4)

    @property
    def sources(self) -> Sequence[Tensor]:
        return [self.x]

    @property
    def split_axis(self) -> int:
        return resolve_axis(self.axis, self.x)

    @property
    def lengths(self) -> list[Dim]:
        return [1] * self.num

    def check(self) -> None:
        super().check()
        self.expect_outputs("num", self.num)
        expect(
            must_equal(self.x.shape[self.split_axis], self.num),
            f"axis {self.axis} of tensor {self.x} does not have {self.num} entries",
        )

    def infer_all(self) -> list[InferredShape]:
        axis = self.split_axis
        return [(*self.x.shape[:axis], *self.x.shape[axis + 1 :])] * self.num

    def evaluate(self, x: Array) -> list[Array]:
        return self.pieces(x)

    @property
    def permutable_inputs(self) -> Sequence[int]:
        return [0]

    def permuted(self, order: AxisOrder) -> Changes:
        return {"axis": order.index(self.split_axis)}

    @property
    def dropped_axes(self) -> tuple[int, ...]:
        return (self.split_axis,)

    def vmap(self, batch: Batch) -> BatchResults:
        axis = self.split_axis
        return batch.apply(self, {"axis": max(axis, 1)}, x=batch.operand(self.x, axis == 0))


class SplitWithAxisInput(SplitBase):
    """The base of SPLIT and SPLIT_V, which take their axis as an input."""

    if TYPE_CHECKING:
        # Each operator declares these itself, since their order is that of its inputs.
        x: Tensor
        axis: Tensor
        num_splits: int

    @property
    def sources(self) -> Sequence[Tensor]:
        return [self.x]

    @property
    def split_axis(self) -> int:
        return _known_axis(self.axis, self.x)

    def check(self) -> None:
        self.expect_outputs("num_splits", self.num_splits)

    def permuted(self, order: AxisOrder) -> Changes:
        return {"axis": int32s(order.index(self.split_axis))}

    def vmap(self, batch: Batch) -> BatchResults:
        if self.axis.value is None:
            return None
        axis = self.split_axis
        return batch.apply(
            self, x=batch.operand(self.x, axis == 0), axis=batch.indices(max(axis, 1))
        )


@operator("SPLIT", options="SplitOptions")
class Split(SplitWithAxisInput):
    """Equal pieces along an axis."""

    axis: Tensor
    x: Tensor
    num_splits: int = 0

    signatures = each_type(INDEX, DATA, DATA)
    shape_inputs = ("axis",)
    litert = Support("numbers")
    tflite_micro = Support("float32 8 16 int32")

    def infer_all(self) -> list[InferredShape]:
        whole = self.x.shape[self.split_axis]
        length = whole // self.num_splits
        expect(
            must_equal(length * self.num_splits, whole),
            f"axis {self.split_axis} of tensor {self.x} has no {self.num_splits} equal pieces",
        )
        return self.shapes_with([length] * self.num_splits)

    def evaluate(self, axis: Array, x: Array) -> list[Array]:
        return self.pieces(x)

    @property
    def permutable_inputs(self) -> Sequence[int]:
        return [1]


@operator("SPLIT_V", options="SplitVOptions")
class SplitV(SplitWithAxisInput):
    """Pieces of the given sizes along an axis. One size may be -1."""

    x: Tensor
    sizes: Tensor
    axis: Tensor
    num_splits: int = 0

    signatures = each_type(DATA, INDEX, INDEX, DATA)
    shape_inputs = ("sizes", "axis")
    litert = Support("numbers")
    tflite_micro = Support("float32 8 16 int32")
    tflite_versions = Versions(int8=2)

    def infer_all(self) -> list[InferredShape]:
        sizes, whole = known_dims(self.sizes), self.x.shape[self.split_axis]
        expect(
            len(sizes) == self.num_splits,
            f"tensor {self.sizes} should hold a size for each of the {self.num_splits} outputs",
        )
        is_rest = [0 if usually_at_most(0, size) else is_negative(size) for size in sizes]
        rest = whole - sum(sizes) - sum(is_rest)
        lengths = [size + (rest + 1) * flag for size, flag in zip(sizes, is_rest, strict=True)]
        limits = [(sum(is_rest), 1), (0, rest), *((-1, size) for size in sizes)]
        # Sizes that are read from data could otherwise overflow when they are added.
        limits += [(size, whole) for size in sizes if is_read_from_data(size)]
        expect(
            all(must_be_at_most(*limit) for limit in limits) and must_equal(sum(lengths), whole),
            f"axis {self.split_axis} of tensor {self.x} "
            f"cannot be cut into {format_shape(sizes[:16])}",
        )
        return self.shapes_with(lengths)

    def evaluate(self, x: Array, sizes: Array, axis: Array) -> list[Array]:
        return self.pieces(x)

    @property
    def permutable_inputs(self) -> Sequence[int]:
        return [0]


@custom_operator("SplitV")
class CustomSplitV(SplitV):
    """TensorFlow's name for SPLIT_V."""

    value_flow = ValueFlow.COMPUTED
    quantized_forms = Forms.NONE

    def bind_options(self) -> None:
        self.num_splits = len(self.outputs)

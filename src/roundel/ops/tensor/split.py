"""Declares the operators that split a tensor along an axis."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from roundel.ir import Array, Dim, Tensor
from roundel.ir.dims import format_shape, is_negative
from roundel.ir.guards import must_be_at_most, must_equal
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import (
    expect,
    expect_one_element,
    known_dims,
    known_list,
    resolve_axis,
)
from roundel.ops.core.declaration import InferredShape, require_static
from roundel.ops.core.dim_cases import is_read_from_data, usually_at_most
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
from roundel.ops.tensor.base import DATA, INDEX, DataMovement, each_type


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

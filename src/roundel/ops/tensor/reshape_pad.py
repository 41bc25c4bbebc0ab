"""Declares the reshapes, TRANSPOSE and the pads."""

from collections.abc import Sequence
from enum import IntEnum
from math import prod

import numpy as np

from roundel.errors import ModelError, UnsupportedError
from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.dims import divide_exactly, format_shape, is_static, product, surely_differ
from roundel.ir.guards import assume_at_most, must_be_at_most, must_equal
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.builder import Gradients, Value, concatenate
from roundel.ops.core.checks import (
    expect,
    expect_one_element,
    known,
    known_dims,
    known_list,
    resolve_axes,
    resolve_axis,
)
from roundel.ops.core.declaration import (
    InferredShape,
    ShapeUndecidedError,
    operator,
    require_static,
)
from roundel.ops.core.shapes import with_minus_ones
from roundel.ops.core.traits import (
    AxisOrder,
    Changes,
    Forms,
    ScaleRule,
    Support,
    ValueFlow,
    Versions,
)
from roundel.ops.tensor.base import (
    DATA,
    INDEX,
    UnaryDataMovement,
    each_type,
    filled,
    subarray,
    zero_of,
)


class Reshaping(UnaryDataMovement):
    """The base of operators that keep the elements and their order, and change only the shape."""

    @property
    def keeps_bytes(self) -> bool:
        """Whether the output can alias the input's buffer."""
        return not self.converts(self.x, self.output)

    def arrange(self, x: Array, *_: Array | None) -> Array:
        return x.reshape(self.output.static_shape)

    def vjp(self, g: Value, y: Value, x: Value, *_: Value) -> Gradients:
        return [g.reshape(x.shape)]

    def vmap(self, batch: Batch) -> BatchResults:
        return [batch.operand(self.x)] if self.keeps_bytes else None


@operator("RESHAPE", options="ReshapeOptions")
class Reshape(Reshaping):
    """The shape is the second input if that is a vector, else the option. One entry may be -1.

    As in ONE, a 0 keeps that dimension unless the input is empty, and a node that gives
    no shape takes the one that its output is declared with.
    """

    shape: Tensor | None
    new_shape: tuple[int, ...] = ()

    signatures = each_type(DATA, INDEX, DATA)
    shape_inputs = ("shape",)
    one_scale = ScaleRule.SHARED
    litert = Support()
    tflite_micro = Support("numbers float16 uint32 uint64 bool complex64", indices="int64")

    def _asked(self) -> Sequence[Dim]:
        if self.shape is not None and (self.shape.rank == 1 or not self.new_shape):
            return known_dims(self.shape)
        if not self.new_shape and (self.node.options is None or surely_differ(self.x.size, 1)):
            return with_minus_ones(self.output.shape)
        # Old converters wrote a scalar's shape as [0].
        return [] if self.new_shape == (0,) and self.x.size == 1 else self.new_shape

    def infer(self) -> InferredShape:
        x, asked = self.x, self._asked()
        refusal = ModelError(f"tensor {x} cannot take the shape {format_shape(asked[:16])}")
        if asked.count(-1) > 1 or any(isinstance(dim, int) and dim < -1 for dim in asked):
            raise refusal
        wanted = list(asked)
        if 0 in asked and x.size != 0:
            if not assume_at_most(1, x.size):
                raise ShapeUndecidedError
            wanted[: x.rank] = (ours or kept for ours, kept in zip(asked, x.shape, strict=False))
        given = product(length for length in wanted if length != -1)
        rest = divide_exactly(x.size, given) if -1 in wanted else None
        # A symbol that turns out to be -1 or 0 would mean something else than a size.
        least = 0 if given == x.size or rest is not None else 1
        symbolic = [dim for dim in asked if not isinstance(dim, int)]
        if not all(assume_at_most(least, dim) for dim in symbolic):
            raise ShapeUndecidedError
        if -1 not in wanted:
            if not must_equal(x.size, given):
                raise refusal
            return wanted
        if given == x.size == 0:
            # Any size would do. TFLite finds it among the dimensions that are not 0.
            before, after = (
                prod(abs(require_static(d)) or 1 for d in s) for s in (x.shape, wanted)
            )
            rest = before // after
        if rest is None:
            rest = x.size // given if given != 0 else 0
            if not must_be_at_most(1, given) or not must_equal(rest * given, x.size):
                raise refusal
        return [rest if length == -1 else length for length in wanted]

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        return [self.x]


@operator("SQUEEZE", options="SqueezeOptions")
class Squeeze(Reshaping):
    """Drops the listed dimensions, which must be 1; with none listed, every dimension of 1."""

    squeeze_dims: tuple[int, ...] = ()

    signatures = each_type(DATA, DATA)
    rescales = True
    litert = Support()
    tflite_micro = Support("numbers float16 uint32 uint64 bool complex64")
    tflite_versions = Versions(string=2)

    def infer(self) -> InferredShape:
        if not self.squeeze_dims:
            if not is_static(self.x.shape):
                raise ShapeUndecidedError
            return [dim for dim in self.x.shape if dim != 1]
        dropped = resolve_axes(self.squeeze_dims, self.x)
        for axis in dropped:
            expect(
                must_equal(self.x.shape[axis], 1),
                f"axis {axis} of tensor {self.x} cannot be dropped: its dimension is not 1",
            )
        return [dim for axis, dim in enumerate(self.x.shape) if axis not in dropped]

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        return [self.x]


def resolve_new_axis(axis: int, tensor: Tensor) -> int:
    """Returns the position in the result of an axis that is added to the tensor."""
    places = tensor.rank + 1
    expect(-places <= axis < places, f"tensor {tensor} cannot get a new axis {axis}")
    return axis % places


@operator("EXPAND_DIMS", options="ExpandDimsOptions")
class ExpandDims(Reshaping):
    """Adds a dimension of 1. A scalar becomes a vector whatever the axis, as ONE allows."""

    axis: Tensor

    signatures = each_type(DATA, INDEX, DATA)
    shape_inputs = ("axis",)
    rescales = True
    litert = Support(indices="int64")
    tflite_micro = Support("float32 8 16")

    def infer(self) -> InferredShape:
        expect_one_element(self.axis)
        axis = resolve_new_axis(known_list(self.axis)[0], self.x) if self.x.rank else 0
        return [*self.x.shape[:axis], 1, *self.x.shape[axis:]]

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        return [self.x]


@operator("DENSIFY", options="DensifyOptions")
class Densify(Reshaping):
    """A sparse constant with its zeros written out."""

    signatures = each_type(DATA, DATA)
    value_flow = ValueFlow.COMPUTED
    quantized_forms = Forms.NONE
    litert = Support()

    def infer(self) -> InferredShape:
        return self.x.shape


@operator("TRANSPOSE", options="TransposeOptions")
class Transpose(UnaryDataMovement):
    """Axis i of the output is axis permutation[i] of the input."""

    permutation: Tensor

    signatures = each_type(DATA, INDEX, DATA)
    shape_inputs = ("permutation",)
    one_scale = ScaleRule.SHARED
    litert = Support("any", ranks=(1, 8))
    tflite_micro = Support("float32 8 16", ranks=(1, 5))

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(resolve_axis(axis, self.x) for axis in known_list(self.permutation))

    def infer(self) -> InferredShape:
        expect(
            sorted(self.order) == list(range(self.x.rank)),
            f"{format_shape(self.order[:16])} is not a permutation of the axes of tensor {self.x}",
        )
        return [self.x.shape[axis] for axis in self.order]

    def arrange(self, x: Array, permutation: Array) -> Array:
        return x.transpose(self.order)

    def vjp(self, g: Value, y: Value, x: Value, *_: Value) -> Gradients:
        return [g.transpose(np.argsort(self.order).tolist())]

    def vmap(self, batch: Batch) -> BatchResults:
        new_axis = self.order[:1] != (0,)
        order = [0, *(axis + 1 for axis in self.order)] if new_axis else self.order
        return batch.apply(
            self, x=batch.operand(self.x, new_axis), permutation=batch.indices(order)
        )


def known_pairs(pairs: Tensor, count: int, x: Tensor) -> list[tuple[int, int]]:
    """Returns the constant (before, after) pair for each of `count` axes of `x`."""
    expect(
        pairs.shape == (count, 2),
        f"tensor {pairs} should hold two numbers for each of {count} axes of tensor {x}",
    )
    expect((known(pairs) >= 0).all(), f"tensor {pairs} has a negative entry")
    return [(int(before), int(after)) for before, after in known(pairs)]


class PadBase(UnaryDataMovement):
    """The base of the pads, which extend each axis at both ends."""

    paddings: Tensor

    signatures = each_type(DATA, INDEX, DATA)
    shape_inputs = ("paddings",)
    rescales = True

    @property
    def pads(self) -> list[tuple[int, int]]:
        return known_pairs(self.paddings, self.x.rank, self.x)

    def infer(self) -> InferredShape:
        return [dim + sum(ends) for dim, ends in zip(self.x.shape, self.pads, strict=True)]

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        pads = self.paddings.decoded.value
        return [] if pads is None or pads[-1:].any() else [self.x]

    @property
    def permutable_inputs(self) -> Sequence[int]:
        return [0]

    def permuted(self, order: AxisOrder) -> Changes:
        return {"paddings": known(self.paddings)[list(order)]}

    def vmap(self, batch: Batch) -> BatchResults:
        if not batch.varies_only(self, self.x) or not self.x.rank:
            return None
        new_axis = any(self.pads[0])
        pads = [(0, 0), *self.pads] if new_axis else self.pads
        return batch.apply(self, x=batch.operand(self.x, new_axis), paddings=batch.indices(pads))


@operator("PAD", options="PadOptions")
class Pad(PadBase):
    """Adds zeros before and after each axis. A quantized zero is the output's zero point."""

    litert = Support("numbers float16 bool", ranks=(0, 5), indices="int64")
    tflite_micro = Support("float32 8 16 int32", ranks=(1, 5))

    def check(self) -> None:
        super().check()
        zero_of(self.output)

    def arrange(self, x: Array, paddings: Array, value: Array | None = None) -> Array:
        padded = filled(self.output, zero_of(self.output) if value is None else value)
        subarray(padded, (before for before, _ in self.pads), x.shape)[...] = x
        return padded

    def vjp(
        self, g: Value, y: Value, x: Value, paddings: Value, value: Value | None = None
    ) -> Gradients:
        inner = g.slice([before for before, _ in self.pads], x.shape)
        axes = range(x.rank)
        return [
            inner,
            None,
            value
            and (g.sum(axes, keepdims=True) - inner.sum(axes, keepdims=True)).reshape(value.shape),
        ]


@operator("PADV2", options="PadV2Options")
class PadV2(Pad):
    """PAD with a value of one's choice."""

    value: Tensor | None

    # One of ONE's recipes pads floats with an integer constant.
    signatures = (
        *each_type(DATA, INDEX, DATA, DATA),
        (DType.FLOAT32, INDEX, DType.INT32, DType.FLOAT32),
    )
    value_flow = ValueFlow.MERGED
    tflite_scale = ScaleRule.FROM_OUTPUT
    one_scale = ScaleRule.FROM_OUTPUT
    litert = Support("numbers float16 bool", ranks=(0, 5), indices="int64")
    tflite_micro = Support("float32 8 16 int32", ranks=(1, 5))

    @property
    def sources(self) -> Sequence[Tensor]:
        return [self.x, self.value] if self.value else [self.x]

    def check(self) -> None:
        super().check()
        if self.value:
            expect_one_element(self.value)
            if self.value.dtype is not self.x.dtype and self.value.value is None:
                raise UnsupportedError("with a value of another type that is no constant")

    def arrange(self, x: Array, paddings: Array, value: Array | None = None) -> Array:
        if self.value and value is not None:
            value = self.requantized(value, self.value, self.output)
        return super().arrange(x, paddings, value)

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        return []


class Mirror(IntEnum):
    REFLECT = 0
    SYMMETRIC = 1


@operator("MIRROR_PAD", options="MirrorPadOptions")
class MirrorPad(PadBase):
    """Pads with a mirror image. SYMMETRIC repeats the element at the edge, and REFLECT does not."""

    mode: Mirror = Mirror.REFLECT

    quantized_forms = Forms.INT8 | Forms.ONE
    litert = Support("any", indices="int64")
    tflite_micro = Support("float32 8", indices="int64")
    tflite_versions = Versions(int8=2, int16=3)

    @property
    def skipped(self) -> int:
        """The number of elements at each edge that are not repeated."""
        return int(self.mode is Mirror.REFLECT)

    def infer(self) -> InferredShape:
        for axis, (dim, ends) in enumerate(zip(self.x.shape, self.pads, strict=True)):
            expect(
                not isinstance(dim, int) or max(ends) <= max(dim - self.skipped, 0),
                f"axis {axis} of tensor {self.x} is too short to mirror {max(ends)} elements",
            )
        return super().infer()

    def arrange(self, x: Array, paddings: Array) -> Array:
        return np.pad(x, self.pads, "reflect" if self.skipped else "symmetric") if x.ndim else x

    def decompose(self, x: Value, paddings: Value) -> list[Value]:
        for axis, (before, after) in enumerate(self.pads):
            ends = [(self.skipped, before), (x.shape[axis] - self.skipped - after, after)]
            head, tail = ([x.narrow(axis, *end).flip(axis)] if end[1] else [] for end in ends)
            parts = [*head, x, *tail]
            x = concatenate(parts, axis)
        return [x]

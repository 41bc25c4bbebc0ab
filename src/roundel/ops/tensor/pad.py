"""Declares the pads."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.dims import (
    always_at_most,
    maximum,
)
from roundel.ir.guards import must_be_at_most, must_equal
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import (
    expect,
    expect_one_element,
    known,
    known_sizes,
)
from roundel.ops.core.declaration import InferredShape, require_static
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import (
    AxisOrder,
    Changes,
    Forms,
    ScaleRule,
    Support,
    ValueFlow,
    Versions,
)
from roundel.ops.core.value import Gradients, Value, concatenate
from roundel.ops.tensor.base import (
    DATA,
    INDEX,
    UnaryDataMovement,
    each_type,
    filled,
    subarray,
    zero_of,
)


def known_pairs(pairs: Tensor, count: int, x: Tensor) -> list[tuple[Dim, Dim]]:
    """Returns the (before, after) pair for each of `count` axes of `x`."""
    expect(
        pairs.rank == 2 and all(map(must_equal, pairs.shape, (count, 2))),
        f"tensor {pairs} should hold two numbers for each of {count} axes of tensor {x}",
    )
    amounts = known_sizes(pairs)
    return list(zip(amounts[::2], amounts[1::2], strict=True))


def static_pairs(pairs: Sequence[tuple[Dim, Dim]]) -> list[tuple[int, int]]:
    return [(require_static(before), require_static(after)) for before, after in pairs]


class PadBase(UnaryDataMovement):
    """The base of the pads, which extend each axis at both ends."""

    paddings: Tensor

    signatures = each_type(DATA, INDEX, DATA)
    shape_inputs = ("paddings",)
    rescales = True

    @property
    def symbolic_pads(self) -> list[tuple[Dim, Dim]]:
        return known_pairs(self.paddings, self.x.rank, self.x)

    @property
    def pads(self) -> list[tuple[int, int]]:
        return static_pairs(self.symbolic_pads)

    def infer(self) -> InferredShape:
        return [dim + sum(ends) for dim, ends in zip(self.x.shape, self.symbolic_pads, strict=True)]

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
        if value is None:
            return [inner, None, None]
        whole, inside = (part.sum(range(x.rank), keepdims=True) for part in (g, inner))
        return [inner, None, (whole - inside).reshape(value.shape)]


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


def _can_mirror(amount: Dim, available: Dim) -> bool:
    """An empty axis has -1 elements to reflect, but can still be padded with none."""
    return must_be_at_most(
        amount, available if always_at_most(1, amount) else maximum(available, 0)
    )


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
        for axis, (dim, ends) in enumerate(zip(self.x.shape, self.symbolic_pads, strict=True)):
            expect(
                _can_mirror(maximum(*ends), dim - self.skipped),
                f"axis {axis} of tensor {self.x} is too short to mirror {maximum(*ends)} elements",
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

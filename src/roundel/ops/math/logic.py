"""Declares comparisons, logical operators, MAXIMUM, MINIMUM and the selects."""

from typing import ClassVar

import numpy as np

from roundel.ir import Array, DType, Shape, Tensor
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import (
    MOVABLE_TYPES,
    NUMBER_TYPES,
    QUANTIZED_TYPES,
    expect_equal,
    expect_quantized,
    has_scale,
)
from roundel.ops.core.fused_activation import without_zero_point
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Forms, ScaleRule, Support, ValueFlow, Versions
from roundel.ops.core.value import Gradients, Value, where
from roundel.ops.math.conversion import needs_rescaling, rescale
from roundel.ops.math.elementwise import Broadcasting, Unary, dequantized, same_type
from roundel.ops.numerics.fixed_point import Multiplier


class Pairwise(Broadcasting):
    """A broadcasting operator that applies one NumPy ufunc to its two inputs."""

    a: Tensor
    b: Tensor

    function: ClassVar[np.ufunc]

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.asarray(self.function(a, b))


class Comparison(Pairwise):
    """A comparison. Quantized operands are dequantized to float32 first.

    Where TFLite rounds them to 256ths instead, as it can if scales are below 1, so does this.
    """

    FRACTION_BITS: ClassVar[int] = 8
    fixed_point_types: ClassVar[tuple[DType, ...]] = (DType.INT8, DType.UINT8)

    signatures = tuple((dtype, dtype, DType.BOOL) for dtype in NUMBER_TYPES)
    quantized_forms = Forms.INT8 | Forms.ONE

    @property
    def is_quantized(self) -> bool:
        return has_scale(self.a) and has_scale(self.b)

    @property
    def in_fixed_point(self) -> bool:
        return self.a.dtype in self.fixed_point_types and max(self.a.scale, self.b.scale) < 1

    def check(self) -> None:
        if self.is_quantized:
            expect_quantized(self.a, self.b)

    def evaluate(self, a: Array, b: Array) -> Array:
        return super().evaluate(self._comparable(a, self.a), self._comparable(b, self.b))

    def _comparable(self, x: Array, tensor: Tensor) -> Array:
        if not self.is_quantized:
            return x
        if self.in_fixed_point:
            return Multiplier.of(tensor.scale).apply(
                without_zero_point(x, tensor) << self.FRACTION_BITS
            )
        return dequantized(x, tensor)

    def tflite_scale_ratio(self) -> float:
        return max(self.a.scale, self.b.scale)


class Equality(Comparison):
    fixed_point_types = QUANTIZED_TYPES
    signatures = tuple((t, t, DType.BOOL) for t in (*NUMBER_TYPES, DType.BOOL, DType.STRING))


@operator("EQUAL", options="EqualOptions")
class Equal(Equality):
    """a == b"""

    function = np.equal
    litert = Support("float32 qint8 quint8 16 int32 int64 bool string")
    tflite_micro = Support("float32 qint8 int32 int64 bool")
    tflite_versions = Versions(int8=2, string=3, int16=5)


@operator("NOT_EQUAL", options="NotEqualOptions")
class NotEqual(Equality):
    """a != b"""

    function = np.not_equal
    litert = Support("float32 qint8 quint8 qint16 int32 int64 bool string")
    tflite_micro = Support("float32 qint8 int32 int64 bool")
    tflite_versions = Versions(int8=2, string=3, int16=4)


@operator("LESS", options="LessOptions")
class Less(Comparison):
    """a < b"""

    function = np.less
    litert = Support("float32 qint8 quint8 16 int32 int64")
    tflite_micro = Support("float32 qint8 int32 int64")
    tflite_versions = Versions(int8=2, int16=3)


@operator("LESS_EQUAL", options="LessEqualOptions")
class LessEqual(Comparison):
    """a <= b"""

    function = np.less_equal
    litert = Support("float32 qint8 quint8 16 int32 int64")
    tflite_micro = Support("float32 qint8 int32 int64")
    tflite_versions = Versions(int8=2)


@operator("GREATER", options="GreaterOptions")
class Greater(Comparison):
    """a > b"""

    function = np.greater
    litert = Support("float32 qint8 quint8 16 int32 int64")
    tflite_micro = Support("float32 qint8 int32 int64")
    tflite_versions = Versions(int8=2)


@operator("GREATER_EQUAL", options="GreaterEqualOptions")
class GreaterEqual(Comparison):
    """a >= b"""

    function = np.greater_equal
    litert = Support("float32 qint8 quint8 16 int32 int64")
    tflite_micro = Support("float32 qint8 int32 int64")
    tflite_versions = Versions(int8=2, int16=3)


@operator("LOGICAL_AND", options="LogicalAndOptions")
class LogicalAnd(Pairwise):
    """a and b"""

    function = np.logical_and
    signatures = same_type(3, DType.BOOL)
    litert = Support()
    tflite_micro = Support()


@operator("LOGICAL_OR", options="LogicalOrOptions")
class LogicalOr(Pairwise):
    """a or b"""

    function = np.logical_or
    signatures = same_type(3, DType.BOOL)
    litert = Support()
    tflite_micro = Support()


@operator("LOGICAL_NOT", options="LogicalNotOptions")
class LogicalNot(Unary):
    """not x"""

    signatures = same_type(2, DType.BOOL)
    litert = Support()
    tflite_micro = Support()

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.logical_not(x))


class MinMax(Pairwise):
    """The base of MAXIMUM and MINIMUM, which requantize both operands to the output's scale."""

    signatures = same_type(3, *NUMBER_TYPES)
    keeps_range = True
    quantized_forms = Forms.ALL_INTEGER
    tflite_scale = ScaleRule.FROM_OUTPUT

    def check(self) -> None:
        for operand in (self.a, self.b):
            needs_rescaling(operand, self.output)

    def evaluate(self, a: Array, b: Array) -> Array:
        return super().evaluate(rescale(a, self.a, self.output), rescale(b, self.b, self.output))

    def vjp(self, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        is_first = y.equal(a)
        return [where(is_first, g, 0), where(is_first, 0, g)]


@operator("MAXIMUM", options="MaximumMinimumOptions")
class Maximum(MinMax):
    """The greater of a and b, or NaN if either is."""

    function = np.maximum
    litert = Support("numbers")
    tflite_micro = Support("float32 8 16 int32 int64")


@operator("MINIMUM", options="MaximumMinimumOptions")
class Minimum(MinMax):
    """The lesser of a and b, or NaN if either is."""

    function = np.minimum
    litert = Support("numbers")
    tflite_micro = Support("float32 8 16 int32 int64")


@operator("SELECT_V2", options="SelectV2Options")
class SelectV2(Broadcasting):
    """a where the condition holds, and b elsewhere"""

    condition: Tensor
    a: Tensor
    b: Tensor

    signatures = tuple((DType.BOOL, dtype, dtype, dtype) for dtype in MOVABLE_TYPES)
    value_flow = ValueFlow.MERGED
    quantized_forms = Forms.ALL_INTEGER
    tflite_scale = ScaleRule.FROM_OUTPUT
    litert = Support("any")
    tflite_micro = Support("float32 8 16")

    @property
    def added_axes(self) -> Shape:
        """The trailing dimensions of 1 that the condition gains before it is broadcast."""
        return ()

    def check(self) -> None:
        for operand in (self.a, self.b):
            needs_rescaling(operand, self.output)

    def evaluate(self, condition: Array, a: Array, b: Array) -> Array:
        aligned = condition[(..., *(np.newaxis for _ in self.added_axes))]
        return np.where(aligned, rescale(a, self.a, self.output), rescale(b, self.b, self.output))

    def vjp(self, g: Value, y: Value, condition: Value, *_: Value) -> Gradients:
        aligned = condition.reshape([*condition.shape, *[1] * len(self.added_axes)])
        return [None, where(aligned, g, 0), where(aligned, 0, g)]


@operator("SELECT", options="SelectOptions")
class Select(SelectV2):
    """SELECT_V2, except that a condition of rank 1 chooses along the first axis."""

    broadcasts_in_litert = False
    litert = Support("any")

    @property
    def added_axes(self) -> Shape:
        return (1,) * (self.a.rank - 1) if self.condition.rank == 1 else ()

    @property
    def is_elementwise(self) -> bool:
        """A condition that is broadcast would mean something else if it came to have rank 1."""
        return self.condition.shape in ((), self.a.shape) and self.a.shape == self.b.shape

    def check(self) -> None:
        super().check()
        if self.added_axes:
            first = self.condition.shape[0], self.a.shape[0]
            expect_equal("the first dimension", self.condition, first[0], self.a, first[1])

    def shapes(self) -> list[Shape]:
        return [self.condition.shape + self.added_axes, self.a.shape, self.b.shape]

    def vmap(self, batch: Batch) -> BatchResults:
        return None if self.added_axes else batch.broadcasting(self, 1, *self.node.operands)

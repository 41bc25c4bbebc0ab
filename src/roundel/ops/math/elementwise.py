"""Defines the base classes of elementwise operators, and declares ADD, SUB, MUL and PRELU.

Operands broadcast as in NumPy. Quantized forms use TFLite's fixed-point requantization.
"""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any, ClassVar

import numpy as np

from roundel.ir import Array, DType, Shape, Tensor
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import (
    NUMBER_TYPES,
    QUANTIZED_TYPES,
    REAL_TYPES,
    expect,
    expect_quantized,
    expect_quantized_weights,
    has_scale,
)
from roundel.ops.core.declaration import InferredShape, Operator, ShapeUndecidedError, TypeSignature
from roundel.ops.core.fused_activation import (
    Activated,
    Activation,
    real_bounds,
    requantize,
    stored_range,
    without_zero_point,
)
from roundel.ops.core.registry import custom_operator, operator
from roundel.ops.core.shapes import broadcast
from roundel.ops.core.traits import Forms, Support, Versions
from roundel.ops.core.value import Gradients, Value, where
from roundel.ops.numerics.fixed_point import Multiplier, wrap32


def same_type(tensors: int, *dtypes: DType) -> tuple[TypeSignature, ...]:
    """Returns signatures in which all the inputs and outputs have one type."""
    return tuple((dtype,) * tensors for dtype in dtypes)


def dequantized(x: Array, tensor: Tensor) -> Array:
    return np.asarray(without_zero_point(x, tensor) * tensor.scale, np.float32)


def positive_zero(x: Array) -> Array:
    """Returns x with -0 as +0, for strict arithmetic in which that sign would show, as in 1 / 0.

    The sign of a zero can differ between targets, since each has its own maximum and minimum.
    """
    return np.asarray(x + np.float32(0))


def scale_ratio(output: Tensor, *factors: Array | float) -> Multiplier:
    """Returns the product of the factors over the output's scale, in double precision."""
    return Multiplier.of(prod(np.asarray(f, np.float64) for f in factors) / output.scale)


class Unary(Operator):
    """An operator whose output has the shape of x. It is elementwise, or takes each row alone."""

    x: Tensor

    @property
    def is_elementwise(self) -> bool:
        return True

    def infer(self) -> InferredShape:
        return self.x.shape

    def evaluate(self, x: Array) -> Array:
        raise NotImplementedError

    def vmap(self, batch: Batch) -> BatchResults:
        return batch.per_row(self, self.x)


class Broadcasting(Operator):
    """An elementwise operator whose inputs broadcast to one shape as in NumPy."""

    #: Unless LiteRT's kernel does so too, passes leave a BROADCAST_TO before the operator.
    broadcasts_in_litert: ClassVar[bool] = True

    @property
    def is_elementwise(self) -> bool:
        return True

    def shapes(self) -> list[Shape]:
        return [tensor.shape for tensor in self.node.operands]

    def infer(self) -> InferredShape:
        first, *others = self.shapes()
        shape: InferredShape = first
        for other in others:
            known = tuple(dim for dim in shape if dim is not None)
            if len(known) < len(shape):
                raise ShapeUndecidedError
            shape = broadcast(known, other)
        return shape

    def vmap(self, batch: Batch) -> BatchResults:
        return batch.broadcasting(self, 1)


class Numeric(Operator):
    """An operator on floats, plain integers, which wrap, or quantized ones, which saturate."""

    #: Whether 8 and 16 bits may come without a scale, as plain integers.
    takes_plain_integers: ClassVar[bool] = True

    @property
    def is_quantized(self) -> bool:
        scaled = any(map(has_scale, (*self.node.operands, self.output)))
        return self.output.dtype in QUANTIZED_TYPES and (scaled or not self.takes_plain_integers)

    def check(self) -> None:
        if self.is_quantized:
            self.check_quantized()

    def check_quantized(self) -> None:
        expect_quantized(*self.node.operands, self.output)

    @property
    def real_bounds(self) -> tuple[float, float]:
        return real_bounds(Activation.NONE)

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and greatest value that the output may store."""
        if self.is_quantized or self.output.dtype is DType.FLOAT32:
            return stored_range(self.real_bounds, self.output)
        (low, high), (least, greatest) = self.real_bounds, self.output.dtype.limits
        return int(max(low, least)), int(min(high, greatest))

    def evaluate(self, *operands: Array) -> Array:
        with np.errstate(all="ignore"):
            result = self.quantized(*operands) if self.is_quantized else self.plain(*operands)
        if self.output.dtype is not DType.STRING:
            result = np.clip(result, *self.bounds)
        return np.asarray(result, self.output.dtype.numpy)

    def plain(self, *args: Any, **kwargs: Any) -> Array:
        """Computes the result for floats and for integers that have no scale."""
        raise NotImplementedError

    def quantized(self, *args: Any, **kwargs: Any) -> Array:
        """Computes the quantized result, which need not be clamped yet."""
        raise NotImplementedError


class Requantizing(Numeric):
    """An operator whose quantized form ends in one fixed-point requantization."""

    def check_quantized(self) -> None:
        super().check_quantized()
        self.multiplier()

    def multiplier(self) -> Multiplier:
        """Returns the requantization multiplier from the 32-bit result to the output's scale."""
        raise NotImplementedError

    def stored(self, result: Array) -> Array:
        return requantize(result, self.multiplier(), self.output)


class Binary(Broadcasting, Numeric):
    a: Tensor
    b: Tensor

    signatures = same_type(3, *NUMBER_TYPES)


class ActivatedBinary(Binary, Requantizing, Activated):
    def check(self) -> None:
        Activated.check(self)
        super().check()

    @property
    def real_bounds(self) -> tuple[float, float]:
        return real_bounds(self.fused_activation_function)


class OnCommonScale(Requantizing):
    """An operator whose quantized operands are shifted left by `headroom` and rescaled alike."""

    @property
    def headroom(self) -> int:
        carries = max(len(self.inputs) - 1, 1).bit_length()
        return max(min(32 - 8 * self.output.dtype.numpy.itemsize - carries, 20), 0)

    @property
    def common_scale(self) -> float:
        return 2 * max(tensor.scale for tensor in self.node.operands)

    def multiplier(self) -> Multiplier:
        return scale_ratio(self.output, self.common_scale / 2**self.headroom)

    def operand_multipliers(self) -> list[Multiplier]:
        common = self.common_scale
        return [Multiplier.of(tensor.scale / common) for tensor in self.node.operands]

    def terms(self, *operands: Array) -> list[Array]:
        parts = zip(operands, self.node.operands, self.operand_multipliers(), strict=True)
        return [
            factor.apply(without_zero_point(x, tensor) << self.headroom)
            for x, tensor, factor in parts
        ]


class Additive(ActivatedBinary, OnCommonScale):
    combine: ClassVar[np.ufunc]
    sign: ClassVar[int]

    def plain(self, a: Array, b: Array) -> Array:
        return np.asarray(self.combine(a, b), a.dtype)

    def quantized(self, a: Array, b: Array) -> Array:
        return self.stored(self.combine(*self.terms(a, b)))

    def vjp(self, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        return [g, g * self.sign]

    def tflite_scale_ratio(self) -> float:
        headroom = 2**15 if self.output.dtype is DType.INT16 else 2**20
        return self.common_scale / self.output.scale / headroom


@operator("ADD", options="AddOptions")
class Add(Additive):
    """a + b, which joins strings"""

    combine, sign = np.add, 1
    signatures = same_type(3, *NUMBER_TYPES, DType.STRING)
    quantized_forms = Forms.ALL_INTEGER
    litert = Support("float32 qint8 quint8 16 int32 int64")
    tflite_micro = Support("float32 qint8 qint16 int32")

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        return [self.a, self.b] if self.a.shape[-1:] == self.b.shape[-1:] else []


@custom_operator("AddV2")
class AddV2(Additive):
    """a + b"""

    combine, sign = np.add, 1


@operator("SUB", options="SubOptions")
class Sub(Additive):
    """a - b"""

    combine, sign = np.subtract, -1
    quantized_forms = Forms.ALL_INTEGER
    litert = Support("float32 qint8 quint8 qint16 int32 int64")
    tflite_micro = Support("float32 qint8 qint16 int32")

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        return [self.a, self.b] if self.a.shape[-1:] == self.b.shape[-1:] else []


@operator("ADD_N", options="AddNOptions")
class AddN(Broadcasting, OnCommonScale):
    """The sum of all the inputs, from first to last."""

    addends: tuple[Tensor, ...]

    signatures = same_type(2, *NUMBER_TYPES)
    quantized_forms = Forms.ONE
    litert = Support("float32 int32")
    tflite_micro = Support("float32")

    def check(self) -> None:
        expect(self.addends, "has no inputs")
        super().check()

    def plain(self, *addends: Array) -> Array:
        return reduce(np.add, addends)

    def quantized(self, *addends: Array) -> Array:
        return self.stored(self.plain(*self.terms(*addends)))

    def vjp(self, g: Value, y: Value, *addends: Value) -> Gradients:
        return [g] * len(addends)


@operator("SQUARED_DIFFERENCE", options="SquaredDifferenceOptions")
class SquaredDifference(Binary, OnCommonScale):
    """(a - b)²"""

    quantized_forms = Forms.INT8 | Forms.ONE
    litert = Support("float32 qint8 int32")
    tflite_micro = Support("float32 qint8 qint16 int32")
    tflite_versions = Versions(int8=2)

    @property
    def headroom(self) -> int:
        return 0 if self.output.dtype is DType.INT16 else 7

    def multiplier(self) -> Multiplier:
        return scale_ratio(self.output, (self.common_scale / 2**self.headroom) ** 2)

    def plain(self, a: Array, b: Array) -> Array:
        return np.asarray(np.square(a - b))

    def quantized(self, a: Array, b: Array) -> Array:
        return self.stored(self.plain(*self.terms(a, b)))

    def vjp(self, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        slope = (a - b) * g * 2
        return [slope, -slope]

    def tflite_scale_ratio(self) -> float:
        return self.common_scale**2 / self.output.scale / 2**14


@operator("MUL", options="MulOptions")
class Mul(ActivatedBinary):
    """a * b"""

    quantized_forms = Forms.ALL_INTEGER
    litert = Support("float32 qint8 quint8 16 int32 int64")
    tflite_micro = Support("float32 qint8 qint16 int32")

    def multiplier(self) -> Multiplier:
        return scale_ratio(self.output, self.a.scale, self.b.scale)

    def plain(self, a: Array, b: Array) -> Array:
        return np.asarray(a * b)

    def quantized(self, a: Array, b: Array) -> Array:
        return self.stored(without_zero_point(a, self.a) * without_zero_point(b, self.b))

    def vjp(self, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        return [g * b, g * a]


@operator("PRELU")
class Prelu(Broadcasting, Numeric):
    """x, times alpha where x < 0. Alpha may have a scale and zero point for each channel."""

    x: Tensor
    alpha: Tensor

    signatures = (*same_type(3, *REAL_TYPES), (DType.INT16, DType.INT8, DType.INT16))
    takes_plain_integers = False
    learned_inputs = ("alpha",)
    quantized_forms = Forms.INT8 | Forms.ONE
    has_channel_constants = True
    litert = Support("float32 qint8 quint8")
    tflite_micro = Support("float32 qint8", ranks=(0, 4))

    def check_quantized(self) -> None:
        expect_quantized(self.x, self.output)
        if self.alpha.rank:
            expect_quantized_weights(self.alpha, self.alpha.rank - 1)
        else:
            expect_quantized(self.alpha)
        zero_points_of(self.alpha)
        self.multipliers()

    def multipliers(self) -> tuple[Multiplier, Multiplier]:
        """For x alone, and for its product with each channel of alpha."""
        return (
            scale_ratio(self.output, self.x.scale),
            scale_ratio(self.output, self.x.scale, self.alpha.scales),
        )

    def plain(self, x: Array, alpha: Array) -> Array:
        return np.where(x >= 0, x, x * alpha)

    def quantized(self, x: Array, alpha: Array) -> Array:
        quantized, (above, below) = without_zero_point(x, self.x), self.multipliers()
        products = wrap32(quantized * (alpha.astype(np.int64) - zero_points_of(self.alpha)))
        scaled = np.where(quantized >= 0, above.apply(quantized), below.apply(products))
        return wrap32(scaled + self.output.zero_point)

    def vjp(self, g: Value, y: Value, x: Value, alpha: Value) -> Gradients:
        return [where(x < 0, g * alpha, g), x.apply("MINIMUM", 0) * g]

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        return [self.x]


def zero_points_of(tensor: Tensor) -> Array:
    """Returns a zero point for each scale, or one for all. Raises ModelError if they are wrong."""
    assert tensor.quantization is not None
    zero_points, scales = tensor.quantization.zero_points, tensor.scales.size
    count = zero_points.size
    expect(count in (0, 1, scales), f"tensor {tensor} has {scales} scales, but {count} zero points")
    least, greatest = tensor.dtype.limits
    inside = (zero_points >= least) & (zero_points <= greatest)
    expect(inside.all(), f"tensor {tensor} has a zero point outside its type")
    return zero_points if count > 1 else np.array(tensor.zero_point)

"""Defines the basic elementwise formulas from which expressions are built."""

import numpy as np

from roundel import lang
from roundel.kernels.expression import Formula
from roundel.lang import F32, I32, Value, select
from roundel.lang.targets import Isa
from roundel.lang.values import Operand

#: Rounding adds this, since adding a half would carry the float just below it up to one.
ALMOST_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))


@Formula
def add(_: Isa, a: Value, b: Operand) -> Value:
    return a + b


@Formula
def subtract(_: Isa, a: Value, b: Operand) -> Value:
    return a - b


@Formula
def multiply(_: Isa, a: Value, b: Operand) -> Value:
    return a * b


@Formula
def divide(_: Isa, a: Value, b: Operand) -> Value:
    """Divides floats. `division` has the integer forms."""
    return a / b


@Formula
def sqrt(_: Isa, x: Value) -> Value:
    return x.math("sqrt")


@Formula
def rsqrt(_: Isa, x: Value) -> Value:
    return 1.0 / x.math("sqrt")


@Formula
def maximum(isa: Isa, a: Value, b: Operand) -> Value:
    """Returns the greater operand, or NaN if either is NaN."""
    return isa.extreme(a, b, greater=True)


@Formula
def minimum(isa: Isa, a: Value, b: Operand) -> Value:
    """Returns the lesser operand, or NaN if either is NaN."""
    return isa.extreme(a, b, greater=False)


@Formula
def clamp(isa: Isa, x: Value, least: Operand, greatest: Operand) -> Value:
    """Limits x to a range. NaN passes through."""
    return isa.clamp(x, least, greatest)


@Formula
def as_int32(_: Isa, x: Value) -> Value:
    return x.to(I32)


@Formula
def negate(_: Isa, x: Value) -> Value:
    return -x


@Formula
def absolute(_: Isa, x: Value) -> Value:
    return x.math("fabs") if x.type.is_float else lang.maximum(x, -x)


@Formula
def square(_: Isa, x: Value) -> Value:
    return x * x


@Formula
def sign(_: Isa, x: Value) -> Value:
    return ((x > 0).to(I32) - (x < 0).to(I32)).to(x.type.scalar)


floor = Formula(lambda _, x: x.math("floor"))
ceil = Formula(lambda _, x: x.math("ceil"))
round_to_even = Formula(lambda _, x: x.math("rint"))


@Formula
def leaky(_: Isa, x: Value, slope: Value) -> Value:
    return select(x >= 0.0, x, x * slope)


@Formula
def hard_swish(isa: Isa, x: Value) -> Value:
    return x * (clamp.compute(isa, x + 3.0, 0.0, 6.0) * (1 / 6))


def add_rounding_half(x: Value) -> Value:
    """Adds ±0.5, so that truncating the result rounds x with ties away from zero."""
    return select(x < 0.0, x - ALMOST_HALF, x + ALMOST_HALF)


@Formula
def fake_quantize(
    _: Isa, x: Value, lowest: Value, highest: Value, step: Value, per_unit: Value
) -> Value:
    """Rounds to the nearest of evenly spaced levels."""
    level = add_rounding_half((lang.minimum(lang.maximum(x, lowest), highest) - lowest) * per_unit)
    return level.math("trunc") * step + lowest


@Formula
def quantize(_: Isa, x: Value, scale: Value, zero_point: Value) -> Value:
    """Rounds x / scale and adds the zero point. The caller clamps the int32 result to its type."""
    scaled = x / scale
    scaled = select(
        scaled.equals(scaled), lang.minimum(lang.maximum(scaled, -(2.0**17)), 2.0**17), 0.0
    )
    return add_rounding_half(scaled).to(I32) + zero_point


@Formula
def dequantize(_: Isa, x: Value, scale: Value, zero_point: Value) -> Value:
    return (x - zero_point).to(F32) * scale


@Formula
def widen_half(isa: Isa, bits: Value) -> Value:
    return isa.widen_half(bits)

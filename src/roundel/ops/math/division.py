"""Declares division, remainder and power, which are undefined for some integers."""

from collections.abc import Callable
from functools import cache, partial
from math import log2
from typing import ClassVar, NamedTuple

import numpy as np

from roundel import lang
from roundel.ir import Array, DType
from roundel.lang.interpreter import interpret
from roundel.lang.libm import exponential
from roundel.ops.core.faults import Fault, quoted
from roundel.ops.core.fused_activation import without_zero_point
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Forms, ScaleRule, Support, Versions
from roundel.ops.core.value import Gradients, Value, where
from roundel.ops.math.conversion import round_to_integers
from roundel.ops.math.elementwise import ActivatedBinary, Binary, dequantized, positive_zero
from roundel.ops.numerics.fixed_point import (
    Multiplier,
    bit_length,
    doubling_high_multiply,
    reciprocal_of_one_plus,
    rounding_shift,
)

#: A value of this many bits saturates any quantized type.
SATURATING_BITS = 17


class InvalidValues(NamedTuple):
    """The range of values that `b` must not hold, and the error that reports the first."""

    least: int
    greatest: int
    fault: Fault

    def among(self, b: Array) -> Array:
        return np.asarray(b[(b >= self.least) & (b <= self.greatest)])


class CheckedBinary(Binary):
    """A binary operator for which some plain integers in `b` are an error.

    Floats give inf or NaN instead, and quantized values saturate.
    """

    quantized_forms = Forms.ONE

    @property
    def invalid_values(self) -> InvalidValues | None:
        return None if self.is_quantized or self.b.dtype is DType.FLOAT32 else self.refused()

    def refused(self) -> InvalidValues:
        problem = f"divides by tensor {quoted(self.b)}, which holds {{0}}"
        return InvalidValues(0, 0, Fault(problem, remedy="keep integer divisors away from 0"))

    def evaluate(self, *operands: Array) -> Array:
        a, b = operands
        invalid = self.invalid_values if a.size else None
        if invalid and (refused := invalid.among(b)).size:
            raise invalid.fault.error(int(refused[0]))
        return super().evaluate(a, b)


@operator("DIV", options="DivOptions")
class Div(CheckedBinary, ActivatedBinary):
    """a / b, which for plain integers rounds toward zero"""

    litert = Support("float32 int32")
    tflite_micro = Support("float32 int32")

    def multiplier(self) -> Multiplier:
        return Multiplier.of(self.a.scale / (self.b.scale * self.output.scale))

    def plain(self, a: Array, b: Array) -> Array:
        if a.dtype.kind == "f":
            return np.asarray(a / b)
        return np.asarray(a // b + ((a % b != 0) & ((a < 0) != (b < 0))))

    def quantized(self, a: Array, b: Array) -> Array:
        """Multiplies by the divisor's reciprocal, with both shifted as far left as they go."""
        a, b = without_zero_point(a, self.a), without_zero_point(b, self.b)
        dividend, divisor = np.where(b < 0, -a, a), np.maximum(np.abs(b), 1)
        length = bit_length(divisor)
        reciprocal = reciprocal_of_one_plus((divisor << (32 - length)) - 2**31)
        headroom = 31 - bit_length(np.where(dividend < 0, ~dividend, dividend))
        mantissa, exponent = (int(part[0]) for part in self.multiplier())
        quotient = doubling_high_multiply(dividend << headroom, reciprocal)
        shift = np.clip(length - 1 + headroom - exponent, 1, 32)
        quantized = rounding_shift(doubling_high_multiply(quotient, mantissa), shift)
        return np.where(b == 0, np.sign(a) << SATURATING_BITS, quantized) + self.output.zero_point

    def vjp(self, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        return [g / b, -(g * y / b)]

    def evaluate_strict(self, a: Array, b: Array) -> Array:
        return self.evaluate(a, positive_zero(b))


class FloorDivision(CheckedBinary):
    """The base of FLOOR_DIV and FLOOR_MOD, which dequantize their operands to float32."""

    one_scale = ScaleRule.WHOLE

    def quantized(self, a: Array, b: Array) -> Array:
        real = self.plain(dequantized(a, self.a), dequantized(b, self.b))
        return round_to_integers(real / np.float32(self.output.scale)) + self.output.zero_point


@operator("FLOOR_DIV", options="FloorDivOptions")
class FloorDiv(FloorDivision):
    """a / b, rounded down"""

    litert = Support("float32 int8 int16 int32")
    tflite_micro = Support("float32")
    tflite_versions = Versions(float32=2, int16=3, int8=3)

    def plain(self, a: Array, b: Array) -> Array:
        if a.dtype.kind != "f":
            return np.asarray(a // b)
        # A quotient just short of a whole number can round up to it. The remainder tells.
        whole = np.floor(a / b)
        rounded_up = (whole == a / b) & (np.abs(a % b) * 2 > np.abs(b))
        return np.where(rounded_up, whole - 1, whole)

    def vjp(self, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        return []

    def evaluate_strict(self, a: Array, b: Array) -> Array:
        return self.evaluate(a, positive_zero(b))


@operator("FLOOR_MOD", options="FloorModOptions")
class FloorMod(FloorDivision):
    """What FLOOR_DIV leaves, which has the sign of b."""

    litert = Support("float32 int8 int16 int32 int64")
    tflite_micro = Support("float32")
    tflite_versions = Versions(int16=2, int8=2)

    def plain(self, a: Array, b: Array) -> Array:
        return np.asarray(a % b)

    def vjp(self, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        return [g, -(g * a.apply("FLOOR_DIV", b))]


@operator("POW", options="PowOptions")
class Pow(CheckedBinary):
    """a to the power b"""

    #: A quantized power is 2**(b * log2 a) by tables, so that every target gives the same bits.
    #: Its logarithm in the output's scale runs from LEAST_LOG to SATURATING_BITS, in fixed point.
    LEAST_LOG: ClassVar[float] = -2.0
    FRACTION_BITS: ClassVar[int] = 18
    FINE_BITS: ClassVar[int] = 11
    #: Kernels multiply out a whole exponent from 1 to this.
    MOST_MULTIPLICATIONS: ClassVar[int] = 8
    litert = Support("float32 int32")

    def refused(self) -> InvalidValues:
        problem = f"raises integers to tensor {quoted(self.b)}, which holds {{0}}"
        fault = Fault(problem, remedy="keep integer exponents from being negative")
        return InvalidValues(DType.INT64.limits[0], -1, fault)

    def plain(self, a: Array, b: Array) -> Array:
        # NumPy would take a lone exponent of 0.5 for a square root, which differs at -inf.
        return np.asarray(np.power(*map(np.array, np.broadcast_arrays(a, b))))

    def logarithms(self, a: Array) -> Array:
        """Returns log2 of each real magnitude. It is finite for 0, so that 0 ** 0 is still 1."""
        size = np.abs(without_zero_point(a, self.a)) * self.a.scale
        return np.log2(size, out=np.full(size.shape, -1e30), where=size > 0).astype(np.float32)

    @property
    def log_of_step(self) -> float:
        return float(np.float32(log2(self.output.scale)))

    @classmethod
    def power_tables(cls) -> tuple[Array, Array]:
        """Returns the exp2 lookup tables for the high bits of a logarithm and for its low bits."""
        unit, span = 2.0**-cls.FRACTION_BITS, 2**cls.FINE_BITS
        coarse = np.arange(cls.LEAST_LOG, SATURATING_BITS + unit, span * unit)
        fine = (np.arange(span) + 0.5) * unit
        return np.exp2(coarse).astype(np.float32), np.exp2(fine).astype(np.float32)

    def quantized(self, a: Array, b: Array) -> Array:
        """The power of a negative base has the sign that the nearest whole exponent gives."""
        exponent = dequantized(b, self.b)
        log = self.logarithms(a) * exponent - self.log_of_step
        log = np.minimum(np.fmax(log, self.LEAST_LOG), SATURATING_BITS)
        fixed = ((log - self.LEAST_LOG) * 2**self.FRACTION_BITS).astype(np.int64)
        coarse, fine = self.power_tables()
        quantized = round_to_integers(coarse[fixed >> self.FINE_BITS] * fine[fixed % len(fine)])
        negative = (a < self.a.zero_point) & (np.rint(exponent) % 2 == 1)
        return np.where(negative, -quantized, quantized) + self.output.zero_point

    def vjp(self, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        by_base = where(b.equal(0), 0, a.apply("POW", b - 1) * b)
        return [by_base * g, where(a > 0, a.apply("LOG") * y * g, 0)]

    def evaluate_strict(self, a: Array, b: Array) -> Array:
        """Small whole exponents are multiplied out, even if they come at run time."""
        result = interpret(exponential.power, positive_zero(a), b)
        for exponent in range(1, self.MOST_MULTIPLICATIONS + 1):
            if (b == exponent).any():
                result = np.where(b == exponent, interpret(_whole_power(exponent), a), result)
        return result


@cache
def _whole_power(exponent: int) -> Callable[[lang.Value], lang.Value]:
    return partial(exponential.whole_power, exponent=exponent)

"""Computes gemmlowp's int16 logistic and tanh, as LiteRT's LSTM uses them. Results are Q0.15."""

from math import exp

from roundel.kernels.expression import Formula
from roundel.lang import Value, maximum, minimum, select
from roundel.lang.targets import Isa
from roundel.lang.values import Operand
from roundel.ops.numerics.fixed_point import to_fixed
from roundel.ops.recurrent.gemmlowp_activations import ONE


def _q15_multiply(a: Value, b: Operand) -> Value:
    return (a * b + 2**14) >> 15


def _twice_logistic(x: Value, fraction_bits: int) -> Value:
    """Returns 2 / (1 + e**-|x|) in Q2.13, for an x that is not zero."""
    below = maximum(x, -x) - 1
    # |x| is split into whole quarters, the high bits of `below`, and a rest of up to one quarter.
    # A Taylor series about -1/8 gives e**-rest, and each bit of the quarters multiplies that.
    quarter = 1 << (fraction_bits - 2)
    offset = 2**12 - (((below & (quarter - 1)) + 1) << (15 - fraction_bits))
    square = _q15_multiply(offset, offset)
    higher = ((_q15_multiply(square, square) + 2) >> 2) + _q15_multiply(square, offset)
    series = offset + ((_q15_multiply(higher, to_fixed(1 / 3, 15)) + square + 1) >> 1)
    centre = to_fixed(exp(-1 / 8), 15)
    power = minimum(_q15_multiply(series, centre) + centre, ONE)
    for bit in range(17 - fraction_bits):
        scaled = _q15_multiply(power, to_fixed(exp(-(2.0**bit) / 4), 15))
        power = select((below & (quarter << bit)).not_equal(0), scaled, power)
    # Newton-Raphson iteration finds the reciprocal of (1 + power) / 2.
    half = (power + 2**15) >> 1
    estimate = _q15_multiply(half, to_fixed(-32 / 17, 13)) + to_fixed(48 / 17, 13)
    for _ in range(3):
        estimate += _q15_multiply(estimate, 2**13 - _q15_multiply(half, estimate)) << 2
    return estimate


@Formula
def logistic(_: Isa, x: Value) -> Value:
    upper = minimum(_twice_logistic(x, 12) << 1, ONE)
    return select(x > 0, upper, select(x < 0, ONE - upper, 2**14))


@Formula
def tanh(_: Isa, x: Value, fraction_bits: int) -> Value:
    upper = minimum((_twice_logistic(x, fraction_bits - 1) - 2**13) << 2, ONE)
    return select(x > 0, upper, select(x < 0, -upper, 0))

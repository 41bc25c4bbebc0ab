"""Rescales int16 sums and products by shifts, with the bits that a fixed-point multiplier gives.

A multiplier that is a power of two has a mantissa of one half, so the rounding high multiply only
halves.
"""

from roundel.kernels.expression import Formula
from roundel.lang import Value
from roundel.lang.targets import Isa


def _shifted(x: Value, bits: int) -> Value:
    """Returns x / 2**bits, with ties rounded away from zero. Adding the half cannot overflow."""
    return (x + (x >> 31) + (1 << (bits - 1))) >> bits if bits else x


@Formula
def sum_over_power_of_two(
    _: Isa, a: Value, b: Value, a_factor: int, b_factor: int, bits: int
) -> Value:
    total = a * a_factor + b * b_factor
    return _shifted(total, bits)


@Formula
def product_over_power_of_two(_: Isa, a: Value, b: Value, bits: int) -> Value:
    """Returns a * b / 2**bits, rounded twice. `bits` is from 2 to 30."""
    return _shifted((a * b + 1) >> 1, bits - 1)

"""Lowers int16 sums and products to shifts, where their scales are powers of two apart.

The quantizer gives a recurrent cell such scales. A multiplier that is a power of two has a mantissa
of one half, so the rounding high multiply only halves, and the results keep the same bits.
"""

from math import frexp

from roundel.ir import DType
from roundel.kernels.arithmetic.requantize import bounded
from roundel.kernels.expression import Expression, Formula
from roundel.kernels.lowering.registry import expression_candidate
from roundel.lang import Value
from roundel.lang.targets import Isa, Target
from roundel.ops.math import elementwise as ops

#: Terms this many bits above or below the result lose none on the way to their common scale.
_MAX_TERM_SHIFT = 6


def _exponent(ratio: float) -> int | None:
    mantissa, exponent = frexp(ratio)
    return exponent - 1 if mantissa == 0.5 else None


def _is_symmetric_int16(op: ops.Binary) -> bool:
    tensors = op.a, op.b, op.output
    is_int16 = op.is_quantized and op.output.dtype is DType.INT16
    return is_int16 and all(t.scales.size == 1 and not t.zero_point for t in tensors)


def _shifted(x: Value, bits: int) -> Value:
    """Returns x / 2**bits, with ties rounded away from zero. Adding the half cannot overflow."""
    return (x + (x >> 31) + (1 << bits - 1)) >> bits if bits else x


@Formula
def _sum(_: Isa, a: Value, b: Value, a_factor: int, b_factor: int, bits: int) -> Value:
    total = a * a_factor + b * b_factor
    return _shifted(total, bits)


@expression_candidate(ops.Add, priority=10)
@expression_candidate(ops.Sub, priority=10)
def shifted_sum(op: ops.Additive, _: Target, a: Expression, b: Expression) -> Expression | None:
    if not _is_symmetric_int16(op):
        return None
    first, second = (_exponent(tensor.scale / op.output.scale) for tensor in (op.a, op.b))
    if first is None or second is None or max(abs(first), abs(second)) > _MAX_TERM_SHIFT:
        return None
    bits = max(-first, -second, 0)
    return bounded(_sum(a, b, 1 << first + bits, op.sign << second + bits, bits), op.bounds)


@Formula
def _product(_: Isa, a: Value, b: Value, bits: int) -> Value:
    return _shifted((a * b + 1) >> 1, bits - 1)


@expression_candidate(ops.Mul, priority=11)
def shifted_product(op: ops.Mul, _: Target, a: Expression, b: Expression) -> Expression | None:
    if not _is_symmetric_int16(op):
        return None
    bits = _exponent(op.output.scale / (op.a.scale * op.b.scale))
    return bounded(_product(a, b, bits), op.bounds) if bits and 2 <= bits <= 30 else None

"""Lowers int16 sums and products to shifts, where their scales are powers of two apart.

The quantizer gives a recurrent cell such scales. The results keep the same bits.
"""

from math import frexp

from roundel.ir import DType
from roundel.kernels.arithmetic.requantize import bounded
from roundel.kernels.arithmetic.shifts import product_over_power_of_two, sum_over_power_of_two
from roundel.kernels.expression import Expression
from roundel.kernels.lowering.registry import expression_candidate
from roundel.lang.targets import Target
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


@expression_candidate(ops.Add, priority=10)
@expression_candidate(ops.Sub, priority=10)
def shifted_sum(op: ops.Additive, _: Target, a: Expression, b: Expression) -> Expression | None:
    if not _is_symmetric_int16(op):
        return None
    first, second = (_exponent(tensor.scale / op.output.scale) for tensor in (op.a, op.b))
    if first is None or second is None or max(abs(first), abs(second)) > _MAX_TERM_SHIFT:
        return None
    bits = max(-first, -second, 0)
    total = sum_over_power_of_two(a, b, 1 << (first + bits), op.sign << (second + bits), bits)
    return bounded(total, op.bounds)


@expression_candidate(ops.Mul, priority=11)
def shifted_product(op: ops.Mul, _: Target, a: Expression, b: Expression) -> Expression | None:
    if not _is_symmetric_int16(op):
        return None
    bits = _exponent(op.output.scale / (op.a.scale * op.b.scale))
    if not (bits and 2 <= bits <= 30):
        return None
    return bounded(product_over_power_of_two(a, b, bits), op.bounds)

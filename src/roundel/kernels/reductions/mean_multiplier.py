"""Computes the requantization parameters of a sum or mean whose count of terms is symbolic."""

from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.arithmetic.fixed_point_functions import bit_length
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View
from roundel.lang import I64, maximum, minimum
from roundel.ops.numerics.fixed_point import MAX_LEFT_SHIFT, WIDE_LIMIT


@dataclass(frozen=True)
class FillSumParameters(Kernel):
    """Does at run time what `Mean.multiplier` does for a fixed count, with the same result."""

    count: Dim
    #: Whether the sum is divided by the count.
    averages: bool
    #: The input's zero point, then the mantissa and exponent of the ratio of the scales.
    constants: View
    #: The sum of the zero points, then the parameters that `scaled_wide_by` takes.
    parameters: View

    def emit(self, builder: KernelBuilder) -> None:
        zero_point, mantissa, exponent = (
            builder.pointer(self.constants, [n]).load() for n in range(3)
        )
        count = builder.index(builder.size(self.count)).to(I64)
        if self.averages:
            divisor = maximum(count, 1)
            # The mantissa first gains the bits that the division would lose.
            gained = minimum(minimum(bit_length(divisor) - 1, 32), exponent + 31)
            mantissa, exponent = (mantissa << gained) // divisor, exponent - gained
        right, left = maximum(-exponent, 0), minimum(maximum(exponent, 0), MAX_LEFT_SHIFT)
        limit = builder.constant(I64, WIDE_LIMIT) >> left
        for place, value in enumerate((count * zero_point, -limit, limit, mantissa, right, left)):
            builder.pointer(self.parameters, [place]).store(value)

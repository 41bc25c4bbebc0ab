"""Softmax and its logarithm on stored integers, whose exponentials come from tables."""

from collections.abc import Callable
from dataclasses import dataclass

from roundel.kernels.arithmetic.fixed_point_functions import (
    interpolate,
    log_of_sum,
    normalized,
    q31_multiply,
    reciprocal_of_double,
    shifted_half_away,
    shifted_half_up,
)
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.reductions.reduce import lanes_along
from roundel.kernels.reductions.softmax import RowKernel
from roundel.kernels.view import View
from roundel.lang import F32, I32, I64, Value, maximum, minimum, select
from roundel.ops.nn.softmax import EXPONENT_BITS, SUM_INTEGER_BITS
from roundel.ops.numerics.fixed_point import INT32_MAX

#: From how far an input is below the greatest of its row, to its result.
Finish = Callable[[Value], Value]
#: Only the sum of an empty row is less, and its shifts would be out of range.
_LEAST_SUM = 2**14


def _summand(weight: Value) -> Value:
    return shifted_half_up(weight, SUM_INTEGER_BITS)


@dataclass(frozen=True)
class _Tabled(RowKernel):
    """Sums a term of each input of a row, and then finishes each with the help of that sum."""

    epilogue: Epilogue
    #: As the operator makes them: [tables, entries].
    tables: View

    def emit(self, builder: KernelBuilder) -> None:
        with builder.loop(builder.start, builder.stop) as row:
            greatest = self.greatest(builder, row)
            total = builder.variable(builder.constant(I64, 0))
            for _, _, x in self.vectors(builder, self.x, row, 1):
                total.value += self._term(builder, (greatest - x).to(I64))
            finish = self._finisher(builder, maximum(total.value, _LEAST_SUM))
            for column, block, x in self.vectors(builder, self.x, row, 1):
                result = finish((greatest - x).to(I64))
                result = result if result.type.is_float else result.to(I32)
                EpilogueWriter(builder, self.epilogue, [row, column]).write(
                    [OutputVector((), block, result)]
                )

    def _weight(self, builder: KernelBuilder, below: Value) -> Value:
        """The exponential in Q0.31."""
        if self.tables.shape[0] == 1:
            return builder.pointer(self.tables, [0, below]).load().to(I64)
        low, high = (
            builder.pointer(self.tables, [table, byte]).load().to(I64)
            for table, byte in enumerate((below & 255, below >> 8))
        )
        return q31_multiply(low, high)

    def _term(self, builder: KernelBuilder, below: Value) -> Value:
        return _summand(self._weight(builder, below))

    def _finisher(self, builder: KernelBuilder, total: Value) -> Finish:
        raise NotImplementedError


@dataclass(frozen=True)
class ByteSoftmax(_Tabled):
    """Shares with as many bits of fraction as the output has bits."""

    #: Scratch for a row's exponentials, so that vectors can finish them.
    weights: View

    def emit(self, builder: KernelBuilder) -> None:
        isa, lanes = builder.isa, lanes_along(builder, self.x)
        with builder.loop(builder.start, builder.stop) as row:
            greatest = self.greatest(builder, row)
            total = builder.variable(builder.constant(I64, 0))
            for column, _, x in self.vectors(builder, self.x, row, 1):
                weight = self._weight(builder, (greatest - x).to(I64))
                builder.pointer(self.weights, [0, column]).store(weight.to(I32))
                total.value += _summand(weight)
            leading, bits = normalized(maximum(total.value, _LEAST_SUM))
            shift = bits + (SUM_INTEGER_BITS - 1 - self.epilogue.output.element.bits)
            # A longer shift than a vector can do would leave nothing.
            reciprocal = select(shift < 32, reciprocal_of_double(leading), 0).to(I32)
            shift = minimum(shift, 31).to(I32)
            for column, block, weights in self.vectors(builder, self.weights, 0, lanes):
                shares = isa.rounding_shift(isa.high_multiply(weights, reciprocal), shift)
                EpilogueWriter(builder, self.epilogue, [row, column]).write(
                    [OutputVector((), block, shares)]
                )


@dataclass(frozen=True)
class Int16Softmax(_Tabled):
    """Shares in Q0.15, by interpolating the exponential and the reciprocal."""

    mantissa: int
    exponent: int

    def _term(self, builder: KernelBuilder, below: Value) -> Value:
        lifted = minimum(below << max(self.exponent, 0), INT32_MAX)
        distance = shifted_half_up(-q31_multiply(-lifted, self.mantissa), max(-self.exponent, 0))
        return interpolate(builder.pointer(self.tables, [0]), (2**16 - 1) - distance)

    def _finisher(self, builder: KernelBuilder, total: Value) -> Finish:
        leading, bits = normalized(total)
        position = shifted_half_up(leading, 14) - 2**16
        reciprocal = interpolate(builder.pointer(self.tables, [1]), position)
        return lambda below: shifted_half_up(self._term(builder, below) * reciprocal, bits - 1)


@dataclass(frozen=True)
class RealSoftmax(_Tabled):
    """Shares as floats."""

    def _term(self, builder: KernelBuilder, below: Value) -> Value:
        return self._weight(builder, below)

    def _finisher(self, builder: KernelBuilder, total: Value) -> Finish:
        divisor = total.to(F32)
        return lambda below: self._weight(builder, below).to(F32) / divisor


@dataclass(frozen=True)
class ByteLogSoftmax(_Tabled):
    """Logarithms with four bits of fraction."""

    exponents: View

    def _finisher(self, builder: KernelBuilder, total: Value) -> Finish:
        logarithm = log_of_sum(total)

        def finish(below: Value) -> Value:
            exponent = builder.pointer(self.exponents, [below]).load().to(I64)
            return shifted_half_away(exponent - logarithm, EXPONENT_BITS - 4)

        return finish


@dataclass(frozen=True)
class RealLogSoftmax(_Tabled):
    """Logarithms as floats."""

    scale: float

    def _finisher(self, builder: KernelBuilder, total: Value) -> Finish:
        logarithm = log_of_sum(total).to(F32) * 2.0**-EXPONENT_BITS
        return lambda below: -below.to(F32) * self.scale - logarithm

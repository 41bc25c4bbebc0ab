"""Computes quantized softmax and log-softmax, with exponentials from lookup tables."""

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
from roundel.kernels.view import View, require_static
from roundel.lang import F32, I32, I64, Index, Value, maximum, minimum, select
from roundel.ops.nn.softmax import EXPONENT_BITS, SUM_INTEGER_BITS
from roundel.ops.numerics.fixed_point import INT32_MAX

#: Maps an input's distance below its row's maximum to its result.
Normalize = Callable[[Value], Value]
#: Only the sum of an empty row is less, and its shifts would be out of range.
_MIN_SUM = 2**14


def _summand(exponential: Value) -> Value:
    return shifted_half_up(exponential, SUM_INTEGER_BITS)


@dataclass(frozen=True)
class _LutSoftmax(RowKernel):
    """Takes three passes over a row: its maximum, its sum of exponentials, and the results."""

    epilogue: Epilogue
    #: As the operator makes them: [tables, entries].
    tables: View

    def emit(self, builder: KernelBuilder) -> None:
        with builder.loop(builder.start, builder.stop) as row:
            greatest = self.greatest(builder, row)
            total = builder.variable(builder.constant(I64, 0))
            for _, _, x in self.vectors(builder, self.x, row, 1):
                total.value += self._term(builder, (greatest - x).to(I64))
            normalize = self._normalizer(builder, maximum(total.value, _MIN_SUM))
            for column, block, x in self.vectors(builder, self.x, row, 1):
                result = normalize((greatest - x).to(I64))
                result = result if result.type.is_float else result.to(I32)
                EpilogueWriter(builder, self.epilogue, [row, column]).write(
                    [OutputVector((), block, result)]
                )

    def _exponential(self, builder: KernelBuilder, distance_from_max: Value) -> Value:
        """Looks up the exponential, in Q0.31."""
        if self.tables.shape[0] == 1:
            return builder.pointer(self.tables, [0, distance_from_max]).load().to(I64)
        low, high = (
            builder.pointer(self.tables, [table, byte]).load().to(I64)
            for table, byte in enumerate((distance_from_max & 255, distance_from_max >> 8))
        )
        return q31_multiply(low, high)

    def _term(self, builder: KernelBuilder, distance_from_max: Value) -> Value:
        return _summand(self._exponential(builder, distance_from_max))

    def _normalizer(self, builder: KernelBuilder, total: Value) -> Normalize:
        raise NotImplementedError


@dataclass(frozen=True)
class ByteSoftmax(_LutSoftmax):
    """Gives probabilities with as many fractional bits as the output type has bits."""

    #: Scratch for one row's exponentials, so that the normalization can be vectorized.
    exp_row: View

    def emit(self, builder: KernelBuilder) -> None:
        isa, lanes = builder.isa, lanes_along(builder, self.x)
        with builder.loop(builder.start, builder.stop) as row:
            greatest = self.greatest(builder, row)
            total = builder.variable(builder.constant(I64, 0))
            for column, _, x in self.vectors(builder, self.x, row, 1):
                exponential = self._exponential(builder, (greatest - x).to(I64))
                builder.pointer(self.exp_row, [0, column]).store(exponential.to(I32))
                total.value += _summand(exponential)
            leading, bits = normalized(maximum(total.value, _MIN_SUM))
            shift = bits + (SUM_INTEGER_BITS - 1 - self.epilogue.output.element.bits)
            # A longer shift than a vector can do would leave nothing.
            reciprocal = select(shift < 32, reciprocal_of_double(leading), 0).to(I32)
            shift = minimum(shift, 31).to(I32)
            for column, block, exponentials in self.vectors(builder, self.exp_row, 0, lanes):
                probabilities = isa.rounding_shift(
                    isa.high_multiply(exponentials, reciprocal), shift
                )
                EpilogueWriter(builder, self.epilogue, [row, column]).write(
                    [OutputVector((), block, probabilities)]
                )


@dataclass(frozen=True)
class Int16Softmax(_LutSoftmax):
    """Gives probabilities in Q0.15, by interpolating the exponential and the reciprocal."""

    mantissa: int
    exponent: int

    def _term(self, builder: KernelBuilder, distance_from_max: Value) -> Value:
        lifted = minimum(distance_from_max << max(self.exponent, 0), INT32_MAX)
        distance = shifted_half_up(-q31_multiply(-lifted, self.mantissa), max(-self.exponent, 0))
        return interpolate(builder.pointer(self.tables, [0]), (2**16 - 1) - distance)

    def _normalizer(self, builder: KernelBuilder, total: Value) -> Normalize:
        leading, bits = normalized(total)
        position = shifted_half_up(leading, 14) - 2**16
        reciprocal = interpolate(builder.pointer(self.tables, [1]), position)
        return lambda distance_from_max: shifted_half_up(
            self._term(builder, distance_from_max) * reciprocal, bits - 1
        )


@dataclass(frozen=True)
class RealSoftmax(_LutSoftmax):
    """Gives probabilities as floats."""

    def _term(self, builder: KernelBuilder, distance_from_max: Value) -> Value:
        return self._exponential(builder, distance_from_max)

    def _normalizer(self, builder: KernelBuilder, total: Value) -> Normalize:
        divisor = total.to(F32)
        return lambda distance_from_max: (
            self._exponential(builder, distance_from_max).to(F32) / divisor
        )


@dataclass(frozen=True)
class ByteLogSoftmax(_LutSoftmax):
    """Gives log-probabilities with four fractional bits."""

    exponents: View

    def _normalizer(self, builder: KernelBuilder, total: Value) -> Normalize:
        logarithm = log_of_sum(total)

        def normalize(distance_from_max: Value) -> Value:
            exponent = builder.pointer(self.exponents, [distance_from_max]).load().to(I64)
            return shifted_half_away(exponent - logarithm, EXPONENT_BITS - 4)

        return normalize


@dataclass(frozen=True)
class VectorizedByteLogSoftmax(ByteLogSoftmax):
    """Takes a few rows at a time, so that their logarithms share one long chain of arithmetic."""

    #: Scratch: [row, column] for the exponents, and [row] for the sums and then their logarithms.
    exponent_rows: View
    sums: View

    def emit(self, builder: KernelBuilder) -> None:
        lanes, sums = lanes_along(builder, self.x), builder.pointer(self.sums)
        together = require_static(self.sums.shape[0])
        with builder.loop(builder.start, builder.stop, together) as first:
            count = minimum(builder.stop - first, together)
            sums.store(_MIN_SUM, together)
            with builder.loop(0, count) as n:
                (sums + n).store(self._look_up_row(builder, first + n, n))
            sums.store(log_of_sum(maximum(sums.load(together), _MIN_SUM)))
            with builder.loop(0, count) as n:
                logarithm = (sums + n).load()
                for column, block, exponents in self.vectors(builder, self.exponent_rows, n, lanes):
                    steps = shifted_half_away(exponents.to(I64) - logarithm, EXPONENT_BITS - 4)
                    EpilogueWriter(builder, self.epilogue, [first + n, column]).write(
                        [OutputVector((), block, steps.to(I32))]
                    )

    def _look_up_row(self, builder: KernelBuilder, row: Index, place: Index) -> Value:
        """Stores a row's exponents, and returns the sum of its exponentials."""
        greatest = self.greatest(builder, row).to(I64)
        total = builder.variable(builder.constant(I64, 0))
        for column, _, x in self.vectors(builder, self.x, row, 1):
            distance = greatest - x.to(I64)
            total.value += self._term(builder, distance)
            exponent = builder.pointer(self.exponents, [distance]).load()
            builder.pointer(self.exponent_rows, [place, column]).store(exponent)
        return total.value


@dataclass(frozen=True)
class RealLogSoftmax(_LutSoftmax):
    """Gives log-probabilities as floats."""

    scale: float

    def _normalizer(self, builder: KernelBuilder, total: Value) -> Normalize:
        logarithm = log_of_sum(total).to(F32) * 2.0**-EXPONENT_BITS
        return lambda distance_from_max: -distance_from_max.to(F32) * self.scale - logarithm

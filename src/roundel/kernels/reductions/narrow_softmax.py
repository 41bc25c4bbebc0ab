"""Computes softmax over a few classes in many rows, as in segmentation, with one row per lane."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from roundel.ir import Dim
from roundel.kernels.arithmetic.fixed_point_functions import (
    bit_length,
    narrow_reciprocal_of_double,
    shifted_half_up,
)
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.gemm.microkernels.base import blocks_of
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.reductions.narrow_rows import ROWS_TOGETHER, load_classes
from roundel.kernels.view import View, require_static
from roundel.lang import Index, Value
from roundel.lang.libm.exponential import exp_of_negative
from roundel.lang.shuffles import pick_lanes
from roundel.lang.targets import Isa
from roundel.ops.nn.softmax import SUM_INTEGER_BITS


@dataclass(frozen=True)
class _NarrowSoftmax(Kernel):
    #: [row, class], and dense, as is the output.
    x: View
    epilogue: Epilogue

    @property
    def rows(self) -> Dim:
        return self.x.shape[0]

    @property
    def grain(self) -> int:
        return ROWS_TOGETHER

    def emit(self, builder: KernelBuilder) -> None:
        classes = require_static(self.x.shape[1])
        for row, count in builder.sweep(builder.start, builder.stop, builder.isa.lanes):
            self._emit_rows(builder, row, count, classes)

    def _emit_rows(self, builder: KernelBuilder, row: Index, count: int, classes: int) -> None:
        by_class = load_classes(builder, self.x, row, count)
        blocks = blocks_of(count * classes, count)
        probabilities = self._probabilities(
            builder, by_class, reduce(ReduceOp.MAX.combine, by_class)
        )
        order = [n * count + lane for lane in range(count) for n in range(classes)]
        vectors = [
            OutputVector((), b, pick_lanes(probabilities, order[b.start :][:count])) for b in blocks
        ]
        EpilogueWriter(builder, self.epilogue, [row]).write(vectors)

    def _probabilities(
        self, builder: KernelBuilder, by_class: Sequence[Value], greatest: Value
    ) -> list[Value]:
        raise NotImplementedError


@dataclass(frozen=True)
class NarrowFloatSoftmax(_NarrowSoftmax):
    beta: float

    def _probabilities(
        self, builder: KernelBuilder, by_class: Sequence[Value], greatest: Value
    ) -> list[Value]:
        exponentials = [exp_of_negative((x - greatest) * self.beta) for x in by_class]
        inverse_sum = 1.0 / reduce(ReduceOp.SUM.combine, exponentials)
        return [exponential * inverse_sum for exponential in exponentials]


@dataclass(frozen=True)
class NarrowByteSoftmax(_NarrowSoftmax):
    """Computes what `ByteSoftmax` does, in int32, which is enough for so few classes."""

    #: The exponential of each distance below the greatest, in Q0.31.
    table: View

    def _probabilities(
        self, builder: KernelBuilder, by_class: Sequence[Value], greatest: Value
    ) -> list[Value]:
        isa, table = builder.isa, builder.pointer(self.table)
        exponentials = [isa.look_up(table, greatest - x) for x in by_class]
        total = reduce(ReduceOp.SUM.combine, map(narrow_summand, exponentials))
        reciprocal, shift = narrow_normalizer(isa, total, self.epilogue.output)
        return [isa.rounding_shift(isa.high_multiply(w, reciprocal), shift) for w in exponentials]


def narrow_summand(exponential: Value) -> Value:
    """Rounds a term of the sum. It shifts twice, as adding half to the greatest would overflow."""
    return shifted_half_up(exponential >> (SUM_INTEGER_BITS - 1), 1)


def narrow_normalizer(isa: Isa, total: Value, output: View) -> tuple[Value, Value]:
    """Returns the mantissa and the right shift that divide by an int32 sum of exponentials."""
    bits = bit_length(total)
    reciprocal = narrow_reciprocal_of_double(isa, total << (31 - bits))
    return reciprocal, bits + (SUM_INTEGER_BITS - 1 - output.element.bits)

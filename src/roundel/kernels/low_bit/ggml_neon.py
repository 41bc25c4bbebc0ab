"""Implements the GGML microkernels for NEON, where one load fetches 16 inputs of a row."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

from roundel.ir.encodings import GGML_BLOCK
from roundel.kernels.candidates import with_feature
from roundel.kernels.gemm.microkernels.neon import interleave_rows, smmla, smmla_row
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.low_bit.ggml_microkernels import (
    GGML_MICROKERNELS,
    WHOLE_BLOCK,
    Accumulators,
    GgmlMicrokernel,
)
from roundel.lang import I8, I16, I32, U8, Index, Pointer, Value
from roundel.lang.targets import Isa
from roundel.lang.targets.arm import halves, is_neon, pair_sums, widening_multiply
from roundel.lang.targets.armv7 import is_armv7

_HALF = GGML_BLOCK // 2


class GgmlNeonDotMicrokernel(GgmlMicrokernel):
    """Uses SDOT by lane."""

    def _unpacked(self, codes: Pointer, step: int, size: int, span: range) -> list[list[Value]]:
        """Returns a step's weights in vectors of `size` bytes, for each half of the span."""
        channels = self.width

        def load(byte: Index) -> list[Value]:
            first = codes.to(U8) + byte * channels
            return [(first + n).load(size) for n in range(0, self.run * channels, size)]

        unpacked = (self.codes(load, first + step * self.run) for first in span[::_HALF])
        return [[vector.bitcast(I8) for vector in self._weights(half)] for half in unpacked]

    def block_dot(
        self,
        builder: KernelBuilder,
        codes: Pointer,
        rows: Sequence[Pointer],
        initial: Accumulators,
        span: range = WHOLE_BLOCK,
    ) -> Accumulators:
        accumulators = [list(row) for row in initial]
        inputs = [[(row + first).to(I32).load(4) for first in span[::_HALF]] for row in rows]
        for step in range(_HALF // self.run):
            for half, weights in enumerate(self._unpacked(codes, step, 16, span)):
                for row_accumulators, loaded in zip(accumulators, inputs, strict=True):
                    x = loaded[half].shuffle([step] * 4).bitcast(I8)
                    for n, accumulator in enumerate(row_accumulators):
                        row_accumulators[n] = self.isa.dot(accumulator, weights[n], x)
        return accumulators


class GgmlNeonMullMicrokernel(GgmlNeonDotMicrokernel):
    """Uses SMLAL. No input is -128, so 16 bits hold two products, or 16 with four-bit weights."""

    run = 2

    def _broadcasts(self, row: Pointer, span: range) -> Callable[[int], list[Value]]:
        """Returns a function that broadcasts a step's two inputs, for each half of the span."""
        loaded = [(row + first).to(I16).load(8) for first in span[::_HALF]]
        return lambda step: [half.shuffle([step] * 4).bitcast(I8) for half in loaded]

    def _end_step(self, builder: KernelBuilder, accumulators: Accumulators) -> None:
        """Emits whatever must separate one step from the next."""

    def block_dot(
        self,
        builder: KernelBuilder,
        codes: Pointer,
        rows: Sequence[Pointer],
        initial: Accumulators,
        span: range = WHOLE_BLOCK,
    ) -> Accumulators:
        zeros = builder.constant(I16.of(8), 0)
        accumulators = [[zeros] * len(row) if self.is_narrow else list(row) for row in initial]
        inputs = [self._broadcasts(row, span) for row in rows]
        for step in range(_HALF // self.run):
            weights = list(zip(*self._unpacked(codes, step, 8, span), strict=True))
            for row_accumulators, broadcasts in zip(accumulators, inputs, strict=True):
                broadcast = broadcasts(step)
                for n, accumulator in enumerate(row_accumulators):
                    products = map(widening_multiply, weights[n], broadcast)
                    row_accumulators[n] = (
                        reduce(add, products, accumulator)
                        if self.is_narrow
                        else accumulator + pair_sums(reduce(add, products))
                    )
            self._end_step(builder, accumulators)
        if not self.is_narrow:
            return accumulators
        return [
            [start + pair_sums(accumulator) for start, accumulator in zip(*both, strict=True)]
            for both in zip(initial, accumulators, strict=True)
        ]


class GgmlArmv7Microkernel(GgmlNeonMullMicrokernel):
    """Has only 16 registers, so each step loads whole vectors of weights and its own inputs."""

    def _unpacked(self, codes: Pointer, step: int, size: int, span: range) -> list[list[Value]]:
        whole = super()._unpacked(codes, step, 2 * size, span)
        return [[part for vector in half for part in halves(vector)] for half in whole]

    def _broadcasts(self, row: Pointer, span: range) -> Callable[[int], list[Value]]:
        pairs = [row.to(I16) + first // self.run for first in span[::_HALF]]
        return lambda step: [(half + step).load().splat(4).bitcast(I8) for half in pairs]

    def _end_step(self, builder: KernelBuilder, accumulators: Accumulators) -> None:
        builder.schedule_barrier(*(total for row in accumulators for total in row))


class GgmlNeonI8mmMicrokernel(GgmlNeonDotMicrokernel):
    """Uses SMMLA, whose accumulator is two channels by two rows."""

    run = 8

    def block_dot(
        self,
        builder: KernelBuilder,
        codes: Pointer,
        rows: Sequence[Pointer],
        initial: Accumulators,
        span: range = WHOLE_BLOCK,
    ) -> Accumulators:
        steps = [self._unpacked(codes, step, 16, span) for step in range(_HALF // self.run)]
        results = []
        for first in range(0, len(rows), 2):
            pair, pair_initial = rows[first : first + 2], initial[first : first + 2]
            both_rows = pair_initial[0][0].shuffle([0, 4, 1, 5], pair_initial[-1][0])
            accumulators = [both_rows] * (2 * self.vectors)
            for half, start in enumerate(span[::_HALF]):
                inputs = interleave_rows([row + start for row in pair], _HALF)
                for weights, x in zip(steps, inputs, strict=True):
                    for n, vector in enumerate(weights[half]):
                        accumulators[n] = smmla(accumulators[n], vector, x)
            for row in range(len(pair)):
                results.append(
                    [
                        smmla_row(accumulators[2 * n], accumulators[2 * n + 1], row)
                        for n in range(len(pair_initial[0]))
                    ]
                )
        return results


GGML_MICROKERNELS.register(priority=20, isa=is_neon)(GgmlNeonMullMicrokernel)
GGML_MICROKERNELS.register(priority=22, isa=is_armv7)(GgmlArmv7Microkernel)
GGML_MICROKERNELS.register(priority=25, isa=with_feature("dotprod"))(GgmlNeonDotMicrokernel)


@GGML_MICROKERNELS.register(priority=30, isa=with_feature("i8mm"))
def _by_i8mm(isa: Isa, bits: int, levels: tuple[int, ...] = ()) -> GgmlMicrokernel | None:
    # A plane of one bit has only four bytes, which is less than a run.
    return None if bits % 2 else GgmlNeonI8mmMicrokernel(isa, bits, levels)

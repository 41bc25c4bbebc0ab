"""Multiplies int8 weights by one vector at a time (GEMV), as the step of a recurrent cell does.

The results are words, since a cell adds and activates them at more than eight bits.
`dsp_convolution` derives the pairing by which SMLAD multiplies weights as they are loaded.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from roundel.ir import Array, Dim, DType
from roundel.ir.dims import ceil_div
from roundel.kernels.copy import copy_run
from roundel.kernels.cortex_m.dsp_convolution import HIGH_BYTES, paired_weights, widen_for_pairs
from roundel.kernels.cortex_m.helium_microkernel import VECTOR_BYTES
from roundel.kernels.cortex_m.im2col import in_steps
from roundel.kernels.cortex_m.requantize import as_words
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import Pointer
from roundel.lang.assembly import LR, SP, Address, Assembler, PostIndexed, Q, R, Routine, Shifted
from roundel.lang.targets import Isa
from roundel.lang.targets.dsp import has_helium
from roundel.ops.numerics.fixed_point import Multiplier

#: The channels in a register tile.
TILE = 4
#: The K steps in one iteration of an inner loop.
_UNROLL = 8
#: Paired weights give sums that are shifted left by this much.
PAIRED_SHIFT = 8


class DspVectorCode(NamedTuple):
    """Generates the routines for the DSP extension, whose K step is four inputs."""

    steps: int
    tiles: int
    #: Whether int8 inputs meet weights that are stored as 256p + q. Otherwise inputs are int16.
    paired: bool
    #: The sets of requantization factors after each tile's weights: none, one or one per channel.
    factor_sets: int = 0
    #: Whether results are added to those that the output holds, with saturation to int16.
    accumulates: bool = False

    def widen_routine(self) -> Routine:
        a = Assembler("widen_vector", "Widens bytes for paired weights.", "halfwords", "x")
        a("mov", R[12], HIGH_BYTES)
        for steps in a.pieces(self.steps, _UNROLL, LR):
            for _ in range(steps):
                a("ldr", R[3], PostIndexed(R[1], 4))
                widen_for_pairs(a, R[2], R[3], R[12])
                a("stm", PostIndexed(R[0]), frozenset(R[2:4]))
        return a.finish()

    def routine(self) -> Routine:
        """The stack holds the addresses of the inputs and the output, and the count of tiles."""
        a = Assembler("multiply_vector", "Multiplies a vector.", "halfwords", "weights", "output")
        x, weights, output, count = R[:4]
        sums, spare = R[4:8], (R[8], *R[10:13])
        a.constant(count, self.tiles)
        a("push", frozenset((x, output, count)))
        top = a.label()
        a.load_words(sums, weights)
        self.accumulate(a)
        self._rescale(a)
        a("ldm", SP, frozenset((x, output, count)))
        if self.accumulates:
            a.load_words(spare, output, writeback=False)
            for total, earlier in zip(sums, spare, strict=True):
                a("add", total, total, earlier)
                a("ssat", total, 16, total)
        a("stm", PostIndexed(output), frozenset(sums))
        a("subs", count, count, 1)
        a("strd", output, count, Address(SP, 4))
        a("bne", top)
        a("add", SP, SP, 12)
        return a.finish()

    def accumulate(self, a: Assembler) -> None:
        """Adds a tile's products to r4 to r7, for the inputs at r0 and the weights at r1."""
        for steps in a.pieces(self.steps, _UNROLL, LR):
            for _ in range(steps):
                self._step(a)

    def _step(self, a: Assembler) -> None:
        (x, weights, first, second), sums, words = R[:4], R[4:8], (R[8], *R[10:13])
        a.load_words((first, second), x)
        # Unpaired weights are widened into the last register, so fewer are loaded at a time.
        together = TILE if self.paired else 2
        for number, total in enumerate(sums):
            if number % together == 0:
                a.load_words(words[:together], weights)
            word = words[number % together]
            if not self.paired:
                a("sxtb16", words[-1], word)
            a("smlad", total, first, word if self.paired else words[-1], total)
            a("sxtb16", word, word if self.paired else Shifted(word, "ror", 8))
            a("smlad", total, second, word, total)

    def _rescale(self, a: Assembler) -> None:
        """Undoes the pairing's shift, and requantizes by any factors from `_factor_words`."""
        sign, (first_shift, mantissa, last_shift) = R[8], R[10:13]
        for number, total in enumerate(R[4:8]):
            if not self.factor_sets:
                if self.paired:
                    a("asr", total, total, PAIRED_SHIFT)
                continue
            if number < self.factor_sets:
                a.load_words((first_shift, mantissa, last_shift), R[1])
            a("and", sign, total, last_shift)
            a("asr" if self.paired else "lsl", total, total, first_shift)
            a("smmulr", total, total, mantissa)
            # The last bit that is shifted out rounds. With no shift, the carry stays clear.
            a("adds", total, total, Shifted(sign, "asr", 31))
            a("asrs", total, total, last_shift)
            a("adc", total, total, 0)
            a("ssat", total, 16, total)


def _factor_words(multiplier: Multiplier, *, paired: bool) -> Array:
    """Returns, for each channel, the shift that doubles its sum, the mantissa and the last shift.

    A shift reads only its register's low byte, so the sign bit of the last can say whether it
    rounds. If it does, a negative sum loses one first, since ties go away from zero.
    """
    left, right = multiplier.left_shift + 1, multiplier.right_shift
    first = PAIRED_SHIFT - left if paired else left
    return np.column_stack([first, multiplier.mantissa, np.where(right, right - 2**31, 0)])


class _HeliumVectorCode(NamedTuple):
    """Generates the routine for Helium, whose K step is a vector of int8 or int16 inputs."""

    steps: int
    tiles: int
    bits: int

    def routine(self) -> Routine:
        a = Assembler("multiply_vector", "Multiplies a vector.", "x", "weights", "output")
        # Only even registers can be accumulators, and a widening load needs a low register.
        sums, x, weights, output, count = R[0:8:2], R[3], R[1], R[5], R[7]
        a("mov", x, R[0])
        a("mov", output, R[2])

        def step(inputs: int, *, loads: bool) -> None:
            if loads:
                a("vldrb.8", Q[inputs], PostIndexed(x, VECTOR_BYTES))
            for total in sums:
                load = "vldrb.8" if self.bits == 8 else "vldrb.s16"
                a(load, Q[0], PostIndexed(weights, VECTOR_BYTES * 8 // self.bits))
                a(f"vmladava.s{self.bits}", total, Q[inputs], Q[0])

        if self.steps < len(Q):
            for vector in Q[1 : 1 + self.steps]:
                a("vldrb.8", vector, PostIndexed(x, VECTOR_BYTES))
            with a.low_overhead_loop(self.tiles):
                a.load_words(sums, weights)
                for number in range(self.steps):
                    step(1 + number, loads=False)
                a("stm", PostIndexed(output), frozenset(sums))
            return a.finish()
        iterations, rest = divmod(self.steps, _UNROLL // 2)
        with a.repeat(count, self.tiles):
            a.load_words(sums, weights)
            with a.low_overhead_loop(iterations):
                for _ in range(_UNROLL // 2):
                    step(1, loads=True)
            for _ in range(rest):
                step(1, loads=True)
            a.offset(x, x, -self.steps * VECTOR_BYTES)
            a("stm", PostIndexed(output), frozenset(sums))
        return a.finish()


def sums_scratch(rows: int, channels: int) -> View:
    """Returns an output for `MatrixVector`, whose rows have room for a whole number of tiles."""
    whole = View.scratch(DType.INT32, (rows, ceil_div(channels, TILE) * TILE))
    return whole.sliced(1, 0, channels)


def in_tile_order(weights: Array) -> Array:
    """Turns [channel, K step, depth] into [tile, K step, channel, depth]."""
    return weights.reshape(-1, TILE, *weights.shape[1:]).transpose(0, 2, 1, 3)


def by_tiles(tiles: int, *arrays: Array) -> View:
    """Interleaves the arrays by tile: the first tile's share of each, then the next tile's."""
    parts = zip(*(array.reshape(tiles, array.size // tiles) for array in arrays), strict=True)
    return View.constant(as_words(*(part for tile in parts for part in tile)))


@dataclass(frozen=True)
class MatrixVector(Kernel):
    """Computes output = x @ filters.T + biases for each row of int8 or int16 inputs."""

    x: View
    #: For each tile: its biases, its weights as [K step, filter, depth], and any factors.
    weights: View
    output: View
    code: DspVectorCode | _HeliumVectorCode
    #: A copy of one row, if that must be padded to whole steps or widened to int16.
    staging: View | None
    #: The row as paired weights need it.
    halfwords: View | None = None

    @classmethod
    def of(
        cls,
        isa: Isa,
        x: View,
        filters: Array,
        biases: Array,
        output: View,
        multiplier: Multiplier | None = None,
        *,
        accumulates: bool = False,
    ) -> "MatrixVector | None":
        """Returns None if a sum could overflow.

        Without Helium, a `multiplier` requantizes the sums and saturates them to int16. The kernel
        then may add them to the output.
        """
        channels = len(filters)
        largest = -x.dtype.limits[0] * np.abs(filters, dtype=np.int64).sum(axis=1) + np.abs(biases)
        left = int(multiplier.left_shift.max()) + 1 if multiplier else 0
        if int(largest.max()) << left >= 2**31:
            return None
        tiles, step = ceil_div(channels, TILE), VECTOR_BYTES // x.element.bytes
        spare = 0, -channels % TILE
        weights = in_steps(np.pad(filters, [spare, (0, 0)]), step if has_helium(isa) else 4)
        biases = np.pad(biases, spare)
        factors: Array = np.zeros((tiles, 0), np.int32)
        steps, padded = weights.shape[1], weights[0].size
        code: DspVectorCode | _HeliumVectorCode = _HeliumVectorCode(steps, tiles, x.element.bits)
        dtype, halfwords = x.dtype, None
        if not has_helium(isa):
            can_pair = x.dtype is DType.INT8 and left <= PAIRED_SHIFT
            pairs = paired_weights(weights, biases, int(largest.max())) if can_pair else None
            code = DspVectorCode(steps, tiles, pairs is not None)
            if pairs:
                weights, biases = pairs
                halfwords = View.scratch(DType.INT32, (steps, 2))
            else:
                # SXTB16 takes the even bytes, and then the odd ones.
                weights, dtype = weights[..., [0, 2, 1, 3]], DType.INT16
            if multiplier:
                words = _factor_words(multiplier, paired=code.paired)
                factors = np.pad(words, [spare, (0, 0)], "edge").reshape(tiles, TILE, -1)
                factors = factors[:, :1] if (factors == factors[:, :1]).all() else factors
                code = code._replace(factor_sets=factors.shape[1], accumulates=accumulates)
        packed = by_tiles(tiles, biases, in_tile_order(weights), factors)
        is_usable = dtype is x.dtype and padded == x.shape[1]
        staging = None if is_usable else View.scratch(dtype, (padded,))
        return cls(x, packed, output, code, staging, halfwords)

    @property
    def rows(self) -> Dim:
        return self.x.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        with builder.nest(self.x.shape[:1], ranged=True) as row:
            x = builder.pointer(self.x, row)
            if self.staging:
                # What follows the row is multiplied by zero weights.
                copy_run(builder, builder.pointer(self.staging), x, require_static(self.x.shape[1]))
                x = builder.pointer(self.staging)
            if self.halfwords:
                assert isinstance(self.code, DspVectorCode)
                builder.run(self.code.widen_routine(), builder.pointer(self.halfwords), x)
                x = builder.pointer(self.halfwords)
            self.multiply(builder, x, builder.pointer(self.output, row))

    def multiply(self, builder: KernelBuilder, x: Pointer, output: Pointer) -> None:
        builder.run(self.code.routine(), x, builder.pointer(self.weights), output)

"""Runs an unrolled int8 step on Cortex-M4: a GEMV by shared weights, and its own requantization.

What the steps have in common is packed with the weights. Each has only a few numbers of its own,
and a byte for each channel, from which `recurrent.shared_scales` rebuilds the multipliers.
"""

from dataclasses import dataclass

import numpy as np

from roundel.ir import DType
from roundel.kernels.cortex_m.dsp_convolution import paired_weights
from roundel.kernels.cortex_m.im2col import in_steps
from roundel.kernels.cortex_m.matrix_vector import (
    PAIRED_SHIFT,
    TILE,
    DspVectorCode,
    MatrixVector,
    by_tiles,
    in_tile_order,
)
from roundel.kernels.cortex_m.requantize import as_words
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.recurrent.shared_scales import SHIFT_BITS, SMALL, FactoredMultipliers
from roundel.kernels.view import View
from roundel.lang import I8, Pointer
from roundel.lang.assembly import LR, SP, Address, Assembler, PostIndexed, R, Routine, Shifted

#: The greatest magnitude of an int8 less its zero point.
_MAX_INPUT = 255


@dataclass(frozen=True)
class SharedMatrixVector(MatrixVector):
    #: The ratio, the addend, the negated zero point, and each tile's codes and any biases.
    own: View | None = None
    bias_bytes: int = 0

    @classmethod
    def of_step(
        cls, x: View, operands: GemmOperands, factors: FactoredMultipliers, output: View
    ) -> "SharedMatrixVector | None":
        """Returns None for a layer whose sums are too large, or that ends in part of a tile."""
        weights = in_steps(operands.filters, 4)
        channels, steps, _ = weights.shape
        if channels % TILE or operands.bounds != I8.limits:
            return None
        # The bound holds for any zero point, so that all steps pack the weights alike.
        bound = _MAX_INPUT * int(np.abs(weights, dtype=np.int64).sum(axis=(1, 2)).max())
        pairs = paired_weights(weights, np.zeros(channels, np.int64), bound)
        if pairs is None or np.abs(operands.accumulator_limits()).max() >= SMALL:
            return None
        tiles, (halfwords, starts) = channels // TILE, pairs
        weight_sums = operands.weight_sums.astype(np.int64) << PAIRED_SHIFT
        shared = by_tiles(tiles, starts, weight_sums, in_tile_order(halfwords), factors.of_weights)
        biases = operands.bias.value if operands.bias else None
        if biases is None or not biases.any():
            biases = np.zeros(0, np.int32)
        elif np.abs(biases).max() < 2**15:
            biases = biases.astype(np.int16)
        head = [factors.of_ratio, 2 * operands.output_zero_point + 1, -operands.input_zero_point]
        per_tile = by_tiles(tiles, factors.codes, biases).value
        assert per_tile is not None
        return cls(
            x,
            shared,
            output,
            DspVectorCode(steps, tiles, paired=True),
            None if weights[0].size == x.shape[1] else View.scratch(x.dtype, (weights[0].size,)),
            View.scratch(DType.INT32, (steps, 2)),
            View.constant(as_words(np.array(head), per_tile)),
            biases.itemsize if biases.size else 0,
        )

    def multiply(self, builder: KernelBuilder, x: Pointer, output: Pointer) -> None:
        assert self.own is not None
        weights, own = builder.pointer(self.weights), builder.pointer(self.own)
        builder.run(self._routine(), x, weights, output, own)

    def _routine(self) -> Routine:
        """Generates the routine. Values that find no register during the products are stacked."""
        assert isinstance(self.code, DspVectorCode)
        purpose = "Multiplies a vector, and rebuilds the multipliers."
        a = Assembler("multiply_shared", purpose, "halfwords", "weights", "output", "own")
        x, weights, output, own = R[:4]
        sums, words = R[4:8], (R[8], *R[10:13])
        ratio, addend, negated_zero_point, end = words
        a.load_words((ratio, addend, negated_zero_point), own)
        a.offset(end, output, self.code.tiles * TILE)
        a("push", frozenset((x, output, own, *words)))
        top = a.label()
        a.load_words((*sums, *words), weights)
        a("ldr", LR, Address(SP, 20))
        for total, weight_sum in zip(sums, words, strict=True):
            a("mla", total, weight_sum, LR, total)
        self.code.accumulate(a)
        a("ldm", SP, frozenset((x, output, own, ratio, addend)))
        # The inputs' and the output's registers serve as temporaries until the stores.
        two, code, shift, mantissas = LR, x, output, words[2:]
        a("mov", two, 2)
        for number, total in enumerate(sums):
            if number % 2 == 0:
                a.load_words(mantissas, weights)
            mantissa = mantissas[number % 2]
            a("asr", total, total, PAIRED_SHIFT - 1)
            if self.bias_bytes:
                load = "ldrsh" if self.bias_bytes == 2 else "ldr"
                a(load, code, Address(own, TILE + number * self.bias_bytes))
                a("add", total, total, Shifted(code, "lsl", 1))
            a("ldrsb", code, Address(own, number))
            a("smmulr", mantissa, mantissa, ratio)
            a("sub", shift, two, Shifted(mantissa, "asr", 29))
            a("lsl", mantissa, mantissa, shift)
            a("add", mantissa, mantissa, Shifted(code, "asr", SHIFT_BITS))
            a("smmulr", mantissa, total, mantissa)
            a("add", total, mantissa, Shifted(total, "asr", 31))
            a("and", shift, code, 2**SHIFT_BITS - 1)
            a("asr", total, total, shift)
            a("add", total, total, addend)
            a("ssat", total, 8, Shifted(total, "asr", 1))
        a("ldrd", x, output, Address(SP))
        a("ldr", end, Address(SP, 24))
        for number in range(1, TILE):
            a("strb", sums[number], Address(output, number))
        a("strb", sums[0], PostIndexed(output, TILE))
        a("add", own, own, TILE * (1 + self.bias_bytes))
        a("strd", output, own, Address(SP, 4))
        a("cmp", output, end)
        a("bne", top)
        a("add", SP, SP, 28)
        return a.finish()

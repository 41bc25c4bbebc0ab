"""Implements the two-pass GEMM's microkernel for Cortex-M4, on SMLAD and int16 inputs.

A word of int8 weights holds two positions of two filters, so that each SXTB16 yields one filter's
operand, and a 3×2 tile just fits the registers. A word of 4-bit weights holds four positions. They
are stored unsigned, so that one AND yields an operand, and the epilogue takes the offset off again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from roundel.ir import Array, DType
from roundel.ir.dims import shape_hint
from roundel.ir.encodings import pack_nibbles
from roundel.kernels.cortex_m.tile_gemm.microkernel import Packing, TileMicrokernel
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View
from roundel.lang.assembly import (
    ALLOCATABLE,
    LR,
    SP,
    Address,
    Assembler,
    PostIndexed,
    R,
    Register,
    Routine,
    Shifted,
)

_INPUTS, _WEIGHTS = R[:2]
_FREE = ALLOCATABLE[2:]
#: The K steps in one iteration of the inner loop. Its code then fits small cores' flash caches.
_UNROLL = 4
_MAX_UNROLLED = 10
_LOW_NIBBLES = 0x000F000F
_BOTH_ONE = 0x00010001


@dataclass(frozen=True)
class DspMicrokernel(TileMicrokernel):
    """A K step is two halves, and each half is one word of every pixel's inputs."""

    @property
    def step(self) -> int:
        return 4

    @property
    def filters(self) -> int:
        return 4 if self.pixels == 1 else 2

    @property
    def is_staged(self) -> bool:
        return self.pixels > 1 or self.input_bytes == 1 or self.sums_inputs

    @property
    def input_step(self) -> int:
        return 2 * self.step * self.pixels

    @property
    def pixel_step(self) -> int:
        return 4

    @property
    def weight_offset(self) -> int:
        return 8 if self.is_int4 else 0

    @property
    def _scales_odd_filters(self) -> bool:
        """Whether the odd filters' 4-bit weights stay in the high nibble, 16 times too large.

        Three pixels leave no register for a mask, and AND cannot shift if the mask is immediate.
        """
        return self.is_int4 and self.pixels == 3

    @property
    def _positions(self) -> Array:
        """Which of a step's inputs is in each [half, lane]. SXTB16 takes every other byte."""
        in_order = np.arange(4).reshape(2, 2)
        return in_order.T if self.input_bytes == 1 else in_order

    def magnitudes(self, weights: Array) -> Array:
        stored = abs(weights + self.weight_offset)
        if self._scales_odd_filters:
            stored[1::2] *= 16
        return np.asarray(np.maximum(stored, abs(weights)))

    def sums_scratch(self) -> View:
        return View.scratch(DType.INT32, (self.block, self.pixels)).adjoint()

    def pack(self, weights: Array) -> Array:
        padded = np.pad(weights, [(0, -len(weights) % self.filters), (0, 0), (0, 0)])
        # The axes are the tile, the word, the filter in it, the K step, the half and the lane.
        split = padded[..., self._positions].reshape(
            -1, self.filters // 2, 2, weights.shape[1], 2, 2
        )
        if not self.is_int4:
            return split.transpose(0, 3, 4, 1, 5, 2).reshape(-1)
        unsigned = (split + self.weight_offset).transpose(2, 0, 3, 1, 5, 4)
        return pack_nibbles(*unsigned).reshape(-1)

    def emit_pack(self, builder: KernelBuilder, weights: View, packing: Packing) -> None:
        first, packed = packing.source, packing.packed
        self.fill_last_steps(builder, packed, packing.weight_zero_point)
        filter_stride, depth_stride = shape_hint(weights.strides)
        places = np.arange(self.filters * self.step).reshape(self.filters, 1, self.step)
        in_packed_order = [divmod(int(place), self.step) for place in self.pack(places)]
        for channel, filters in builder.sweep(0, self.channels, self.filters):
            for position, length in builder.sweep(0, self.depth, self.step):
                source = first + channel * filter_stride + position * depth_stride
                into = packed + channel * (self.steps * self.step) + position * self.filters
                for place, (number, k) in enumerate(in_packed_order):
                    # Two filters' weights are adjacent once packed, and may be so in the source.
                    is_pair = filter_stride == 1 and (number | 1) < filters
                    if number < filters and k < length and not (is_pair and number % 2):
                        origin = source + (number * filter_stride + k * depth_stride)
                        (into + place).store(origin.load(2 if is_pair else 1))

    def stage_routine(self, pixels: int) -> Routine:
        purpose = "Interleaves the patches as int16."
        a = Assembler("interleave", purpose, "halfwords", "patches", "input_sums", "offset")
        halfwords, patches, input_sums, offset, *halves, total, ones = R[:8]
        if self.has_input_zero_point:
            a("pkhbt", offset, offset, Shifted(offset, "lsl", 16))
        if self.sums_inputs:
            a("mov", ones, _BOTH_ONE)
        with a.repeat(R[12], pixels):
            if self.sums_inputs:
                a("mov", total, 0)
            for steps in a.pieces(self.steps, 2 * _UNROLL, LR):
                for _ in range(steps):
                    self._load_widened(a, halves, patches, offset)
                    for half in halves:
                        a("str", half, PostIndexed(halfwords, 4 * self.pixels))
                    if self.sums_inputs:
                        for half in halves:
                            a("smlad", total, half, ones, total)
            if self.sums_inputs:
                a("str", total, PostIndexed(input_sums, 4))
            a.offset(halfwords, halfwords, self.pixel_step - self.steps * self.input_step)
        return a.finish()

    def _load_widened(
        self, a: Assembler, halves: Sequence[Register], source: Register, offset: Register
    ) -> None:
        if self.input_bytes == 2:
            # A tensor of int16 may start in the middle of a word, which only LDR allows.
            for half in halves:
                a("ldr", half, PostIndexed(source, 4))
            return
        even, odd = halves
        a("ldr", odd, PostIndexed(source, 4))
        mnemonic, *addend = ("sxtab16", offset) if self.has_input_zero_point else ("sxtb16",)
        a(mnemonic, even, *addend, odd)
        a(mnemonic, odd, *addend, Shifted(odd, "ror", 8))

    def multiply_routine(self, steps: int) -> Routine:
        """The stack holds the inputs' start, the sums' address, the count and the inputs' end."""
        purpose = f"Sums for {self.pixels} pixels, {self.filters} filters to a tile."
        a = Assembler("multiply", purpose, "inputs", "weights", "sums", "tiles")
        accumulators = _FREE[: self.pixels * self.filters]
        operands = _FREE[len(accumulators) :]
        iterations = (steps - 1) // _UNROLL if steps > _MAX_UNROLLED else 0
        a.offset(R[12], _INPUTS, steps * self.input_step)
        a("push", frozenset((_INPUTS, R[2], R[3], R[12])))
        if self.is_int4 and not self._scales_odd_filters:
            a("mov", LR, _LOW_NIBBLES)
        next_tile = a.label()
        for step in range(steps - iterations * _UNROLL):
            self._step(a, accumulators, operands, is_first=step == 0)
        sums, count = operands[:2]
        if iterations:
            top = a.label()
            for _ in range(_UNROLL):
                self._step(a, accumulators, operands, is_first=False)
            a("ldr", count, Address(SP, 12))
            a("cmp", _INPUTS, count)
            a("bne", top)
        if self._scales_odd_filters:
            for accumulator in accumulators[self.pixels :]:
                a("asr", accumulator, accumulator, 4)
        a("ldm", SP, frozenset((_INPUTS, sums, count)))
        a("stm", PostIndexed(sums), frozenset(accumulators))
        a("subs", count, count, 1)
        a("strd", sums, count, Address(SP, 4))
        a("bne", next_tile)
        a("add", SP, SP, 16)
        return a.finish()

    def _step(
        self,
        a: Assembler,
        accumulators: Sequence[Register],
        operands: Sequence[Register],
        *,
        is_first: bool,
    ) -> None:
        # A lone pixel has the registers to load a whole step at once.
        is_alone = self.pixels == 1
        held = 2 if is_alone else self.pixels
        word_count = (2 if self.is_int4 else 4) if is_alone else 1
        inputs, words = operands[:held], operands[held:][:word_count]
        weights = operands[held + word_count]
        for half in (0, 1):
            if half == 0 or not (is_alone or self.is_int4):
                a.load_words(words, _WEIGHTS)
            elif self._scales_odd_filters:
                a("lsr", words[0], words[0], 8)
            if half == 0 and not self.is_staged:
                self._load_widened(a, inputs, _INPUTS, LR)
            elif half == 0 or not is_alone:
                a.load_words(inputs, _INPUTS)
            first_word = 2 * half if word_count == 4 else 0
            for number in range(self.filters):
                self._unpack(a, weights, words[first_word + number // 2], half, number % 2)
                own = accumulators[number * self.pixels :]
                for accumulator, x in zip(
                    own, [inputs[half]] if is_alone else inputs, strict=False
                ):
                    if is_first and half == 0:
                        a("smuad", accumulator, x, weights)
                    else:
                        a("smlad", accumulator, x, weights, accumulator)

    def _unpack(self, a: Assembler, weights: Register, word: Register, half: int, odd: int) -> None:
        """Extracts the pair of weights that one of a word's two filters has for a half step."""
        if not self.is_int4:
            a("sxtb16", weights, Shifted(word, "ror", 8) if odd else word)
        elif self._scales_odd_filters:
            a("and", weights, word, _LOW_NIBBLES << 4 * odd)
        else:
            bits = 8 * half + 4 * odd
            a("and", weights, LR, Shifted(word, "lsr", bits) if bits else word)

"""Implements a general int8 GEMM microkernel for Cortex-M4 on SMLAD, which multiplies int16 pairs.

It takes the layers that the faster `dsp_packed_convolution` cannot.

Weights stay bytes in flash, and widening them would take two instructions for each word. One is
enough. Weights p and q are stored as the halfword W = 256p + q, and their inputs x and y are
widened once into a = x - 128 and b = 256y + 127 - x. Then Wa + qb = 256(px + qy) - 32768p - q, so W
is used as it is loaded, and the constant is folded into the bias. W must fit a halfword, and 256
times the accumulator a word. Where they do not, both bytes are widened.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from roundel.ir import Array, DType
from roundel.kernels.cortex_m.im2col import (
    Im2colConvolution,
    in_steps,
    patch_scratch,
    pixels_in_tile,
)
from roundel.kernels.cortex_m.requantize import (
    SMALL_SUM,
    AnyRequantEmitter,
    ChannelParams,
    as_words,
)
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View
from roundel.lang import Pointer
from roundel.lang.assembly import (
    ALLOCATABLE,
    CORE_REACH,
    LR,
    SP,
    Address,
    Assembler,
    Cursor,
    PostIndexed,
    R,
    Register,
    Routine,
    Shifted,
)

#: The inputs in a word.
_STEP = 4
#: For each number of pixels, as many filters as the registers hold.
_FILTERS = {1: 4, 2: 3, 3: 2}
#: The K steps in one iteration of the inner loop. Its code then fits small cores' flash caches.
_UNROLL = 8
#: The mask that `widen_for_pairs` needs.
HIGH_BYTES = 0xFF00FF00
_INPUTS, _WEIGHTS = R[:2]
_FREE = ALLOCATABLE[2:]


def paired_weights(weights: Array, biases: Array, bound: int) -> tuple[Array, Array] | None:
    """Returns the halfwords W of [channel, K step, 4] and their biases, unless either overflows.

    `bound` is the greatest magnitude of an accumulator.
    """
    p, q = (weights[..., half::2].astype(np.int64) for half in (0, 1))
    if bound >= SMALL_SUM or (256 * p + q < -(2**15)).any():
        return None
    return (256 * p + q).astype(np.int16), 256 * biases + (2**15 * p + q).sum(axis=(1, 2))


def widen_for_pairs(a: Assembler, first: Register, second: Register, mask: Register) -> None:
    """Turns the four inputs in `second` into the halfwords a, in `first`, and b, in `second`."""
    a("eor", second, second, 0x007F007F)
    a("orn", first, mask, second)


class _Tile(NamedTuple):
    """Generates the assembly for a register tile of `pixels` pixels by a few filters."""

    pixels: int
    channels: int
    steps: int
    #: Whether weights are stored as 256p + q.
    paired: bool
    is_per_tensor: bool
    requant: AnyRequantEmitter

    @property
    def filters(self) -> int:
        return _FILTERS[self.pixels]

    def widen_routine(self) -> Routine:
        a = Assembler(
            "widen_patches", "Widens patches, and interleaves them.", "halfwords", "patches"
        )
        sources, mask = R[1 : 1 + self.pixels], R[11]
        firsts, seconds = R[4 : 4 + self.pixels], ALLOCATABLE[7 : 7 + self.pixels]
        for pixel, source in enumerate(sources):
            a.offset(source, R[1], pixel * self.steps * _STEP)
        a("mov", mask, HIGH_BYTES)
        for steps in a.pieces(self.steps, 4, LR):
            for _ in range(steps):
                for source, second in zip(sources, seconds, strict=True):
                    a("ldr", second, PostIndexed(source, _STEP))
                for first, second in zip(firsts, seconds, strict=True):
                    if self.paired:
                        widen_for_pairs(a, first, second, mask)
                    else:
                        a("sxtb16", first, second)
                        a("sxtb16", second, Shifted(second, "ror", 8))
                a("stm", PostIndexed(R[0]), frozenset((*firsts, *seconds)))
        return a.finish()

    @property
    def _iterations(self) -> int:
        """The trip count of the inner loop, which takes a tile's last K steps."""
        return (self.steps - 1) // _UNROLL if self.steps > 2 * _UNROLL else 0

    @property
    def _output_slot(self) -> int:
        """The stack offset of the output's address."""
        return 16 if self.is_per_tensor else 4

    def _has_counter(self, filters: int) -> bool:
        """Checks that accumulators, weights and inputs leave lr free to count the inner loop."""
        return self.pixels * filters + filters + 2 * self.pixels < len(_FREE)

    def multiply_routine(self) -> Routine:
        """Multiplies the widened patches by every filter, a tile of filters at a time.

        The stack holds the inputs' address, any shared factors, the output's address, the count of
        tiles and, if the inner loop has no counter, the address where the inputs end.
        """
        purpose = f"All {self.channels} channels of {self.pixels} pixels."
        a = Assembler("multiply", purpose, "halfwords", "weights", "output")
        filters = self.filters
        tiles, rest = divmod(self.channels, filters)
        *factors, output, count, end = _FREE[: 6 if self.is_per_tensor else 3]
        stacked = {_INPUTS, *factors, output, count}
        a.offset(output, R[2], 0)
        if factors:
            a.load_words(factors, _WEIGHTS)
        a.constant(count, tiles)
        if self._iterations and not self._has_counter(filters):
            a.offset(end, _INPUTS, self.steps * self.pixels * 2 * _STEP)
            stacked.add(end)
        a("push", frozenset(stacked))
        if tiles:
            top = a.label()
            output, count = self._tile(a, filters)
            a("subs", count, count, 1)
            a("strd", output, count, Address(SP, self._output_slot))
            a("bne", top)
        if rest:
            self._tile(a, rest)
        a("add", SP, SP, 4 * len(stacked))
        return a.finish()

    def _tile(self, a: Assembler, filters: int) -> tuple[Register, Register]:
        """Returns the registers that hold the next output's address and the count."""
        # The first pixel's sums come last, since the others' first step reads the biases there.
        accumulators = [
            _FREE[pixel * filters :][:filters] for pixel in reversed(range(self.pixels))
        ]
        operands = _FREE[self.pixels * filters :]
        self._accumulate(a, accumulators, operands)

        *factors, spare = operands[:4]
        if self.is_per_tensor:
            a("ldm", SP, frozenset((_INPUTS, *factors)))
        for column in zip(*accumulators, strict=True):
            if not self.is_per_tensor:
                a.load_words(factors, _WEIGHTS)
            for accumulator in column:
                # Requantization takes twice the sum.
                if self.paired:
                    a("asr", accumulator, accumulator, 7)
                else:
                    a("lsl", accumulator, accumulator, 1)
                self.requant.on_scalar(a, accumulator, factors, spare)
        output, count = operands[:2]
        if self.is_per_tensor:
            a("ldrd", output, count, Address(SP, self._output_slot))
        else:
            a("ldm", SP, frozenset((_INPUTS, output, count)))
        results = Cursor(a, output, CORE_REACH)
        for pixel, pixel_accumulators in enumerate(reversed(accumulators)):
            for channel, accumulator in enumerate(pixel_accumulators):
                if pixel or channel:
                    a("strb", accumulator, results.near(pixel * self.channels + channel))
        # The first result goes last, so that its store can move on to the next tile.
        results.go(0)
        a("strb", accumulators[-1][0], results.then(filters))
        return output, count

    def _accumulate(
        self, a: Assembler, accumulators: Sequence[Sequence[Register]], operands: Sequence[Register]
    ) -> None:
        a.load_words(accumulators[-1], _WEIGHTS)
        for step in range(self.steps - self._iterations * _UNROLL):
            self._step(a, accumulators, operands, is_first=step == 0)
        if not self._iterations:
            return
        has_counter = self._has_counter(len(accumulators[0]))
        if has_counter:
            a.constant(LR, self._iterations)
        top = a.label()
        for _ in range(_UNROLL):
            self._step(a, accumulators, operands, is_first=False)
        if has_counter:
            a("subs", LR, LR, 1)
        else:
            a("ldr", LR, Address(SP, self._output_slot + 8))
            a("cmp", _INPUTS, LR)
        a("bne", top)

    def _step(
        self,
        a: Assembler,
        accumulators: Sequence[Sequence[Register]],
        operands: Sequence[Register],
        *,
        is_first: bool,
    ) -> None:
        weights, inputs = operands[: len(accumulators[0])], operands[len(accumulators[0]) :]
        at_once = len(inputs) >= 2 * self.pixels
        second_start = self.pixels if at_once else 0
        halves = inputs[: self.pixels], inputs[second_start:][: self.pixels]
        for is_second, half in zip((False, True), halves, strict=True):
            if not (is_second and at_once):
                a.load_words(inputs[: second_start + self.pixels], _INPUTS)
            if not self.paired:
                # Widening destroys the word, so it is loaded for each half.
                a.load_words(weights, _WEIGHTS, writeback=is_second)
                for weight in weights:
                    a("sxtb16", weight, Shifted(weight, "ror", 8) if is_second else weight)
            elif not is_second:
                a.load_words(weights, _WEIGHTS)
            else:
                for weight in weights:
                    a("sxtb16", weight, weight)
            for pixel_accumulators, x in zip(accumulators, reversed(half), strict=True):
                before = accumulators[-1] if is_first and not is_second else pixel_accumulators
                for accumulator, weight, addend in zip(
                    pixel_accumulators, weights, before, strict=True
                ):
                    a("smlad", accumulator, x, weight, addend)


@dataclass(frozen=True)
class DspConvolution(Im2colConvolution):
    tile: _Tile
    #: Any shared factors, then for each group of filters its biases, weights and own factors.
    weights: View
    halfwords: View

    @classmethod
    def of(cls, window: Window, layer: ChannelParams, output: View, fill: View) -> "DspConvolution":
        unpaired = in_steps(layer.filters, _STEP), layer.biases
        pairs = paired_weights(*unpaired, layer.accumulator_bound)
        (weights, biases), paired = pairs or unpaired, pairs is not None
        channels, steps, _ = weights.shape
        pixels, shared = pixels_in_tile(window), layer.is_per_tensor
        parts = [layer.factors[0]] if shared else []
        tile = _Tile(pixels, channels, steps, paired, shared, layer.requant)
        for first in range(0, channels, tile.filters):
            group = slice(first, first + tile.filters)
            parts += [biases[group], weights[group].transpose(1, 0, 2)]
            if not shared:
                parts.append(layer.factors[group])
        return cls(
            window,
            Epilogue(output),
            patch_scratch(window, steps * _STEP),
            fill,
            tile,
            View.constant(as_words(*parts)),
            View.scratch(DType.INT32, (steps, 2, pixels)),
        )

    def multiply(self, builder: KernelBuilder, patches: Pointer, output: Pointer) -> None:
        halfwords = builder.pointer(self.halfwords)
        builder.run(self.tile.widen_routine(), halfwords, patches)
        builder.run(self.tile.multiply_routine(), halfwords, builder.pointer(self.weights), output)

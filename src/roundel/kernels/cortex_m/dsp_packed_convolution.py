"""Implements the fastest int8 GEMM microkernel for Cortex-M4, which widens neither operand.

SMLAD multiplies two pairs of int16. Here each halfword holds two bytes: W = 256p + (q + 128) for
the weights p and q, and X = 256y + (x + 128) for their inputs x and y. Inverting the high byte of W
and the low byte of X, in place, gives W' and X' for which

    WX + W'X' = 512(px + qy) + 256x + (256p + 255q + 128).

So a word of four values takes one load and one EOR, and needs only one register. The bias takes up
the last term. The sum of the inputs x is found once for each pixel, and is subtracted by the same
instruction that scales the accumulator down. 512 times the sum must fit a word. A layer whose sums
may be larger gets `dsp_convolution`, and so does a very small one.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from math import isqrt
from typing import NamedTuple

import numpy as np

from roundel.ir import Array, DType
from roundel.ir.dims import ceil_div, size_hint
from roundel.kernels.cortex_m.im2col import (
    Im2colConvolution,
    in_steps,
    patch_scratch,
    pixels_in_tile,
)
from roundel.kernels.cortex_m.load_scheduler import LoadScheduler, scheduled
from roundel.kernels.cortex_m.requantize import ChannelParams, RequantEmitter, as_words
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import Pointer
from roundel.lang.assembly import (
    ALLOCATABLE,
    CORE_REACH,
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

#: The inputs in a word, which is one K step.
_STEP = 4
#: For each number of pixels, as many filters as the registers hold.
_FILTERS = {1: 5, 2: 3, 3: 2}
_MAX_SUM = 2**22
_LOW_BYTES, _HIGH_BYTES, _LOW_SIGNS = 0x00FF00FF, 0xFF00FF00, 0x00800080
#: The most K steps in the code of a tile, which is then about the size of a small flash cache.
_MAX_UNROLL = 16
#: The greatest offset of a 16-bit load instruction.
_SHORT_REACH = 124
_WORDS_PER_COPY = 8
#: The overhead of calling a tile's routine.
_CALL_CYCLES = 38
_INPUTS, _WEIGHTS = R[:2]
_FREE = ALLOCATABLE[2:]


def suits_packed_convolution(window: Window, layer: ChannelParams) -> bool:
    """Checks that the sums fit, and that the layer is large enough to repay the routines' calls."""
    channels, steps = len(layer.filters), ceil_div(layer.filters[0].size, _STEP)
    # An accumulator also holds half of each input x, and a step has two of them.
    if layer.accumulator_bound + 128 * steps >= _MAX_SUM:
        return False
    pixels = pixels_in_tile(window)
    tiles, rest = divmod(channels, _FILTERS[pixels])
    calls = bool(tiles) + bool(rest)
    # An output saves about a third of a cycle for each step, and as much again at its end.
    saved: int = pixels * channels * (steps + 1) // 3
    return saved > calls * _CALL_CYCLES


class _Unrolling(NamedTuple):
    """The K steps before the inner loop, and those in one iteration of it, if there is one."""

    leading: int
    looped: int

    @classmethod
    def of(cls, steps: int, tiles: int) -> "_Unrolling":
        """Unrolls by the square root of the work, which balances loop overhead and code size."""
        most = min(isqrt(steps * tiles // 3) + 1, _MAX_UNROLL)
        if steps <= most:
            return cls(steps, 0)
        looped = next(n for n in range(most, 0, -1) if n + steps % n <= most)
        return cls(steps % looped, looped)


class _Tile(NamedTuple):
    """Generates the assembly for a register tile of pixels by filters.

    Layers share it if they differ only in their number of tiles, or of the inner loop's iterations.
    """

    pixels: int
    filters: int
    #: The distance between two pixels' outputs.
    pitch: int
    unrolling: _Unrolling
    is_per_tensor: bool
    requant: RequantEmitter

    @property
    def _factor_bytes(self) -> int:
        return 0 if self.is_per_tensor else 8 * self.filters + 4 * ceil_div(self.filters, 4)

    @property
    def _steps_in_reach(self) -> int:
        return _SHORT_REACH // (4 * self.filters)

    def packed(self, layer: ChannelParams, channels: range) -> Array:
        """Packs a header, and then each tile's biases, weights and any factors of its own."""
        weights = in_steps(layer.filters, _STEP)
        p, q = (weights[..., half::2].astype(np.int64) for half in (0, 1))
        biases = 512 * layer.biases - (256 * p + 255 * q + 128).sum(axis=(1, 2))
        halfwords = (256 * p + q + 128).astype(np.int16)
        parts = [layer.factors[0]] if self.is_per_tensor else []
        if self.unrolling.looped:
            parts.append(np.array([weights.shape[1] * self.pixels * _STEP]))
        for first in channels[:: self.filters]:
            group = slice(first, first + self.filters)
            parts += [biases[group], halfwords[group].transpose(1, 0, 2)]
            if not self.is_per_tensor:
                shifts = np.pad(layer.factors[group, 2], (0, -self.filters % 4)).astype(np.uint8)
                parts += [layer.factors[group, :2], shifts]
        return as_words(*parts)

    def routine(self) -> Routine:
        purpose = f"Tiles of {self.pixels} pixels by {self.filters} channels."
        a = Assembler("multiply", purpose, "inputs", "weights", "output", "channels")
        stacked = {"output": R[2], "output_end": R[3]}
        a("add", R[3], R[3], R[2])
        header = ["mantissa", "addend", "shift"] if self.is_per_tensor else []
        if self.unrolling.looped:
            header.append("inputs_end")
        if header:
            stacked |= dict(zip(header, R[4:], strict=False))
            a.load_words(R[4 : 4 + len(header)], _WEIGHTS)
        if self.unrolling.looped:
            a("add", stacked["inputs_end"], stacked["inputs_end"], _INPUTS)
            stacked["inputs"] = _INPUTS
        a.offset(_WEIGHTS, _WEIGHTS, -4 - self._factor_bytes)
        pushed = sorted(stacked.values())
        stack = {name: Address(SP, 4 * pushed.index(r)) for name, r in stacked.items()}
        a("push", frozenset(pushed))
        top = a.label()
        self._tile(a, stack)
        a("bne", top)
        a("add", SP, SP, 4 * len(pushed))
        return a.finish()

    def _tile(self, a: Assembler, stack: dict[str, Address]) -> None:
        """Computes one tile, and leaves the flags equal after the last.

        The weights' pointer rests on the last weight that was loaded, so that loads can advance it.
        """
        count = self.pixels * self.filters
        pool, held = _FREE[:-count], _FREE[-count:]
        accumulators = [held[n : n + self.filters] for n in range(0, count, self.filters)]
        inputs, weights = Cursor(a, _INPUTS, CORE_REACH), Cursor(a, _WEIGHTS, range(256))
        positions = itertools.count(4 + self._factor_bytes, 4)
        leading, looped = self.unrolling

        def weight_words(*, advances: bool) -> list[Address]:
            *others, last = itertools.islice(positions, self.filters)
            return [*map(weights.near, others), (weights.at if advances else weights.near)(last)]

        def steps(number: int, *, is_start: bool) -> None:
            with scheduled(a, pool) as block:
                for step in range(number):
                    words = weight_words(advances=(number - 1 - step) % self._steps_in_reach == 0)
                    xs = self._input_words(block, inputs, step)
                    is_first = is_start and step == 0
                    _multiply(block, accumulators, xs, [*map(block.load, words)], is_first=is_first)

        if looped:
            a("ldr", _INPUTS, stack["inputs"])
        biases = weight_words(advances=not leading)
        for accumulator, bias in zip(accumulators[-1], biases, strict=True):
            a("ldr", accumulator, bias)
        # A step before the loop would read every pixel's biases from the last pixel's registers.
        if not leading:
            for row in accumulators[:-1]:
                for accumulator, holder in zip(row, accumulators[-1], strict=True):
                    a("mov", accumulator, holder)
        steps(leading, is_start=True)
        if looped:
            inputs.next_origin(4 * self.pixels * leading)
            top = a.label()
            steps(looped, is_start=False)
            inputs.next_origin(4 * self.pixels * looped)
            a("ldr", pool[0], stack["inputs_end"])
            a("cmp", _INPUTS, pool[0])
            a("bne", top)
        with scheduled(a, pool) as block:
            input_sums = self._input_words(block, inputs, 0 if looped else leading)
            self._requantize(block, accumulators, input_sums, stack)
            self._store(block, accumulators, stack)

    def _input_words(self, block: LoadScheduler, inputs: Cursor, step: int) -> list[Register]:
        first = step * self.pixels
        return [block.load(inputs.near(4 * (first + pixel))) for pixel in range(self.pixels)]

    def _requantize(
        self,
        block: LoadScheduler,
        accumulators: Sequence[Sequence[Register]],
        input_sums: Sequence[Register],
        stack: dict[str, Address],
    ) -> None:
        for row, input_sum in zip(accumulators, input_sums, strict=True):
            for accumulator in row:
                # That leaves twice the sum, as requantization takes it.
                block("rsb", accumulator, input_sum, Shifted(accumulator, "asr", 8))
        if self.is_per_tensor:
            factors = [block.load(stack[name]) for name in ("mantissa", "addend", "shift")]
        shifts = 4 + 8 * self.filters
        for channel, column in enumerate(zip(*accumulators, strict=True)):
            if not self.is_per_tensor:
                factors = [block.load(Address(_WEIGHTS, 8 * channel + n)) for n in (4, 8)]
                factors.append(block.load(Address(_WEIGHTS, shifts + channel), "ldrb"))
            spare = block.temporary()
            for accumulator in column:
                self.requant.on_scalar(block, accumulator, factors, spare)

    def _store(
        self,
        block: LoadScheduler,
        accumulators: Sequence[Sequence[Register]],
        stack: dict[str, Address],
    ) -> None:
        output = block.load(stack["output"])
        results = Cursor(block, output, CORE_REACH)
        for pixel, row in enumerate(accumulators):
            for channel, accumulator in enumerate(row):
                if pixel or channel:
                    block("strb", accumulator, results.near(pixel * self.pitch + channel))
        # The first result goes last, so that its store can move on to the next tile.
        results.go(0)
        block("strb", accumulators[0][0], results.then(self.filters))
        block("str", output, stack["output"])
        block("cmp", output, block.load(stack["output_end"]))


def _multiply(
    a: Assembler,
    accumulators: Sequence[Sequence[Register]],
    inputs: Sequence[Register],
    weights: Sequence[Register],
    *,
    is_first: bool,
) -> None:
    for is_inverted in (False, True):
        if is_inverted:
            for registers, mask in ((weights, _HIGH_BYTES), (inputs, _LOW_BYTES)):
                for register in registers:
                    a("eor", register, register, mask)
        for row, x in zip(accumulators, inputs, strict=True):
            addends = accumulators[-1] if is_first and not is_inverted else row
            for accumulator, weight, addend in zip(row, weights, addends, strict=True):
                a("smlad", accumulator, weight, x, addend)


def _interleave_routine(pixels: int, steps: int) -> Routine:
    """Returns the routine that writes each step's words X, and then each pixel's sum of x."""
    a = Assembler("interleave", "Interleaves patches, and sums them.", "inputs", "patches")
    target, source, words = R[0], R[1], ALLOCATABLE[2:][: min(steps, _WORDS_PER_COPY)]
    lanes, total, counter = ALLOCATABLE[2 + len(words) :][:3]
    pitch = 4 * pixels
    # No register is left to count the pixels.
    a.offset(total, source, pixels * steps * _STEP)
    a("push", frozenset({total}))
    top = a.label()
    a("mov", total, 0)
    for count in a.pieces(steps, len(words), counter):
        a.load_words(words[:count], source)
        a("sxtb16", lanes, words[0])
        for word in words[1:count]:
            a("sxtab16", lanes, lanes, word)
        a("sxtah", total, total, lanes)
        a("add", total, total, Shifted(lanes, "asr", 16))
        for word in words[:count]:
            a("eor", word, word, _LOW_SIGNS)
        for step in range(1, count):
            a("str", words[step], Address(target, step * pitch))
        a("str", words[0], PostIndexed(target, count * pitch))
    a("str", total, Address(target))
    a.offset(target, target, 4 - steps * pitch)
    a("ldr", total, Address(SP))
    a("cmp", source, total)
    a("bne", top)
    a("add", SP, SP, 4)
    return a.finish()


class _Part(NamedTuple):
    """Consecutive channels that have tiles of one size."""

    tile: _Tile
    channels: range
    #: Where their weights start, in words.
    offset: int


@dataclass(frozen=True)
class DspPackedConvolution(Im2colConvolution):
    parts: tuple[_Part, ...]
    weights: View
    #: [K step, pixel], with one more row for the pixels' sums.
    inputs: View

    @classmethod
    def of(
        cls, window: Window, layer: ChannelParams, output: View, fill: View
    ) -> "DspPackedConvolution":
        channels, steps = len(layer.filters), ceil_div(layer.filters[0].size, _STEP)
        assert isinstance(layer.requant, RequantEmitter)
        pixels = pixels_in_tile(window)
        calls = ceil_div(size_hint(window.rows * window.outputs[1]), pixels)
        pitch = channels if pixels > 1 else 0
        whole = channels - channels % _FILTERS[pixels]
        parts: list[_Part] = []
        weights: list[Array] = []
        for span in filter(None, (range(whole), range(whole, channels))):
            filters = min(len(span), _FILTERS[pixels])
            unrolling = _Unrolling.of(steps, calls * len(span) // filters)
            requant = layer.requant
            if pixels == 1 and unrolling.looped == _MAX_UNROLL:
                # Dense layers with and without ReLU then share a long routine, at little cost.
                requant = requant._replace(has_negatives=True)
            tile = _Tile(pixels, filters, pitch, unrolling, layer.is_per_tensor, requant)
            parts.append(_Part(tile, span, sum(map(len, weights))))
            weights.append(tile.packed(layer, span))
        return cls(
            window,
            Epilogue(output),
            patch_scratch(window, steps * _STEP),
            fill,
            tuple(parts),
            View.constant(np.concatenate(weights)),
            View.scratch(DType.INT32, (steps + 1, pixels)),
        )

    def multiply(self, builder: KernelBuilder, patches: Pointer, output: Pointer) -> None:
        inputs, weights = builder.pointer(self.inputs), builder.pointer(self.weights)
        steps = require_static(self.inputs.shape[0]) - 1
        builder.run(_interleave_routine(self.pixels, steps), inputs, patches)
        for tile, channels, offset in self.parts:
            first = output + channels.start
            builder.run(tile.routine(), inputs, weights + offset, first, len(channels))

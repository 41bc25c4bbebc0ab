"""Convolutions and dense layers by VMLADAV, which adds sixteen products to a core register.

Sums wait in scratch for a second pass, which finishes four channels at a time.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from roundel.ir import DType
from roundel.kernels.cortex_m.im2col import (
    Im2colConvolution,
    in_steps,
    patch_scratch,
    pixels_in_tile,
)
from roundel.kernels.cortex_m.requantize import ChannelParams, RequantEmitter, as_words
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View
from roundel.lang import Pointer
from roundel.lang.assembly import After, Assembler, At, Q, R, Register, Routine

_STEP = 16
_LANES = 4
#: The most channels whose sums wait together.
_BLOCK = 64
#: As many steps as a load's offset reaches from the middle of a patch.
_MOST_UNROLLED = 15
_TURN = 4
#: Only even registers can take a sum, so the others hold the addresses.
_SUMS = R[0:12:2]
_PATCHES = R[1:6:2]
_WEIGHTS, _TILES, _WAITING = R[7], R[11], R[12]


class _Product(NamedTuple):
    pixels: int
    steps: int
    #: The sums that scratch holds for each pixel.
    block: int

    @property
    def filters(self) -> int:
        return 4 if self.pixels == 1 else 2

    @property
    def _weight_vectors(self) -> tuple[Register, ...]:
        """A lone pixel uses each weight once, so that one register serves."""
        return Q[:1] if self.pixels == 1 else Q[: self.filters]

    def routine(self) -> Routine:
        purpose = f"Sums for {self.pixels} pixels, {self.filters} filters to a tile."
        a = Assembler("multiply", purpose, "patches", "weights", "sums", "tiles")
        for kept, argument in zip((_WEIGHTS, _WAITING, _TILES), R[1:4], strict=True):
            a("mov", kept, argument)
        unrolled = self.steps <= _MOST_UNROLLED
        for pixel, patch in enumerate(_PATCHES[: self.pixels]):
            a.offset(patch, R[0], (pixel * self.steps + unrolled * (self.steps // 2)) * _STEP)
        (self._unrolled if unrolled else self._looped)(a)
        return a.finished()

    def _unrolled(self, a: Assembler) -> None:
        """Spare vectors keep some of the inputs from tile to tile."""
        inputs = [
            [At(patch, (step - self.steps // 2) * _STEP) for patch in _PATCHES[: self.pixels]]
            for step in range(self.steps)
        ]
        spare = Q[len(self._weight_vectors) :]
        spare = spare if self.pixels * self.steps <= len(spare) else spare[:-1]
        kept = dict(zip((x for step in inputs for x in step), spare, strict=False))
        for address, vector in kept.items():
            a("vldrb.8", vector, address)
        with a.counted(_TILES):
            for step, addresses in enumerate(inputs):
                self._step(a, [*addresses], kept, is_first=step == 0)
            self._store(a)

    def _looped(self, a: Assembler) -> None:
        patches = _PATCHES[: self.pixels]
        addresses: list[At | After] = [After(patch, _STEP) for patch in patches]
        turns = (self.steps - 1) // _TURN
        with a.repeat(_TILES):
            for step in range(self.steps - turns * _TURN):
                self._step(a, addresses, {}, is_first=step == 0)
            with a.counted(turns):
                for _ in range(_TURN):
                    self._step(a, addresses, {}, is_first=False)
            for patch in patches:
                a.offset(patch, patch, -self.steps * _STEP)
            self._store(a)

    def _step(
        self, a: Assembler, inputs: list[At | After], kept: Mapping[At, Register], *, is_first: bool
    ) -> None:
        vectors = self._weight_vectors
        for pixel, address in enumerate(inputs):
            x = kept.get(address) if isinstance(address, At) else None
            if x is None:
                x = Q[-1]
                a("vldrb.8", x, address)
            for number in range(self.filters):
                weights = vectors[number % len(vectors)]
                if pixel == 0:
                    a("vldrb.8", weights, After(_WEIGHTS, _STEP))
                total = _SUMS[pixel * self.filters + number]
                a("vmladav.s8" if is_first else "vmladava.s8", total, x, weights)

    def _store(self, a: Assembler) -> None:
        for pixel in reversed(range(1, self.pixels)):
            a("strd", *_SUMS[pixel * 2 :][:2], At(_WAITING, 4 * pixel * self.block))
        a("stm", After(_WAITING), frozenset(_SUMS[: self.filters]))


class _Finish(NamedTuple):
    pixels: int
    block: int
    channels: int
    shares_factors: bool
    finishing: RequantEmitter

    def routine(self) -> Routine:
        purpose = "Adds the biases to the sums, and scales them to bytes."
        a = Assembler("finish", purpose, "sums", "numbers", "output", "channels")
        sums, numbers, outputs = R[0], R[1], (R[2], R[4], R[5])[: self.pixels]
        x, bias, spare, *factors = Q[:6]
        for pixel, output in enumerate(outputs):
            a.offset(output, R[2], pixel * self.channels)
        # The middle pixel's sums are within a load's reach of the others.
        a.offset(sums, sums, 4 * self.block * (self.pixels // 2))
        for factor in factors if self.shares_factors else ():
            a("vldrw.32", factor, After(numbers, _STEP))
        with a.over_lanes(R[3]):
            for vector in [bias] if self.shares_factors else [bias, *factors]:
                a("vldrw.32", vector, After(numbers, _STEP))
            for pixel in sorted(range(self.pixels), key=lambda n: n == self.pixels // 2):
                distance = 4 * self.block * (pixel - self.pixels // 2)
                a("vldrw.32", x, At(sums, distance) if distance else After(sums, _STEP))
                a("vadd.i32", x, x, bias)
                self.finishing.on_vector(a, x, factors, spare)
                a("vstrb.32", x, After(outputs[pixel], _LANES))
        return a.finished()


@dataclass(frozen=True)
class HeliumConvolution(Im2colConvolution):
    product: _Product
    finish: _Finish
    #: For each tile, a step of each of its filters after another.
    weights: View
    #: For each block: any shared factors, then for each vector its biases and own factors.
    numbers: View
    sums: View

    @classmethod
    def of(
        cls, window: Window, layer: ChannelParams, output: View, fill: View
    ) -> "HeliumConvolution":
        channels, pixels = len(layer.filters), pixels_in_tile(window)
        weights = in_steps(layer.filters, _STEP)
        spare = -channels % _LANES
        product = _Product(pixels, weights.shape[1], min(channels + spare, _BLOCK))
        weights = np.pad(weights, [(0, -channels % product.filters), (0, 0), (0, 0)])
        tiles = weights.reshape(-1, product.filters, product.steps, _STEP).transpose(0, 2, 1, 3)

        table = np.pad(np.column_stack([layer.starts, layer.vector_factors]), [(0, spare), (0, 0)])
        vectors = table.reshape(-1, _LANES, 4).transpose(0, 2, 1)
        parts = [vectors]
        if layer.shares_factors:
            shared, each = np.repeat(table[0, 1:], _LANES), _BLOCK // _LANES
            blocks = (vectors[first : first + each, 0] for first in range(0, len(vectors), each))
            parts = [part for block in blocks for part in (shared, block)]
        return cls(
            window,
            Epilogue(output),
            patch_scratch(window, product.steps * _STEP),
            fill,
            product,
            _Finish(pixels, product.block, channels, layer.shares_factors, layer.finishing),
            View.constant(tiles.reshape(-1)),
            View.constant(as_words(*parts)),
            View.scratch(DType.INT32, (pixels, product.block)),
        )

    def multiply(self, builder: KernelBuilder, patches: Pointer, output: Pointer) -> None:
        product, sums = self.product, builder.pointer(self.sums)
        words_in_block = _BLOCK + 3 * _LANES if self.finish.shares_factors else 4 * _BLOCK
        for first, count in builder.sweep(0, self.finish.channels, _BLOCK):
            weights = builder.pointer(self.weights) + first * (product.steps * _STEP)
            numbers = builder.pointer(self.numbers) + first // _BLOCK * words_in_block
            builder.run(product.routine(), patches, weights, sums, -(-count // product.filters))
            builder.run(self.finish.routine(), sums, numbers, output + first, count)

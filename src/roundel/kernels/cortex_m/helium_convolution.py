"""Implements the int8 GEMM microkernel for Helium (MVE) on VMLADAV, a 16-byte dot product.

Accumulators are core registers. They are stored to scratch, and a second pass requantizes four
channels at a time. A vector of 4-bit weights serves two filters, and shifts unpack it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from roundel.ir import DType
from roundel.ir.dims import ceil_div
from roundel.kernels.cortex_m.im2col import (
    Im2colConvolution,
    in_steps,
    patch_scratch,
    pixels_in_tile,
    two_filters_to_a_byte,
)
from roundel.kernels.cortex_m.requantize import AnyRequantEmitter, ChannelParams, as_words
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View
from roundel.lang import Pointer
from roundel.lang.assembly import Address, Assembler, PostIndexed, Q, R, Register, Routine

_STEP = 16
_LANES = 4
#: The most channels whose accumulators are in scratch at once.
_BLOCK = 64
#: As many steps as a load's offset reaches from the middle of a patch.
_MAX_UNROLLED = 15
_UNROLL = 4
#: Only even registers can be accumulators, so the odd ones hold the addresses.
_ACCUMULATORS = R[0:12:2]
_PATCHES = R[1:6:2]
_WEIGHTS, _TILES, _SCRATCH = R[7], R[11], R[12]


class _Microkernel(NamedTuple):
    pixels: int
    steps: int
    #: The sums that scratch holds for each pixel.
    block: int
    is_int4: bool

    @property
    def filters(self) -> int:
        return 4 if self.pixels == 1 else 2

    @property
    def _weight_vectors(self) -> tuple[Register, ...]:
        """The registers for weights. A lone pixel uses each weight once, so one may be enough."""
        return Q[:1] if self.pixels == 1 and not self.is_int4 else Q[:2]

    def routine(self) -> Routine:
        purpose = f"Sums for {self.pixels} pixels, {self.filters} filters to a tile."
        a = Assembler("multiply", purpose, "patches", "weights", "sums", "tiles")
        for resident, argument in zip((_WEIGHTS, _SCRATCH, _TILES), R[1:4], strict=True):
            a("mov", resident, argument)
        unrolled = self.steps <= _MAX_UNROLLED
        middle = self.steps // 2 if unrolled else 0
        for pixel, patch in enumerate(_PATCHES[: self.pixels]):
            a.offset(patch, R[0], (pixel * self.steps + middle) * _STEP)
        if unrolled:
            self._unrolled(a)
        else:
            self._looped(a)
        return a.finish()

    def _unrolled(self, a: Assembler) -> None:
        """Spare vectors keep some of the inputs from tile to tile."""
        inputs = [
            [Address(patch, (step - self.steps // 2) * _STEP) for patch in _PATCHES[: self.pixels]]
            for step in range(self.steps)
        ]
        spare = Q[len(self._weight_vectors) :]
        spare = spare if self.pixels * self.steps <= len(spare) else spare[:-1]
        resident = dict(zip((x for step in inputs for x in step), spare, strict=False))
        for address, vector in resident.items():
            a("vldrb.8", vector, address)
        with a.low_overhead_loop(_TILES):
            for step, addresses in enumerate(inputs):
                self._step(a, [*addresses], resident, is_first=step == 0)
            self._store(a)

    def _looped(self, a: Assembler) -> None:
        patches = _PATCHES[: self.pixels]
        addresses: list[Address | PostIndexed] = [PostIndexed(patch, _STEP) for patch in patches]
        iterations = (self.steps - 1) // _UNROLL
        with a.repeat(_TILES):
            for step in range(self.steps - iterations * _UNROLL):
                self._step(a, addresses, {}, is_first=step == 0)
            with a.low_overhead_loop(iterations):
                for _ in range(_UNROLL):
                    self._step(a, addresses, {}, is_first=False)
            for patch in patches:
                a.offset(patch, patch, -self.steps * _STEP)
            self._store(a)

    def _step(
        self,
        a: Assembler,
        inputs: list[Address | PostIndexed],
        resident: Mapping[Address, Register],
        *,
        is_first: bool,
    ) -> None:
        vectors = self._weight_vectors
        for pixel, address in enumerate(inputs):
            x = resident.get(address) if isinstance(address, Address) else None
            if x is None:
                x = Q[-1]
                a("vldrb.8", x, address)
            for number in range(self.filters):
                weights = vectors[number % len(vectors)]
                if pixel == 0:
                    self._load_weights(a, weights, number)
                accumulator = _ACCUMULATORS[pixel * self.filters + number]
                a("vmladav.s8" if is_first else "vmladava.s8", accumulator, x, weights)

    def _load_weights(self, a: Assembler, weights: Register, number: int) -> None:
        if not self.is_int4 or number % 2 == 0:
            a("vldrb.8", weights, PostIndexed(_WEIGHTS, _STEP))
        if self.is_int4:
            if number % 2 == 0:
                a("vshl.i8", self._weight_vectors[1], weights, 4)
            a("vshr.s8", weights, weights, 4)

    def _store(self, a: Assembler) -> None:
        for pixel in reversed(range(1, self.pixels)):
            a("strd", *_ACCUMULATORS[pixel * 2 :][:2], Address(_SCRATCH, 4 * pixel * self.block))
        a("stm", PostIndexed(_SCRATCH), frozenset(_ACCUMULATORS[: self.filters]))


class _Requantize(NamedTuple):
    pixels: int
    block: int
    channels: int
    is_per_tensor: bool
    requant: AnyRequantEmitter

    def routine(self) -> Routine:
        purpose = "Adds the biases to the accumulators, and requantizes them to int8."
        a = Assembler("requantize", purpose, "sums", "params", "output", "channels")
        sums, params, outputs = R[0], R[1], (R[2], R[4], R[5])[: self.pixels]
        x, bias, spare, *factors = Q[:6]
        for pixel, output in enumerate(outputs):
            a.offset(output, R[2], pixel * self.channels)
        # The middle pixel's sums are within a load's reach of the others.
        a.offset(sums, sums, 4 * self.block * (self.pixels // 2))
        for factor in factors if self.is_per_tensor else ():
            a("vldrw.32", factor, PostIndexed(params, _STEP))
        with a.tail_predicated_loop(R[3]):
            for vector in [bias] if self.is_per_tensor else [bias, *factors]:
                a("vldrw.32", vector, PostIndexed(params, _STEP))
            for pixel in sorted(range(self.pixels), key=lambda n: n == self.pixels // 2):
                distance = 4 * self.block * (pixel - self.pixels // 2)
                a("vldrw.32", x, Address(sums, distance) if distance else PostIndexed(sums, _STEP))
                a("vadd.i32", x, x, bias)
                self.requant.on_vector(a, x, factors, spare)
                a("vstrb.32", x, PostIndexed(outputs[pixel], _LANES))
        return a.finish()


@dataclass(frozen=True)
class HeliumConvolution(Im2colConvolution):
    microkernel: _Microkernel
    requantize: _Requantize
    #: For each tile, a step of each of its filters after another.
    weights: View
    #: For each block: any shared factors, then for each vector its biases and own factors.
    params: View
    sums: View

    @classmethod
    def of(
        cls, window: Window, layer: ChannelParams, output: View, fill: View
    ) -> "HeliumConvolution":
        channels, pixels = len(layer.filters), pixels_in_tile(window)
        weights = in_steps(layer.filters, _STEP)
        spare = -channels % _LANES
        microkernel = _Microkernel(
            pixels, weights.shape[1], min(channels + spare, _BLOCK), layer.is_int4
        )
        weights = np.pad(weights, [(0, -channels % microkernel.filters), (0, 0), (0, 0)])
        count = len(weights) // microkernel.filters
        weights = two_filters_to_a_byte(weights) if layer.is_int4 else weights
        tiles = weights.reshape(count, -1, microkernel.steps, _STEP).transpose(0, 2, 1, 3)

        table = np.pad(np.column_stack([layer.biases, layer.vector_factors]), [(0, spare), (0, 0)])
        vectors = table.reshape(-1, _LANES, 4).transpose(0, 2, 1)
        parts = [vectors]
        if layer.is_per_tensor:
            shared, each = np.repeat(table[0, 1:], _LANES), _BLOCK // _LANES
            blocks = (vectors[first : first + each, 0] for first in range(0, len(vectors), each))
            parts = [part for block in blocks for part in (shared, block)]
        return cls(
            window,
            Epilogue(output),
            patch_scratch(window, microkernel.steps * _STEP),
            fill,
            microkernel,
            _Requantize(pixels, microkernel.block, channels, layer.is_per_tensor, layer.requant),
            View.constant(tiles.reshape(-1)),
            View.constant(as_words(*parts)),
            View.scratch(DType.INT32, (pixels, microkernel.block)),
        )

    def multiply(self, builder: KernelBuilder, patches: Pointer, output: Pointer) -> None:
        microkernel, sums = self.microkernel, builder.pointer(self.sums)
        words_in_block = _BLOCK + 3 * _LANES if self.requantize.is_per_tensor else 4 * _BLOCK
        filter_bytes = microkernel.steps * _STEP // (2 if microkernel.is_int4 else 1)
        for first, count in builder.sweep(0, self.requantize.channels, _BLOCK):
            weights = builder.pointer(self.weights) + first * filter_bytes
            params = builder.pointer(self.params) + first // _BLOCK * words_in_block
            builder.run(
                microkernel.routine(), patches, weights, sums, ceil_div(count, microkernel.filters)
            )
            builder.run(self.requantize.routine(), sums, params, output + first, count)

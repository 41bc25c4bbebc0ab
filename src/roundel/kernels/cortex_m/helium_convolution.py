"""Implements int8 convolution for Helium (MVE), in two passes over each tile of pixels.

The microkernel stores its accumulators to scratch, and a second routine requantizes four channels
at a time.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from roundel.ir import DType
from roundel.ir.dims import ceil_div
from roundel.kernels.cortex_m.helium_microkernel import VECTOR_BYTES, DotProducts
from roundel.kernels.cortex_m.im2col import (
    Im2colConvolution,
    in_steps,
    patch_scratch,
    pixels_in_tile,
)
from roundel.kernels.cortex_m.requantize import AnyRequantEmitter, ChannelParams, as_words
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View
from roundel.lang import Pointer
from roundel.lang.assembly import Address, Assembler, PostIndexed, Q, R, Routine

_LANES = 4
#: The most channels whose accumulators are in scratch at once.
_BLOCK = 64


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
        if self.is_per_tensor:
            for factor in factors:
                a("vldrw.32", factor, PostIndexed(params, VECTOR_BYTES))
        with a.tail_predicated_loop(R[3]):
            for vector in [bias] if self.is_per_tensor else [bias, *factors]:
                a("vldrw.32", vector, PostIndexed(params, VECTOR_BYTES))
            # The middle pixel goes last, since its load advances the pointer.
            for pixel in sorted(range(self.pixels), key=lambda n: n == self.pixels // 2):
                distance = 4 * self.block * (pixel - self.pixels // 2)
                a(
                    "vldrw.32",
                    x,
                    Address(sums, distance) if distance else PostIndexed(sums, VECTOR_BYTES),
                )
                a("vadd.i32", x, x, bias)
                self.requant.on_vector(a, x, factors, spare)
                a("vstrb.32", x, PostIndexed(outputs[pixel], _LANES))
        return a.finish()


@dataclass(frozen=True)
class HeliumConvolution(Im2colConvolution):
    microkernel: DotProducts
    requantize: _Requantize
    #: [tile, K step, filter, depth]
    weights: View
    #: For each block: any shared factors, then for each vector its biases and own factors.
    params: View
    sums: View

    @classmethod
    def of(
        cls, window: Window, layer: ChannelParams, output: View, fill: View
    ) -> "HeliumConvolution":
        channels, pixels = len(layer.filters), pixels_in_tile(window)
        weights = in_steps(layer.filters, VECTOR_BYTES)
        spare = -channels % _LANES
        steps, block = weights.shape[1], min(channels + spare, _BLOCK)
        microkernel = DotProducts(pixels, steps, steps, block, 8, layer.is_int4)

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
            patch_scratch(window, microkernel.steps * VECTOR_BYTES),
            fill,
            microkernel,
            _Requantize(pixels, microkernel.block, channels, layer.is_per_tensor, layer.requant),
            View.constant(microkernel.pack(weights)),
            View.constant(as_words(*parts)),
            View.scratch(DType.INT32, (pixels, microkernel.block)),
        )

    def multiply(self, builder: KernelBuilder, patches: Pointer, output: Pointer) -> None:
        microkernel, sums = self.microkernel, builder.pointer(self.sums)
        words_in_block = _BLOCK + 3 * _LANES if self.requantize.is_per_tensor else 4 * _BLOCK
        filter_bytes = microkernel.steps * VECTOR_BYTES // (2 if microkernel.is_int4 else 1)
        for first, count in builder.sweep(0, self.requantize.channels, _BLOCK):
            weights = builder.pointer(self.weights) + first * filter_bytes
            params = builder.pointer(self.params) + first // _BLOCK * words_in_block
            builder.run(
                microkernel.routine(), patches, weights, sums, ceil_div(count, microkernel.filters)
            )
            builder.run(self.requantize.routine(), sums, params, output + first, count)

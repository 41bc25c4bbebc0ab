"""Runs the two-pass GEMM on tiles of im2col patches: the microkernel, and then the epilogue.

Sums that could pass 32 bits are split along K into chunks that cannot, which are added in 64 bits.
With a weight zero point z, sum(x * (w - z)) is sum(x * w) - z * sum(x), and the staging of the
inputs gives that last sum.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from roundel.ir import Array, DType
from roundel.ir.dims import ceil_div
from roundel.kernels.cortex_m.im2col import Im2colConvolution, in_steps, patch_scratch
from roundel.kernels.cortex_m.tile_gemm.microkernel import BLOCK, TileMicrokernel
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector, load_block
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View, merge_axes
from roundel.lang import I8, I32, Index, Pointer

#: Leaves room for the products of a patch's padding, which may hold anything.
_MAX_CHUNK_SUM = 2**31 - 2**24


def safe_chunk(microkernel: TileMicrokernel, filters: Array, largest_input: int) -> int:
    """Returns how many K steps can be summed in 32 bits, in chunks of about equal length."""
    weights = in_steps(filters, microkernel.step).astype(np.int64)
    bounds = largest_input * microkernel.magnitudes(weights).sum(axis=2)
    chunks = max(ceil_div(int(bounds.sum(axis=1).max()), _MAX_CHUNK_SUM), 1)
    while True:
        steps = ceil_div(microkernel.steps, chunks)
        starts = np.arange(0, microkernel.steps, steps)
        if np.add.reduceat(bounds, starts, axis=1).max() <= _MAX_CHUNK_SUM:
            return steps
        chunks += 1


def packed_filters(microkernel: TileMicrokernel, filters: Array, chunk: int) -> View:
    """Packs each chunk of K steps of each block of channels, in the order of their use."""
    weights = in_steps(filters, microkernel.step)
    parts = [
        microkernel.pack(weights[channel : channel + BLOCK, step : step + chunk])
        for channel in range(0, microkernel.channels, BLOCK)
        for step in range(0, microkernel.steps, chunk)
    ]
    # As words, so that they are aligned for LDM.
    return View.constant(np.concatenate(parts).view(np.int32))


@dataclass(frozen=True)
class TileConvolution(Im2colConvolution):
    microkernel: TileMicrokernel
    #: The K steps that one call of the microkernel sums.
    chunk: int
    weights: View
    #: The zero point of the weights as they are packed, if they have one.
    weight_zero_point: View | None
    #: The rest are scratch. This holds the staged patches, and then each pixel's sum of them.
    staged: View | None
    #: [pixel, channel]
    sums: View
    #: The same, over all chunks, if there are several.
    totals: View | None

    @classmethod
    def of(
        cls,
        window: Window,
        epilogue: Epilogue,
        microkernel: TileMicrokernel,
        weights: View,
        zero_points: tuple[int, int],
        *,
        chunk: int,
        total_type: DType = DType.INT32,
    ) -> Self:
        """`zero_points` are those of the inputs and of the weights."""
        pixels, depth = microkernel.pixels, microkernel.patch_depth
        weight_zero_point = np.array(zero_points[1] + microkernel.weight_offset, np.int32)
        sums, patches = microkernel.sums_scratch(), patch_scratch(window, depth)
        if patches:
            patches = View.scratch(patches.dtype, (1 if microkernel.is_staged else pixels, depth))
        staged = View.scratch(DType.INT32, (microkernel.staged_bytes // 4 + pixels,))
        return cls(
            window,
            epilogue,
            patches,
            View.constant(np.array(zero_points[0], np.int8)),
            microkernel,
            chunk,
            weights,
            View.constant(weight_zero_point) if microkernel.sums_inputs else None,
            staged if microkernel.is_staged else None,
            sums,
            View.scratch(total_type, sums.shape) if chunk < microkernel.steps else None,
        )

    @property
    def pixels(self) -> int:
        return self.microkernel.pixels

    @property
    def overwritable(self) -> Sequence[View]:
        """The last tile may compute a pixel again, and so read its operands again."""
        return ()

    def emit(self, builder: KernelBuilder) -> None:
        self.emit_rows(builder, builder.start, builder.stop)

    def emit_rows(self, builder: KernelBuilder, start: Index, stop: Index) -> None:
        microkernel = self.microkernel
        for pixel in self.tiles(builder, start, stop):
            inputs = (self._staged if self.staged else self.patches_from)(builder, pixel)
            for channel, count in builder.sweep(0, microkernel.channels, BLOCK):
                self._multiply_block(builder, inputs.to(I8), channel, count)
                self._finish_block(builder, pixel, channel, count)

    def _staged(self, builder: KernelBuilder, first: Index) -> Pointer:
        """Stages a tile's patches. Gathered ones go one at a time, so they share their scratch."""
        assert self.staged is not None
        microkernel, staged = self.microkernel, builder.pointer(self.staged)
        offset = -builder.pointer(self.fill).load().to(I32)
        together = 1 if self.patches else self.pixels
        with builder.loop(0, self.pixels // together) as pixel:
            builder.run(
                microkernel.stage_routine(together),
                staged + pixel * (microkernel.pixel_step // 4),
                self.patches_from(builder, first + pixel),
                self._input_sums(builder) + pixel,
                offset,
            )
        return staged

    def _input_sums(self, builder: KernelBuilder) -> Pointer:
        assert self.staged is not None
        return builder.pointer(self.staged) + self.microkernel.staged_bytes // 4

    def _multiply_block(
        self, builder: KernelBuilder, inputs: Pointer, channel: Index, count: int
    ) -> None:
        microkernel = self.microkernel
        filter_bytes = microkernel.weight_bytes(BLOCK, microkernel.steps) // BLOCK
        weights = builder.pointer(self.weights).to(I8) + channel * filter_bytes
        if self.totals is not None:
            for place in self._each_sum(builder, count):
                builder.pointer(self.totals, place).store(0)
        for step, steps in builder.sweep(0, microkernel.steps, self.chunk):
            builder.run(
                microkernel.multiply_routine(steps),
                inputs + step * microkernel.input_step,
                weights + step * microkernel.weight_bytes(count, 1),
                builder.pointer(self.sums),
                ceil_div(count, microkernel.filters),
            )
            if self.totals is not None:
                for place in self._each_sum(builder, count):
                    total = builder.pointer(self.totals, place)
                    part = builder.pointer(self.sums, place).load().to(total.element)
                    total.store(total.load() + part)

    def _each_sum(self, builder: KernelBuilder, channels: int) -> Iterator[list[Index]]:
        with builder.loop(0, channels) as channel:
            for pixel in range(self.pixels):
                yield [pixel, channel]

    def _finish_block(self, builder: KernelBuilder, pixel: Index, first: Index, count: int) -> None:
        sums, epilogue = self.totals or self.sums, self.epilogue.rearranged(_with_pixels_merged)
        *pixel_shape, _ = epilogue.output.shape
        corrections = []
        if self.weight_zero_point is not None:
            zero_point = builder.pointer(self.weight_zero_point).load().to(sums.element)
            input_sums = (self._input_sums(builder) + n for n in range(self.pixels))
            corrections = [each.load().to(sums.element) * zero_point for each in input_sums]
        # Pixels that are evenly spaced in every operand share a writer, and so its loads.
        together = self.pixels if len(pixel_shape) == 1 else 1
        origins = {
            n: builder.unravel(pixel + n, pixel_shape) for n in range(0, self.pixels, together)
        }
        lanes = builder.isa.lanes if sums.element == I32 else 1
        for channel, length in builder.sweep(0, count, lanes):
            block = ChannelBlock(0, length, lanes)
            for start, origin in origins.items():
                vectors = []
                for n in range(start, start + together):
                    value = load_block(builder, sums, builder.pointer(sums, [n, channel]), block)
                    value = value - corrections[n] if corrections else value
                    vectors.append(OutputVector((n - start,), block, value))
                EpilogueWriter(builder, epilogue, [*origin, first + channel]).write(vectors)


def _with_pixels_merged(views: Sequence[View]) -> list[View]:
    """Coalesces the axes before the channels as far as all views allow, but keeps at least one."""
    leading = merge_axes([view.at(0, view.rank - 1) for view in views])
    return [
        view.restrided(
            (*(pixels.shape or (1,)), view.shape[-1]), (*(pixels.strides or (0,)), view.strides[-1])
        )
        for view, pixels in zip(views, leading, strict=True)
    ]

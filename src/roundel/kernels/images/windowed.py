"""Defines the base class of the convolution and pooling kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from roundel.ir import Dim
from roundel.kernels.epilogue import Epilogue, load_block
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.images.window import Band, Window
from roundel.kernels.kernel import Kernel, KernelBuilder, views_in
from roundel.kernels.row_footprint import RowFootprint
from roundel.kernels.view import CACHE_LINE, View
from roundel.lang import F32, Index, Type, Value, Variable


@dataclass(frozen=True)
class Windowed(Kernel):
    """A kernel over a sliding window. Its rows are the output rows of all images in the batch."""

    window: Window
    epilogue: Epilogue

    @property
    def rows(self) -> Dim:
        return self.window.rows

    @property
    def by_image_rows(self) -> bool:
        """False for a subclass that divides its work in another way."""
        return True

    @property
    def overwritable(self) -> Sequence[View]:
        return self.epilogue.operands

    def row_footprints(self) -> list[RowFootprint]:
        if not self.by_image_rows:
            return []
        axes = self.epilogue.output.rank - 2
        output, *operands = (RowFootprint.of(view, axes) for view in views_in(self.epilogue))
        return [output, self.window.row_footprints(), *operands]

    def with_max_rows(self, rows: int) -> Kernel:
        return replace(self, window=self.window.with_max_rows(rows))

    def bands(self, builder: KernelBuilder) -> Iterator[Band]:
        if (
            builder.options.threads > 1
            and not builder.is_part
            and self.rows == self.window.outputs[0]
        ):
            self._prefetch_halos(builder)
        return self.window.bands(builder)

    def _prefetch_halos(self, builder: KernelBuilder) -> None:
        """Prefetches the rows that two threads share, where each cache line would stall."""
        window, output = self.window, self.epilogue.output
        row_axis, top = window.row_axis, builder.size(window.top)
        if row_axis.span > row_axis.stride:
            for edge in (builder.start, builder.stop):
                first = edge * row_axis.stride - top
                _prefetch_rows(
                    builder, window.image, first, row_axis.span - row_axis.stride, to_write=False
                )
        if not output.border.is_empty:
            above, below = output.border.bottom, output.border.top
            _prefetch_rows(builder, output, builder.start, above, to_write=True)
            _prefetch_rows(builder, output, builder.stop - below, below, to_write=True)

    def init_accumulators(
        self,
        builder: KernelBuilder,
        bias: View | None,
        accumulator_type: Type,
        channel: Index,
        blocks: Sequence[ChannelBlock],
        pixels: int,
    ) -> list[list[Variable]]:
        """Creates an accumulator for each pixel and block, holding the bias."""
        initial = self.load_bias(builder, bias, accumulator_type, channel, blocks)
        return [[builder.variable(start) for start in initial] for _ in range(pixels)]

    def load_bias(
        self,
        builder: KernelBuilder,
        bias: View | None,
        accumulator_type: Type,
        channel: Index,
        blocks: Sequence[ChannelBlock],
    ) -> list[Value]:
        """Loads each block's bias, or returns zeros if there is none."""
        source = self.window.source
        if bias is None and source.stored_half:
            return [builder.constant(source.element.of(block.lanes), 0) for block in blocks]
        if bias is None:
            element = (
                F32
                if any(v.element.is_float for v in (self.window.image, self.window.source))
                else accumulator_type
            )
            return [builder.constant(element.of(block.lanes), 0) for block in blocks]
        first = builder.pointer(bias, [channel])
        loaded = [load_block(builder, bias, first + block.start, block) for block in blocks]
        return [vector.to(source.element) for vector in loaded] if source.stored_half else loaded


def _prefetch_rows(
    builder: KernelBuilder, image: View, first: Index, rows: int, *, to_write: bool
) -> None:
    row_bytes = builder.size(image.strides[-3]) * image.element.bytes
    start, skipped = builder.pointer(image), first * row_bytes
    with builder.loop(0, rows * row_bytes, CACHE_LINE) as distance:
        start.prefetch(skipped + distance, to_write=to_write)

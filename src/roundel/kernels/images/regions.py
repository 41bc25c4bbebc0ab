"""Pools regions of interest (RoI) of NHWC images, with vectors along the channels."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import inf
from typing import NamedTuple

from roundel.ir import Dim
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View, require_static
from roundel.lang import F32, I32, INDEX, Index, Pointer, Value, Variable, maximum, minimum, select
from roundel.lang.types import lanes_for
from roundel.ops.vision.regions import MAX_EXTRA_SAMPLES


class _Accumulator(NamedTuple):
    """One vector of a bin's channels."""

    channel: Index
    width: int
    total: Variable


@dataclass(frozen=True)
class _RegionKernel(Kernel):
    """The base of the kernels that pool regions. Its rows are the regions."""

    x: View
    #: [region], checked already.
    images: View
    #: [region, row, column, channel]
    output: View

    @property
    def rows(self) -> Dim:
        return self.output.shape[0]

    def _image(self, builder: KernelBuilder, region: Index) -> Pointer:
        return builder.pointer(self.x, [builder.pointer(self.images, [region]).load().to(INDEX)])

    def _tiles(self, builder: KernelBuilder, start: float) -> Iterator[list[_Accumulator]]:
        """Yields, inside a loop over the channels, accumulators that fill half the registers."""
        lanes, most = builder.isa.lanes, builder.isa.registers // 2
        for first, count in builder.sweep(0, builder.size(self.x.shape[3]), most * lanes, lanes):
            widths = {offset: min(lanes, count - offset) for offset in range(0, count, lanes)}
            yield [
                _Accumulator(
                    first + offset,
                    width,
                    builder.variable(builder.constant(F32.of(lanes_for(width)), start)),
                )
                for offset, width in widths.items()
            ]


class _Axis(NamedTuple):
    """The bins of one box along one axis of the image."""

    start: Value
    bin_size: Value
    samples: Value
    dim: Value
    stride: Index

    def taps(self, number: Index, sample: Index) -> list[tuple[Value, Value]]:
        """Returns the offsets and weights of the two pixels around one sample of one bin."""
        index = self.start.builder.index
        edge = self.start + index(number).to(F32) * self.bin_size
        place = edge + (index(sample).to(F32) + 0.5) * self.bin_size / self.samples.to(F32)
        is_inside = (place >= -1.0) & (place <= self.dim.to(F32))
        place = minimum(maximum(select(is_inside, place, 0.0), 0.0), (self.dim - 1).to(F32))
        low = minimum(place.to(I32).to(INDEX), self.dim - 1)
        fraction = place - low.to(F32)
        return [
            (low * self.stride, select(is_inside, 1.0 - fraction, 0.0)),
            (minimum(low + 1, self.dim - 1) * self.stride, fraction),
        ]


@dataclass(frozen=True)
class AlignRegions(_RegionKernel):
    """Computes `RoiAlign`. Fails with the number of a box that needs too many samples."""

    boxes: View
    samples: int
    takes_max: bool

    def emit(self, builder: KernelBuilder) -> None:
        with builder.loop(builder.start, builder.stop) as region:
            image = self._image(builder, region)
            down, across = (self._axis(builder, region, axis) for axis in (1, 2))
            count = down.samples * across.samples
            share = 1.0 / maximum(count, 1).to(F32)
            with builder.nest(self.output.shape[1:3]) as (row, column):
                output = builder.pointer(self.output, [region, row, column])
                for tile in self._tiles(builder, -inf if self.takes_max else 0.0):
                    with builder.loop(0, down.samples) as i:
                        rows = down.taps(row, i)
                        with builder.loop(0, across.samples) as j:
                            for (y, v), (x, w) in product(rows, across.taps(column, j)):
                                self._add(tile, image + (y + x), v * w)
                    for channel, width, total in tile:
                        if self.takes_max:
                            result = select(count > 0, total.value, 0.0)
                        else:
                            result = total.value * share
                        (output + channel).store(result, width)

    def _add(self, tile: list[_Accumulator], pixel: Pointer, weight: Value) -> None:
        for channel, width, total in tile:
            value = (pixel + channel).load(width)
            if self.takes_max:
                total.value = ReduceOp.MAX.combine(total.value, value * weight)
            else:
                total.value = value.muladd(weight, total.value)

    def _axis(self, builder: KernelBuilder, region: Index, axis: int) -> _Axis:
        start, length = (builder.pointer(self.boxes, [region, n - axis]).load() for n in (2, 4))
        dim = builder.index(builder.size(self.x.shape[axis]))
        size = length / float(require_static(self.output.shape[axis]))
        samples = builder.index(self.samples)
        if not self.samples:
            with builder.when(~(size <= (dim + MAX_EXTRA_SAMPLES).to(F32))):
                builder.fail(region)
            samples = maximum(size, 0.0).math("ceil").to(I32).to(INDEX)
        return _Axis(start, size, samples, dim, builder.size(self.x.strides[axis]))


@dataclass(frozen=True)
class MaxOfRegions(_RegionKernel):
    """Computes `RoiMax`: the maximum of each bin, or 0 if the bin is empty."""

    #: [region, bin, (start, end)], both.
    row_spans: View
    column_spans: View

    def emit(self, builder: KernelBuilder) -> None:
        pitch, step = map(builder.size, self.x.strides[1:3])
        with builder.nest(self.output.shape[:3], ranged=True) as (region, row, column):
            image = self._image(builder, region)
            top, bottom = self._span(builder, builder.pointer(self.row_spans, [region, row]), 1)
            spans = builder.pointer(self.column_spans, [region, column])
            left, right = self._span(builder, spans, 2)
            output = builder.pointer(self.output, [region, row, column])
            for tile in self._tiles(builder, -inf):
                with builder.loop(top, bottom) as y, builder.loop(left, right) as x:
                    pixel = image + (y * pitch + x * step)
                    for channel, width, total in tile:
                        value = (pixel + channel).load(width)
                        total.value = ReduceOp.MAX.combine(total.value, value)
                for channel, width, total in tile:
                    result = select((top < bottom) & (left < right), total.value, 0.0)
                    (output + channel).store(result, width)

    def _span(self, builder: KernelBuilder, ends: Pointer, axis: int) -> list[Value]:
        dim = builder.size(self.x.shape[axis])
        return [minimum(maximum((ends + n).load().to(INDEX), 0), dim) for n in (0, 1)]

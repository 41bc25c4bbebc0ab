"""Pointwise float convolutions that skip their zero weights, where a cost model says that it pays.

A block of pixels is laid across the lanes, so that each weight is one scalar for whole vectors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from roundel.ir import Dim, DType
from roundel.ir.dims import is_static, product
from roundel.kernels.control import Action
from roundel.kernels.conv.finite_guard import Guard
from roundel.kernels.epilogue import Epilogue, Piece, Writer
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.gemm.microkernels.base import Block
from roundel.kernels.gemm.operands import Linear
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import Frame, Kernel
from roundel.kernels.view import View, static
from roundel.lang import INDEX, Index, Value, Variable, minimum
from roundel.lang.shuffles import transposed
from roundel.lang.targets import Target

# Costs are counted in multiply-adds of whole vectors, for a vector of pixels.
_CHANNEL_COST = 9
MOST_COST = 0.85


def _block_of(target: Target) -> tuple[int, float]:
    """The vectors of pixels in a block, and a weight's cost. On NEON loads are the limit."""
    return (8, 1.9) if target.multiplies_by_lane else (4, 1.4)


@dataclass(frozen=True)
class SparseProduct(Kernel):
    """Its rows are the blocks of pixels. The last pixel stands in for any that a block lacks."""

    x: View
    #: Where each output channel's weights start, and where the last one's end.
    starts: View
    #: For each weight, where its input is in `across`, and its value.
    places: View
    weights: View
    bias: View
    epilogue: Epilogue
    guard: Guard
    #: Scratch: [input channel, pixel], and the same for a vector of output channels.
    across: View
    sums: View

    @property
    def _pixels(self) -> int:
        return static(product(self.x.shape[:-1]))

    @property
    def rows(self) -> Dim:
        return -(-self._pixels // static(self.across.shape[1]))

    def emit(self, frame: Frame) -> None:
        lanes, size = frame.target.lanes, static(self.across.shape[1])
        with self.guard.watching(frame) as watch, frame.loop(frame.start, frame.stop) as block:
            with frame.loop(0, size, lanes) as pixel:
                self._lay_across(frame, block * size + pixel, pixel, watch)
            for channel, count in frame.sweep(0, static(self.epilogue.output.shape[-1]), lanes):
                with frame.loop(0, count) as number:
                    self._sum(frame, channel + number, number)
                with frame.loop(0, size, lanes) as pixel:
                    self._write(frame, block * size + pixel, pixel, channel, count)

    def _positions(self, frame: Frame, first: Index) -> list[list[Index]]:
        pixels = (minimum(first + n, self._pixels - 1) for n in range(frame.target.lanes))
        return [frame.unravel(pixel, self.x.shape[:-1]) for pixel in pixels]

    def _lay_across(
        self, frame: Frame, first: Index, pixel: Index, watch: Callable[[Value], None]
    ) -> None:
        lanes = frame.target.lanes
        pixels = [frame.pointer(self.x, position) for position in self._positions(frame, first)]
        for channel, count in frame.sweep(0, static(self.x.shape[-1]), lanes):
            loaded = [(each + channel).load(count, lanes) for each in pixels]
            into = frame.pointer(self.across, [channel, pixel])
            for n, column in enumerate(transposed(loaded)[:count]):
                (into + n * static(self.across.strides[0])).store(column)
            watch(sum(loaded[1:], loaded[0]))

    def _sum(self, frame: Frame, channel: Index, number: Index) -> None:
        lanes, (vectors, _) = frame.target.lanes, _block_of(frame.target)
        bias = frame.pointer(self.bias, [channel]).load().splat(lanes)
        sums: Sequence[Variable] = [frame.variable(bias) for _ in range(vectors)]
        start, stop = ((frame.pointer(self.starts, [channel]) + n).load().to(INDEX) for n in (0, 1))
        with frame.loop(start, stop) as entry:
            weight = (frame.pointer(self.weights) + entry).load()
            inputs = frame.pointer(self.across) + (frame.pointer(self.places) + entry).load()
            for n, total in enumerate(sums):
                total.value = (inputs + n * lanes).load(lanes).muladd(weight, total.value)
        for n, total in enumerate(sums):
            frame.pointer(self.sums, [number, n * lanes]).store(total.value)

    def _write(self, frame: Frame, first: Index, pixel: Index, channel: Index, count: int) -> None:
        lanes = frame.target.lanes
        rows = [frame.pointer(self.sums, [min(n, count - 1), pixel]) for n in range(lanes)]
        results = transposed([row.load(lanes) for row in rows])
        for position, result in zip(self._positions(frame, first), results, strict=True):
            piece = Piece((), Block(0, count, lanes), result)
            Writer(frame, self.epilogue, [*position, channel]).write([piece])


def sparse(
    target: Target, window: Window, linear: Linear, finish: Callable[[Expression], Epilogue]
) -> list[Action] | None:
    """None unless the layer is of that kind and is expected to be faster so."""
    vectors, weight_cost = _block_of(target)
    x, size = window.image, vectors * target.lanes
    if not (linear.is_float and linear.is_packable and is_static(x.shape)) or target.lanes == 1:
        return None
    channels, *taps, depth = linear.filters.shape
    is_pointwise = taps == [1, 1] and x.shape[1:] == (*window.outputs, depth)
    if not is_pointwise or not window.padding.is_empty or target.frugal or target.in_bfloat:
        return None
    pixels, filters = static(product(x.shape[:-1])), linear.filters.reshape(channels, depth)
    cost = np.count_nonzero(filters) * weight_cost + (depth + channels) * _CHANNEL_COST
    plain = pixels * depth * (channels + -channels % target.lanes)
    if cost * (pixels + -pixels % size) >= MOST_COST * plain:
        return None
    outputs, inputs = np.nonzero(filters)
    guard = Guard.new()
    kernel = SparseProduct(
        x,
        View.constant(np.searchsorted(outputs, np.arange(channels + 1)).astype(np.int32)),
        View.constant(np.append(inputs * size, 0).astype(np.int32)).at(0),
        View.constant(np.append(filters[outputs, inputs], np.float32(0))).at(0),
        linear.bias or View.constant(np.zeros(channels, np.float32)),
        finish(linear.finished(RESULT)),
        guard,
        View.scratch(DType.FLOAT32, (depth, size)),
        View.scratch(DType.FLOAT32, (target.lanes, size)),
    )
    return guard.around([kernel], target, window, linear, finish)

"""Keeps Winograd convolutions as accurate as direct ones, by finding the tiles that are not.

The transforms mix all of a tile's inputs, so each output's rounding error is proportional to the
largest values of the whole tile, and not to its own 3×3 window. That is harmless while the tile's
pixels have outputs of like magnitude. `TileCheck` flags the other tiles: those with an outlier, a
NaN, an all-zero window beside others, or a large offset that the filters or the bias cancel.
`DirectTiles` then recomputes only those. The check pools the output channels, so layers in which
one channel needs exactness on its own are left to direct convolution by `suits_winograd`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from roundel.ir import Array, Dim, DType
from roundel.ir.dims import ceil_div
from roundel.kernels.arithmetic import formulas, transcendental
from roundel.kernels.copy import copy_run
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.expression import Apply, Expression
from roundel.kernels.gemm.conv_gemm_plan import conv_gemm
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View, require_static
from roundel.lang import F32, I32, Index, Value, maximum, minimum
from roundel.lang.shuffles import reduce_each
from roundel.lang.targets import Target
from roundel.ops.core.shapes import WindowAxis

#: The largest ratio of magnitudes that a tile may hold. Winograd's error is a few millionths of
#: the greater, so the lesser stays within the float tolerance of 1e-4.
_MAX_MAGNITUDE_RATIO = 16
#: The largest ratio of the sums to the range of a fused clamp or tanh that follows them.
_MAX_SUM_OVER_RANGE = 16
#: With fewer output channels, all of a pixel's outputs are often small by chance.
_MIN_FILTERS = 4
#: A filter whose weights are all below this only produces its bias.
_NEGLIGIBLE_WEIGHT = 1e-30
#: Weights that are multiples of this give exact sums on masks and other integer-valued data.
_EXACT_WEIGHT_STEP = 2.0**-8
#: A 3×3 kernel is a difference filter if its sum is below this share of its absolute sum.
_ZERO_SUM_SHARE = 1e-3
#: Trained filters are told from designed ones by a few input channels, which is much quicker.
_SAMPLED_CHANNELS = 8


def suits_winograd(filters: Array) -> bool:
    """Checks that `TileCheck` is sufficient for these filters, given as [output, 3, 3, input].

    It is not for a filter whose direct sums are exact (as in counting a mask), a difference filter
    (Sobel, Laplacian), or one that ignores most of the input channels that the others read.
    """
    kernels = filters.reshape(len(filters), 9, -1)
    reads = np.asarray(kernels.any(axis=1))
    (live,) = np.nonzero(reads.any(axis=1))
    if len(live) < _MIN_FILTERS or 2 * reads[live].sum(axis=1).min() <= reads.any(axis=0).sum():
        return False
    suspects = live[_is_designed(kernels[live, :, :_SAMPLED_CHANNELS])]
    return not _is_designed(kernels[suspects]).any()


def _is_designed(kernels: Array) -> Array:
    """For each filter of [output, tap, input], whether it is an exact or a difference filter."""
    with np.errstate(over="ignore", invalid="ignore"):
        multiples = kernels / _EXACT_WEIGHT_STEP
        cancels = np.abs(kernels.sum(axis=1)) <= _ZERO_SUM_SHARE * np.abs(kernels).sum(axis=1)
    return np.asarray((multiples == np.rint(multiples)).all(axis=(1, 2)) | cancels.all(axis=1))


def _value_range(expression: Expression) -> tuple[float, float]:
    """Bounds on an epilogue's values, by interval arithmetic on clamps and squashing functions."""
    if isinstance(expression, int | float):
        return expression, expression
    if isinstance(expression, View) and not any(expression.strides):
        value = expression.restrided((), ()).value
        return (-inf, inf) if value is None else (value.item(), value.item())
    if not isinstance(expression, Apply):
        return -inf, inf
    formula = expression.formula
    if formula is transcendental.tanh:
        return -1, 1
    if formula is transcendental.logistic:
        # Its slope is a quarter, so it tolerates the errors of four times its range.
        return 0, 4
    if formula not in (formulas.clamp, formulas.minimum, formulas.maximum):
        return -inf, inf
    lows, highs = zip(*map(_value_range, expression.arguments), strict=True)
    if formula is formulas.clamp:
        (x_low, least, _), (x_high, _, greatest) = lows, highs
        return max(x_low, least), min(x_high, greatest)
    keep = min if formula is formulas.minimum else max
    return keep(lows), keep(highs)


@dataclass(frozen=True)
class TileCheck:
    """Compares the magnitudes of a tile's pixels: the greatest |output| / ‖filter‖ of each."""

    #: 1 / ‖filter‖ for each output channel, with zeros up to a whole vector.
    inverse_norms: View
    bias: View | None
    #: The largest magnitude whose error is within tolerance of a bounded activation's range.
    ceiling: View
    #: [batch, tile row, tile]: whether each tile must be recomputed.
    flags: View
    any_flagged: View

    @classmethod
    def of(
        cls, target: Target, operands: GemmOperands, epilogue: Epilogue, side: int
    ) -> "TileCheck":
        rows = operands.filters.reshape(len(operands.filters), -1)
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
        live = norms > _NEGLIGIBLE_WEIGHT
        inverses = np.pad(live / np.where(live, norms, 1), (0, -len(norms) % target.isa.lanes))
        largest_output = max(map(abs, _value_range(epilogue.expression)))
        ceiling = _MAX_SUM_OVER_RANGE * largest_output / np.fmax(norms.max(), _NEGLIGIBLE_WEIGHT)
        ceiling = np.fmin(ceiling, np.finfo(np.float32).max)
        batch, height, width, _ = epilogue.output.shape
        tiles = (ceil_div(length, side) for length in (height, width))
        return cls(
            View.constant(np.nan_to_num(inverses).astype(np.float32)),
            operands.bias,
            View.constant(np.array([ceiling], np.float32)),
            View.scratch(DType.BOOL, (batch, *tiles)),
            View.scratch(DType.BOOL, (1,)),
        )

    def magnitudes(
        self,
        builder: KernelBuilder,
        channel: Index,
        block: ChannelBlock,
        sums: Sequence[Value],
        product: Value,
    ) -> list[Value]:
        """Returns a block of channels' magnitudes: of each pixel's sums, and then of `product`.

        `product` is one value in the Winograd domain, which grows with an offset that the filters
        cancel. Magnitudes are the bits of floats as integers, which order NaN above every number.
        """
        inverse_norms = builder.pointer(self.inverse_norms, [channel]).load(block.lanes)

        def magnitude(value: Value) -> Value:
            return (value * inverse_norms).math("fabs").bitcast(I32)

        found = [magnitude(value) for value in (*sums, product)]
        if self.bias:
            # One pixel is enough to show a bias that cancels the sums.
            bias = builder.pointer(self.bias, [channel]).load(block.length, block.lanes)
            found[0] = minimum(magnitude(sums[0] + bias), found[0])
        return found

    def flag_tile(
        self, builder: KernelBuilder, tile: Sequence[Index], magnitudes: Sequence[Value]
    ) -> None:
        """Flags the tile or clears its flag, given the greatest `magnitudes` in each lane."""
        *pixels, product = magnitudes
        per_pixel = reduce_each(pixels, ReduceOp.MAX.combine)
        least, greatest = (fold.across_lanes(per_pixel) for fold in (ReduceOp.MIN, ReduceOp.MAX))
        # The product is about twice as large as the outputs on ordinary data.
        halved = ReduceOp.MAX.across_lanes(product).bitcast(F32) * 0.5
        greatest = maximum(greatest, halved.bitcast(I32)).bitcast(F32)
        # NaN fails both comparisons, and infinity the second.
        is_even = greatest <= least.bitcast(F32) * _MAX_MAGNITUDE_RATIO
        is_accurate = is_even & (greatest <= builder.pointer(self.ceiling).load())
        builder.pointer(self.flags, tile).store(0)
        with builder.when(~is_accurate):
            builder.pointer(self.flags, tile).store(1)
            builder.pointer(self.any_flagged).store(1)


@dataclass(frozen=True)
class DirectTiles(Kernel):
    """Recomputes the flagged tiles by direct convolution. Its rows are the rows of tiles."""

    image: View
    top: int
    left: int
    flags: View
    #: Scratch for one tile: its padded inputs and its sums, each [row, column, channel].
    patch: View
    sums: View
    #: The inlined GEMM from `patch` to `sums`.
    convolution: Kernel
    epilogue: Epilogue

    @classmethod
    def of(
        cls,
        target: Target,
        window: Window,
        weights: View,
        epilogue: Epilogue,
        flags: View,
        side: int,
    ) -> "DirectTiles":
        channels, _, _, depth = weights.shape
        patch = View.scratch(DType.FLOAT32, (1, side + 2, side + 2, depth))
        sums = View.scratch(DType.FLOAT32, (1, side, side, channels))
        (convolution,) = conv_gemm(
            target.with_options(threads=1).with_plain_sums(),
            Window(patch, (side, side), WindowAxis(3), WindowAxis(3)),
            GemmOperands(weights),
            lambda expression: Epilogue(sums, expression),
        )
        top, _, left, *_ = window.padding
        return cls(window.image, top, left, flags, patch.at(0), sums.at(0), convolution, epilogue)

    @property
    def rows(self) -> Dim:
        return self.flags.shape[0] * self.flags.shape[1]

    def emit(self, builder: KernelBuilder) -> None:
        side = require_static(self.sums.shape[0])
        with builder.loop(builder.start, builder.stop) as number:
            batch, row = builder.unravel(number, self.flags.shape[:2])
            with (
                builder.loop(0, builder.size(self.flags.shape[2])) as column,
                builder.when(builder.pointer(self.flags, [batch, row, column]).load().not_equal(0)),
            ):
                corner = batch, row * side, column * side
                self._gather(builder, *corner)
                with builder.part(builder.index(0), builder.index(side), {}):
                    self.convolution.emit(builder)
                self._write(builder, *corner)

    def _gather(self, builder: KernelBuilder, batch: Index, top: Index, left: Index) -> None:
        height, width, depth = map(builder.size, self.image.shape[1:])
        with builder.nest(self.patch.shape[:2]) as (y, x):
            row, column = builder.index(top + y - self.top), builder.index(left + x - self.left)
            into = builder.pointer(self.patch, [y, x])
            with builder.when((row >= 0) & (row < height) & (column >= 0) & (column < width)):
                copy_run(builder, into, builder.pointer(self.image, [batch, row, column]), depth)
            with builder.otherwise():
                copy_run(builder, into, builder.constant(F32, 0), depth)

    def _write(self, builder: KernelBuilder, batch: Index, top: Index, left: Index) -> None:
        height, width, channels = map(builder.size, self.epilogue.output.shape[1:])
        lanes = builder.isa.lanes
        with builder.nest(self.sums.shape[:2]) as (y, x):
            row, column = builder.index(top + y), builder.index(left + x)
            with builder.when((row < height) & (column < width)):
                for channel, length in builder.sweep(0, channels, lanes):
                    total = builder.pointer(self.sums, [y, x, channel]).load(length, lanes)
                    writer = EpilogueWriter(builder, self.epilogue, [batch, row, column, channel])
                    writer.write([OutputVector((), ChannelBlock(0, length, lanes), total)])

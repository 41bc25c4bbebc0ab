"""Implements sparse pointwise float convolution (SpMM), where a cost model says that it pays.

The non-zero weights are stored as compressed sparse rows (CSR). A block of pixels is transposed so
that each lane holds one pixel, and each weight is then a scalar for whole vectors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from roundel.ir import Dim, DType
from roundel.ir.dims import ceil_div, is_static, product, size_hint
from roundel.kernels.control import Action
from roundel.kernels.conv.finite_guard import FiniteGuard
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import INDEX, Index, Value, Variable, minimum, select
from roundel.lang.shuffles import transposed
from roundel.lang.targets import Isa, Target

# Costs are counted in multiply-adds of whole vectors, for a vector of pixels.
#: For transposing one input or output channel.
_CHANNEL_COST = 9
#: The sparse kernel must cost less than this share of the dense GEMM.
MAX_RELATIVE_COST = 0.85


def _block_of(isa: Isa) -> tuple[int, float]:
    """Returns the vectors of pixels in a block, and one weight's cost. NEON is bound by loads."""
    return (8, 1.9) if isa.has_lane_multiply else (4, 1.4)


@dataclass(frozen=True)
class SparseConv(Kernel):
    """A 1×1 convolution with CSR weights. Its rows are blocks of pixels, padded with the last."""

    x: View
    #: Where each output channel's weights start, and where the last one's end.
    row_starts: View
    #: For each non-zero weight, the offset of its input channel in `packed_input`.
    input_offsets: View
    weights: View
    bias: View
    epilogue: Epilogue
    guard: FiniteGuard
    #: Scratch for the transposed block: [input channel, pixel].
    packed_input: View
    #: Scratch for one vector of output channels: [output channel, pixel].
    sums: View

    @property
    def _pixels(self) -> Dim:
        return product(self.x.shape[:-1])

    @property
    def rows(self) -> Dim:
        return ceil_div(self._pixels, require_static(self.packed_input.shape[1]))

    def emit(self, builder: KernelBuilder) -> None:
        lanes, size = builder.isa.lanes, require_static(self.packed_input.shape[1])
        with (
            self.guard.watching(builder) as watch,
            builder.loop(builder.start, builder.stop) as block,
        ):
            with builder.loop(0, size, lanes) as pixel:
                self._transpose_input(builder, block * size + pixel, pixel, watch)
            for channel, count in builder.sweep(
                0, require_static(self.epilogue.output.shape[-1]), lanes
            ):
                with builder.loop(0, count) as number:
                    self._sparse_dot(builder, channel + number, number)
                with builder.loop(0, size, lanes) as pixel:
                    self._write(builder, block * size + pixel, pixel, channel, count)

    def _positions(self, builder: KernelBuilder, first: Index) -> list[list[Index]]:
        shape, last = self.x.shape[:-1], builder.size(self._pixels - 1)
        if is_static(shape[1:]):
            pixels = (minimum(builder.index(first + n), last) for n in range(builder.isa.lanes))
            return [builder.unravel(pixel, shape) for pixel in pixels]
        # Division by a run-time size is slow, so the other pixels count on from the first.
        positions = [builder.unravel(minimum(builder.index(first), last), shape)]
        one, zero = builder.index(1), builder.index(0)
        for n in range(1, builder.isa.lanes):
            position = list(positions[-1])
            carry = select(builder.index(first + n) <= last, one, zero)
            for axis in reversed(range(len(shape))):
                moved = position[axis] + carry
                wraps = moved.equals(builder.size(shape[axis]))
                position[axis], carry = select(wraps, zero, moved), select(wraps, one, zero)
            positions.append(position)
        return positions

    def _transpose_input(
        self, builder: KernelBuilder, first: Index, pixel: Index, watch: Callable[[Value], None]
    ) -> None:
        lanes = builder.isa.lanes
        pixels = [builder.pointer(self.x, position) for position in self._positions(builder, first)]
        for channel, count in builder.sweep(0, require_static(self.x.shape[-1]), lanes):
            loaded = [(pointer + channel).load(count, lanes) for pointer in pixels]
            into = builder.pointer(self.packed_input, [channel, pixel])
            for n, column in enumerate(transposed(loaded)[:count]):
                (into + n * require_static(self.packed_input.strides[0])).store(column)
            watch(sum(loaded[1:], loaded[0]))

    def _sparse_dot(self, builder: KernelBuilder, channel: Index, number: Index) -> None:
        lanes, (vectors, _) = builder.isa.lanes, _block_of(builder.isa)
        bias = builder.pointer(self.bias, [channel]).load().splat(lanes)
        sums: Sequence[Variable] = [builder.variable(bias) for _ in range(vectors)]
        start, stop = (
            (builder.pointer(self.row_starts, [channel]) + n).load().to(INDEX) for n in (0, 1)
        )
        with builder.loop(start, stop) as entry:
            weight = (builder.pointer(self.weights) + entry).load()
            inputs = (
                builder.pointer(self.packed_input)
                + (builder.pointer(self.input_offsets) + entry).load()
            )
            for n, accumulator in enumerate(sums):
                accumulator.value = (
                    (inputs + n * lanes).load(lanes).muladd(weight, accumulator.value)
                )
        for n, accumulator in enumerate(sums):
            builder.pointer(self.sums, [number, n * lanes]).store(accumulator.value)

    def _write(
        self, builder: KernelBuilder, first: Index, pixel: Index, channel: Index, count: int
    ) -> None:
        lanes = builder.isa.lanes
        rows = [builder.pointer(self.sums, [min(n, count - 1), pixel]) for n in range(lanes)]
        results = transposed([row.load(lanes) for row in rows])
        for position, result in zip(self._positions(builder, first), results, strict=True):
            vector = OutputVector((), ChannelBlock(0, count, lanes), result)
            EpilogueWriter(builder, self.epilogue, [*position, channel]).write([vector])


def sparse(
    target: Target,
    window: Window,
    operands: GemmOperands,
    make_epilogue: Callable[[Expression], Epilogue],
) -> list[Action] | None:
    """Returns None unless the layer is pointwise, and sparse enough to be faster this way."""
    vectors, weight_cost = _block_of(target.isa)
    x, size = window.image, vectors * target.isa.lanes
    if (
        not (operands.is_float and operands.is_packable and is_static(x.shape[-1:]))
        or target.isa.lanes == 1
    ):
        return None
    channels, *taps, depth = operands.filters.shape
    is_pointwise = taps == [1, 1] and x.shape[1:] == (*window.outputs, depth)
    if (
        not is_pointwise
        or not window.padding.is_empty
        or target.options.minimize_ram
        or target.options.bfloat16
    ):
        return None
    pixels = size_hint(product(x.shape[:-1]))
    filters = operands.filters.reshape(channels, depth)
    cost = np.count_nonzero(filters) * weight_cost + (depth + channels) * _CHANNEL_COST
    dense_cost = pixels * depth * ceil_div(channels, target.isa.lanes) * target.isa.lanes
    if cost * ceil_div(pixels, size) * size >= MAX_RELATIVE_COST * dense_cost:
        return None
    outputs, inputs = np.nonzero(filters)
    guard = FiniteGuard.new()
    # Viewing only their first entries keeps the count of weights out of the cache key. A spare
    # entry ensures that there is a first.
    kernel = SparseConv(
        x,
        View.constant(np.searchsorted(outputs, np.arange(channels + 1)).astype(np.int32)),
        View.constant(np.append(inputs * size, 0).astype(np.int32)).at(0),
        View.constant(np.append(filters[outputs, inputs], np.float32(0))).at(0),
        operands.bias or View.constant(np.zeros(channels, np.float32)),
        make_epilogue(operands.output_expression(RESULT)),
        guard,
        View.scratch(DType.FLOAT32, (depth, size)),
        View.scratch(DType.FLOAT32, (target.isa.lanes, size)),
    )
    return guard.around([kernel], target, window, operands, make_epilogue)

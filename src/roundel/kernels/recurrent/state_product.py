"""Multiplies a loop's state by constant weights, which the previous step left in the cache.

With a few rows the product takes as long as reading the weights does. So this GEMM reads them once
for any number of rows up to a full tile, and prefetches only those that outgrow the L2 cache. Every
other step takes the panels in reverse (a serpentine traversal), which starts with those that the
step before used last. That changes no sum.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from roundel.ir import Dim
from roundel.ir.dims import ceil_div
from roundel.kernels.arithmetic.formulas import add, multiply
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.gemm.microkernels.base import Int16DotMicrokernel, Microkernel
from roundel.kernels.gemm.microkernels.narrow_weights import narrow_weights_microkernel
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.joint_map import assign
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import CACHE_LINE, View, require_static
from roundel.lang import F32, I16, I32, Index, select
from roundel.lang.targets import Target

#: Weights up to this many times the L1 cache stay in L2 from step to step.
_CACHED_WEIGHTS = 16
_PREFETCH_BYTES = 4096


@dataclass(frozen=True)
class StateProduct(Kernel):
    """Its rows are the panels of weights."""

    #: [row, depth]
    state: View
    #: One panel after another, each as [depth, channel].
    weights: View
    bias: View | None
    #: An int32 that is 0 and 1 in alternate steps.
    parity: View
    #: [row, channel]
    epilogue: Epilogue
    microkernel: Microkernel
    tile_rows: int
    tile_channels: int
    prefetches: bool

    @property
    def rows(self) -> Dim:
        return ceil_div(self.epilogue.output.shape[1], self.tile_channels)

    def emit(self, builder: KernelBuilder) -> None:
        whole, rest = divmod(require_static(self.epilogue.output.shape[1]), self.tile_channels)
        is_reversed = builder.pointer(self.parity).load().not_equal(0)
        with builder.loop(builder.start, builder.stop) as position:
            panel = select(is_reversed, builder.start + builder.stop - 1 - position, position)
            if whole:
                with builder.when(panel < whole):
                    self._emit_panel(builder, panel * self.tile_channels, self.tile_channels)
            if rest:
                with builder.when(panel >= whole):
                    self._emit_panel(builder, whole * self.tile_channels, rest)

    def _row_tiles(self, builder: KernelBuilder) -> Iterator[tuple[Index, int]]:
        """Yields full tiles, and then one tile for all the remaining rows."""
        rows = builder.size(self.state.shape[0])
        if isinstance(rows, int):
            yield from builder.sweep(0, rows, self.tile_rows)
            return
        rest = rows % self.tile_rows
        with builder.loop(0, rows - rest, self.tile_rows) as row:
            yield row, self.tile_rows
        for count in range(1, self.tile_rows):
            with builder.when(rest.equals(count)):
                yield rows - count, count

    def _emit_panel(self, builder: KernelBuilder, channel: Index, channels: int) -> None:
        microkernel, depth = self.microkernel, require_static(self.state.shape[1])
        blocks = microkernel.blocks(channels)
        width, element = sum(block.lanes for block in blocks), self.weights.element
        panel = builder.pointer(self.weights, [channel * depth])
        sums, stride = F32 if self.state.element.is_float else I32, microkernel.depth
        for row, count in self._row_tiles(builder):
            initial = [
                (builder.pointer(self.bias, [channel]) + block.start).load(
                    block.length, block.lanes
                )
                if self.bias
                else builder.constant(sums.of(block.lanes), 0)
                for block in blocks
            ]
            accumulators = microkernel.init_accumulators(initial, count)
            states = [builder.pointer(self.state, [row + n]) for n in range(count)]
            with builder.loop(0, depth, stride) as step:
                weights, inputs = panel + step * width, [state + step for state in states]
                if self.prefetches:
                    for line in range(0, width * element.bytes, CACHE_LINE):
                        weights.prefetch(_PREFETCH_BYTES + line)
                microkernel.emit_steps(
                    accumulators, inputs, [weights], blocks, available=stride, padded=True
                )
            vectors = [
                OutputVector((n,), block, result)
                for n, results in enumerate(microkernel.results(accumulators, count))
                for block, result in zip(blocks, results, strict=True)
            ]
            EpilogueWriter(builder, self.epilogue, [row, channel]).write(vectors)


def flip_parity(parity: View) -> list[Kernel]:
    return assign((parity, add(multiply(parity, -1), 1)))


def _fills_vectors(target: Target, operands: GemmOperands) -> bool:
    channels, _, _, depth = operands.filters.shape
    return bool(min(channels, depth) >= target.isa.lanes)


def suits_state_product(target: Target, state: View, operands: GemmOperands) -> bool:
    """Arm's own microkernels and bfloat16 need other packings, so they keep the general GEMM."""
    isa, options = target.isa, target.options
    if isa.lanes < 8 or options.minimize_ram or options.bfloat16:
        return False
    if not (operands.is_packable and state.strides[-1] == 1):
        return False
    if not operands.is_float:
        return _suits_int16(target, state, operands)
    return operands.filters.dtype == np.float32 and _fills_vectors(target, operands)


def _suits_int16(target: Target, state: View, operands: GemmOperands) -> bool:
    """The general GEMM has a tile for any fixed batch, but takes a dynamic one to be large."""
    return (
        not isinstance(state.shape[0], int)
        and state.element == I16
        and target.isa.has_int16_dot
        and operands.multiplier is not None
        and not operands.input_zero_point
        and operands.filters.dtype == np.int8
        and operands.accumulator_type == I32
        and operands.filters.shape[3] % Int16DotMicrokernel.depth == 0
        and _fills_vectors(target, operands)
    )


def state_product(
    target: Target,
    state: View,
    operands: GemmOperands,
    make_epilogue: Callable[[Expression], Epilogue],
    parity: View,
) -> StateProduct:
    """Builds the kernel from `matmul`'s arguments, and packs the weights."""
    microkernel = Microkernel(target.isa)
    vectors = 4 if target.isa.registers >= 32 else 3
    if not operands.is_float:
        # The weights take a quarter of the loads, so one row needs more accumulators to keep busy.
        microkernel, vectors = Int16DotMicrokernel(target.isa), target.isa.registers // 4
    elif operands.filters.nbytes > target.options.cache_bytes:
        microkernel = narrow_weights_microkernel(target.isa, operands.filters) or microkernel
    tile_rows = max(rows for rows in range(1, 7) if microkernel.fits(rows, vectors))
    tile_channels = vectors * target.isa.lanes
    matrix = operands.filters.reshape(len(operands.filters), -1, microkernel.depth)
    panels = np.split(matrix, range(tile_channels, len(matrix), tile_channels))
    packed = np.concatenate([microkernel.pack(panel) for panel in panels])
    shape = state.shape[0], len(matrix)
    return StateProduct(
        state,
        View.constant(packed),
        operands.initial_accumulators,
        parity,
        make_epilogue(operands.output_expression(RESULT)).changed(lambda v: v.reshaped(shape)),
        microkernel,
        tile_rows,
        tile_channels,
        prefetches=packed.nbytes > _CACHED_WEIGHTS * target.options.cache_bytes,
    )

"""Computes running products, and running sums in chunks to limit the rounding error."""

from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector, load_block
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp, Reducer, summation_chunks
from roundel.kernels.view import View
from roundel.lang import Index


@dataclass(frozen=True)
class Scan(Kernel):
    #: [outer, the axis, inner], as is the output.
    x: View
    epilogue: Epilogue
    reducer: Reducer
    exclusive: bool
    reverse: bool

    @property
    def rows(self) -> Dim:
        return self.x.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        lanes = builder.isa.lanes
        with builder.loop(builder.start, builder.stop) as row:
            for column, count in builder.sweep(0, builder.size(self.x.shape[2]), lanes):
                self._scan(builder, row, column, ChannelBlock.of(count))

    def _scan(self, builder: KernelBuilder, row: Index, column: Index, block: ChannelBlock) -> None:
        length, combine = builder.size(self.x.shape[1]), self.reducer.fold.combine
        identity = self.reducer.start(builder, self.x, block.lanes)
        earlier = builder.variable(identity)
        # A chunk of a product could overflow where the whole product does not.
        is_sum = self.reducer.fold is ReduceOp.SUM
        for start, count in summation_chunks(builder, length) if is_sum else [(0, length)]:
            partial = builder.variable(identity)
            with builder.loop(start, start + count) as index:
                position = [row, length - 1 - index if self.reverse else index, column]
                loaded = load_block(builder, self.x, builder.pointer(self.x, position), block)
                before = partial.value
                partial.value = combine(before, self.reducer.term_of(builder, self.x, loaded, {}))
                total = combine(earlier.value, before if self.exclusive else partial.value)
                EpilogueWriter(builder, self.epilogue, position).write(
                    [OutputVector((), block, total)]
                )
            earlier.value = combine(earlier.value, partial.value)

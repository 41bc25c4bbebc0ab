"""Computes running products, and running sums in chunks to limit the rounding error."""

from collections.abc import Sequence
from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector, load_block
from roundel.kernels.gemm.microkernels.base import ChannelBlock, blocks_of
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp, Reducer, summation_chunks
from roundel.kernels.view import View
from roundel.lang import Index

#: Each step moves this many neighbouring vectors, so that cache lines are used whole.
_SIDE_BY_SIDE = 8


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
        lanes, inner = builder.isa.lanes, builder.size(self.x.shape[2])
        vectors = _SIDE_BY_SIDE if builder.target.has_fast_vectors else 1
        with builder.loop(builder.start, builder.stop) as number:
            # Going backward through all of memory keeps the CPU's prefetcher ahead.
            row = builder.start + builder.stop - 1 - number if self.reverse else number
            for column, count in builder.sweep(0, inner, vectors * lanes, lanes):
                self._scan(builder, row, column, blocks_of(count, lanes))

    def _scan(
        self, builder: KernelBuilder, row: Index, column: Index, blocks: Sequence[ChannelBlock]
    ) -> None:
        length, combine = builder.size(self.x.shape[1]), self.reducer.fold.combine
        identities = [self.reducer.start(builder, self.x, block.lanes) for block in blocks]
        totals = list(map(builder.variable, identities))
        # A chunk of a product could overflow where the whole product does not.
        is_sum = self.reducer.fold is ReduceOp.SUM
        for start, count in summation_chunks(builder, length) if is_sum else [(0, length)]:
            partials = list(map(builder.variable, identities))
            with builder.loop(start, start + count) as index:
                position = [row, length - 1 - index if self.reverse else index, column]
                first, vectors = builder.pointer(self.x, position), []
                for block, earlier, partial in zip(blocks, totals, partials, strict=True):
                    loaded = load_block(builder, self.x, first + block.start, block)
                    before = partial.value
                    term = self.reducer.term_of(builder, self.x, loaded, {})
                    partial.value = combine(before, term)
                    total = combine(earlier.value, before if self.exclusive else partial.value)
                    vectors.append(OutputVector((), block, total))
                EpilogueWriter(builder, self.epilogue, position).write(vectors)
            for earlier, partial in zip(totals, partials, strict=True):
                earlier.value = combine(earlier.value, partial.value)

"""Finds the k greatest of each row in order, with a heap of the best so far, in O(n log k)."""

from collections.abc import Iterator
from dataclasses import dataclass

from roundel.ir import DType
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector, load_block
from roundel.kernels.gemm.microkernels.base import ChannelBlock, blocks_of
from roundel.kernels.indexing.heap import Heap, HeapEntry
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View
from roundel.lang import I32, INDEX, Index, Value, select

_ONE = ChannelBlock.of(1)
_FILTERED_VECTORS = 2


def sort_key(x: Value) -> Value:
    """Returns an integer in the same order as x, with both zeros alike and NaN greatest."""
    if not x.type.is_float:
        return x
    bits = x.bitcast(I32)
    magnitude = bits & I32.limits[1]
    return select(x.not_equal(x), I32.limits[1], select(bits < 0, -magnitude, magnitude))


@dataclass(frozen=True)
class Ranking(Kernel):
    """Ranks each row, which has at least k elements.

    NaN is greatest; ties go to the lower index.
    """

    #: [rows, length]
    x: View
    #: [rows, k], both.
    values: Epilogue
    indices: View

    def load(
        self, builder: KernelBuilder, row: Index, index: Index, block: ChannelBlock = _ONE
    ) -> Value:
        return load_block(builder, self.x, builder.pointer(self.x, [row, index]), block)

    def write_result(
        self, builder: KernelBuilder, source: Index, row: Index, place: Index, index: Value
    ) -> None:
        """Stores an index, and the value that it has in the row `source` of `x`."""
        builder.pointer(self.indices, [row, place]).store(index.to(self.indices.element))
        value = self.load(builder, source, index.to(INDEX))
        EpilogueWriter(builder, self.values, [row, place]).write([OutputVector((), _ONE, value)])


@dataclass(frozen=True)
class TopK(Ranking):
    #: Scratch for the heap: [k], both.
    heap_keys: View
    heap_indices: View
    #: If given, the row of `x` that each row of the outputs is for.
    picks: View | None

    @classmethod
    def of(cls, x: View, values: Epilogue, indices: View, picks: View | None = None) -> "TopK":
        key_type = DType.INT64 if x.dtype is DType.INT64 else DType.INT32
        heap_keys = View.scratch(key_type, indices.shape[1:])
        heap_indices = View.scratch(DType.INT32, indices.shape[1:])
        return cls(x, values, indices, heap_keys, heap_indices, picks)

    def emit(self, builder: KernelBuilder) -> None:
        rows, k = map(builder.size, self.indices.shape)
        heap = Heap(
            builder,
            builder.pointer(self.heap_keys),
            builder.pointer(self.heap_indices),
            best_first=False,
        )
        with builder.when(builder.index(k) > 0), builder.loop(0, rows) as row:
            source = builder.pointer(self.picks, [row]).load().to(INDEX) if self.picks else row
            with builder.loop(0, k) as index:
                heap.write(index, self._entry(builder, source, index))
            heap.heapify(k)
            for index in self._contenders(builder, heap, source):
                entry = self._entry(builder, source, index)
                with builder.when(entry.key > heap.read(0).key):
                    heap.sift_down(entry, 0, k)
            # The worst leaves first, so the outputs fill from the end.
            with builder.loop(0, k) as iteration:
                last = k - 1 - iteration
                self.write_result(builder, source, row, last, heap.read(0).index)
                heap.sift_down(heap.read(last), 0, last)

    def _contenders(self, builder: KernelBuilder, heap: Heap, row: Index) -> Iterator[Index]:
        """Yields the indices from k on, but skips whole vectors in which nothing beats the root."""
        start, stop = builder.size(self.indices.shape[1]), builder.size(self.x.shape[1])
        if builder.target.has_fast_vectors and self.x.strides[1] == 1:
            size = _FILTERED_VECTORS * builder.isa.lanes
            end = stop - (stop - start) % size
            with builder.loop(start, end, size) as first:
                blocks = blocks_of(size, builder.isa.lanes)
                vectors = [self.load(builder, row, first + block.start, block) for block in blocks]
                greatest = ReduceOp.MAX.across_lanes(sort_key(ReduceOp.MAX.pairwise(vectors)))
                with builder.when(greatest > heap.read(0).key), builder.loop(0, size) as offset:
                    yield first + offset
            start = end
        with builder.loop(start, stop) as index:
            yield index

    def _entry(self, builder: KernelBuilder, row: Index, index: Index) -> HeapEntry:
        key = sort_key(self.load(builder, row, index))
        return HeapEntry(key, builder.index(index).to(I32))

"""Finds the k greatest of each row in order, with a heap of the best so far, in O(n log k)."""

from dataclasses import dataclass

from roundel.ir import DType
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector, load_block
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.indexing.heap import Heap, HeapEntry
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View
from roundel.lang import I32, INDEX, Index, Value, select

_ONE = ChannelBlock.of(1)


def sort_key(x: Value) -> Value:
    """Returns an integer in the same order as x, with both zeros alike and NaN greatest."""
    if not x.type.is_float:
        return x
    bits = x.bitcast(I32)
    magnitude = bits & I32.limits[1]
    return select(x.not_equal(x), I32.limits[1], select(bits < 0, -magnitude, magnitude))


@dataclass(frozen=True)
class TopK(Kernel):
    """Ranks each row, which has at least k elements.

    NaN is greatest; ties go to the lower index.
    """

    #: [rows, length]
    x: View
    #: [rows, k], both.
    values: Epilogue
    indices: View
    #: Scratch for the heap: [k], both.
    heap_keys: View
    heap_indices: View
    #: If given, the row of `x` that each row of the outputs is for.
    picks: View | None

    @classmethod
    def of(cls, x: View, values: Epilogue, indices: View, picks: View | None = None) -> "TopK":
        key_type = DType.INT64 if x.dtype is DType.INT64 else DType.INT32
        heap = (View.scratch(dtype, indices.shape[1:]) for dtype in (key_type, DType.INT32))
        return cls(x, values, indices, next(heap), next(heap), picks)

    def emit(self, builder: KernelBuilder) -> None:
        rows, k = map(builder.size, self.indices.shape)
        heap = Heap(
            builder, builder.pointer(self.heap_keys), builder.pointer(self.heap_indices), False
        )
        with builder.when(builder.index(k) > 0), builder.loop(0, rows) as row:
            source = builder.pointer(self.picks, [row]).load().to(INDEX) if self.picks else row
            with builder.loop(0, k) as index:
                heap.write(index, self._entry(builder, source, index))
            heap.heapify(k)
            with builder.loop(k, builder.size(self.x.shape[1])) as index:
                entry = self._entry(builder, source, index)
                with builder.when(entry.key > heap.read(0).key):
                    heap.sift_down(entry, 0, k)
            # The worst leaves first, so the outputs fill from the end.
            with builder.loop(0, k) as iteration:
                last, leaving = k - 1 - iteration, heap.read(0).index
                builder.pointer(self.indices, [row, last]).store(leaving.to(self.indices.element))
                value = self._load(builder, source, leaving.to(INDEX))
                EpilogueWriter(builder, self.values, [row, last]).write(
                    [OutputVector((), _ONE, value)]
                )
                heap.sift_down(heap.read(last), 0, last)

    def _load(self, builder: KernelBuilder, row: Index, index: Index) -> Value:
        return load_block(builder, self.x, builder.pointer(self.x, [row, index]), _ONE)

    def _entry(self, builder: KernelBuilder, row: Index, index: Index) -> HeapEntry:
        key = sort_key(self._load(builder, row, index))
        return HeapEntry(key, builder.index(index).to(I32))

"""The k greatest of each row in order, by a heap of the best so far: n log k steps."""

from dataclasses import dataclass

from roundel.ir import DType
from roundel.kernels.epilogue import Epilogue, Piece, Writer, load_block
from roundel.kernels.gemm.microkernels.base import Block
from roundel.kernels.indexing.heap import Entry, Heap
from roundel.kernels.kernel import Frame, Kernel
from roundel.kernels.view import View
from roundel.lang import I32, INDEX, Index, Value, select

_ONE = Block.of(1)


@dataclass(frozen=True)
class TopK(Kernel):
    """NaN is the greatest, and ties go to the lower index. No row is shorter than k."""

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

    def emit(self, frame: Frame) -> None:
        rows, k = map(frame.size, self.indices.shape)
        heap = Heap(frame, frame.pointer(self.heap_keys), frame.pointer(self.heap_indices), False)
        with frame.when(frame.index(k) > 0), frame.loop(0, rows) as row:
            source = frame.pointer(self.picks, [row]).load().to(INDEX) if self.picks else row
            with frame.loop(0, k) as index:
                heap.write(index, self._entry(frame, source, index))
            heap.arrange(k)
            with frame.loop(k, frame.size(self.x.shape[1])) as index:
                entry = self._entry(frame, source, index)
                with frame.when(entry.key > heap.read(0).key):
                    heap.sink(entry, 0, k)
            # The worst leaves first, so the outputs fill from the end.
            with frame.loop(0, k) as turn:
                last, leaving = k - 1 - turn, heap.read(0).index
                frame.pointer(self.indices, [row, last]).store(leaving.to(self.indices.element))
                value = self._load(frame, source, leaving.to(INDEX))
                Writer(frame, self.values, [row, last]).write([Piece((), _ONE, value)])
                heap.sink(heap.read(last), 0, last)

    def _load(self, frame: Frame, row: Index, index: Index) -> Value:
        return load_block(frame, self.x, frame.pointer(self.x, [row, index]), _ONE)

    def _entry(self, frame: Frame, row: Index, index: Index) -> Entry:
        key = x = self._load(frame, row, index)
        if x.type.is_float:
            # Integers in the same order as the floats, with both zeros alike.
            bits = x.bits_as(I32)
            magnitude = bits & I32.limits[1]
            key = select(x.differs(x), I32.limits[1], select(bits < 0, -magnitude, magnitude))
        return Entry(key, frame.index(index).to(I32))

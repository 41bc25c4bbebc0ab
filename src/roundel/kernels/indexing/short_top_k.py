"""Finds the k greatest of short rows without branches, by selection or by counting ranks.

Each element's sort key and its index are packed into one int64, so that no two are equal and one
comparison also breaks ties.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import log, log2

from roundel.ir import Dim, DType
from roundel.ir.dims import ceil_div
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.indexing.top_k import Ranking, TopK, sort_key
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View, require_static
from roundel.lang import I32, I64, INDEX, Index, Value, maximum, select
from roundel.lang.targets import Target

_LEAST_KEY = I64.limits[0]
_MAX_LENGTH = 2048
#: Rough cycles for a horizontal maximum, and for one level of sifting in a heap.
_ACROSS_LANES_CYCLES, _SIFT_CYCLES = 25, 12


@dataclass(frozen=True)
class _ShortTopK(Ranking):
    #: Scratch for one row's packed keys, in whole vectors.
    keys: View

    @property
    def rows(self) -> Dim:
        return self.x.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        with builder.loop(builder.start, builder.stop) as row:
            self._pack_keys(builder, row)
            for place, index in self._ranked(builder):
                self.write_result(builder, row, row, place, index)

    def _pack_keys(self, builder: KernelBuilder, row: Index) -> None:
        lanes = builder.isa.lanes_of(I64)
        for start, count in builder.sweep(0, builder.size(self.x.shape[1]), lanes):
            key = sort_key(self.load(builder, row, start, ChannelBlock(0, count, lanes))).to(I64)
            # The low half falls as the index rises, and never reaches the padding's 0.
            earliness = builder.constant(key.type, tuple(2**32 - 1 - n for n in range(lanes)))
            packed = (key << 32) | (earliness - builder.index(start).to(I64))
            builder.pointer(self.keys, [start]).store(ReduceOp.MAX.masked(packed, count))

    def _ranked(self, builder: KernelBuilder) -> Iterator[tuple[Index, Value]]:
        """Yields, inside a loop, each place in the outputs and the index that belongs there."""
        raise NotImplementedError


@dataclass(frozen=True)
class SelectedTopK(_ShortTopK):
    """Takes k passes, each for the greatest key below the one before."""

    def _ranked(self, builder: KernelBuilder) -> Iterator[tuple[Index, Value]]:
        lanes = builder.isa.lanes_of(I64)
        limit = builder.variable(builder.constant(I64, I64.limits[1]))
        with builder.loop(0, builder.size(self.indices.shape[1])) as place:
            best = builder.variable(builder.constant(I64.of(lanes), _LEAST_KEY))
            with builder.loop(0, builder.size(self.keys.shape[0]), lanes) as start:
                keys = builder.pointer(self.keys, [start]).load(lanes)
                best.value = maximum(best.value, select(keys <= limit.value, keys, _LEAST_KEY))
            greatest = ReduceOp.MAX.across_lanes(best.value)
            limit.value = greatest - 1
            yield place, ~greatest.to(I32)


@dataclass(frozen=True)
class CountedTopK(_ShortTopK):
    """Counts for each element how many keys are greater, which is its place."""

    #: Scratch, both: each element's place, and the element at each place.
    places: View
    order: View

    def _ranked(self, builder: KernelBuilder) -> Iterator[tuple[Index, Value]]:
        lanes, length = builder.isa.lanes_of(I64), builder.size(self.x.shape[1])
        for start, count in builder.sweep_vectors(self.keys.shape[0], lanes):
            firsts = [start + offset for offset in range(0, count, lanes)]
            own = [builder.pointer(self.keys, [first]).load(lanes) for first in firsts]
            counts = [builder.variable(builder.constant(I64.of(lanes), 0)) for _ in own]
            with builder.loop(0, length) as index:
                other = builder.pointer(self.keys, [index]).load()
                for keys, greater in zip(own, counts, strict=True):
                    greater.value = select(other > keys, greater.value + 1, greater.value)
            for first, greater in zip(firsts, counts, strict=True):
                builder.pointer(self.places, [first]).store(greater.value)
        with builder.loop(0, length) as index:
            place = builder.pointer(self.places, [index]).load().to(INDEX)
            builder.pointer(self.order, [place]).store(builder.index(index).to(I32))
        with builder.loop(0, builder.size(self.indices.shape[1])) as rank:
            yield rank, builder.pointer(self.order, [rank]).load()


def fastest_top_k(target: Target, x: View, values: Epilogue, indices: View) -> Kernel:
    """Chooses among the heap, selection and counting by a rough count of their cycles."""
    length, k = x.shape[1], indices.shape[1]
    is_fixed = isinstance(length, int) and isinstance(k, int)
    if not (is_fixed and target.has_fast_vectors and x.element.bits <= 32):
        return TopK.of(x, values, indices)
    length, k, lanes = require_static(length), require_static(k), target.isa.lanes_of(I64)
    if not 0 < k <= length <= _MAX_LENGTH:
        return TopK.of(x, values, indices)
    vectors = ceil_div(length, lanes)
    by_heap = length + k * (2 + log(length / k)) * (2 + log2(k)) * _SIFT_CYCLES
    by_selection, by_counting = k * (2 * vectors + _ACROSS_LANES_CYCLES), length * (vectors + 2)
    keys, places = (View.scratch(DType.INT64, (vectors * lanes,)) for _ in range(2))
    if by_heap < min(by_selection, by_counting):
        return TopK.of(x, values, indices)
    if by_selection < by_counting:
        return SelectedTopK(x, values, indices, keys)
    return CountedTopK(x, values, indices, keys, places, View.scratch(DType.INT32, (length,)))

"""Implements NMS for many classes, comparing a candidate with a vector of chosen boxes at once."""

from dataclasses import dataclass

from roundel.ir import Dim, DType
from roundel.kernels.indexing.heap import Heap
from roundel.kernels.indexing.nms import Box, gather_candidates
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View
from roundel.lang import F32, I32, I64, INDEX, Index, Value, maximum, minimum, select


@dataclass(frozen=True)
class SelectForEachClass(Kernel):
    """Chooses boxes as `ops.vision.batched_nms` does. Rows past the count are left as they were."""

    #: [image, box, 4] and [image, class, box]
    boxes: View
    scores: View
    #: One number each.
    limit: View
    overlap: View
    floor: View
    #: [row, 3], and one number.
    chosen: View
    count: View
    #: Scratch: the heap's keys and indices, and the corners of a class's chosen boxes as [4, box].
    keys: View
    indices: View
    corners: View

    @staticmethod
    def scratch_for(boxes: Dim, most_chosen: Dim, lanes: int) -> tuple[View, View, View]:
        return (
            View.scratch(DType.FLOAT32, (boxes,)),
            View.scratch(DType.INT32, (boxes,)),
            View.scratch(DType.FLOAT32, (4, most_chosen + lanes)),
        )

    def emit(self, builder: KernelBuilder) -> None:
        heap = Heap(
            builder, builder.pointer(self.keys), builder.pointer(self.indices), best_first=True
        )
        boxes, lanes = builder.size(self.boxes.shape[1]), builder.isa.lanes
        asked = maximum(builder.pointer(self.limit).load(), 0)
        limit = minimum(asked, builder.index(boxes).to(I64)).to(INDEX)
        total = builder.variable(builder.index(0))
        with builder.nest(self.scores.shape[:2]) as (image, label):
            size = gather_candidates(builder, heap, self.scores, [image, label], self.floor)
            count = builder.variable(builder.index(0))
            with builder.while_(lambda: (size.value > 0) & (count.value < limit)):
                index = heap.read(0).index.to(INDEX)
                size.value -= 1
                heap.sift_down(heap.read(size.value), 0, size.value)
                box = Box.load(builder.pointer(self.boxes, [image, index]))
                with builder.when(self._survives(builder, box, count.value)):
                    for number, corner in enumerate([*box.least, *box.greatest]):
                        place = builder.pointer(self.corners, [number, count.value])
                        if lanes > 1:
                            # A new vector starts with empty boxes, which overlap nothing.
                            with builder.when((count.value & (lanes - 1)).equals(0)):
                                place.store(builder.constant(F32.of(lanes), 0.0))
                        place.store(corner)
                    for column, entry in enumerate([image, label, index]):
                        place = builder.pointer(self.chosen, [total.value, column])
                        place.store(builder.index(entry).to(I64))
                    count.value += 1
                    total.value += 1
        builder.pointer(self.count).store(total.value.to(I64))

    def _survives(self, builder: KernelBuilder, box: Box, count: Index) -> Value:
        lanes, most = builder.isa.lanes, builder.pointer(self.overlap).load()
        first, hits = builder.variable(builder.index(0)), builder.variable(builder.constant(I32, 0))
        with builder.while_(lambda: hits.value.equals(0) & (first.value < count)):
            corners = [
                builder.pointer(self.corners, [n, first.value]).load(lanes) for n in range(4)
            ]
            is_hit = Box(corners[:2], corners[2:]).overlap(box) > most
            flags = select(is_hit, builder.constant(I32, 1), 0)
            hits.value = ReduceOp.MAX.across_lanes(flags)
            first.value += lanes
        return hits.value.equals(0)

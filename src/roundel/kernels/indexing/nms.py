"""Implements non-maximum suppression (NMS), with a heap so that only needed boxes are sorted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from roundel.ir import DType
from roundel.kernels.indexing.heap import Heap, HeapEntry
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View
from roundel.lang import BOOL, I32, INDEX, Index, Pointer, Value, Variable, maximum, minimum, select
from roundel.lang.libm.exponential import exp_of_negative


class Box(NamedTuple):
    #: Both are y and x.
    least: Sequence[Value]
    greatest: Sequence[Value]

    @classmethod
    def load(cls, first: Pointer, step: Index = 1) -> "Box":
        """Reads any two opposite corners."""
        y1, x1, y2, x2 = ((first + n * step).load() for n in range(4))
        return cls((minimum(y1, y2), minimum(x1, x2)), (maximum(y1, y2), maximum(x1, x2)))

    @property
    def area(self) -> Value:
        return (self.greatest[0] - self.least[0]) * (self.greatest[1] - self.least[1])

    def overlap(self, other: "Box") -> Value:
        """Returns the intersection over union (IoU)."""
        height, width = (
            minimum(self.greatest[axis], other.greatest[axis])
            - maximum(self.least[axis], other.least[axis])
            for axis in (0, 1)
        )
        area = self.area
        other_area = other.area
        intersection = maximum(height, 0.0) * maximum(width, 0.0)
        return select(
            (area > 0.0) & (other_area > 0.0),
            intersection / (area + other_area - intersection),
            0.0,
        )


def gather_candidates(
    builder: KernelBuilder, heap: Heap, scores: View, row: Sequence[Index], floor: View
) -> Variable:
    """Makes a heap of the boxes whose scores in one row are above `floor`, and returns its size."""
    size, least = builder.variable(builder.index(0)), builder.pointer(floor).load()
    with builder.loop(0, builder.size(scores.shape[-1])) as box:
        score = builder.pointer(scores, [*row, box]).load()
        with builder.when(score > least):
            heap.write(size.value, HeapEntry(score, builder.index(box).to(I32)))
            size.value += 1
    heap.heapify(size.value)
    return size


@dataclass(frozen=True)
class SelectBoxes(Kernel):
    """Chooses boxes for each class, as `ops.nn.nms` does. Fails if sigma is negative.

    Outputs past a class's count are left as they were.
    """

    #: [boxes, 4] and [classes, boxes]
    boxes: View
    scores: View
    #: One number each, as in `NmsCriteria`.
    overlap: View
    floor: View
    sigma: View | None
    #: Whether a chosen box stays a candidate until it suppresses itself.
    repeats: bool
    #: [classes, limit], [classes, limit] and [classes]
    chosen: View
    chosen_scores: View
    counts: View
    #: Scratch, each [boxes]: the heap's keys and indices, and for each box how many of the chosen
    #: it has been compared with.
    scratch: tuple[View, ...]

    @staticmethod
    def scratch_for(boxes: View) -> tuple[View, ...]:
        dtypes = DType.FLOAT32, DType.INT32, DType.INT32
        return tuple(View.scratch(dtype, boxes.shape[:1]) for dtype in dtypes)

    def emit(self, builder: KernelBuilder) -> None:
        if self.sigma:
            with builder.when(builder.pointer(self.sigma).load() < 0.0):
                builder.fail(0)
        keys, indices, compared = self.scratch
        heap = Heap(builder, builder.pointer(keys), builder.pointer(indices), best_first=True)
        with builder.loop(0, builder.size(self.scores.shape[0])) as row:
            size = gather_candidates(builder, heap, self.scores, [row], self.floor)
            with builder.loop(0, size.value) as place:
                builder.pointer(compared, [heap.read(place).index.to(INDEX)]).store(0)
            limit = minimum(size.value, builder.size(self.chosen.shape[1]))
            count = builder.variable(builder.index(0))
            with builder.while_(lambda: (size.value > 0) & (count.value < limit)):
                self._consider_best(builder, heap, row, size, count)
            builder.pointer(self.counts, [row]).store(count.value.to(I32))

    def _consider_best(
        self, builder: KernelBuilder, heap: Heap, row: Index, size: Variable, count: Variable
    ) -> None:
        """Drops the best candidate, chooses it, or puts it back with a lower score."""
        best = heap.read(0)
        compared = builder.pointer(self.scratch[2], [best.index.to(INDEX)])
        survives, score = self._compare(builder, row, best, compared.load().to(INDEX), count.value)
        compared.store(count.value.to(I32))
        with builder.when(survives & score.equals(best.key)):
            builder.pointer(self.chosen, [row, count.value]).store(best.index)
            builder.pointer(self.chosen_scores, [row, count.value]).store(score)
            count.value += 1
        stays = survives & (score > builder.pointer(self.floor).load())
        if not self.repeats:
            stays &= score.not_equal(best.key)
        last = heap.read(size.value - 1)
        size.value = select(stays, size.value, size.value - 1)
        entry = HeapEntry(select(stays, score, last.key), select(stays, best.index, last.index))
        heap.sift_down(entry, 0, size.value)

    def _compare(
        self, builder: KernelBuilder, row: Index, candidate: HeapEntry, first: Value, end: Value
    ) -> tuple[Value, Value]:
        """Returns whether a candidate survives a range of the chosen boxes, and its new score."""
        box, max_overlap = self._box(builder, candidate.index), builder.pointer(self.overlap).load()
        score, iteration = builder.variable(candidate.key), builder.variable(end)
        survives = builder.variable(builder.constant(BOOL, True))
        with builder.while_(lambda: survives.value & (iteration.value > first)):
            iteration.value -= 1
            other = builder.pointer(self.chosen, [row, iteration.value]).load()
            overlap = box.overlap(self._box(builder, other))
            survives.value = ~(overlap >= max_overlap)
            if self.sigma:
                sigma = builder.pointer(self.sigma).load()
                with builder.when(sigma > 0.0):
                    score.value *= exp_of_negative(-0.5 / sigma * overlap * overlap)
        return survives.value, score.value

    def _box(self, builder: KernelBuilder, index: Value) -> Box:
        first = builder.pointer(self.boxes, [index.to(INDEX)])
        return Box.load(first, builder.size(self.boxes.strides[1]))

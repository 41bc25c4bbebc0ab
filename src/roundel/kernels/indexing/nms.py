"""Non-maximum suppression, with the candidates in a heap so that only those needed are sorted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from roundel.ir import DType
from roundel.kernels.indexing.heap import Entry, Heap
from roundel.kernels.kernel import Frame, Kernel
from roundel.kernels.view import View
from roundel.lang import BOOL, I32, INDEX, Index, Value, Variable, maximum, minimum, select
from roundel.lang.libm.exponential import exp_of_negative


class _Box(NamedTuple):
    #: Both are y and x.
    least: Sequence[Value]
    greatest: Sequence[Value]

    @property
    def area(self) -> Value:
        return (self.greatest[0] - self.least[0]) * (self.greatest[1] - self.least[1])

    def overlap(self, other: "_Box") -> Value:
        """The intersection over the union."""
        height, width = (
            minimum(self.greatest[axis], other.greatest[axis])
            - maximum(self.least[axis], other.least[axis])
            for axis in (0, 1)
        )
        mine, theirs, shared = self.area, other.area, maximum(height, 0.0) * maximum(width, 0.0)
        return select((mine > 0.0) & (theirs > 0.0), shared / (mine + theirs - shared), 0.0)


@dataclass(frozen=True)
class Suppress(Kernel):
    """Chooses boxes for each class, as `ops.nn.nms` does. Fails if sigma is negative.

    Outputs past a class's count are left as they were.
    """

    #: [boxes, 4] and [classes, boxes]
    boxes: View
    scores: View
    #: One number each, as in `Criteria`.
    overlap: View
    floor: View
    sigma: View | None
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

    def emit(self, frame: Frame) -> None:
        if self.sigma:
            with frame.when(frame.pointer(self.sigma).load() < 0.0):
                frame.fail(0)
        heap = Heap(frame, frame.pointer(self.scratch[0]), frame.pointer(self.scratch[1]), True)
        with frame.loop(0, frame.size(self.scores.shape[0])) as row:
            size = self._gather_candidates(frame, heap, row)
            limit = minimum(size.value, frame.size(self.chosen.shape[1]))
            count = frame.variable(frame.index(0))
            with frame.while_(lambda: (size.value > 0) & (count.value < limit)):
                self._consider_best(frame, heap, row, size, count)
            frame.pointer(self.counts, [row]).store(count.value.to(I32))

    def _gather_candidates(self, frame: Frame, heap: Heap, row: Index) -> Variable:
        size, floor = frame.variable(frame.index(0)), frame.pointer(self.floor).load()
        with frame.loop(0, frame.size(self.scores.shape[1])) as box:
            score = frame.pointer(self.scores, [row, box]).load()
            with frame.when(score > floor):
                heap.write(size.value, Entry(score, frame.index(box).to(I32)))
                frame.pointer(self.scratch[2], [box]).store(0)
                size.value += 1
        heap.arrange(size.value)
        return size

    def _consider_best(
        self, frame: Frame, heap: Heap, row: Index, size: Variable, count: Variable
    ) -> None:
        """Drops the best candidate, chooses it, or puts it back with a lower score."""
        best = heap.read(0)
        compared = frame.pointer(self.scratch[2], [best.index.to(INDEX)])
        survives, score = self._compare(frame, row, best, compared.load().to(INDEX), count.value)
        compared.store(count.value.to(I32))
        with frame.when(survives & score.equals(best.key)):
            frame.pointer(self.chosen, [row, count.value]).store(best.index)
            frame.pointer(self.chosen_scores, [row, count.value]).store(score)
            count.value += 1
        stays = survives & (score > frame.pointer(self.floor).load())
        if not self.repeats:
            stays &= score.differs(best.key)
        last = heap.read(size.value - 1)
        size.value = select(stays, size.value, size.value - 1)
        entry = Entry(select(stays, score, last.key), select(stays, best.index, last.index))
        heap.sink(entry, 0, size.value)

    def _compare(
        self, frame: Frame, row: Index, candidate: Entry, first: Value, end: Value
    ) -> tuple[Value, Value]:
        """Whether a candidate survives some of the chosen boxes, and with what score."""
        box, too_much = self._box(frame, candidate.index), frame.pointer(self.overlap).load()
        score, turn = frame.variable(candidate.key), frame.variable(end)
        survives = frame.variable(frame.constant(BOOL, True))
        with frame.while_(lambda: survives.value & (turn.value > first)):
            turn.value -= 1
            other = frame.pointer(self.chosen, [row, turn.value]).load()
            overlap = box.overlap(self._box(frame, other))
            survives.value = ~(overlap >= too_much)
            if self.sigma:
                sigma = frame.pointer(self.sigma).load()
                with frame.when(sigma > 0.0):
                    score.value *= exp_of_negative(-0.5 / sigma * overlap * overlap)
        return survives.value, score.value

    def _box(self, frame: Frame, index: Value) -> _Box:
        y1, x1, y2, x2 = (frame.pointer(self.boxes, [index.to(INDEX), n]).load() for n in range(4))
        return _Box((minimum(y1, y2), minimum(x1, x2)), (maximum(y1, y2), maximum(x1, x2)))

"""Writing out a detector's results, once its boxes are chosen and their classes ranked."""

from dataclasses import dataclass
from math import inf

from roundel.kernels.kernel import Frame, Kernel
from roundel.kernels.view import View, static
from roundel.lang import F32, INDEX, Index, Value


@dataclass(frozen=True)
class _Detections(Kernel):
    """Slots of the outputs that have no detection are left as they were."""

    #: [boxes, 4]
    boxes: View
    #: What `Suppress` gives: [classes, limit].
    chosen: View
    #: What `TopK` gives: [rows, k], both.
    top_scores: View
    top_indices: View
    #: The boxes [slots, 4], the classes [slots], the scores [slots], and the count.
    outputs: tuple[View, ...]

    def _report(self, frame: Frame, slot: Index, box: Value, category: Value, score: Value) -> None:
        boxes, classes, scores, _ = self.outputs
        for coordinate in range(4):
            source = frame.pointer(self.boxes, [box.to(INDEX), coordinate])
            frame.pointer(boxes, [slot, coordinate]).store(source.load())
        frame.pointer(classes, [slot]).store(category.to(F32))
        frame.pointer(scores, [slot]).store(score)

    def _top(self, frame: Frame, row: Index, rank: Index) -> tuple[Value, Value]:
        index = frame.pointer(self.top_indices, [row, rank]).load().to(INDEX)
        return index, frame.pointer(self.top_scores, [row, rank]).load()


@dataclass(frozen=True)
class DetectionsByBox(_Detections):
    """Each row of the ranking has the best classes of one chosen box."""

    count: View
    slots_per_box: int

    def emit(self, frame: Frame) -> None:
        count = frame.pointer(self.count).load()
        ranks = static(self.top_scores.shape[1])
        with frame.loop(0, count.to(INDEX)) as number, frame.loop(0, ranks) as rank:
            box = frame.pointer(self.chosen, [0, number]).load()
            slot = number * self.slots_per_box + rank
            self._report(frame, slot, box, *self._top(frame, number, rank))
        frame.pointer(self.outputs[3]).store(count.to(F32))


@dataclass(frozen=True)
class DetectionsByClass(_Detections):
    """The ranking is one row, of all that any class chose. An unused place scores -inf."""

    def emit(self, frame: Frame) -> None:
        limit = static(self.chosen.shape[1])
        with frame.loop(0, static(self.top_scores.shape[1])) as slot:
            index, score = self._top(frame, 0, slot)
            with frame.when(score > -inf):
                box = frame.pointer(self.chosen, [index // limit, index % limit]).load()
                self._report(frame, slot, box, index // limit, score)
                frame.pointer(self.outputs[3]).store(frame.index(slot + 1).to(F32))

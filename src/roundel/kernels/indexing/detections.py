"""Writes a detector's outputs, after non-maximum suppression and the ranking of classes."""

from dataclasses import dataclass
from math import inf

from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import F32, INDEX, Index, Value


@dataclass(frozen=True)
class _Detections(Kernel):
    """The base of both output kernels. Slots with no detection are left unchanged."""

    #: [boxes, 4]
    boxes: View
    #: The result of `SelectBoxes`: [classes, limit].
    chosen: View
    #: The results of `TopK`: both [rows, k].
    top_scores: View
    top_indices: View
    #: The boxes [slots, 4], the classes [slots], the scores [slots], and the count.
    outputs: tuple[View, ...]

    def _report(
        self, builder: KernelBuilder, slot: Index, box: Value, category: Value, score: Value
    ) -> None:
        boxes, classes, scores, _ = self.outputs
        for coordinate in range(4):
            source = builder.pointer(self.boxes, [box.to(INDEX), coordinate])
            builder.pointer(boxes, [slot, coordinate]).store(source.load())
        builder.pointer(classes, [slot]).store(category.to(F32))
        builder.pointer(scores, [slot]).store(score)

    def _top(self, builder: KernelBuilder, row: Index, rank: Index) -> tuple[Value, Value]:
        index = builder.pointer(self.top_indices, [row, rank]).load().to(INDEX)
        return index, builder.pointer(self.top_scores, [row, rank]).load()


@dataclass(frozen=True)
class DetectionsByBox(_Detections):
    """Reports the best classes of each chosen box, which has one row of the ranking."""

    count: View
    slots_per_box: int

    def emit(self, builder: KernelBuilder) -> None:
        count = builder.pointer(self.count).load()
        ranks = require_static(self.top_scores.shape[1])
        with builder.loop(0, count.to(INDEX)) as number, builder.loop(0, ranks) as rank:
            box = builder.pointer(self.chosen, [0, number]).load()
            slot = number * self.slots_per_box + rank
            self._report(builder, slot, box, *self._top(builder, number, rank))
        builder.pointer(self.outputs[3]).store(count.to(F32))


@dataclass(frozen=True)
class DetectionsByClass(_Detections):
    """Reports the best of all classes' boxes, ranked in one row. Unused entries score -inf."""

    def emit(self, builder: KernelBuilder) -> None:
        limit = require_static(self.chosen.shape[1])
        with builder.loop(0, require_static(self.top_scores.shape[1])) as slot:
            index, score = self._top(builder, 0, slot)
            with builder.when(score > -inf):
                box = builder.pointer(self.chosen, [index // limit, index % limit]).load()
                self._report(builder, slot, box, index // limit, score)
                builder.pointer(self.outputs[3]).store(builder.index(slot + 1).to(F32))

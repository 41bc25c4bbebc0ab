"""Declares non-maximum suppression (NMS) for each class of each image, as ONNX defines it."""

from typing import ClassVar

import numpy as np

from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.dims import minimum
from roundel.ir.guards import must_equal
from roundel.ops.core.checks import expect, expect_equal, expect_one_element, expect_rank
from roundel.ops.core.declaration import InferredShape, Operator
from roundel.ops.core.registry import custom_operator
from roundel.ops.nn.nms import NmsCriteria, suppress
from roundel.ops.numerics.fixed_point import INT32_MAX

NMS_CODE = "RoundelNms"
PADDED_NMS_CODE = "RoundelPaddedNms"


class BatchedNmsBase(Operator):
    #: [image, box, two opposite corners] and [image, class, box]
    boxes: Tensor
    scores: Tensor
    #: The most boxes for each class of each image.
    limit: Tensor
    #: A box is dropped if its intersection over union with a chosen one is above this.
    overlap: Tensor
    #: A box needs a score above this.
    floor: Tensor

    signatures = ((*[DType.FLOAT32] * 2, DType.INT64, *[DType.FLOAT32] * 2, DType.INT64),)

    def check(self) -> None:
        boxes, scores = self.boxes, self.scores
        expect_rank(boxes, 3)
        expect_rank(scores, 3)
        expect(must_equal(boxes.shape[2], 4), f"tensor {boxes} needs four numbers for each box")
        expect_equal("the batch size", boxes, boxes.shape[0], scores, scores.shape[0])
        expect_equal("the number of boxes", boxes, boxes.shape[1], scores, scores.shape[2])
        expect_one_element(self.limit, self.overlap, self.floor)

    @property
    def most_per_class(self) -> Dim:
        count, limit = self.boxes.shape[1], self.limit.value
        if limit is None or limit.item() >= INT32_MAX:
            return count
        return minimum(count, max(limit.item(), 0))

    def capacity(self) -> Dim:
        return self.scores.shape[0] * self.scores.shape[1] * self.most_per_class

    def chosen(self, boxes: Array, scores: Array, *numbers: Array) -> Array:
        limit, overlap, floor = (number.reshape(-1)[0] for number in numbers)
        criteria = NmsCriteria(np.nextafter(overlap, np.float32(np.inf)), floor)
        rows = [
            (image, label, box)
            for image, label in np.ndindex(scores.shape[:2])
            for box in suppress(boxes[image], scores[image, label], max(limit, 0), criteria)[0]
        ]
        return np.array(rows, np.int64).reshape(-1, 3)


@custom_operator(NMS_CODE)
class BatchedNms(BatchedNmsBase):
    """A row of image, class and box for each box that overlaps no better one of its class."""

    sized_by_data = True

    def infer(self) -> InferredShape:
        return [None, 3]

    def evaluate(self, *inputs: Array) -> Array:
        return self.chosen(*inputs)


@custom_operator(PADDED_NMS_CODE)
class PaddedNms(BatchedNmsBase):
    """As RoundelNms, padded with zeros to the most rows that there can be; and their count."""

    output_count: ClassVar[int | None] = 2

    def infer_all(self) -> list[InferredShape]:
        return [[self.capacity(), 3], []]

    def evaluate(self, *inputs: Array) -> list[Array]:
        rows = self.chosen(*inputs)
        padding = self.output.static_shape[0] - len(rows)
        return [np.pad(rows, [(0, padding), (0, 0)]), np.array(len(rows), np.int64)]

"""Declares non-maximum suppression (NMS), which keeps the best boxes that do not overlap much."""

import heapq
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ir.guards import must_be_at_most, must_equal
from roundel.ops.core.checks import (
    expect,
    expect_equal,
    expect_one_element,
    expect_rank,
    known_dims,
)
from roundel.ops.core.declaration import InferredShape, Operator
from roundel.ops.core.faults import Fault, quoted
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Support


class NmsCriteria(NamedTuple):
    #: A box is dropped if its intersection over union with a chosen one is this or more.
    overlap: float
    #: A box needs a score above this.
    floor: float
    #: If positive, overlaps also lower a score, by exp(-overlap**2 / (2 * sigma)) each.
    sigma: float = 0.0
    #: Whether a chosen box stays a candidate until it suppresses itself, as in TFLite's builtins.
    repeats: bool = False
    exp: Callable[[Array], Array] = np.exp


def _overlaps(box: Array, others: Array) -> Array:
    """Returns the float32 IoU of a box with others. A box is [min or max corner, y or x]."""

    def area(sides: Array) -> Array:
        return np.asarray(sides[..., 0] * sides[..., 1])

    mine, theirs = area(box[1] - box[0]), area(others[:, 1] - others[:, 0])
    common = np.minimum(box[1], others[:, 1]) - np.maximum(box[0], others[:, 0])
    shared = area(np.maximum(common, 0))
    return np.where((mine > 0) & (theirs > 0), shared / (mine + theirs - shared), 0)


def suppress(boxes: Array, scores: Array, limit: int, criteria: NmsCriteria) -> tuple[Array, Array]:
    """Returns the indices and scores of the kept boxes, best first. Ties go to the lower index."""
    corners = boxes.reshape(-1, 2, 2)
    corners = np.stack([corners.min(axis=1), corners.max(axis=1)], axis=1)
    # Each candidate knows how many of the chosen it has been compared with.
    queue = [(-scores[index], index, 0) for index in np.flatnonzero(scores > criteria.floor)]
    heapq.heapify(queue)
    limit = min(limit, len(queue))
    chosen, final = np.zeros(limit, np.int32), np.zeros(limit, np.float32)
    count = 0
    while queue and count < limit:
        negated, index, compared = heapq.heappop(queue)
        overlaps = _overlaps(corners[index], corners[chosen[compared:count]])
        if (overlaps >= criteria.overlap).any():
            continue
        score, compared = -negated, count
        if criteria.sigma > 0:
            for overlap in overlaps[::-1]:
                score *= criteria.exp(np.float32(-0.5) / criteria.sigma * overlap * overlap)
        if unchanged := score == -negated:
            chosen[count], final[count] = index, score
            count += 1
        if score > criteria.floor and (criteria.repeats or not unchanged):
            heapq.heappush(queue, (-score, index, compared))
    return chosen[:count], final[:count]


class NonMaxSuppression(Operator):
    boxes: Tensor
    scores: Tensor
    max_output_size: Tensor
    iou_threshold: Tensor
    score_threshold: Tensor

    shape_inputs = ("max_output_size",)

    def check(self) -> None:
        expect_rank(self.boxes, 2)
        expect_rank(self.scores, 1)
        expect(
            must_equal(self.boxes.shape[1], 4),
            f"tensor {self.boxes} should have four coordinates for each box",
        )
        boxes, scores = self.boxes, self.scores
        expect_equal("the number of boxes", boxes, boxes.shape[0], scores, scores.shape[0])
        expect_one_element(*self.node.operands[2:])

    def infer_all(self) -> list[InferredShape]:
        (limit,) = known_dims(self.max_output_size)
        expect(
            must_be_at_most(0, limit),
            f"tensor {self.max_output_size} is {limit}, but may not be negative",
        )
        return [*[[limit]] * (len(self.outputs) - 1), []]

    def chosen(self, *inputs: Array, exp: Callable[[Array], Array] = np.exp) -> list[Array]:
        """Returns the indices and the scores, both padded with zeros, and their count."""
        boxes, scores, limit, *numbers = inputs
        overlap, floor, sigma = (number.reshape(-1)[0] for number in numbers)
        criteria = NmsCriteria(overlap, floor, sigma, repeats=True, exp=exp)
        found = suppress(boxes, scores, limit.item(), criteria)
        count = len(found[0])
        padded = (np.pad(column, (0, limit.item() - count)) for column in found)
        return [*padded, np.array(count, np.int32)]


_F, _I = DType.FLOAT32, DType.INT32


@operator("NON_MAX_SUPPRESSION_V4", options="NonMaxSuppressionV4Options")
class NonMaxSuppressionV4(NonMaxSuppression):
    """The indices of the best boxes that overlap no better one, padded with zeros; their count."""

    signatures = ((_F, _F, _I, _F, _F, _I, _I),)
    output_count = 2
    litert = Support()

    def evaluate(self, *inputs: Array) -> list[Array]:
        indices, _, count = self.chosen(*inputs, np.zeros((), np.float32))
        return [indices, count]


@operator("NON_MAX_SUPPRESSION_V5", options="NonMaxSuppressionV5Options")
class NonMaxSuppressionV5(NonMaxSuppression):
    """As V4, with the scores too, which overlaps lower if sigma is positive (Soft-NMS)."""

    sigma: Tensor

    signatures = ((_F, _F, _I, _F, _F, _F, _I, _F, _I),)
    output_count = 3
    litert = Support()

    @property
    def fault(self) -> Fault:
        return Fault(
            f"tensor {quoted(self.sigma)} holds a negative sigma",
            remedy="use 0 for plain suppression",
        )

    def evaluate(self, *inputs: Array, exp: Callable[[Array], Array] = np.exp) -> list[Array]:
        if inputs[-1].item() < 0:
            raise self.fault.error()
        return self.chosen(*inputs, exp=exp)

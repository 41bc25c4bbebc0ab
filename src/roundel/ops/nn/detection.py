"""Declares the post-processing of SSD detectors: box decoding, then non-maximum suppression."""

from collections.abc import Callable
from math import inf

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ir.guards import must_be_at_most, must_equal
from roundel.ops.core.checks import (
    expect,
    expect_equal,
    expect_numbered,
    expect_positive,
    expect_quantized,
    expect_rank,
)
from roundel.ops.core.declaration import InferredShape, Operator, require_static
from roundel.ops.core.registry import custom_operator
from roundel.ops.core.traits import Support
from roundel.ops.math.elementwise import dequantized
from roundel.ops.math.top_k import argsort_descending
from roundel.ops.nn.nms import NmsCriteria, suppress
from roundel.ops.numerics.float_fallback import to_float32

_TYPES = (DType.FLOAT32, DType.UINT8, DType.INT8)
#: See `DetectionPostProcess.half_size`.
HalfSize = Callable[[Array, int], Array]


def _real(x: Array, tensor: Tensor) -> Array:
    return x if tensor.dtype is DType.FLOAT32 else dequantized(x, tensor)


@custom_operator("TFLite_Detection_PostProcess")
class DetectionPostProcess(Operator):
    """Decodes boxes and suppresses overlaps. Gives the boxes, classes, scores and their count.

    The fast way ranks each box by its best class. The regular way treats each class apart.
    """

    #: [1, boxes, 4 or more]: the centre's y and x, then the logarithms of the height and width.
    encodings: Tensor
    #: [1, boxes, classes], perhaps with a class for the background first.
    scores: Tensor
    #: [boxes, 4]: the centre's y and x, then the height and width.
    anchors: Tensor
    num_classes: int = 0
    max_detections: int = 0
    max_classes_per_detection: int = 1
    detections_per_class: int = 100
    use_regular_nms: bool = False
    nms_score_threshold: float = 0.0
    nms_iou_threshold: float = 0.0
    y_scale: float = 0.0
    x_scale: float = 0.0
    h_scale: float = 0.0
    w_scale: float = 0.0

    signatures = ((_TYPES, _TYPES, _TYPES, DType.FLOAT32),)
    output_count = 4
    litert = Support()
    tflite_micro = Support()

    def check(self) -> None:
        self._check_operands()
        expect_positive(
            num_classes=self.num_classes, max_classes_per_detection=self.max_classes_per_detection
        )
        if self.use_regular_nms:
            expect_positive(detections_per_class=self.detections_per_class)
        expect(self.max_detections >= 0, f"option `max_detections` is {self.max_detections}")
        expect(
            0 < self.nms_iou_threshold <= 1,
            f"option `nms_iou_threshold` is {self.nms_iou_threshold}, "
            "but must be above 0 and at most 1",
        )
        expect(not np.isnan(self.nms_score_threshold), "option `nms_score_threshold` is nan")
        expect(
            all(np.isfinite(scale) and scale for scale in self.scales),
            f"the options that scale y, x, h and w are {self.scales}, but must be finite and not 0",
        )

    def _check_operands(self) -> None:
        encodings, scores, anchors = operands = self.encodings, self.scores, self.anchors
        for tensor, rank in zip(operands, (3, 3, 2), strict=True):
            expect_rank(tensor, rank)
            expect_equal(
                "the number of boxes", encodings, encodings.shape[1], tensor, tensor.shape[-2]
            )
            if tensor.dtype is not DType.FLOAT32:
                expect_quantized(tensor)
        for tensor in (encodings, scores):
            expect(must_equal(tensor.shape[0], 1), f"tensor {tensor} must be a batch of one")
        expect(
            must_be_at_most(4, encodings.shape[2]) and must_equal(anchors.shape[1], 4),
            f"tensors {encodings} and {anchors} should have four coordinates for each box",
        )
        expect(
            self.background in (0, 1),
            f"tensor {scores} should have {self.num_classes} classes, as option `num_classes` "
            "says, or one more for the background",
        )
        expect_numbered(scores.size, scores, DType.INT32)

    @property
    def background(self) -> int:
        return require_static(self.scores.shape[2]) - self.num_classes

    @property
    def scales(self) -> list[float]:
        return [
            to_float32(scale) for scale in (self.y_scale, self.x_scale, self.h_scale, self.w_scale)
        ]

    @property
    def criteria(self) -> NmsCriteria:
        """The NMS thresholds. Here a score may equal its threshold, and so may an overlap."""
        overlap = np.nextafter(np.float32(self.nms_iou_threshold), np.float32(inf))
        with np.errstate(over="ignore"):
            floor = np.nextafter(np.float32(to_float32(self.nms_score_threshold)), np.float32(-inf))
        return NmsCriteria(float(overlap), float(floor))

    @property
    def limit(self) -> int:
        """The most boxes that one suppression needs to choose."""
        each = self.detections_per_class if self.use_regular_nms else self.max_detections
        return min(each, self.max_detections, require_static(self.scores.shape[1]))

    def infer_all(self) -> list[InferredShape]:
        slots = self.max_detections * self.max_classes_per_detection
        return [[1, slots, 4], [1, slots], [1, slots], [1]]

    def half_size(self, encoded: Array, axis: int) -> Array:
        """Returns half a box's height (axis 0) or width, as a fraction of its anchor's."""
        exponents = _real(encoded, self.encodings).astype(np.float64) / self.scales[2 + axis]
        return np.asarray(np.exp(exponents) / 2)

    def decoded(self, encodings: Array, anchors: Array, half_size: HalfSize) -> Array:
        """Returns the corners of each box. As in TFLite, centres and sizes use doubles."""
        middles, sizes = np.split(_real(anchors, self.anchors).astype(np.float64), 2, axis=1)
        moves = _real(encodings[:, :2], self.encodings) / np.array(self.scales[:2])
        shares = np.stack([half_size(encodings[:, 2 + axis], axis) for axis in (0, 1)], axis=1)
        centres, halves = np.array([moves * sizes + middles, shares * sizes], np.float32)
        return np.concatenate([centres - halves, centres + halves], axis=1)

    def evaluate(self, encodings: Array, scores: Array, anchors: Array) -> list[Array]:
        return self.detect(encodings, scores, anchors, half_size=self.half_size)

    def detect(self, *inputs: Array, half_size: HalfSize) -> list[Array]:
        encodings, scores, anchors = inputs
        boxes = self.decoded(encodings[0], anchors, half_size)
        scores = _real(scores[0, :, self.background :], self.scores)
        choose = self._by_class if self.use_regular_nms else self._by_box
        slots, chosen, classes, count = choose(boxes, scores)
        outputs = [np.zeros(tensor.static_shape, np.float32) for tensor in self.outputs]
        columns = boxes[chosen], classes, scores[chosen, classes]
        for output, values in zip(outputs[:3], columns, strict=True):
            output[0, slots] = values
        outputs[3][0] = count
        return outputs

    def _by_box(self, boxes: Array, scores: Array) -> tuple[Array, Array, Array, int]:
        """Returns each detection's output slot, box and class, and then their count."""
        chosen, _ = suppress(boxes, scores.max(axis=1), self.limit, self.criteria)
        classes = argsort_descending(scores[chosen])[:, : self.max_classes_per_detection]
        numbers, ranks = np.indices(classes.shape)
        slots = np.asarray(numbers * self.max_classes_per_detection + ranks)
        return slots, chosen[numbers], classes, len(chosen)

    def _by_class(self, boxes: Array, scores: Array) -> tuple[Array, Array, Array, int]:
        found = [suppress(boxes, column, self.limit, self.criteria)[0] for column in scores.T]
        chosen = np.concatenate(found)
        classes = np.repeat(np.arange(self.num_classes), list(map(len, found)))
        best = argsort_descending(scores[chosen, classes])[: self.max_detections]
        return np.arange(len(best)), chosen[best], classes[best], len(best)

"""Lowers non-maximum suppression (NMS), and the SSD post-processing that is built on it."""

from math import inf

import numpy as np

from roundel.ir import DType, Tensor
from roundel.kernels.arithmetic.float_fallback import as_float, subtract_zero_point
from roundel.kernels.arithmetic.formulas import add, divide, multiply, subtract
from roundel.kernels.arithmetic.lookup_tables import every_value
from roundel.kernels.arithmetic.requantize import parameters
from roundel.kernels.arithmetic.transcendental import exp
from roundel.kernels.control import Action, Failing
from roundel.kernels.copy import Copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression, Formula, Table
from roundel.kernels.indexing.detections import DetectionsByBox, DetectionsByClass
from roundel.kernels.indexing.nms import SelectBoxes
from roundel.kernels.indexing.top_k import TopK
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.kernels.map import Map
from roundel.kernels.reductions.fold import ReduceOp, Reducer
from roundel.kernels.reductions.reduce import Reduce
from roundel.kernels.view import View, require_static
from roundel.lang import F32, F64, Value
from roundel.lang.targets import Isa
from roundel.ops.nn.detection import DetectionPostProcess
from roundel.ops.nn.nms import NonMaxSuppression, NonMaxSuppressionV4, NonMaxSuppressionV5


def _filled(value: float, *views: View) -> list[Kernel]:
    return [Copy.filling(view, value) for view in views if 0 not in view.shape]


@lowers(NonMaxSuppressionV4, NonMaxSuppressionV5, shape_generic=True)
def suppression(op: NonMaxSuppression, context: LoweringContext) -> list[Action]:
    boxes, chosen = context.view(op.boxes), context.view(op.output)
    sigma, scores = None, View.scratch(DType.FLOAT32, chosen.shape)
    if isinstance(op, NonMaxSuppressionV5):
        sigma, scores = context.view(op.sigma), context.view(op.outputs[1])
    kernel = SelectBoxes(
        boxes=boxes,
        scores=context.view(op.scores).expanded(0),
        overlap=context.view(op.iou_threshold),
        floor=context.view(op.score_threshold),
        sigma=sigma,
        repeats=True,
        chosen=chosen.expanded(0),
        chosen_scores=scores.expanded(0),
        counts=context.view(op.outputs[-1]).expanded(0),
        scratch=SelectBoxes.scratch_for(boxes),
    )
    choose = Failing(kernel, op.fault) if isinstance(op, NonMaxSuppressionV5) else kernel
    return [*_filled(0, chosen, scores), choose]


def _dequantized(x: Expression, tensor: Tensor) -> Expression:
    if tensor.dtype is DType.FLOAT32:
        return x
    return multiply(as_float(subtract_zero_point(tensor, x)), tensor.scale)


@Formula
def _centre(_: Isa, encoded: Value, scale: float, size: Value, middle: Value) -> Value:
    return (encoded.to(F64) / scale * size.to(F64) + middle.to(F64)).to(F32)


@Formula
def _half_size_from_table(isa: Isa, encoded: Value, factors: Table, size: Value) -> Value:
    return (isa.look_up(factors.pointer(size.builder), encoded & 255) * size.to(F64)).to(F32)


def _half_size(op: DetectionPostProcess, encoded: View, axis: int, size: Expression) -> Expression:
    if op.encodings.dtype is DType.FLOAT32:
        return multiply(multiply(exp(divide(encoded, op.scales[2 + axis])), 0.5), size)
    with np.errstate(all="ignore"):
        factors = op.half_size(every_value(op.encodings.dtype), axis)
    return _half_size_from_table(encoded, Table.of(factors), size)


def _decode(op: DetectionPostProcess, context: LoweringContext, boxes: View) -> list[Kernel]:
    encodings, anchors = context.view(op.encodings).at(0), context.view(op.anchors)
    kernels: list[Kernel] = []
    for axis in (0, 1):
        middle, size = (_dequantized(anchors.at(n, axis=1), op.anchors) for n in (axis, axis + 2))
        move = _dequantized(encodings.at(axis, axis=1), op.encodings)
        halves, centres = (View.scratch(DType.FLOAT32, boxes.shape[:1]) for _ in range(2))
        columns = (
            (halves, _half_size(op, encodings.at(axis + 2, axis=1), axis, size)),
            (centres, _centre(move, op.scales[axis], size, middle)),
            (boxes.at(axis, axis=1), subtract(centres, halves)),
            (boxes.at(axis + 2, axis=1), add(centres, halves)),
        )
        kernels += [Map.of(Epilogue.of(*column)) for column in columns]
    return kernels


def _suppress(op: DetectionPostProcess, boxes: View, scores: View) -> SelectBoxes:
    overlap, floor = parameters(np.float32, op.criteria.overlap, op.criteria.floor)
    shape = scores.shape[0], op.limit
    return SelectBoxes(
        boxes=boxes,
        scores=scores,
        overlap=overlap,
        floor=floor,
        sigma=None,
        repeats=False,
        chosen=View.scratch(DType.INT32, shape),
        chosen_scores=View.scratch(DType.FLOAT32, shape),
        counts=View.scratch(DType.INT32, shape[:1]),
        scratch=SelectBoxes.scratch_for(boxes),
    )


def _ranking(rows: int, k: int) -> tuple[View, View]:
    return View.scratch(DType.FLOAT32, (rows, k)), View.scratch(DType.INT32, (rows, k))


def _by_box(
    op: DetectionPostProcess, boxes: View, scores: View, outputs: tuple[View, ...]
) -> list[Kernel]:
    best = View.scratch(DType.FLOAT32, (1, scores.shape[0]))
    suppress = _suppress(op, boxes, best)
    chosen, slots = suppress.chosen, op.max_classes_per_detection
    top_scores, top_classes = _ranking(op.limit, min(slots, op.num_classes))
    score = _dequantized(RESULT, op.scores)
    return [
        Reduce.of(Reducer(ReduceOp.MAX), scores, [1], Epilogue(best, score)),
        *_filled(0, chosen),
        suppress,
        TopK.of(scores, Epilogue(top_scores, score), top_classes, picks=chosen.at(0)),
        DetectionsByBox(boxes, chosen, top_scores, top_classes, outputs, suppress.counts, slots),
    ]


def _by_class(
    op: DetectionPostProcess, boxes: View, scores: View, outputs: tuple[View, ...]
) -> list[Kernel]:
    kernels: list[Kernel] = []
    if op.scores.dtype is not DType.FLOAT32:
        stored, scores = scores, View.scratch(DType.FLOAT32, scores.shape)
        kernels.append(Map.of(Epilogue(scores, _dequantized(stored, op.scores))))
    suppress = _suppress(op, boxes, scores.transposed([1, 0]))
    places = op.num_classes * op.limit
    top_scores, top_places = _ranking(1, min(op.max_detections, places))
    return [
        *kernels,
        *_filled(-inf, suppress.chosen_scores),
        suppress,
        TopK.of(suppress.chosen_scores.reshaped([1, places]), Epilogue(top_scores), top_places),
        DetectionsByClass(boxes, suppress.chosen, top_scores, top_places, outputs),
    ]


@lowers(DetectionPostProcess)
def post_process(op: DetectionPostProcess, context: LoweringContext) -> list[Kernel]:
    (count,) = {require_static(tensor.shape[-2]) for tensor in op.node.operands}
    outputs = tuple(context.view(tensor).at(0) for tensor in op.outputs)
    if not op.limit:
        return _filled(0, *outputs)
    boxes = View.scratch(DType.FLOAT32, (4, count)).transposed([1, 0])
    scores = context.view(op.scores).at(0).sliced(1, op.background, op.num_classes)
    choose = _by_class if op.use_regular_nms else _by_box
    return [
        *_filled(0, *outputs),
        *_decode(op, context, boxes),
        *choose(op, boxes, scores, outputs),
    ]

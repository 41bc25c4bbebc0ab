"""Where LiteRT is known to compute something else. docs/arithmetic.md has the reasons."""

from roundel.ir import DType, Node, Tensor
from roundel.ops import OPERATORS
from roundel.ops.conversion import needs_rescaling
from roundel.ops.moving import Moving
from roundel.ops.softmax import LogSoftmax, Softmax

#: Saving as TFLite refuses these, or spells them out through floats.
_NOT_IN_TFLITE = {"CALL", "RMS_NORM", "INSTANCE_NORM", "ROPE", "GRU", "ATTENTION", "CUSTOM"}
_LAYERS = {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"}
_WHEN_QUANTIZED = {"NEG", "FLOOR_DIV", "FLOOR_MOD", "DIV", "ADD_N", "CUMSUM"}
_WHEN_SCALES_DIFFER = {
    *("MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN", "SELECT", "SELECT_V2", "TOPK_V2", "RELU6"),
    *("AVERAGE_POOL_2D", "MAX_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
}
_IN_INT16 = {"GELU", "RSQRT", "SOFTMAX"}
_COMPARISONS = {"LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL"}


def departs(node: Node) -> bool:
    op, tensors = node.op, (*node.operands, *node.outputs)
    if op in _NOT_IN_TFLITE or op.startswith("BCQ") or op == "LOCAL_RESPONSE_NORMALIZATION":
        return True
    # Its layers take float16 weights only through a DEQUANTIZE.
    if op in _LAYERS and node.operands[1].dtype is DType.FLOAT16:
        return True
    if op == "TRANSPOSE" and (not node.outputs[0].rank or node.operands[1].dtype is DType.INT64):
        return True
    scaled = [tensor for tensor in tensors if tensor.is_quantized]
    if not scaled:
        return False
    if op in _WHEN_SCALES_DIFFER or issubclass(OPERATORS[op], Moving):
        return _differ_in_scale(scaled)
    if op in _LAYERS or op == "PRELU":
        rounds_once = op == "FULLY_CONNECTED" and node.outputs[0].is_quantized
        return rounds_once or node.operands[1].dtype is DType.INT16
    if scaled[0].dtype is DType.INT16 and op in _COMPARISONS | _IN_INT16:
        return op in _IN_INT16 or _differ_in_scale(scaled)
    if op in ("SOFTMAX", "LOG_SOFTMAX"):
        return not (Softmax if op == "SOFTMAX" else LogSoftmax)(node).is_standard
    return op in _WHEN_QUANTIZED and node.outputs[0].is_quantized


def _differ_in_scale(tensors: list[Tensor]) -> bool:
    return any(needs_rescaling(tensor, tensors[0]) for tensor in tensors)

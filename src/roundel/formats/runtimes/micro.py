"""What TensorFlow Lite Micro's reference kernels compute correctly."""

from collections.abc import Iterator

from roundel.formats.runtimes import shared
from roundel.formats.runtimes.runtime import (
    Runtime,
    by_operator,
    is_per_channel,
    type_table,
)
from roundel.ir import DType
from roundel.ops import Operator
from roundel.ops.core.fused_activation import Activated, Activation
from roundel.ops.math.conversion import needs_rescaling
from roundel.ops.nn.weighted import WeightedSum

F32, I4, I8, U8 = DType.FLOAT32, DType.INT4, DType.INT8, DType.UINT8
I16, I32, I64 = DType.INT16, DType.INT32, DType.INT64
#: A CONCATENATION keeps pointers to its inputs in an array of this length.
MOST_JOINED = 10

_TYPES = {
    "CEIL COS EXP FLOOR LOG NEG ROUND SIN SQRT SQUARE": "float32",
    "ADD_N CUMSUM FLOOR_DIV FLOOR_MOD L2_POOL_2D": "float32",
    "ELU HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX PRELU SVDF": "float32 qint8",
    "AVERAGE_POOL_2D MAX_POOL_2D BATCH_MATMUL LEAKY_RELU LOGISTIC TANH SOFTMAX MEAN SUM RELU RELU6 "
    "RSQRT UNIDIRECTIONAL_SEQUENCE_LSTM": "float32 qint8 qint16",
    "ABS": "float32 qint8 16",
    "ADD SUB MUL SQUARED_DIFFERENCE": "float32 qint8 qint16 int32",
    "DIV": "float32 int32",
    "GREATER GREATER_EQUAL LESS LESS_EQUAL": "float32 qint8 int32 int64",
    "EQUAL NOT_EQUAL": "float32 qint8 int32 int64 bool",
    "ARG_MAX ARG_MIN BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND DEPTH_TO_SPACE SPACE_TO_DEPTH GATHER "
    "GATHER_ND EMBEDDING_LOOKUP MIRROR_PAD REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR": "float32 8",
    "EXPAND_DIMS RESIZE_NEAREST_NEIGHBOR SELECT_V2 TRANSPOSE": "float32 8 16",
    "DYNAMIC_UPDATE_SLICE PAD PADV2 SPLIT SPLIT_V UNPACK": "float32 8 16 int32",
    "MAXIMUM MINIMUM PACK": "float32 8 16 int32 int64",
    "SLICE STRIDED_SLICE": "float32 8 16 int32 bool",
    "CONCATENATION": "float32 8 16 int32 int64 bool",
    "CAST": "float32 8 16 int32 uint32 bool",
    "FILL": "float32 8 int32",
    "ZEROS_LIKE": "float32 int8 int32 int64",
    "DEQUANTIZE": "qint8 quint8 qint16",
    "REVERSE_V2": "numbers bool",
    "BROADCAST_TO RESHAPE SHAPE SQUEEZE": "numbers float16 uint32 uint64 bool complex64",
}
_OTHERS = """ASSIGN_VARIABLE BROADCAST_ARGS CALL_ONCE CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED IF
    LOGICAL_AND LOGICAL_NOT LOGICAL_OR QUANTIZE READ_VARIABLE REDUCE_ALL TRANSPOSE_CONV VAR_HANDLE
    WHILE CIRCULAR_BUFFER TFLite_Detection_PostProcess SignalDelay SignalEnergy SignalFftAutoScale
    SignalFilterBank SignalFilterBankLog SignalFilterBankSpectralSubtraction
    SignalFilterBankSquareRoot SignalFramer SignalIrfft SignalOverlapAdd SignalPCAN SignalRfft
    SignalStacker SignalWindow"""
_RANKS = {
    "BATCH_MATMUL": (2, 5),
    "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND": (3, 4),
    "BROADCAST_TO PAD PADV2 TRANSPOSE": (1, 5),
    "CONCATENATION DYNAMIC_UPDATE_SLICE REVERSE_V2": (1, 6),
    "EMBEDDING_LOOKUP": (2, 8),
    "L2_NORMALIZATION PRELU": (0, 4),
    "SLICE": (0, 5),
    "STRIDED_SLICE": (1, 4),
}
#: The types that QUANTIZE can give, by that of its input.
_REQUANTIZES = {
    F32: (I8, I16),
    I8: (I8, U8, I16, I32),
    U8: (I8,),
    I16: (I8, I16, I32),
    I32: (I8, I16),
}


def _has_layer(op: WeightedSum) -> bool:
    x, weights, bias, output = shared.layer_types(op)
    is_depthwise = op.name == "DEPTHWISE_CONV_2D"
    if output is not x or (is_depthwise and bias is None):
        return False
    if x is I16:
        return weights is I8 and (bias is not I32 or op.name in ("CONV_2D", "FULLY_CONNECTED"))
    if (x, weights) == (I8, I4):
        return op.name.endswith("CONV_2D") or (
            op.name == "FULLY_CONNECTED" and not is_per_channel(op.operands[1])
        )
    return (x, weights) == (I8, I8) or (x is weights is F32 and bias in (None, F32))


def _layers(op: Operator) -> Iterator[str]:
    if isinstance(op, WeightedSum) and not _has_layer(op):
        yield shared.describe_layer(op)
    elif op.name in ("BATCH_MATMUL", "SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM"):
        x, weights = op.node.operands[:2]
        is_mixed = x.dtype is F32 or op.name == "BATCH_MATMUL"
        if is_mixed and not x.dtype is weights.dtype is op.output.dtype:
            yield f"on {x.dtype} to {op.output.dtype} with {weights.dtype} weights"
    if op.name == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        optional = *op.inputs[9:12], *op.inputs[16:18], *op.inputs[20:]
        if op.inputs[1] is None or any(optional):
            yield "with CIFG, peepholes, projection or layer norm"
        if getattr(op, "fused_activation_function", None) is not Activation.TANH:
            yield "with an activation other than TANH"
    if op.name == "SVDF" and op.inputs[3] is None:
        yield "with no bias"


def _constants(op: Operator) -> Iterator[str]:
    for tensor in op.node.operands:
        if tensor.stored_sparsity:
            yield f"on sparse {tensor.file_dtype}"
        elif tensor.file_dtype is not tensor.dtype and not isinstance(op, WeightedSum):
            yield f"on {tensor.file_dtype}"


def _forms(op: Operator) -> Iterator[str]:
    if not op.node.operands or not op.outputs:
        return
    x, output = op.node.operands[0], op.output
    if op.name == "QUANTIZE" and output.dtype not in _REQUANTIZES[x.dtype]:
        yield f"from {x.dtype} to {output.dtype}"
    if op.name in ("QUANTIZE", "DEQUANTIZE") and any(
        is_per_channel(tensor) for tensor in (x, output)
    ):
        yield "with per-channel scales"
    if op.name == "CAST" and not MICRO.takes_type(op, output):
        yield f"to {output.dtype}"
    if op.name == "CONCATENATION" and len(op.inputs) > MOST_JOINED:
        yield f"of over {MOST_JOINED} tensors"
    if op.name == "RELU6" and needs_rescaling(x, output):
        yield "between different scales"
    if (
        op.name == "TANH"
        and x.dtype is I8
        and output.is_quantized
        and (output.scale, output.zero_point) != (1 / 128, 0)
    ):
        yield "to an output scale other than TFLite's"
    if (
        op.name == "ADD"
        and x.dtype is I32
        and isinstance(op, Activated)
        and op.fused_activation_function
    ):
        yield "on int32 with a fused activation"
    if op.name == "SPACE_TO_BATCH_ND":
        edges = op.node.operands[2].value
        if edges is None or edges.any():
            yield "that pads"
    if op.name == "EMBEDDING_LOOKUP":
        table = op.node.operands[1]
        if table.dtype is not output.dtype and (table.zero_point or is_per_channel(table)):
            yield f"from {table.dtype} to {output.dtype}"
    fields = op.node.options.fields if op.node.options else {}
    if op.name == "STRIDED_SLICE" and (fields.get("ellipsis_mask") or fields.get("new_axis_mask")):
        yield "with an ellipsis or a new axis"
    if op.name == "FILL" and x.value is not None and not x.value.size:
        yield "of rank 0"


def _constant_shapes(op: Operator) -> Iterator[str]:
    """It plans its memory once, from the shapes in the file."""
    if op.unknown_shape_inputs and op.name != "RESHAPE":
        yield "with a shape that comes at run time"
    if any(0 in output.shape for output in op.outputs):
        yield "with an empty output"


MICRO = Runtime(
    "tflite-micro",
    type_table(_TYPES),
    frozenset(_OTHERS.split()),
    has_every_builtin=False,
    index_inputs=by_operator(
        {"BROADCAST_TO DYNAMIC_UPDATE_SLICE FILL MIRROR_PAD SLICE RESHAPE": (I64,)}
    ),
    index_outputs=by_operator({"ARG_MAX ARG_MIN SHAPE": (I32,)}),
    ranks=by_operator(_RANKS),
    checks=(
        shared.activations,
        shared.scales,
        shared.lone_addend,
        shared.states,
        _constants,
        _layers,
        _forms,
        _constant_shapes,
    ),
    shape_checks=(shared.reversed_axes, shared.loose_shapes),
)

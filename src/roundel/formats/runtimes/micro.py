"""Checks the limits of TensorFlow Lite Micro's reference kernels."""

from collections.abc import Iterator

from roundel.formats.runtimes import shared
from roundel.formats.runtimes.runtime import (
    Runtime,
    is_per_channel,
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
    """tflite-micro plans its memory once, from the shapes in the file."""
    if op.unknown_shape_inputs and op.name != "RESHAPE":
        yield "with a shape that comes at run time"
    if any(0 in output.shape for output in op.outputs):
        yield "with an empty output"


MICRO = Runtime(
    "tflite-micro",
    support=lambda declaration: declaration.tflite_micro,
    has_every_builtin=False,
    other_custom_codes=("CIRCULAR_BUFFER", "ethos-u"),
    checks=(
        shared.activations,
        shared.scales,
        shared.backward_shrunk_axes,
        shared.lone_addend,
        shared.states,
        _constants,
        _layers,
        _forms,
        _constant_shapes,
    ),
    shape_checks=(shared.reversed_axes, shared.loose_shapes),
)

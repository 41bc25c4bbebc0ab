"""Checks the limits that LiteRT and tflite-micro share, since their kernels have one origin."""

from collections.abc import Iterator

import numpy as np

from roundel.formats.runtimes.runtime import data_inputs, data_outputs, is_per_channel
from roundel.ir import DType, Tensor
from roundel.ops import Operator
from roundel.ops.core.checks import has_scale
from roundel.ops.core.fused_activation import Activated, Activation
from roundel.ops.core.registry import updated_inputs
from roundel.ops.core.traits import ScaleRule
from roundel.ops.math.conversion import needs_rescaling
from roundel.ops.math.logic import Comparison
from roundel.ops.nn.normalization import L2Normalization
from roundel.ops.nn.softmax import LogSoftmax, Softmax
from roundel.ops.nn.weighted import WeightedSum
from roundel.ops.tensor.base import DataMovement
from roundel.ops.tensor.reshape import ExpandDims, Reshape
from roundel.ops.tensor.slicing import StridedSlice

#: These have kernels for quantized types that are wrong for some scales or zero points.
_WRONG_WHEN_QUANTIZED = {"DIV", "FLOOR_DIV", "FLOOR_MOD", "NEG", "ADD_N", "CUMSUM", "ZEROS_LIKE"}


def changes_scale(op: Operator) -> bool:
    """Checks whether Roundel requantizes values that TFLite's kernel would copy, or refuse."""
    shares_scale = op.tflite_scale in (ScaleRule.SHARED, ScaleRule.FROM_OUTPUT)
    if not (op.rescales if isinstance(op, DataMovement) else shares_scale):
        return False
    sources = [t for t in data_inputs(op) if has_scale(t)]
    return any(needs_rescaling(a, b) for a in sources for b in data_outputs(op))


def relabels_scale(op: Operator) -> bool:
    """Checks whether values are copied to another scale where XNNPACK refuses that."""
    is_strict = op.name in ("SPLIT", "TRANSPOSE")
    return is_strict and any(needs_rescaling(data_inputs(op)[0], y) for y in op.outputs)


def misstates_bias_scale(op: Operator) -> bool:
    """A bias is added to the sums as it is, yet kernels with one weight scale check its scale."""
    if not isinstance(op, WeightedSum):
        return False
    x, weights, bias = op.operands
    if bias is None or not all(map(has_scale, (x, weights, op.output))) or is_per_channel(weights):
        return False
    if op.name != "FULLY_CONNECTED" and x.dtype is not DType.UINT8:
        return False
    stated = bias.scale if bias.is_quantized and bias.scales.size == 1 else 0.0
    return abs(stated - x.scale * weights.scale) > 0.02 * op.output.scale


def activations(op: Operator) -> Iterator[str]:
    fused = op.fused_activation_function if isinstance(op, Activated) else Activation.NONE
    if fused is Activation.TANH or (fused and op.name in ("CONCATENATION", "L2_NORMALIZATION")):
        yield f"with a fused {fused.name}"


def scales(op: Operator) -> Iterator[str]:
    data = data_inputs(op)
    if not data or not has_scale(x := data[0]):
        return
    if any(y.dtype is x.dtype and not has_scale(y) for y in data_outputs(op)):
        return
    # The converter leaves it to the kernel to rescale what it joins in uint8.
    if changes_scale(op) and (op.name, x.dtype) != ("CONCATENATION", DType.UINT8):
        yield "between different scales"
    if (
        op.name in ("LOGISTIC", "TANH")
        and x.dtype is DType.UINT8
        and min(x.zero_point, op.output.zero_point) < 0
    ):
        yield "with a zero point outside uint8"
    if relabels_scale(op):
        yield "between different scales"
    if misstates_bias_scale(op):
        yield "with a bias whose scale is not that of the sums"
    if op.name in _WRONG_WHEN_QUANTIZED:
        yield f"on quantized {x.dtype}"
    is_prescribed = (
        not isinstance(op, Softmax | LogSoftmax | L2Normalization) or op.has_tflite_scale
    )
    if not is_prescribed or not _has_sigmoid_scale(op, x):
        yield "to an output scale other than TFLite's"
    if all(map(has_scale, data)) and _factor(op, data) >= 1:
        yield "at these scales"
    if isinstance(op, Comparison) and x.dtype is DType.INT16 and needs_rescaling(op.a, op.b):
        yield "between different scales"


def _has_sigmoid_scale(op: Operator, x: Tensor) -> bool:
    if op.name in ("LOGISTIC", "TANH") and x.dtype is DType.INT16:
        return bool(abs(op.output.scale * 2**15 - 1) < 1e-3)
    if op.name == "LOGISTIC":
        return op.output.scale == 1 / 256 and (
            x.dtype is DType.UINT8 or op.output.zero_point == -128
        )
    return True


def _factor(op: Operator, data: list[Tensor]) -> float:
    """Returns the ratio of scales that must be below 1, or else the kernels abort or refuse."""
    largest = max(tensor.scale for tensor in data)
    if isinstance(op, Comparison):
        return largest
    if not op.outputs or not has_scale(op.output):
        return 0.0
    ratio = 2 * largest / op.output.scale
    if op.name in ("ADD", "SUB"):
        return ratio / (2**15 if op.output.dtype is DType.INT16 else 2**20)
    if op.name == "SQUARED_DIFFERENCE" and op.output.dtype is DType.INT8:
        return ratio * 2 * largest / 2**14
    if isinstance(op, Softmax) and op.x.dtype is DType.INT8:
        return 2**-26 / op.rate if op.rate > 0 else 1.0
    return ratio / 256 if op.name == "HARD_SWISH" else 0.0


def layer_types(op: WeightedSum) -> tuple[DType, DType, DType | None, DType]:
    """Returns the types of the input, the weights as they are stored, the bias and the output."""
    x, weights, bias = op.operands
    return x.dtype, weights.file_dtype, bias.dtype if bias else None, op.output.dtype


def describe_layer(op: WeightedSum) -> str:
    x, weights, bias, output = layer_types(op)
    scaled = is_per_channel(op.operands[1])
    result = "" if output is x else f" to {output}"
    kind = f"per-channel {weights}" if scaled else weights
    return f"on {x}{result} with {kind} weights and {bias or 'no'} bias"


def lone_addend(op: Operator) -> Iterator[str]:
    if op.name == "ADD_N" and len(op.inputs) < 2:
        yield "of one tensor"


def states(op: Operator) -> Iterator[str]:
    is_recurrent = op.name.endswith(("LSTM", "RNN", "SVDF"))
    if is_recurrent and not all(tensor.is_variable for tensor in updated_inputs(op.node)):
        yield "whose state is not a variable"


def loose_shapes(op: Operator) -> Iterator[str]:
    """Yields the ways of giving a shape that ONE allows and TFLite does not."""
    if isinstance(op, Reshape) and op.output.rank and op.output.size != 0:
        asked = op.shape.value if op.shape and op.shape.rank == 1 else np.array(op.new_shape)
        if asked is not None and not (asked.size and asked.all()):
            yield "without every dimension stated"
    if isinstance(op, ExpandDims) and not op.x.rank:
        axis = op.axis.value
        if axis is not None and axis.item() not in (0, -1):
            yield "of a scalar along an axis that it lacks"
    if op.name == "FILL" and op.node.operands[1].rank:
        yield "with a value that is not a scalar"


def backward_shrunk_axes(op: Operator) -> Iterator[str]:
    """Finds a shrunk axis with a negative stride, for which both runtimes write no output."""
    if isinstance(op, StridedSlice) and op.backward_shrunk_axes:
        yield "with a negative stride on a shrunk axis"


def reversed_axes(op: Operator) -> Iterator[str]:
    axes = op.node.operands[1].value if op.name == "REVERSE_V2" else None
    if axes is not None:
        gaps = np.diff(np.sort(axes.reshape(-1) % max(op.output.rank, 1)))
        if not axes.size or (gaps != 1).any():
            yield "along axes that are not neighbours"

"""Checks the limits of LiteRT, both with its default delegate and with built-in kernels alone."""

from collections.abc import Iterator

import numpy as np

from roundel.formats.runtimes import shared
from roundel.formats.runtimes.runtime import (
    Runtime,
    data_inputs,
    is_per_channel,
)
from roundel.ir import DType, Tensor
from roundel.ir.blockwise import Blocks
from roundel.ops import Operator
from roundel.ops.core.checks import has_scale
from roundel.ops.core.fused_activation import Activation
from roundel.ops.math.elementwise import Broadcasting
from roundel.ops.nn.matmul import FullyConnected, WeightsFormat
from roundel.ops.nn.weighted import WeightedSum
from roundel.ops.recurrent.lstm import LstmBase
from roundel.ops.recurrent.sequence import Recurrent
from roundel.ops.recurrent.svdf import Svdf

F32, I4, I8, U8 = DType.FLOAT32, DType.INT4, DType.INT8, DType.UINT8
I16, I32, I64 = DType.INT16, DType.INT32, DType.INT64

#: XNNPACK, the default delegate, takes these on in its own types and then fails on many axes.
_DELEGATED = {"CONCATENATION", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "SOFTMAX", "SPLIT", "SUM"}
MOST_DELEGATED_AXES = 6
#: DENSIFY also takes int8, but XNNPACK then fails on the layer that reads it.
DENSIFIED_TYPES = (F32, DType.FLOAT16)
#: The types that QUANTIZE can give, by that of its input.
_REQUANTIZES = {
    F32: (I8, U8, I16),
    I8: (I8, U8, I16),
    U8: (I8, U8, I16),
    I16: (I8, I16, I32),
    I32: (I8, I16),
}


def _has_layer(op: WeightedSum) -> bool:
    x, weights, bias, output = shared.layer_types(op)
    stored = op.operands[1]
    per_channel = is_per_channel(stored)
    is_dense, is_depthwise = op.name == "FULLY_CONNECTED", op.name == "DEPTHWISE_CONV_2D"
    if bias is None and op.name.endswith("CONV_2D"):
        return False
    if weights is I4 and (op.name == "TRANSPOSE_CONV" or (is_depthwise and x is not I8)):
        return False
    if x is F32:
        if bias not in (None, F32) or not (weights in (F32, I8, I4) or stored.blocks):
            return False
        one_channel = op.channels == 1 and op.name != "TRANSPOSE_CONV"
        return weights is F32 or per_channel or one_channel or is_dense or _is_plain_convolution(op)
    if x is U8:
        return weights is U8 and not per_channel and (output is U8 or is_dense)
    if output is not x:
        return False
    return (weights is not I16 or is_dense) and not (x is I16 and is_depthwise and bias is I32)


def _is_plain_convolution(op: WeightedSum) -> bool:
    x, weights, _ = op.operands
    return op.name == "CONV_2D" and (x.rank != 4 or x.shape[3:] == weights.shape[3:])


def _layers(op: Operator) -> Iterator[str]:
    if isinstance(op, FullyConnected) and op.weights_format is WeightsFormat.SHUFFLED16x1FLOAT32:
        yield f"with {op.weights_format.name} weights"
    if isinstance(op, WeightedSum) and not _has_layer(op):
        yield shared.describe_layer(op)
    if op.name == "BATCH_MATMUL" and [t.dtype for t in op.node.operands] == [I16, I8]:
        yield "on int16 with int8 weights"


def _reads_sparse(op: Operator, tensor: Tensor) -> bool:
    """FULLY_CONNECTED has kernels for compressed rows, of single weights or of short blocks."""
    if op.name == "DENSIFY":
        return tensor.file_dtype in DENSIFIED_TYPES
    if not isinstance(op, FullyConnected) or tensor is not op.weights:
        return False
    assert tensor.stored_sparsity is not None
    sparsity = tensor.stored_sparsity.fields
    order, axes = list(sparsity["traversal_order"]), [d.fields for d in sparsity["dim_metadata"]]
    if order != sorted(order) or [int(axis["format"]) for axis in axes] not in ([0, 1], [0, 1, 0]):
        return False
    if len(axes) == 2:
        return tensor.dtype is F32
    block = 4 if tensor.dtype is F32 else 16
    is_by_rows = list(sparsity["block_map"]) == [1] and axes[2]["dense_size"] == block
    return is_by_rows and tensor.file_dtype in (F32, I8) and op.x.dtype is not I16


def _reads_blocks(op: Operator, tensor: Tensor, blocks: Blocks) -> bool:
    """Two operators read blockwise weights, in the form that ai-edge-quantizer gives them."""
    return (
        op.name in ("FULLY_CONNECTED", "EMBEDDING_LOOKUP")
        and tensor is op.inputs[1]
        and tensor.file_dtype is I4
        and tensor.rank == 2
        and blocks.scales.dtype == np.float16
        and blocks.zero_points is None
        and not (blocks.size % 32 or tensor.static_shape[1] % blocks.size)
    )


def unreadable_constants(op: Operator) -> list[Tensor]:
    """Returns the operands that are packed or sparse in a way that the kernel does not read."""
    reads_int4 = isinstance(op, WeightedSum) or op.name in ("DEQUANTIZE", "EMBEDDING_LOOKUP")
    reads_int4 &= op.name != "EMBEDDING_LOOKUP" or op.output.dtype is F32
    return [
        tensor
        for tensor in op.node.operands
        if (tensor.stored_sparsity and not _reads_sparse(op, tensor))
        or (tensor.blocks and not _reads_blocks(op, tensor, tensor.blocks))
        or (
            tensor.file_dtype is not tensor.dtype
            and not tensor.blocks
            and not (tensor.file_dtype is I4 and reads_int4)
            and op.name != "CAST"
        )
    ]


def _constants(op: Operator) -> Iterator[str]:
    for tensor in unreadable_constants(op):
        yield f"on {'sparse ' if tensor.stored_sparsity else ''}{tensor.file_dtype}"
    if op.name == "DENSIFY" and not op.node.operands[0].stored_sparsity:
        yield "of a dense tensor"


def _recurrences(op: Operator) -> Iterator[str]:
    if not isinstance(op, Recurrent | Svdf):
        return
    x, activation = op.node.operands[0].dtype, op.fused_activation_function
    if isinstance(op, LstmBase):
        if x is I16:
            yield "on int16"
        if x is I8 and op.cell_to_forget and op.projection:
            yield "on int8 with both peepholes and a projection"
        if x is F32 and activation is Activation.NONE:
            yield "with no activation"
        if x is I8 and any(t.data is None and not t.is_variable for t in op.node.operands[1:]):
            yield "on int8 with weights that come at run time"
    if isinstance(op, Svdf) and x is I8:
        if op.time_weights.dtype is I8:
            yield "with an int8 state"
        if activation is not Activation.RELU:
            yield "on int8 without RELU"
    if getattr(op, "aux", None):
        if not getattr(op, "time_major", True):
            yield "with an auxiliary input, unless it is time-major"
        if not isinstance(op, LstmBase) and op.node.operands[1].dtype is not F32:
            yield "with an auxiliary input and integer weights"


def _operands(op: Operator) -> Iterator[str]:
    values = op.node.operands[-1].value if op.name in ("RFFT2D", "SEGMENT_SUM") else None
    if values is None or not values.size:
        return
    if op.name == "RFFT2D" and values.flat[-1] == 1:
        yield "of length 1"
    if op.name == "SEGMENT_SUM" and (values.flat[0] or (np.diff(values.reshape(-1)) > 1).any()):
        yield "with an empty segment"


def _conversions(op: Operator) -> Iterator[str]:
    if op.name not in ("QUANTIZE", "DEQUANTIZE", "CAST", "EMBEDDING_LOOKUP", "PADV2"):
        return
    x, output = op.node.operands[-1], op.output
    if op.name == "QUANTIZE" and output.dtype not in _REQUANTIZES[x.dtype]:
        yield f"from {x.dtype} to {output.dtype}"
    elif op.name == "QUANTIZE" and x.dtype is not F32 and any(map(is_per_channel, (x, output))):
        yield "between per-channel scales"
    elif op.name == "DEQUANTIZE" and x.dtype is I16 and is_per_channel(x):
        yield "on per-channel int16"
    elif op.name == "CAST" and output.dtype in (DType.UINT64, DType.BFLOAT16):
        yield f"to {output.dtype}"
    elif op.name == "EMBEDDING_LOOKUP" and output.dtype is not x.dtype:
        if x.dtype is not I8 or not has_scale(x) or x.zero_point:
            yield f"from {x.dtype} to {output.dtype}"
    elif op.name == "PADV2" and len(op.node.operands) == 3 and x.dtype is not output.dtype:
        yield f"with an {x.dtype} value"


def _shapes(op: Operator) -> Iterator[str]:
    if op.name in _DELEGATED:
        x = data_inputs(op)[0]
        is_delegated = x.dtype in (F32, DType.FLOAT16) or (x.dtype in (I8, U8) and has_scale(x))
        if is_delegated and x.rank > MOST_DELEGATED_AXES:
            yield f"of rank {x.rank}"
    merges = op.name == "BIDIRECTIONAL_SEQUENCE_LSTM" and len(op.outputs) == 1
    if merges and not getattr(op, "time_major", True) and op.output.shape[0] != 1:
        yield "that merges its outputs for a batch, unless it is time-major"
    if op.name == "ATAN2" and isinstance(op, Broadcasting) and len(set(op.shapes())) > 1:
        yield "with broadcasting"
    if op.name == "SPARSE_TO_DENSE" and op.output.rank > 4:
        yield f"of rank {op.output.rank}"


LITERT = Runtime(
    "LiteRT",
    support=lambda declaration: declaration.litert,
    has_every_builtin=True,
    checks=(
        shared.activations,
        shared.scales,
        shared.backward_shrunk_axes,
        shared.lone_addend,
        shared.states,
        _constants,
        _layers,
        _recurrences,
        _conversions,
        _operands,
    ),
    shape_checks=(shared.reversed_axes, shared.loose_shapes, _shapes),
)

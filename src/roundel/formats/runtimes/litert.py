"""What LiteRT computes correctly, both by default and with its built-in kernels alone."""

from collections.abc import Iterator

import numpy as np

from roundel.formats.runtimes import shared
from roundel.formats.runtimes.runtime import (
    Runtime,
    by_operator,
    data_inputs,
    is_per_channel,
    type_table,
)
from roundel.ir import DType, Tensor
from roundel.ops import Operator
from roundel.ops.core.checks import has_scale
from roundel.ops.core.fused_activation import Activation
from roundel.ops.math.elementwise import Broadcasting
from roundel.ops.nn.matmul import FullyConnected, WeightsFormat
from roundel.ops.nn.weighted import WeightedSum
from roundel.ops.recurrent.lstm import Gated
from roundel.ops.recurrent.sequence import Recurrent
from roundel.ops.recurrent.svdf import Svdf

F32, I4, I8, U8 = DType.FLOAT32, DType.INT4, DType.INT8, DType.UINT8
I16, I32, I64 = DType.INT16, DType.INT32, DType.INT64

_TYPES = {
    "ATAN2 CEIL COS FLOOR ROUND SIN SQUARE L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION": "float32",
    "RSQRT SQRT EXP LOG": "float32 qint8 qint16",
    "ELU": "float32 qint8",
    "HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX PRELU": "float32 qint8 quint8",
    "RELU_0_TO_1 RELU_N1_TO_1": "float32 qint8 quint8",
    "AVERAGE_POOL_2D MAX_POOL_2D GELU LEAKY_RELU LOGISTIC TANH SOFTMAX RELU RELU6": (
        "float32 qint8 quint8 qint16"
    ),
    "BATCH_MATMUL": "float32 qint8 qint16",
    "ABS": "float32 qint8 16 int32",
    "NEG": "float32 int8 int16 int32 int64",
    "ADD MUL GREATER GREATER_EQUAL LESS LESS_EQUAL": "float32 qint8 quint8 16 int32 int64",
    "SUB SUM MEAN": "float32 qint8 quint8 qint16 int32 int64",
    "EQUAL": "float32 qint8 quint8 16 int32 int64 bool string",
    "NOT_EQUAL": "float32 qint8 quint8 qint16 int32 int64 bool string",
    "ADD_N DIV POW SIGN SEGMENT_SUM": "float32 int32",
    "FLOOR_DIV": "float32 int8 int16 int32",
    "FLOOR_MOD": "float32 int8 int16 int32 int64",
    "SQUARED_DIFFERENCE": "float32 qint8 int32",
    "CUMSUM ZEROS_LIKE RANGE": "float32 int32 int64",
    "REDUCE_PROD": "float32 qint8 qint16 int32 int64",
    "ARG_MAX ARG_MIN": "float32 8 u8 int32 bool",
    "MAXIMUM MINIMUM REDUCE_MAX REDUCE_MIN TOPK_V2 UNIQUE SPLIT SPLIT_V": "numbers",
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": "float32 8 u8 16 int32",
    "DEQUANTIZE": "float16 qint8 quint8 qint16",
    "CAST": "numbers float16 uint16 uint32 bool complex64",
    "CONCATENATION": "numbers float16 uint32 bool",
    "PACK MATRIX_DIAG MATRIX_SET_DIAG": "numbers uint32",
    "UNPACK": "float32 float16 8 u8 16 int32 bool",
    "PAD PADV2 REVERSE_V2": "numbers float16 bool",
    "GATHER GATHER_ND": "numbers float16 bool string",
    "DEPTH_TO_SPACE SPACE_TO_DEPTH SPARSE_TO_DENSE": "float32 8 u8 int32 int64",
    "ONE_HOT SCATTER_ND": "float32 8 u8 int32 int64 bool",
    "WHERE": "float32 8 u8 int32 int64 uint32 bool",
    "REVERSE_SEQUENCE": "float32 u8 16 int32 int64",
    "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND BROADCAST_TO DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP "
    "MIRROR_PAD SELECT SELECT_V2 TRANSPOSE": "any",
}
_OTHERS = """ASSIGN_VARIABLE BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN BROADCAST_ARGS
    CALL_ONCE COMPLEX_ABS CONV_2D DENSIFY DEPTHWISE_CONV_2D EXPAND_DIMS FAKE_QUANT FILL
    FULLY_CONNECTED HASHTABLE_LOOKUP IF IMAG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LSTM
    NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 QUANTIZE RANK READ_VARIABLE REAL REDUCE_ALL
    REDUCE_ANY RESHAPE RFFT2D RNN SHAPE SLICE SQUEEZE STRIDED_SLICE SVDF TILE TRANSPOSE_CONV
    UNIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN VAR_HANDLE WHILE
    Convolution2DTransposeBias TFLite_Detection_PostProcess"""
_INDEX_INPUTS = {
    "GATHER GATHER_ND": (I16, I64),
    "TOPK_V2": (I16,),
    "ARG_MAX ARG_MIN BROADCAST_TO DYNAMIC_UPDATE_SLICE EXPAND_DIMS FILL MIRROR_PAD PAD PADV2 "
    "REVERSE_SEQUENCE SLICE TILE": (I64,),
}
_RANKS = {
    "BATCH_MATMUL": (2, 5),
    "PAD PADV2": (0, 5),
    "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND": (3, 4),
    "LOCAL_RESPONSE_NORMALIZATION": (4, 4),
    "EMBEDDING_LOOKUP": (2, 8),
    "CONCATENATION MEAN REDUCE_MAX REDUCE_MIN SUM TRANSPOSE WHERE": (1, 8),
}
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
        if bias not in (None, F32) or weights not in (F32, I8, I4):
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


def unreadable_constants(op: Operator) -> list[Tensor]:
    """The operands that are packed or sparse in a way that the kernel does not read."""
    reads_int4 = isinstance(op, WeightedSum) or op.name in ("DEQUANTIZE", "EMBEDDING_LOOKUP")
    reads_int4 &= op.name != "EMBEDDING_LOOKUP" or op.output.dtype is F32
    return [
        tensor
        for tensor in op.node.operands
        if (tensor.stored_sparsity and not _reads_sparse(op, tensor))
        or (
            tensor.file_dtype is not tensor.dtype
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
    if isinstance(op, Gated):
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
        if not isinstance(op, Gated) and op.node.operands[1].dtype is not F32:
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
    elif op.name == "CAST" and output.dtype is DType.UINT64:
        yield "to uint64"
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
    type_table(_TYPES),
    frozenset(_OTHERS.split()),
    has_every_builtin=True,
    index_inputs=by_operator(_INDEX_INPUTS),
    index_outputs={"WHERE": (I64,), "RANK": (I32,), "TOPK_V2": (I32, I16)},
    ranks=by_operator(_RANKS),
    checks=(
        shared.activations,
        shared.scales,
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

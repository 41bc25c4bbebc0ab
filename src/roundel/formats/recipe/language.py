"""Lists where the recipe language's names and defaults differ from the schema's."""

import re
from typing import Any, NamedTuple

from roundel.errors import ModelError, nearest_hint
from roundel.formats.flatbuffer import schema

_TYPE_NAMES = {
    "BATCH_MATMUL": "BatchMatMul",
    "BATCH_TO_SPACE_ND": "BatchToSpaceND",
    "BCQ_FULLY_CONNECTED": "BCQFullyConnected",
    "BCQ_GATHER": "BCQGather",
    "BIDIRECTIONAL_SEQUENCE_LSTM": "BidirectionalSequenceLSTM",
    "CUMSUM": "CumSum",
    "ELU": "ELU",
    "GRU": "GRU",
    "L2_NORMALIZATION": "L2Normalize",
    "PADV2": "PadV2",
    "PRELU": "PRelu",
    "RELU": "ReLU",
    "RELU6": "ReLU6",
    "RELU_0_TO_1": "ReLU0To1",
    "RELU_N1_TO_1": "ReLUN1To1",
    "ROPE": "RoPE",
    "SPACE_TO_BATCH_ND": "SpaceToBatchND",
    "SVDF": "SVDF",
    "TOPK_V2": "TopKV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}
#: The operators that an options table is not named after.
_TABLE_USERS = {
    "Conv3DOptions": "CONV_3D_TRANSPOSE",
    "L2NormOptions": "L2_NORMALIZATION",
    "MaximumMinimumOptions": "MAXIMUM MINIMUM",
    "Pool2DOptions": "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D",
    "RandomOptions": "MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM",
    "ReducerOptions": "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM",
    "SequenceRNNOptions": "UNIDIRECTIONAL_SEQUENCE_RNN",
}
# An operation's options are in the field `<operator>_options`, except for these operators.
_FIELD_STEMS = {
    "ARG_MAX": "argmax",
    "ARG_MIN": "argmin",
    "AVERAGE_POOL_2D": "averagepool2d",
    "BATCH_TO_SPACE_ND": "batch_to_space",
    "CONV_2D": "conv2d",
    "DEPTHWISE_CONV_2D": "depthwiseconv2d",
    "FAKE_QUANT": "fakequant",
    "FLOOR_DIV": "floordiv",
    "FLOOR_MOD": "floormod",
    "FULLY_CONNECTED": "fullyconnected",
    "GREATER_EQUAL": "greaterequal",
    "L2_NORMALIZATION": "l2norm",
    "L2_POOL_2D": "l2pool2d",
    "LESS_EQUAL": "lessequal",
    "MAX_POOL_2D": "maxpool2d",
    "MIRROR_PAD": "mirrorpad",
    "NOT_EQUAL": "notequal",
    "ONE_HOT": "onehot",
    "REVERSE_V2": "reversev2",
}
# Operators that get no options table unless the recipe has the field.
OPTIONAL_TABLES = frozenset({"DEQUANTIZE", "HARD_SWISH", "QUANTIZE", "RESHAPE"})

OPTION_NAMES = {"fused_activation_function": "activation", "squeeze_dims": "squeeze_dim"}
#: circlechef uses the schema's names for these.
TFLCHEF_OPTION_NAMES = {"adjoint_lhs": "adj_x", "adjoint_rhs": "adj_y"}

WINDOW_DEFAULTS = {"padding": "VALID", "stride_w": 1, "stride_h": 1}
OPTION_DEFAULTS: dict[str, dict[str, Any]] = {
    "ArgMaxOptions": {"output_type": "INT64"},
    "ArgMinOptions": {"output_type": "INT64"},
    "Conv2DOptions": WINDOW_DEFAULTS,
    "Conv3DOptions": WINDOW_DEFAULTS | {"stride_d": 1},
    "DepthwiseConv2DOptions": WINDOW_DEFAULTS | {"depth_multiplier": 1},
    "InstanceNormOptions": {"epsilon": 1e-5},
    "LeakyReluOptions": {"alpha": 0.2},
    "LocalResponseNormalizationOptions": {"radius": 5, "bias": 1, "alpha": 1, "beta": 0.5},
    "OneHotOptions": {"axis": -1},
    "Pool2DOptions": WINDOW_DEFAULTS | {"filter_width": 1, "filter_height": 1},
    "RmsNormOptions": {"epsilon": 1e-6},
    "ShapeOptions": {"out_type": "INT32"},
    "SparseToDenseOptions": {"validate_indices": "true"},
    "TransposeConvOptions": WINDOW_DEFAULTS,
}
#: Options that ONE's language lacks in tables that it has. They are written only when they are set.
ADDED_OPTIONS = {
    "AddOptions": ("pot_scale_int16",),
    "BatchMatMulOptions": ("asymmetric_quantize_inputs",),
    "Conv2DOptions": ("quantized_bias_type",),
    "FullyConnectedOptions": (
        "weights_format",
        "asymmetric_quantize_inputs",
        "quantized_bias_type",
    ),
    "GatherOptions": ("batch_dims",),
    "ResizeNearestNeighborOptions": ("half_pixel_centers",),
    "StridedSliceOptions": ("offset",),
    "SubOptions": ("pot_scale_int16",),
    "TransposeConvOptions": ("quantized_bias_type",),
    "UnidirectionalSequenceLSTMOptions": ("diagonal_recurrent_tensors",),
}
#: The enumeration of each one-byte option that has one; the generated classes do not say.
OPTION_ENUMS = {
    "combiner": "CombinerType",
    "fused_activation_function": "ActivationFunctionType",
    "kernel_type": "LSTMKernelType",
    "mode": "MirrorPadMode",
    "padding": "Padding",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
} | dict.fromkeys(
    (
        "idx_out_type",
        "in_data_type",
        "key_dtype",
        "out_data_type",
        "out_type",
        "output_type",
        "quantized_bias_type",
        "value_dtype",
    ),
    "TensorType",
)
#: The field of an operand that holds each kind of quantization detail.
DETAIL_FIELDS = {
    "MXQuantization": "mx_quant",
    "BlockwiseQuantization": "blockwise_quant",
    "CustomQuantization": "custom_quant",
}
#: The table for each value of a sparse index vector's `type`, which counts from 1.
INDEX_TABLES = ("Int32Vector", "Uint16Vector", "Uint8Vector")

DEFAULT_DESCRIPTION = "Built by Roundel from a recipe"
NO_TABLE = "NONE"


class OperatorSyntax(NamedTuple):
    """How a recipe writes an operator."""

    op: str
    type: str
    table: str | None = None
    #: The field of an operation that holds the table.
    field: str = ""


def _normalize(name: str) -> str:
    return name.replace("_", "").lower()


TABLES = [t for union in schema.OPTION_TABLES.values() for code, t in union.items() if code]


def _operator_syntax() -> dict[str, OperatorSyntax]:
    tables = {_normalize(table.removesuffix("Options")): table for table in TABLES}
    tables |= {_normalize(op): table for table, ops in _TABLE_USERS.items() for op in ops.split()}
    return {
        op: OperatorSyntax(
            op,
            _TYPE_NAMES.get(op, op.title().replace("_", "")),
            tables.get(_normalize(op)),
            f"{_FIELD_STEMS.get(op, op.lower())}_options" if _normalize(op) in tables else "",
        )
        for op in schema.OPERATOR_NAMES.values()
    }


OPERATOR_SYNTAX = _operator_syntax()
_BY_TYPE = {_normalize(name): s for s in OPERATOR_SYNTAX.values() for name in (s.op, s.type)}
#: For a table on an operator that it does not belong to, the field that holds it.
TABLE_FIELDS = {s.table: s.field for s in reversed(OPERATOR_SYNTAX.values()) if s.table}


def syntax_of(op: str) -> OperatorSyntax:
    return OPERATOR_SYNTAX.get(op) or OperatorSyntax(op, op)


def syntax_for_type(name: str) -> OperatorSyntax:
    """Looks up an operator by its recipe name or its schema name, in any letter case."""
    if _normalize(name) in _BY_TYPE:
        return _BY_TYPE[_normalize(name)]
    if numbered := re.fullmatch("BUILTIN_(-?[0-9]{1,10})", name):
        code = int(numbered[1])
        if -(1 << 31) <= code < 1 << 31:
            return syntax_of(schema.OPERATOR_NAMES.get(code, f"BUILTIN_{code}"))
    remedy = nearest_hint(_normalize(name), (syntax.type for syntax in OPERATOR_SYNTAX.values()))
    raise ModelError(f"there is no operator {name!r:.100}", remedy=remedy)


def default_graph_name(number: int) -> str:
    return f"sub_{number}" if number else "main"

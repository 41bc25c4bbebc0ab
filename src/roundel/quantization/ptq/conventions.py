"""What TFLite and ONE each ask of a quantized operator. One that is not listed stays float."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy.typing as npt

from roundel.ir import DType
from roundel.quantization.ptq.qparams import QParams
from roundel.quantization.scheme import Scheme

_I4, _I8, _U8, _I16 = DType.INT4, DType.INT8, DType.UINT8, DType.INT16


def _kinds(names: str) -> frozenset[str]:
    """Builtin operators are in capitals throughout."""
    return frozenset(name if name.isupper() else f"CUSTOM {name!r}" for name in names.split())


WEIGHTED = _kinds("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV")
#: These have kernels for integer weights and float activations.
HYBRID = WEIGHTED - {"TRANSPOSE_CONV"}
LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
#: These read a tensor in whatever type it has.
MEASURING = _kinds("SHAPE RANK")
#: Each element of the output is an element of the one float input, or zero.
MOVING = _kinds("""
    BATCH_TO_SPACE_ND BROADCAST_TO DEPTH_TO_SPACE EMBEDDING_LOOKUP EXPAND_DIMS GATHER GATHER_ND
    MIRROR_PAD PAD RESHAPE RESIZE_NEAREST_NEIGHBOR REVERSE_SEQUENCE REVERSE_V2 SLICE
    SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK
""")
#: Each element of the output is an element of one of several inputs.
JOINING = _kinds("CONCATENATION DYNAMIC_UPDATE_SLICE PACK PADV2 SELECT SELECT_V2")
COMPARING = _kinds("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL")
_POOLING = _kinds("AVERAGE_POOL_2D MAX_POOL_2D REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR TOPK_V2")

# A form is TFLite's if LiteRT runs it, and so does tflite-micro unless it lacks the operator.
_TFLITE_16 = (WEIGHTED | JOINING) | _kinds("""
    ABS ADD AVERAGE_POOL_2D BATCH_MATMUL BROADCAST_TO EXPAND_DIMS GELU LEAKY_RELU LOGISTIC MAXIMUM
    MAX_POOL_2D MEAN MINIMUM MUL PAD REDUCE_PROD RELU RELU6 RESHAPE RESIZE_NEAREST_NEIGHBOR
    REVERSE_V2 RSQRT SLICE SOFTMAX SPLIT SPLIT_V SQUEEZE STRIDED_SLICE SUB SUM TANH TILE TOPK_V2
    TRANSPOSE UNPACK
""")
_TFLITE_8 = (_TFLITE_16 | MOVING - {"REVERSE_SEQUENCE"} | COMPARING | _POOLING) | _kinds("""
    ARG_MAX ARG_MIN ELU HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX PRELU RELU_0_TO_1 RELU_N1_TO_1
    SQUARED_DIFFERENCE
""")
_IN_ONE = _TFLITE_8 | _kinds("""
    ADD_N CEIL COS CUMSUM DIV EXP Erf FILL FLOOR FLOOR_DIV FLOOR_MOD INSTANCE_NORM L2_POOL_2D
    LOCAL_RESPONSE_NORMALIZATION LOG MaxPoolWithArgmax NEG ONE_HOT POW REVERSE_SEQUENCE RMS_NORM
    ROPE ROUND SIGN SIN SQRT SQUARE ZEROS_LIKE
""")


@dataclass(frozen=True, eq=False)
class Convention:
    name: str
    #: The operators that have a form in each type.
    runs: Mapping[DType, frozenset[str]]
    #: The outputs take the scale of the input.
    forward: frozenset[str]
    #: An input that nothing else reads takes the scale of the output.
    backward: frozenset[str]
    #: Constant inputs take the scale of the output.
    joining: frozenset[str]
    #: Whether the other inputs of those must have it too, and are converted if they do not.
    joins_alike: bool
    #: The scale and zero point that an operator's output always has.
    fixed: Mapping[str, Mapping[DType, tuple[float, int]]]
    #: The output's scale is a whole number.
    whole: frozenset[str]
    #: With a scale for each channel, a constant's values become its scales.
    scaling: frozenset[str]
    least_scale: Mapping[DType, float]
    #: The type of the weights, by that of the activations.
    weights: Mapping[DType, DType]

    def grid(
        self, dtype: DType, low: npt.ArrayLike, high: npt.ArrayLike, least: npt.ArrayLike = 0
    ) -> QParams:
        """For an activation, or a constant that stands in for one."""
        fit = QParams.symmetric if dtype is _I16 else QParams.asymmetric
        return fit(dtype, low, high, least or self.least_scale[dtype])


_TFLITE_JOINING = JOINING | {"MAXIMUM", "MINIMUM"}
TFLITE = Convention(
    name="TFLite",
    runs={_I8: _TFLITE_8 | {LSTM}, _I16: _TFLITE_16},
    forward=MOVING | _POOLING | {"RELU6"},
    backward=MOVING | _POOLING | _TFLITE_JOINING,
    joining=_TFLITE_JOINING,
    joins_alike=True,
    fixed={
        "LOGISTIC": {_I8: (1 / 256, -128), _I16: (1 / 32768, 0)},
        "SOFTMAX": {_I8: (1 / 256, -128), _I16: (1 / 32768, 0)},
        "TANH": {_I8: (1 / 128, 0), _I16: (1 / 32768, 0)},
        "L2_NORMALIZATION": {_I8: (1 / 128, 0)},
        "LOG_SOFTMAX": {_I8: (16 / 256, 127)},
    },
    whole=frozenset(),
    scaling=frozenset(),
    least_scale={_I8: 1e-12, _I16: 1e-12},
    weights={_I8: _I8, _I16: _I8},
)

_ONE_JOINING = _kinds("CONCATENATION ONE_HOT PACK PADV2")
ONE = Convention(
    name="ONE",
    runs={_U8: _IN_ONE, _I16: _IN_ONE},
    forward=_kinds("GATHER RESHAPE SPLIT SPLIT_V STRIDED_SLICE TRANSPOSE UNPACK"),
    backward=_ONE_JOINING | {"RESHAPE", "TRANSPOSE"},
    joining=_ONE_JOINING,
    joins_alike=False,
    fixed={
        "LOGISTIC": {_U8: (1 / 256, 0), _I16: (1 / 32768, 0)},
        "SOFTMAX": {_U8: (1 / 255, 0), _I16: (1 / 32767, 0)},
        "TANH": {_U8: (2 / 256, 128), _I16: (1 / 32768, 0)},
    },
    whole=_kinds("CEIL FLOOR FLOOR_DIV FLOOR_MOD"),
    scaling=_kinds("INSTANCE_NORM PRELU RMS_NORM"),
    least_scale={_I4: 1e-5, _I8: 1e-5, _U8: 1e-5, _I16: 1e-8},
    weights={_U8: _U8, _I16: _I16},
)
_ONE_WITH_TF_MAXPOOL = replace(ONE, forward=ONE.forward | {"MAX_POOL_2D"})


def convention_for(dtype: DType, scheme: Scheme) -> Convention:
    """int8 is TFLite's and uint8 is ONE's. int16 goes with the rest of the model."""
    if not scheme.weights_only and (dtype is _I8 or (dtype is _I16 and scheme.dtype is _I8)):
        return TFLITE
    return _ONE_WITH_TF_MAXPOOL if scheme.tf_style_maxpool else ONE

"""A small float model of each operator that can be quantized, on inputs that suit it."""

import numpy as np

from roundel.ir import DType, Tensor
from tests.support.cases.arranging import MAKERS, Arranger
from tests.support.sketch import F32

I32, BOOL = DType.INT32, DType.BOOL
_IMAGE = (1, 4, 6, 8)
_POOL = {"filter_height": 2, "filter_width": 3, "stride_h": 2, "stride_w": 1}
#: By operator: a function that adds one node to a sketch, and returns its outputs.
BUILDERS = dict(MAKERS)


def builds(names):
    def register(function):
        for name in names.split():
            BUILDERS[name] = lambda s, name=name: np.ravel(function(s, name)).tolist()
        return function

    return register


def image(s, low=-2, high=3, shape=_IMAGE):
    return s.given(s.rng.uniform(low, high, shape).astype(np.float32))


def vector(s, length=8):
    """Of both signs, and with a zero."""
    return np.float32([0, *s.rng.uniform(-1, 1, length - 1)])


@builds("ABS CEIL COS ELU Erf EXP FLOOR GELU HARD_SWISH L2_NORMALIZATION LOGISTIC LOG_SOFTMAX NEG")
@builds("RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND SIGN SIN SQUARE TANH")
def _unary(s, op):
    return s.add(op, image(s, -3, 7 if op == "RELU6" else 2))


@builds("LOG RSQRT SQRT")
def _of_positives(s, op):
    return s.add(op, image(s, 0.5))


@builds("LEAKY_RELU SOFTMAX LOCAL_RESPONSE_NORMALIZATION")
def _with_options(s, op):
    options = {"LEAKY_RELU": {"alpha": 0.2}, "SOFTMAX": {"beta": 1.0}}
    around = {"radius": 2, "bias": 1.0, "alpha": 0.3, "beta": 0.6}
    return s.add(op, image(s), **options.get(op, around))


@builds("ADD ADD_N MAXIMUM MINIMUM MUL SQUARED_DIFFERENCE SUB")
def _binary(s, op):
    other = image(s, -4, 1) if op == "ADD_N" or s.chance() else vector(s)
    return s.add(op, image(s), other)


@builds("DIV FLOOR_DIV FLOOR_MOD POW")
def _by_positives(s, op):
    return s.add(
        op, image(s, 0.5, 4 if op in ("DIV", "POW") else 90), image(s, 1, 2 + 30 * ("FL" in op))
    )


@builds("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL")
def _comparison(s, op):
    return s.add(op, image(s), image(s, -1, 5), dtype=BOOL)


@builds("SELECT SELECT_V2")
def _select(s, op):
    return s.add(op, s.given(s.rng.random(_IMAGE) < 0.5), image(s), image(s, -5, 1), dtype=F32)


@builds("AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D")
def _pool(s, op):
    return s.add(op, image(s), padding=s.between(0, 1), **_POOL)


@builds("MaxPoolWithArgmax")
def _pool_with_places(s, op):
    window = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}
    return s.node(op, image(s), dtypes=[F32, DType.INT64], **window)[:1]


@builds("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR")
def _resize(s, op):
    return s.add(op, image(s), np.int32([7, 9]), half_pixel_centers=s.chance())


@builds("MEAN REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM")
def _reduction(s, op):
    if op == "REDUCE_PROD":
        return s.add(op, image(s, 0.5, 1.5), np.int32([1]))
    return s.add(op, image(s), np.int32([1, 2] if s.chance() else [3]), keep_dims=s.chance())


@builds("ARG_MAX ARG_MIN")
def _place(s, op):
    return s.add(op, image(s), np.array(3, np.int32), dtype=I32, output_type=2)


@builds("CUMSUM TOPK_V2")
def _along_an_axis(s, op):
    dtypes = [F32, I32][: 1 + (op == "TOPK_V2")]
    return s.node(op, image(s), np.array(2, np.int32), dtypes=dtypes)[:1]


@builds("PRELU RMS_NORM INSTANCE_NORM")
def _with_vectors(s, op):
    if op == "PRELU":
        return s.add(op, image(s), vector(s).reshape(1, 1, -1))
    return s.add(op, image(s), *(vector(s) for _ in range(1 + (op != "RMS_NORM"))), epsilon=1e-3)


@builds("EMBEDDING_LOOKUP")
def _look_up(s, op):
    table = image(s, shape=(9, 4)) if s.chance() else s.random(F32, [9, 4])
    return s.add(op, s.given(s.rng.integers(0, 9, 5, np.int32)), table, dtype=F32)


@builds("ROPE")
def _rope(s, op):
    angles = s.rng.uniform(0, 6, (1, 1, 1, 8)).astype(np.float32)
    return s.add(op, image(s), np.sin(angles), np.cos(angles))


@builds("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED")
def _layer(s, op):
    shape = {"CONV_2D": [5, 3, 3, 8], "DEPTHWISE_CONV_2D": [1, 3, 3, 16]}.get(op, [5, 48])
    options = {"depth_multiplier": 2} if op == "DEPTHWISE_CONV_2D" else {}
    options |= {"bias": s.chance(), "fused_activation_function": s.between(0, 3)}
    return s.weighted(op, image(s), shape, **options)


@builds("TRANSPOSE_CONV")
def _transpose_conv(s, op):
    options = {"before": [np.int32([1, 8, 12, 5])], "stride_h": 2, "stride_w": 2}
    return s.weighted(op, image(s), [5, 3, 3, 8], bias=s.chance(), **options)


@builds("BATCH_MATMUL")
def _product(s, op):
    x = image(s)
    return s.add(op, x, image(s, shape=(1, 4, 8, 3)) if s.chance() else s.random(F32, [8, 3]))


def lstm(s, x, units=5, **options):
    depth = x.shape[-1]
    matrices = [s.random(F32, [units, n]) * np.float32(0.4) for n in [depth] * 4 + [units] * 4]
    states = [Tensor(name, F32, (x.shape[0], units), is_variable=True) for name in ("h", "c")]
    biases = [s.random(F32, [units]) for _ in range(4)]
    inputs = x, *matrices, *[None] * 3, *biases, None, None, *states, *[None] * 4
    options = {"fused_activation_function": 4, "time_major": False} | options
    return s.add("UNIDIRECTIONAL_SEQUENCE_LSTM", *inputs, **options)


@builds("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(s, op):
    return lstm(s, image(s, shape=(2, 6, 4)), cell_clip=10.0 * s.chance())


def float_case(names, seed):
    """The operators side by side, since a compile costs more than a kernel does."""
    s = Arranger(seed, F32, most_rank=4)
    s.exotic = False
    return s.case(*(output for name in names for output in BUILDERS[name](s)))

"""Every operator that reduces, pools, normalizes, resizes or ranks, in every type that it has.

A builder takes the sketch and the operator. If the sketch is `standard`, its scales are those that
TFLite insists on. Otherwise they are free, as ONE's quantizer writes them.
"""

import numpy as np
from hypothesis import strategies as st

from roundel.ir import DType, Quantization, Tensor
from roundel.ops.core.checks import (
    INDEX_CODES,
    INDEX_TYPES,
    NUMBER_TYPES,
    QUANTIZED_TYPES,
    REAL_TYPES,
)
from tests.support.cases.common import (
    FAMILIES,
    activations,
    channel_counts,
    index_types,
    mostly_true,
    shapes,
    sketches,
    windows,
)
from tests.support.sketch import F32, I8

U8, I16 = DType.UINT8, DType.INT16
#: For each operator, its builder and its types.
BUILDERS = {}


def builds(*operators, types=REAL_TYPES):
    def register(builder):
        BUILDERS.update(dict.fromkeys(operators, (builder, types)))
        return builder

    return register


@st.composite
def cases_of(draw, op, dtype, standard=None):
    sketch = draw(sketches(dtype))
    sketch.standard = draw(st.booleans()) if standard is None else standard
    outputs = BUILDERS[op][0](draw, sketch, op)
    return sketch.case(*(outputs if isinstance(outputs, tuple) else [outputs]))


def _kept(sketch, x):
    """For an output with the range of the input."""
    return x.quantization if sketch.standard else sketch.quantization(0.04)


def _with_ties(draw, sketch, shape):
    values = sketch.random(sketch.dtype, shape)
    if draw(st.booleans()) and values.size:
        values = np.asarray(sketch.rng.choice(values.reshape(-1)[:5], shape))
    return sketch.given(values, sketch.quantization())


def _reduce(draw, sketch, op, x, quantization=None):
    axes = draw(st.lists(st.integers(-x.rank, x.rank - 1), min_size=1, max_size=3))
    axes = np.array(axes, np.int32 if sketch.standard else draw(index_types))
    return sketch.add(op, x, axes, keep_dims=draw(st.booleans()), quantization=quantization)


@builds("REDUCE_ANY", "REDUCE_ALL", "All", types=[DType.BOOL])
def _logical(draw, sketch, op):
    rare = sketch.rng.random(draw(shapes(1))) < 0.1
    return _reduce(draw, sketch, op, sketch.given(rare if op == "REDUCE_ANY" else ~rare))


@builds("REDUCE_MAX", "REDUCE_MIN", types=NUMBER_TYPES)
def _extreme(draw, sketch, op):
    x = sketch.operand(draw(shapes(1)))
    return _reduce(draw, sketch, op, x, _kept(sketch, x))


@builds("SUM", "MEAN", types=NUMBER_TYPES)
def _total(draw, sketch, op):
    output = sketch.output_quantization(0.05, 30 if op == "MEAN" else 400)
    return _reduce(draw, sketch, op, sketch.operand(draw(shapes(1))), output)


@builds("REDUCE_PROD", types=NUMBER_TYPES)
def _product(draw, sketch, op):
    """Factors are near one or odd, so that long products neither vanish nor overflow."""
    dtype, shape = sketch.dtype, draw(shapes(1, 3))
    real = sketch.rng.choice([-1, 1, 1], shape) * np.exp(sketch.rng.normal(0, 0.03, shape))
    if dtype not in QUANTIZED_TYPES:
        values = real.astype(np.float32) if dtype is F32 else sketch.random(dtype, shape) | 1
        return _reduce(draw, sketch, op, sketch.given(values))
    one, zero_point = (9000, 0) if dtype is I16 else (70, dtype.limits[0] + 120)
    x = sketch.given((real * one + zero_point).astype(dtype), Quantization.of(1 / one, zero_point))
    return _reduce(draw, sketch, op, x, sketch.quantization(0.02))


@builds("CUMSUM", types=NUMBER_TYPES)
def _running_sum(draw, sketch, op):
    x = sketch.operand(draw(shapes(1)))
    axis = np.array(draw(st.integers(-x.rank, x.rank - 1)), np.int32)
    flags = {"exclusive": draw(st.booleans()), "reverse": draw(st.booleans())}
    return sketch.add(op, x, axis, quantization=sketch.quantization(0.3), **flags)


@builds("ARG_MAX", "ARG_MIN", types=[*NUMBER_TYPES, DType.BOOL])
def _arg_extreme(draw, sketch, op):
    x = _with_ties(draw, sketch, draw(shapes(1, 4)))
    axis = np.array(draw(st.sampled_from([-1, *range(x.rank)])), draw(index_types))
    dtype = draw(st.sampled_from(INDEX_TYPES))
    return sketch.add(op, x, axis, dtype=dtype, output_type=INDEX_CODES[dtype])


@builds("TOPK_V2", types=NUMBER_TYPES)
def _top_k(draw, sketch, op):
    shape = [*draw(st.lists(st.integers(1, 3), max_size=2)), draw(channel_counts)]
    x, k = _with_ties(draw, sketch, shape), np.array(sketch.rng.integers(shape[-1]) + 1, np.int32)
    values = Tensor("values", x.dtype, (), _kept(sketch, x))
    index_type = draw(st.sampled_from([DType.INT32, I16]))
    return sketch.add_all(op, [x, k], [values, Tensor("indices", index_type, ())])


@builds("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D", "MaxPoolWithArgmax")
def _pool(draw, sketch, op):
    padding, (down, across), size = draw(windows(most_taps=8, dilations=(1,)))
    x = _with_ties(draw, sketch, [draw(st.integers(1, 2)), *size, draw(channel_counts)])
    if op == "MaxPoolWithArgmax":
        indices = Tensor("indices", draw(st.sampled_from(INDEX_TYPES)), ())
        return sketch.add_all(
            op,
            [x],
            [Tensor("values", x.dtype, (), _kept(sketch, x)), indices],
            padding=padding.name,
            ksize=[1, down.taps, across.taps, 1],
            strides=[1, down.stride, across.stride, 1],
            include_batch_in_index=draw(st.booleans()),
        )
    return sketch.add(
        op,
        x,
        quantization=_kept(sketch, x),
        padding=padding,
        stride_h=down.stride,
        stride_w=across.stride,
        filter_height=down.taps,
        filter_width=across.taps,
        fused_activation_function=draw(activations),
    )


@builds("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(draw, sketch, op):
    old = sketch.rng.integers(1, 10, 2)
    new = old * 2 if draw(st.integers(0, 2)) == 2 else sketch.rng.integers(1, 24, 2)
    x = sketch.operand([draw(st.integers(1, 2)), *old.tolist(), draw(channel_counts)])
    options = draw(st.sampled_from([{"half_pixel_centers": True}, {"align_corners": True}, {}]))
    return sketch.add(op, x, new.astype(np.int32), quantization=_kept(sketch, x), **options)


def _logits(draw, sketch):
    scales = [0.1, 0.02, 0.7, 1e-4, *[40.0] * (not sketch.standard)]
    return sketch.operand(draw(shapes(1, 3)), scale=draw(st.sampled_from(scales)))


@builds("SOFTMAX")
def _softmax(draw, sketch, op):
    x = _logits(draw, sketch)
    dtype = I16 if x.dtype is I8 and not draw(mostly_true) else x.dtype
    output = None
    if dtype is not F32:
        low, high = (0, 2**15 - 1) if x.dtype is I16 else dtype.limits
        steps = high - low + 1 if sketch.standard else draw(st.sampled_from([high - low, 3 * high]))
        output = Quantization.of(1 / steps, low)
    beta = draw(st.sampled_from([1.0, 0.3, 2.0]))
    return sketch.add(op, x, beta=beta, dtype=dtype, quantization=output)


@builds("LOG_SOFTMAX")
def _log_softmax(draw, sketch, op):
    output = sketch.quantization(0.1)
    if sketch.standard and sketch.dtype in (I8, U8):
        output = Quantization.of(1 / 16, sketch.dtype.limits[1])
    return sketch.add(op, _logits(draw, sketch), quantization=output)


@builds("L2_NORMALIZATION")
def _l2_normalization(draw, sketch, op):
    output = sketch.quantization(0.007)
    if sketch.standard and sketch.dtype in (I8, U8):
        output = Quantization.of(1 / 128, sketch.dtype.limits[0] + 128)
    return sketch.add(op, sketch.operand(draw(shapes(1, 4))), quantization=output)


@builds("LOCAL_RESPONSE_NORMALIZATION")
def _local_response(draw, sketch, op):
    return sketch.add(
        op,
        sketch.operand([*sketch.rng.integers(1, 4, 3).tolist(), draw(channel_counts)]),
        quantization=sketch.quantization(0.01),
        radius=draw(st.sampled_from([2, 0, 1, 5, 1000])),
        bias=draw(st.sampled_from([1.0, 0.25])),
        alpha=draw(st.sampled_from([1.0, 0.02])),
        beta=draw(st.sampled_from([0.5, 0.75, 1.0, 0.0])),
    )


def _per_channel(draw, sketch, channels):
    """If it is quantized by channel, the value is in the scale and the sign in what is stored."""
    length = channels if draw(mostly_true) else 1
    if sketch.dtype is F32 or draw(st.booleans()):
        return sketch.operand([length], constant=draw(mostly_true), scale=0.01)
    real = sketch.rng.normal(size=length) * (sketch.rng.random(length) < 0.9)
    stored, zero_points = (real >= 0, real < 0) if sketch.dtype is U8 else (np.sign(real), 0)
    quantization = Quantization.of(abs(real), zero_points)
    return Tensor.constant("per_channel", stored.astype(sketch.dtype), quantization)


@builds("RMS_NORM")
def _rms_norm(draw, sketch, op):
    x = sketch.operand(draw(shapes(1, 4)))
    gamma = _per_channel(draw, sketch, x.shape[-1])
    epsilon = draw(st.sampled_from([1e-6, 0.5]))
    return sketch.add(op, x, gamma, epsilon=epsilon, quantization=sketch.quantization(0.02))


@builds("INSTANCE_NORM")
def _instance_norm(draw, sketch, op):
    x = sketch.operand(draw(shapes(3, 4)))
    return sketch.add(
        op,
        x,
        *(_per_channel(draw, sketch, x.shape[3 if x.rank == 4 else 1]) for _ in range(2)),
        epsilon=draw(st.sampled_from([1e-5, 0.5])),
        fused_activation_function=draw(activations),
        quantization=sketch.quantization(0.03),
    )


@builds("FusedBatchNormV3", types=[F32])
def _batch_norm(draw, sketch, op):
    x, order = sketch.operand(draw(shapes(4, 4))), draw(st.sampled_from(["NHWC", "NCHW"]))
    numbers = [sketch.random(F32, [x.shape[order.index("C")]]) for _ in range(4)]
    return sketch.add_all(
        op,
        [x, *numbers[:3], abs(numbers[3])],
        [Tensor(f"output{n}", F32, ()) for n in range(draw(st.sampled_from([1, 6])))],
        epsilon=0.001,
        is_training=draw(mostly_true),
        data_format=order,
    )


@builds("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", types=[F32])
def _suppression(draw, sketch, op):
    count = draw(channel_counts)
    corners = sketch.rng.uniform(0, 1, (count, 2))
    sides = sketch.rng.uniform(0.2, 0.8, (count, 2)) * sketch.rng.choice([-1, 1, 1], (count, 2))
    boxes = np.concatenate([corners, corners + sides], axis=1).astype(np.float32)
    numbers = [[0.3, 0.6, 1.0, 0.0], [-1.0, 0.1, -np.inf]]
    outputs = [Tensor("indices", DType.INT32, ()), Tensor("count", DType.INT32, ())]
    if op.endswith("5"):
        numbers.append([0.4, 0.0])
        outputs.insert(1, Tensor("scores", F32, ()))
    limit = np.array(draw(st.sampled_from([20, 3, 150, 1])), np.int32)
    given = [sketch.given(boxes), sketch.operand([count]), limit]
    given += [sketch.given(np.array(draw(st.sampled_from(n)), np.float32)) for n in numbers]
    return sketch.add_all(op, given, outputs)


@builds("TFLite_Detection_PostProcess", types=[F32, U8, I8])
def _detection(draw, sketch, op):
    count, classes = draw(channel_counts), draw(st.sampled_from([3, 1, 20]))
    encodings = sketch.operand([1, count, draw(st.sampled_from([4, 4, 6]))], scale=0.02)
    scores = sketch.operand([1, count, classes + draw(st.integers(0, 1))], scale=0.01)
    anchors = sketch.rng.uniform(0.3, 1, (count, 4)).astype(np.float32)
    if sketch.dtype is not F32:
        low = sketch.dtype.limits[0]
        stored = (anchors * 255 + low).astype(sketch.dtype)
        anchors = Tensor.constant("anchors", stored, Quantization.of(1 / 255, low))
    return sketch.add_all(
        op,
        [encodings, scores, anchors],
        [Tensor(name, F32, ()) for name in ("boxes", "classes", "scores", "count")],
        num_classes=classes,
        max_detections=draw(st.sampled_from([10, 1, 40])),
        max_classes_per_detection=draw(st.sampled_from([1, 1, 2, 4])),
        detections_per_class=draw(st.sampled_from([100, 2])),
        use_regular_nms=draw(st.booleans()),
        nms_score_threshold=draw(st.sampled_from([0.0, 0.8, -9.0])),
        nms_iou_threshold=draw(st.sampled_from([0.4, 0.6, 1.0])),
        **{f"{name}_scale": scale for name, scale in zip("yxhw", (10, 9, 5, 4.5), strict=True)},
    )


def _register(name, *builders):
    """One family for several builders, since every family costs the suite some seconds."""
    pairs = [
        (op, t) for op, (builder, types) in BUILDERS.items() if builder in builders for t in types
    ]
    FAMILIES[name] = st.sampled_from(pairs).flatmap(lambda pair: cases_of(*pair))


_register("folds", _logical, _extreme, _total, _product, _running_sum)
_register("resamplings", _pool, _resize)
_register("rankings", _arg_extreme, _top_k, _suppression, _detection)
_register(
    "normalizations",
    _softmax,
    _log_softmax,
    _l2_normalization,
    _local_response,
    _rms_norm,
    _instance_norm,
    _batch_norm,
)

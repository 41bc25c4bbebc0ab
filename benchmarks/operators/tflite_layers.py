"""Cases of TFLite's layers and arithmetic: all that take int8, and in float those ONNX lacks."""

from typing import Any

import numpy as np

from operators.catalog import Draw
from operators.tflite_graphs import pixels, scaled, tflite_cases
from roundel.ir import DType, Quantization, Tensor
from roundel.ops.core.value import int32s

BOTH = "int8 float32"


@tflite_cases("ABS ELU EXP GELU HARD_SWISH RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1")
@tflite_cases("CEIL COS FLOOR ROUND SIGN SIN SQUARE ZEROS_LIKE", "float32")
def unary(draw: Draw, s: Any, op: str) -> Any:
    return s.add(op, s.operand(draw.shape(3), scale=0.02))


@tflite_cases("LOG RSQRT SQRT")
def of_positives(draw: Draw, s: Any, op: str) -> Any:
    x = s.given(draw.integers(-120, 128, *draw.shape(3), dtype=np.int8), scaled(s, 0.02, -128))
    return s.add(op, x, quantization=scaled(s, 0.03))


@tflite_cases("NEG")
def negation(draw: Draw, s: Any, op: str) -> Any:
    """LiteRT negates the stored values, which is right only without a zero point."""
    return s.add(op, s.given(draw.values("int8", *draw.shape(3)), scaled(s, 0.02)))


@tflite_cases("LEAKY_RELU")
def leaky(draw: Draw, s: Any, op: str) -> Any:
    return s.add(op, s.operand(draw.shape(3)), alpha=0.1, quantization=s.quantization())


@tflite_cases("L2_NORMALIZATION LOGISTIC LOG_SOFTMAX SOFTMAX TANH")
@tflite_cases("L2_NORMALIZATION", "float32")
def with_fixed_scale(draw: Draw, s: Any, op: str) -> Any:
    scales = {
        "LOG_SOFTMAX": (1 / 16, 127),
        **dict.fromkeys(("LOGISTIC", "SOFTMAX"), (1 / 256, -128)),
    }
    options = {"beta": 1.0} if op == "SOFTMAX" else {}
    output = scaled(s, *scales.get(op, (1 / 128, 0)))
    return s.add(op, s.operand(draw.shape(2)), quantization=output, **options)


@tflite_cases("ADD MUL SQUARED_DIFFERENCE SUB")
@tflite_cases("ATAN2 FLOOR_DIV FLOOR_MOD DIV", "float32")
def binary(draw: Draw, s: Any, op: str) -> Any:
    shape = draw.shape(3)
    return s.binary(op, s.operand(shape), s.operand(shape))


@tflite_cases("ADD MUL PRELU", variant="channel")
def by_channel(draw: Draw, s: Any, op: str) -> Any:
    shape = pixels(draw, draw.choice(3, draw.channels()))
    return s.binary(op, s.operand(shape), s.operand([1, 1, shape[3]], constant=True, scale=0.01))


@tflite_cases("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL MAXIMUM MINIMUM NOT_EQUAL")
@tflite_cases("ADD_N POW", "float32")
def of_one_scale(draw: Draw, s: Any, op: str) -> Any:
    shape = draw.shape(3)
    a, b = (s.given(np.abs(s.random(s.dtype, shape)), scaled(s, 0.05)) for _ in range(2))
    is_comparison = op.startswith(("EQ", "GR", "LE", "NOT"))
    return s.add(op, a, b, dtype=DType.BOOL) if is_comparison else s.add(op, a, b)


@tflite_cases("RIGHT_SHIFT", "int32")
def shift(draw: Draw, s: Any, op: str) -> Any:
    shape = draw.shape(2)
    return s.add(op, s.operand(shape), s.given(draw.integers(0, 32, *shape, dtype=np.int32)))


@tflite_cases("QUANTIZE", "int8 uint8 float32")
def quantize(draw: Draw, s: Any, op: str) -> Any:
    output = s.quantization(0.04, DType.INT8)
    return s.add(op, s.operand(draw.shape(3)), dtype=DType.INT8, quantization=output)


@tflite_cases("CAST DEQUANTIZE")
@tflite_cases("COMPLEX_ABS IMAG REAL", "complex64")
def to_float(draw: Draw, s: Any, op: str) -> Any:
    return s.add(op, s.operand(draw.shape(3)), dtype=DType.FLOAT32)


@tflite_cases("FAKE_QUANT", "float32")
def fake_quantize(draw: Draw, s: Any, op: str) -> Any:
    return s.add(op, s.operand(draw.shape(3)), min=-2.0, max=1.984375, num_bits=8)


@tflite_cases("MEAN REDUCE_MAX REDUCE_MIN SUM", variant="pixels")
def over_pixels(draw: Draw, s: Any, op: str) -> Any:
    return s.add(op, s.operand(pixels(draw)), int32s([1, 2]))


@tflite_cases("MEAN REDUCE_MAX SUM")
@tflite_cases("REDUCE_PROD", "float32")
@tflite_cases("REDUCE_ALL REDUCE_ANY", "bool")
def reduction(draw: Draw, s: Any, op: str) -> Any:
    shape = draw.shape(3)
    x = s.given(draw.uniform(0.9, 1.1, *shape)) if op == "REDUCE_PROD" else s.operand(shape)
    return s.add(op, x, int32s([draw.choice(0, 1, 2, 2)]))


@tflite_cases("ARG_MAX ARG_MIN")
def place(draw: Draw, s: Any, op: str) -> Any:
    x = s.operand(pixels(draw, draw.choice(2, 21, draw.channels())))
    return s.add(op, x, np.array(3, np.int32), dtype=DType.INT32, output_type=2)


@tflite_cases("CUMSUM", "float32")
def running_sum(draw: Draw, s: Any, op: str) -> Any:
    return s.add(op, s.operand(draw.shape(3)), np.array(draw.between(0, 2), np.int32))


@tflite_cases("TOPK_V2")
def top_k(draw: Draw, s: Any, op: str) -> Any:
    x = s.operand(draw.shape(2))
    outputs = [Tensor("values", x.dtype, (), x.quantization), Tensor("places", DType.INT32, ())]
    return s.add_all(op, [x, np.array(min(5, x.shape[1]), np.int32)], outputs)


def _pool(draw: Draw, s: Any, op: str, channels: int | None) -> Any:
    side, stride = draw.choice((2, 2), (3, 2), (3, 1), (5, 1))
    window = {"filter_height": side, "filter_width": side, "stride_h": stride, "stride_w": stride}
    return s.add(op, s.operand(pixels(draw, channels, 0.5)), padding=draw.between(0, 1), **window)


def _resize(draw: Draw, s: Any, op: str, channels: int | None) -> Any:
    factor = draw.choice(2, 2, 4, 1.7, 0.6)
    x = s.operand(pixels(draw, channels, 0.5 / max(factor, 1) ** 2))
    return s.add(
        op, x, int32s([int(side * factor) for side in x.shape[1:3]]), half_pixel_centers=True
    )


@tflite_cases("AVERAGE_POOL_2D MAX_POOL_2D RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", BOTH)
@tflite_cases("L2_POOL_2D", "float32")
def resample(draw: Draw, s: Any, op: str) -> Any:
    return (_pool if "POOL" in op else _resize)(draw, s, op, None)


@tflite_cases("AVERAGE_POOL_2D MAX_POOL_2D", BOTH, "few_channels")
@tflite_cases("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", BOTH, "few_channels")
def resample_few_channels(draw: Draw, s: Any, op: str) -> Any:
    return (_pool if "POOL" in op else _resize)(draw, s, op, draw.choice(1, 3))


@tflite_cases("LOCAL_RESPONSE_NORMALIZATION", "float32")
def local_response(draw: Draw, s: Any, op: str) -> Any:
    return s.add(op, s.operand(pixels(draw, share=0.3)), radius=2, bias=1.0, alpha=0.1, beta=0.75)


@tflite_cases("CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV")
@tflite_cases("DEPTHWISE_CONV_2D", "float32")
def convolution(draw: Draw, s: Any, op: str) -> Any:
    depth, filters = draw.choice(1, 3, draw.channels(), draw.channels()), draw.channels()
    side, stride = draw.choice((1, 1), (3, 1), (3, 2), (5, 1))
    options: dict[str, Any] = {}
    if op == "DEPTHWISE_CONV_2D":
        multiplier, side = draw.choice(1, 1, 1, 2), max(side, 3)
        x, shape = s.operand(pixels(draw, depth, 0.3)), [1, side, side, depth * multiplier]
        options["depth_multiplier"] = multiplier
    else:
        x = s.operand(pixels(draw, depth, 0.1 * min(depth / filters, 1)))
        shape = [filters, side, side, depth]
    if op == "TRANSPOSE_CONV":
        shape[1:3], stride = [draw.between(2, 4)] * 2, 2
        options["before"] = [int32s([1, 2 * x.shape[1], 2 * x.shape[2], filters])]
    return s.weighted(op, x, shape, stride_h=stride, stride_w=stride, **options)


@tflite_cases("CONV_3D CONV_3D_TRANSPOSE", "float32")
def volume_convolution(draw: Draw, s: Any, op: str) -> Any:
    x, filters = s.operand(pixels(draw, share=0.02, axes=3)), draw.channels()
    if op == "CONV_3D":
        return s.add(op, x, draw.normal(3, 3, 3, x.shape[4], filters))
    shape = int32s([1, *(2 * side for side in x.shape[1:4]), filters])
    strides = {"stride_d": 2, "stride_h": 2, "stride_w": 2}
    weights = draw.normal(2, 2, 2, filters, x.shape[4])
    return s.add(op, shape, weights, x, dtype=x.dtype, **strides)


@tflite_cases("FULLY_CONNECTED", BOTH)
def dense(draw: Draw, s: Any, op: str) -> Any:
    x = s.operand([draw.choice(1, draw.tokens()), draw.width()])
    return s.weighted(op, x, [draw.choice(2, draw.width(), draw.width()), x.shape[1]])


@tflite_cases("BATCH_MATMUL")
def product(draw: Draw, s: Any, op: str) -> Any:
    heads, rows, width = draw.between(1, 8), draw.tokens(), draw.channels()
    a, b = s.operand([heads, rows, width]), s.operand([heads, width, rows])
    return s.add(op, a, b, quantization=Quantization.of(2.0))


@tflite_cases("BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN LSTM RNN SVDF", "float32")
@tflite_cases("UNIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN", "float32")
@tflite_cases("SVDF UNIDIRECTIONAL_SEQUENCE_LSTM")
def recurrent(draw: Draw, s: Any, op: str) -> Any:
    shape, units = [draw.choice(1, 1, 4), draw.channels()], 2 * draw.channels()
    if op == "SVDF":
        return s.svdf(shape, units, 8, fused_activation_function=1)
    tanh: dict[str, Any] = {"fused_activation_function": 4}
    if "SEQUENCE" in op:
        # LiteRT mistakes the batch stride of a bidirectional layer that is not time-major.
        tanh["time_major"] = op.startswith("BI")
        shape.insert(0 if tanh["time_major"] else 1, draw.tokens())
    layer = op.rpartition("_")[2].lower()
    if op.startswith("BI"):
        return getattr(s, f"bidirectional_{layer}")(shape, units, merge_outputs=True, **tanh)
    return getattr(s, layer)(shape, units, **tanh)


@tflite_cases("RFFT2D", "float32")
def fourier(draw: Draw, s: Any, op: str) -> Any:
    lengths = draw.choice([1, 512], [1, 64], [32, 32])
    x = s.operand([*draw.shape(1, 0.2 / np.prod(lengths)), *lengths])
    return s.add(op, x, int32s(lengths), dtype=DType.COMPLEX64)


@tflite_cases("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5", "float32", steps=0)
def suppression(draw: Draw, s: Any, op: str) -> Any:
    (count,) = draw.shape(1, 0.01)
    # LiteRT leaves the order of equal scores open.
    scores = draw.rng.permutation(np.linspace(0, 1, count, dtype=np.float32))
    inputs = [s.given(draw.boxes(count, 640)), s.given(scores)]
    inputs += [np.array(100, np.int32), np.array(0.5, np.float32), np.array(0.3, np.float32)]
    outputs = [Tensor("kept", DType.INT32, ()), Tensor("count", DType.INT32, ())]
    if op.endswith("5"):
        inputs.append(np.array(0, np.float32))
        outputs.insert(1, Tensor("scores", DType.FLOAT32, ()))
    return s.add_all(op, inputs, outputs)

"""Integer operators saturate, whatever their scales, and 16-bit layers sum in 64 bits."""

import numpy as np
import pytest

from roundel.ir import DType, Quantization, Tensor
from tests.support.engines import (
    HOST_TARGETS,
    assert_agree,
    assert_native_agrees,
    interpret,
    tflite_micro,
)
from tests.support.sketch import I8, Sketch
from tests.support.standalone import run_as_c

I16, U8 = DType.INT16, DType.UINT8
UNIT = Quantization.of(1.0)
ENDS = [HOST_TARGETS[0], "portable"]


def full(dtype, shape, value):
    return np.full(shape, value, dtype.numpy)


@pytest.mark.parametrize(
    "op", ["FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"]
)
def test_16x8_layers_without_a_bias_sum_in_64_bits(op):
    x_shape, weights_shape, options = {
        "FULLY_CONNECTED": ([2, 1024], [3, 1024], {}),
        "DEPTHWISE_CONV_2D": ([1, 32, 32, 3], [1, 32, 32, 3], {"padding": 1}),
    }.get(op, ([1, 1, 2, 1024], [3, 1, 1, 1024], {}))
    sketch = Sketch(dtype=I16)
    x = sketch.given(full(I16, x_shape, 32767), UNIT)
    weights = Tensor.constant("weights", full(I8, weights_shape, 127), UNIT)
    operands = [np.int32([1, 1, 2, 3]), weights, x] if op == "TRANSPOSE_CONV" else [x, weights]
    output = Quantization.of(2.0**18)
    case = sketch.case(sketch.add(op, *operands, None, dtype=I16, quantization=output, **options))
    (y,) = assert_native_agrees(*case)
    assert (y == round(32767 * 127 * 1024 / 2**18)).all()
    assert_agree(run_as_c(*case, "portable"), [y])
    if op == "FULLY_CONNECTED":
        assert_agree(tflite_micro(case.model)(case.inputs), [y])


def every_rescaling(dtype, input_scale, output_scale):
    """A model with an output for each operator, and what each is in real numbers."""
    sketch, zero = Sketch(dtype=dtype), {I8: -3, U8: 120, I16: 0}[dtype]
    steps = np.array([-100, -7, -1, 0, 1, 2, 50, 100]).reshape(1, 1, 8, 1)
    x = sketch.given((steps + zero).astype(dtype.numpy), Quantization.of(input_scale, zero))
    real, axis = steps * x.scale, np.int32([3])

    def threes(shape, kind=dtype):
        return Tensor.constant("threes", full(kind, shape, 3), UNIT)

    filters = threes([1, 1, 1, 1], I8 if dtype is I16 else dtype)
    bias = Tensor.constant("bias", np.zeros(1, np.int32), UNIT)
    operators = [
        ("CONV_2D", [x, filters, None], {}, real * 3),
        ("CONV_2D", [x, filters, bias], {}, real * 3),
        ("DEPTHWISE_CONV_2D", [x, filters, bias], {}, real * 3),
        ("BATCH_MATMUL", [x, threes([1, 1])], {}, real * 3),
        ("ADD", [x, x], {}, real * 2),
        ("MUL", [x, threes([8, 1])], {}, real * 3),
        ("DIV", [x, threes([8, 1])], {}, real / 3),
        ("PRELU", [x, threes([1])], {}, np.where(real < 0, real * 3, real)),
        ("LEAKY_RELU", [x], {"alpha": 0.5}, np.where(real < 0, real / 2, real)),
        ("RELU", [x], {}, np.maximum(real, 0)),
        ("ABS", [x], {}, np.abs(real)),
        ("QUANTIZE", [x], {}, real),
        ("CONCATENATION", [x], {}, real),
        ("AVERAGE_POOL_2D", [x], {}, real),
        ("MAX_POOL_2D", [x], {}, real),
        ("RESIZE_BILINEAR", [x, np.int32([1, 8])], {}, real),
        ("CUMSUM", [x, axis], {}, real),
        *((op, [x, axis], {"keep_dims": True}, real) for op in ("SUM", "MEAN", "REDUCE_PROD")),
    ]
    scales = Quantization.of(output_scale, zero)
    outputs = [
        sketch.add(op, *inputs, dtype=dtype, quantization=scales, **options)
        for op, inputs, options, _ in operators
    ]
    stored = [
        (op, np.clip(np.rint(exact / outputs[0].scale) + zero, *dtype.limits))
        for op, *_, exact in operators
    ]
    return sketch.case(*outputs), stored


@pytest.mark.parametrize("dtype", [I8, U8, I16])
@pytest.mark.parametrize(
    "scales", [(0.02, 3e-35), (1e30, 1e-44), (1.0, 2.0**-26), (3e-35, 0.02), (1e-44, 1e30)]
)
def test_extreme_factors_saturate_or_vanish(dtype, scales):
    case, stored = every_rescaling(dtype, *scales)
    for got, (op, expected) in zip(interpret(*case), stored, strict=True):
        np.testing.assert_array_equal(got, expected, op)


@pytest.mark.parametrize(
    ("dtype", "scales"), [(I8, (1e-3, 1e-44)), (U8, (0.02, 3e-35)), (I16, (1.0, 2.0**-26))]
)
def test_engines_saturate_alike(dtype, scales):
    case, _ = every_rescaling(dtype, *scales)
    expected = assert_native_agrees(*case, ENDS)
    assert_agree(run_as_c(*case, "portable"), expected)


@pytest.mark.parametrize(("op", "scale"), [("MEAN", 1.0), ("SUM", 400.0 * 400)])
def test_long_int16_sums_do_not_wrap(op, scale):
    sketch = Sketch(dtype=I16)
    levels = [30000, -32768, 5]
    x = sketch.given(full(I16, [1, 400, 400, 3], levels), UNIT)
    case = sketch.case(sketch.add(op, x, np.int32([1, 2]), quantization=Quantization.of(scale)))
    (got,) = assert_native_agrees(*case)
    assert got.tolist() == [levels]
    assert_agree(run_as_c(*case, "portable"), [got])


def test_quantizing_to_int32_saturates():
    sketch = Sketch(dtype=I16)
    x = sketch.given(np.int16([-32768, -3, 0, 1500, 32767]), UNIT)
    y = sketch.add("QUANTIZE", x, dtype=DType.INT32, quantization=Quantization.of(2.0**-20))
    (got,) = assert_native_agrees(*sketch.case(y))
    assert got.tolist() == [-(2**31), -3 << 20, 0, 1500 << 20, 2**31 - 1]


def test_rope_saturates_by_the_sign_of_its_sum():
    sketch = Sketch()
    x = sketch.given(np.int8([[100, 90], [-90, 100]]), UNIT)
    ones = Tensor.constant("ones", np.int8([100, 100]), Quantization.of(0.01))
    y = sketch.add("ROPE", x, ones, ones, quantization=Quantization.of(3e-35))
    assert assert_native_agrees(*sketch.case(y), ENDS)[0].tolist() == [[127, 127], [-128, 127]]


@pytest.mark.parametrize("dtype", [I8, U8, I16])
def test_bilinear_resizing_to_a_finer_scale_rounds_once(dtype):
    sketch = Sketch(dtype=dtype)
    x = sketch.given(np.array([0, 1, 5], dtype.numpy).reshape(1, 1, 3, 1), UNIT)
    finer = Quantization.of(1 / 20)
    y = sketch.add("RESIZE_BILINEAR", x, np.int32([1, 9]), quantization=finer, align_corners=True)
    (got,) = assert_native_agrees(*sketch.case(y))
    assert got.ravel().tolist() == [0, 5, 10, 15, 20, 40, 60, 80, 100]

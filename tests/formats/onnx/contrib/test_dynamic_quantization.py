"""Dynamically quantized layers run as integer products, and give onnxruntime's results."""

import numpy as np
import pytest

import roundel
from roundel.compiler.pipeline import run_stages_as_declared
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from tests.formats.onnx.contrib.comparing import (
    Fed,
    assert_matches,
    assert_refused,
    floats,
    integers,
    scales,
    weights,
)
from tests.support.engines import assert_agree, assert_native_agrees
from tests.support.models.onnx_models import operators, run_litert, write_onnx
from tests.support.tools import package

U8, I8 = np.uint8, np.int8


def assert_exact_everywhere(folder, op, x, *others, **attributes):
    model = assert_matches(folder, op, x, *others, **attributes)
    inputs = [operand.array for operand in (x, *others) if isinstance(operand, Fed)]
    assert_native_agrees(model._ir, inputs)
    model.save(folder / "saved.tflite")
    (expected,) = roundel.Session(model, engine="reference").run(*inputs)
    np.testing.assert_array_equal(run_litert(folder / "saved.tflite", inputs)[0], expected)
    return model


@pytest.mark.parametrize(
    ("kind", "stored", "zero_points"), [(U8, I8, None), (U8, U8, ()), (I8, I8, (19,))]
)
def test_matmul_integer(kind, stored, zero_points, tmp_path):
    x, zero = Fed(integers(kind, 2, 3, 301), "b"), Fed(integers(kind))
    zeros = None if zero_points is None else weights(stored, *zero_points)
    model = assert_exact_everywhere(
        tmp_path, "MatMulInteger", x, weights(stored, 301, 19), zero, zeros
    )
    assert operators(model) == ["CUSTOM"]


@pytest.mark.parametrize(
    ("kind", "image", "filters", "attributes"),
    [
        (U8, (1, 40, 5, 6), (9, 40, 3, 3), {"pads": [1, 1, 1, 1]}),
        (I8, (2, 6, 11), (4, 3, 3), {"pads": [2, 2], "dilations": [2], "group": 2}),
        (U8, (1, 5, 11), (3, 5, 4), {"pads": [3, 0], "strides": [2]}),
    ],
)
def test_conv_integer_pads_with_its_zero_point(kind, image, filters, attributes, tmp_path):
    x, zero = Fed(integers(kind, *image)), Fed(integers(kind))
    operands = x, weights(kind, *filters), zero, weights(kind)
    assert "CUSTOM" in operators(
        assert_exact_everywhere(tmp_path, "ConvInteger", *operands, **attributes)
    )


def test_weights_that_come_at_run_time(tmp_path):
    a, b = Fed(integers(U8, 3, 300)), Fed(weights(I8, 300, 4))
    assert_matches(tmp_path, "MatMulInteger", a, b, integers(U8), weights(I8, 4))


def test_fused_products(tmp_path):
    b, zeros, bias = weights(I8, 20, 7), weights(I8, 7) // 8, floats(7)
    x = Fed(floats(2, 3, 20), "bs")
    assert_matches(tmp_path, "ms.DynamicQuantizeMatMul", x, b, scales(7), zeros, bias, native=True)
    a, parameters = Fed(integers(U8, 3, 20)), (Fed(scales()), scales(), Fed(integers(U8)))
    assert_matches(tmp_path, "ms.MatMulIntegerToFloat", a, b, *parameters)


@pytest.mark.parametrize(("direction", "per_column"), [("bidirectional", False), ("reverse", True)])
def test_lstm(direction, per_column, tmp_path):
    count = 2 if direction == "bidirectional" else 1
    shape = (count, 24) if per_column else (count,)
    layer = weights(I8, count, 5, 24), weights(I8, count, 6, 24), floats(count, 48)
    state = None, Fed(floats(count, 2, 6), ".b"), None, None
    parameters = [scales(*shape), np.zeros(shape, I8), scales(*shape), np.zeros(shape, I8)]
    operands = Fed(floats(4, 2, 5), "sb"), *layer, *state, *parameters
    options = {"direction": direction, "hidden_size": 6, "native": not per_column}
    assert_matches(tmp_path, "ms.DynamicQuantizeLSTM", *operands, outputs=3, **options)


def test_the_scale_and_the_bias_join_the_integer_layers(tmp_path):
    text = """g (float[n, 4, t] x) => (float[n, t, 3] y) {
        c = Conv<pads=[1,1]>(x, w, b)  r = Relu(c)  t = Transpose<perm=[0,2,1]>(r)
        y = MatMul(t, v) }"""
    path = write_onnx(tmp_path / "m.onnx", text, w=floats(8, 4, 3), b=floats(8), v=floats(8, 3))
    package("onnxruntime.quantization").quantize_dynamic(path, tmp_path / "q.onnx")

    stages = run_stages_as_declared(link(roundel.load(tmp_path / "q.onnx")._ir), TARGETS["avx2"])
    layers = [step.info for step in stages.lowered.steps if "Integer" in step.info.operators[0]]
    assert [layer.output.dtype for layer in layers] == ["float32"] * 2
    assert sum("REDUCE_MIN_MAX" in step.info.operators for step in stages.lowered.steps) == 2


def test_a_quantized_table_does_not_make_floats_strict(tmp_path):
    text = """g (int64[n] i) => (uint8[n, 4] y, float s, uint8 z) {
        q = Gather(table, i)  x = DequantizeLinear(q, scale)  t = Tanh(x)
        y, s, z = DynamicQuantizeLinear(t) }"""
    path = write_onnx(tmp_path / "m.onnx", text, table=integers(U8, 3, 4), scale=scales())
    assert not link(roundel.load(path)._ir).strict


def test_the_range_of_any_length_with_special_values(tmp_path):
    text = """g (float[n] x) => (float a, float b) {
        a = ReduceMin<keepdims=0>(x)  b = ReduceMax<keepdims=0>(x) }"""
    path = write_onnx(tmp_path / "m.onnx", text)
    session, reference = roundel.Session(path, threads=2), roundel.Session(path, engine="reference")
    for length in (0, 1, 17, 83, 70_001):
        for special in (9, -9, np.inf, np.nan):
            x = floats(length) + 5
            x[-1:] = special
            assert_agree(session.run(x), reference.run(x), tolerance=0)


@pytest.mark.parametrize(
    ("op", "operands"),
    [
        ("MatMulInteger", (Fed(integers(U8, 2, 5)), weights(I8, 6, 3))),
        ("MatMulInteger", (Fed(integers(U8, 2, 5)), weights(I8, 5, 3), None, weights(I8, 2))),
        ("MatMulInteger", (Fed(floats(2, 5)), weights(I8, 5, 3))),
        ("ConvInteger", (Fed(integers(U8, 1, 4, 5)), weights(U8, 2, 3, 3))),
        ("ConvInteger", (Fed(integers(U8, 1, 4, 5)), weights(U8, 2, 4, 3), integers(I8))),
        ("ms.DynamicQuantizeMatMul", (Fed(floats(2, 5)), weights(I8, 5, 3), scales(2))),
        (
            "ms.DynamicQuantizeLSTM",
            (Fed(floats(2, 1, 5)), weights(I8, 1, 5, 8), weights(I8, 1, 3, 8), *[None] * 5)
            + (scales(1), weights(I8, 1)) * 2,
        ),
    ],
)
def test_inconsistent_operands(op, operands, tmp_path):
    assert_refused(tmp_path, op, operands, op.removeprefix("ms."))

"""QDQ models, as onnxruntime's quantizer writes them, become integer models."""

import numpy as np
import pytest

import roundel
from tests.support.models.onnx_models import (
    assert_imports,
    onnxruntime_session,
    operators,
    run_litert,
    write_onnx,
)
from tests.support.tools import package

CLASSIFIER = """g (float[n, 3, 12, 12] x) => (float[n, 5] y) {
    c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w1, b1)  r = Relu(c)
    d = Conv<pads=[1,1,1,1], group=8>(r, w2)  s = Add(d, r)
    m = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(s)
    j = Concat<axis=1>(m, m)  p = GlobalAveragePool(j)  f = Flatten(p)
    y = Gemm<transB=1>(f, w3, b3) }"""
GATED = """g (float[n, 3, 12, 12] x) => (float[n, 2, 12, 4] y) {
    s = Sigmoid(x)  m = Mul(x, s)  a = AveragePool<kernel_shape=[2,2], strides=[2,2]>(m)
    u = ConvTranspose<strides=[2,2]>(a, w4)  p = MatMul(u, w5)  y = Softmax(p) }"""
WEIGHTS = {
    CLASSIFIER: {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 1, 3, 3), "w3": (5, 16), "b3": (5,)},
    GATED: {"w4": (3, 2, 2, 2), "w5": (12, 4)},
}


def quantized(path, x, activations, weights, per_channel):
    tools = package("onnxruntime.quantization")

    class Samples(tools.CalibrationDataReader):
        remaining = iter([{"x": x}])

        def get_next(self):
            return next(self.remaining, None)

    result = path.with_name("quantized.onnx")
    kinds = {
        "activation_type": tools.QuantType[activations],
        "weight_type": tools.QuantType[weights],
    }
    tools.quantize_static(path, result, Samples(), per_channel=per_channel, **kinds)
    return result


@pytest.mark.parametrize("text", [CLASSIFIER, GATED], ids=["classifier", "gated"])
@pytest.mark.parametrize(
    "scheme", [("QInt8", "QInt8", True), ("QUInt8", "QInt8", True), ("QUInt8", "QUInt8", False)]
)
def test_nothing_is_float_between_the_first_and_last_node(text, scheme, tmp_path, rng):
    weights = {
        name: rng.standard_normal(shape, np.float32) / 3 for name, shape in WEIGHTS[text].items()
    }
    x = rng.standard_normal((4, 3, 12, 12), np.float32)
    path = quantized(write_onnx(tmp_path / "float.onnx", text, **weights), x, *scheme)
    model = roundel.load(path)
    *inner, last = model._ir.main.nodes
    assert last.op == "DEQUANTIZE"
    assert {node.outputs[0].dtype for node in inner} <= {"int8", "uint8", "int32"}
    assert "FULLY_CONNECTED" in operators(model)
    model.save(path.with_suffix(".tflite"))
    (expected,) = onnxruntime_session(path)(x)
    # Integer operators round in their own way, and a step in one layer moves those after it.
    for (got,) in (roundel.Session(model).run(x), run_litert(path.with_suffix(".tflite"), [x])):
        assert np.abs(got - expected).max() <= 2.01 * last.inputs[0].scale


def test_a_lone_quantize_rounds_ties_to_even(tmp_path):
    text = "g (float[4] x) => (int8[4] y) { y = QuantizeLinear(x, scale, zero) }"
    path = write_onnx(tmp_path / "m.onnx", text, scale=np.float32(2), zero=np.int8(1))
    assert_imports(path, [np.float32([1, 5, -1, 900])])


def test_an_integer_input_and_output_carry_their_scales(tmp_path):
    text = """g (uint8[4] x) => (uint8[4] y) {
        r = DequantizeLinear(x, scale, zero)  s = Add(r, r)  y = QuantizeLinear(s, scale, zero) }"""
    path = write_onnx(tmp_path / "m.onnx", text, scale=np.float32(0.5), zero=np.uint8(9))
    model = assert_imports(path, [np.uint8([0, 9, 20, 255])])
    assert operators(model) == ["ADD"]
    assert [(p.scale, p.zero_point) for p in (*model.inputs, *model.outputs)] == [(0.5, 9)] * 2

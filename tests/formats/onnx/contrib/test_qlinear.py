"""The QOperator set runs in integers, within a step of onnxruntime."""

import numpy as np
import pytest

from tests.formats.onnx.contrib.comparing import (
    Fed,
    assert_matches,
    assert_refused,
    floats,
    integers,
    scales,
    weights,
)

F = np.float32


def cases(kind):
    def zero(n):
        return kind(n + np.iinfo(kind).min)

    def stored(*shape):
        return Fed(integers(kind, *shape), "b"), F(0.05), zero(120)

    image, output = stored(2, 3, 4, 6), (F(0.06), zero(131))
    other, probability = (integers(kind, 3, 1, 6), F(0.02), zero(9)), (F(1 / 256), zero(0))
    matrix = weights(np.int8, 5, 12), scales(5) / 4, np.zeros(5, np.int8), np.int32(floats(5) * 999)
    window = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2]}
    return [
        ("ms.QLinearAdd", [*image, *other, *output], {}),
        ("ms.QLinearLeakyRelu", [*image[:2], None, *output], {}),
        ("ms.QLinearMul", [*image, *stored(2, 3, 1, 1), *output], {}),
        ("ms.QLinearSigmoid", [*image, *probability], {}),
        ("ms.QLinearLeakyRelu", [*image, *output], {"alpha": 0.2}),
        ("ms.QLinearSoftmax", [*image, *probability], {"axis": 1, "opset": 13}),
        ("ms.QLinearSoftmax", [*image, *probability], {"axis": 2, "opset": 11}),
        ("ms.QLinearConcat", [*output, *image, *stored(2, 1, 4, 6)], {"axis": 1}),
        ("ms.QLinearWhere", [Fed(floats(4, 6) > 0), *image, *other, *output], {}),
        ("ms.QLinearGlobalAveragePool", [*image, *output], {"channels_last": 1}),
        ("ms.QLinearAveragePool", [*image, *output], {**window, "count_include_pad": 1}),
        ("ms.QLinearAveragePool", [*image, *output], {"kernel_shape": [2, 2], "channels_last": 1}),
        ("ms.QGemm", [*stored(3, 12), *matrix, *output], {"transB": 1, "alpha": 0.5}),
        ("MaxPool", image[:1], window),
    ]


@pytest.mark.parametrize(("op", "operands", "attributes"), [*cases(np.uint8), *cases(np.int8)])
def test_it_is_integer_throughout(op, operands, attributes, tmp_path):
    model = assert_matches(tmp_path, op, *operands, steps=1, **attributes)
    assert all(node.outputs[0].dtype != "float32" for node in model._ir.main.nodes)


def test_gemm_with_a_float_result(tmp_path):
    a = Fed(integers(np.uint8, 12, 3)), F(0.05), np.uint8(7)
    b = weights(np.int8, 12, 5), scales(5), np.zeros(5, np.int8)
    assert_matches(tmp_path, "ms.QGemm", *a, *b, np.int32(floats(3, 5) * 999), transA=1)


def test_sixteen_bit_conversions(tmp_path):
    assert_matches(tmp_path, "ms.QuantizeLinear", Fed(floats(2, 3)), F(0.001), np.int16(5))
    assert_matches(tmp_path, "ms.DequantizeLinear", Fed(integers(np.uint16, 2, 3)), scales(3))


BYTES = Fed(integers(np.uint8, 2, 3)), F(0.1), np.uint8(0)


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "problem"),
    [
        ("QLinearSigmoid", [BYTES[0], scales(3), None, F(0.1)], {}, "x1"),
        ("QLinearSigmoid", [Fed(floats(3)), F(0.1), None, F(0.1)], {}, "int8 or uint8"),
        ("QLinearConcat", [*BYTES[1:], *BYTES[:2]], {"axis": 0}, "scale and a zero point"),
        ("QLinearSoftmax", [*BYTES, *BYTES[1:]], {"axis": 5, "opset": 13}, "axis"),
        ("QLinearAveragePool", [*BYTES, *BYTES[1:]], {"kernel_shape": [2]}, "window"),
        ("QGemm", [*BYTES, weights(np.int8, 4, 2), F(0.1), np.int8(0)], {}, "row length"),
    ],
)
def test_inconsistent_nodes(op, operands, attributes, problem, tmp_path):
    assert_refused(tmp_path, f"ms.{op}", operands, problem, **attributes)

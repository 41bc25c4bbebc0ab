"""onnxruntime's fused activations, products and normalizations give its results."""

import numpy as np
import pytest

from tests.formats.onnx.contrib.comparing import (
    Fed,
    assert_matches,
    assert_refused,
    floats,
    integers,
    scales,
)

X, ROW = Fed(floats(2, 3, 8), "bs"), floats(8)
IDS = Fed(np.int32([[1, 4, 2], [0, 3, 3]]), "bs")
MASK = Fed(np.int32([[1, 1, 1], [1, 1, 0]]), "bs")
TABLES = floats(5, 8), floats(6, 8), floats(2, 8)
IMAGE, FILTERS = Fed(floats(1, 2, 4, 4)), floats(3, 2, 3, 3)
CASES = [
    ("ms.Gelu", [X], {}),
    ("ms.BiasGelu", [X, ROW], {}),
    ("ms.FastGelu", [X], {}),
    ("ms.FastGelu", [X, ROW], {}),
    ("ms.QuickGelu", [X], {"alpha": 1.0}),
    ("ms.FusedMatMul", [X, floats(5, 8)], {"transB": 1, "alpha": 0.5}),
    ("ms.FusedMatMul", [X, Fed(floats(3, 2, 4))], {"transA": 1, "transBatchA": 1}),
    ("ms.FusedMatMul", [X, Fed(floats(5, 2, 8))], {"transB": 1, "transBatchB": 1}),
    ("ms.FusedGemm", [Fed(floats(2, 8)), floats(8, 3), floats(3)], {"activation": "Tanh"}),
    (
        "ms.FusedGemm",
        [Fed(floats(2, 8)), floats(3, 8)],
        {"activation": "LeakyRelu", "activation_alpha": 0.3, "transB": 1},
    ),
    ("ms.FusedConv", [IMAGE, FILTERS], {"activation": "Clip", "activation_params": [-1.0, 2.0]}),
    ("ms.FusedConv", [IMAGE, FILTERS, floats(3), Fed(floats(1, 3, 2, 2))], {"activation": "Relu"}),
    (
        "ms.FusedConv",
        [IMAGE, FILTERS],
        {"activation": "HardSigmoid", "activation_params": [0.1, 0.4], "pads": [1] * 4},
    ),
    ("LayerNormalization", [X, ROW, floats(8)], {"version": 14}),
    ("SimplifiedLayerNormalization", [X, ROW], {"epsilon": 0.1}),
    ("ms.SkipLayerNormalization", [X, floats(3, 8), ROW], {}),
    ("ms.SkipLayerNormalization", [X, X, ROW, floats(8), floats(8)], {"outputs": [0, 3]}),
    ("ms.SkipSimplifiedLayerNormalization", [X, X, ROW, floats(8)], {"outputs": [0, 3]}),
    ("ms.EmbedLayerNormalization", [IDS, MASK, *TABLES, ROW, floats(8), MASK], {"outputs": 3}),
    (
        "ms.EmbedLayerNormalization",
        [IDS, None, *TABLES[:2], None, ROW, ROW, None, Fed(np.int32([[5, 0, 2]]), ".s")],
        {"outputs": 2},
    ),
    (
        "ms.QEmbedLayerNormalization",
        [IDS, MASK, *(integers(np.uint8, *x.shape) for x in (*TABLES, ROW, ROW)), MASK]
        + [scales() for _ in range(5)]
        + [integers(np.uint8) for _ in range(5)],
        {"outputs": 2},
    ),
]


@pytest.mark.parametrize(("op", "operands", "attributes"), CASES)
def test_it_matches_onnxruntime(op, operands, attributes, tmp_path):
    assert_matches(tmp_path, op, *operands, **attributes)


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "problem"),
    [
        ("ms.BiasGelu", [X, floats(7)], {}, "bias"),
        ("ms.BiasGelu", [X], {}, "1 inputs"),
        ("ms.QuickGelu", [X], {"alpha": "one"}, "alpha"),
        ("ms.FusedConv", [IMAGE, FILTERS], {"activation": "Clip"}, "activation_params"),
        ("ms.FusedConv", [IMAGE, FILTERS], {"activation": "Reshape"}, "Reshape"),
        ("ms.SkipLayerNormalization", [X, X, floats(3, 8)], {}, "gamma"),
        ("ms.EmbedLayerNormalization", [IDS, None, *TABLES, ROW, ROW], {}, "segment"),
    ],
)
def test_inconsistent_nodes(op, operands, attributes, problem, tmp_path):
    assert_refused(tmp_path, op, operands, problem, **attributes)

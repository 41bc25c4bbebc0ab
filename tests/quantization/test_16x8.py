"""int16 activations with int8 weights: the file, its runtimes, and the kernels of Cortex-M4."""

import numpy as np

import roundel
from roundel.api.model import ir_of
from roundel.firmware.code import generate, target_named
from roundel.ir import DType
from tests.support.engines import assert_agree, interpret, litert_reference, tflite_micro
from tests.support.quantizing import normal, perceptron, random_layers, relative_error
from tests.support.sketch import F32, I8, Sketch


def test_it_is_tflites_16x8_and_gets_the_tuned_kernels(tmp_path, rng):
    s = Sketch(dtype=F32)
    x = s.weighted("CONV_2D", s.input(F32, [1, 5, 5, 5]), [7, 3, 3, 5], fused_activation_function=1)
    x = s.add("RESHAPE", s.weighted("DEPTHWISE_CONV_2D", x, [1, 3, 3, 7]), np.int32([1, -1]))
    model = roundel.Model(s.model(s.weighted("FULLY_CONNECTED", x, [9, 175])))
    result = roundel.quantize(model, normal(16, 5, 5, 5), "w8a16")
    assert relative_error(result, model, normal(8, 5, 5, 5, seed=2)) < 0.02
    result.save(path := tmp_path / "w8a16.tflite")
    saved = ir_of(roundel.load(path))
    layers = [node for node in saved.main.nodes if node.op != "RESHAPE"]
    assert [[t.dtype for t in node.operands] for node in layers] == [
        [DType.INT16, I8, DType.INT64]
    ] * 3
    inputs = [rng.integers(-9000, 9000, (1, 5, 5, 5), np.int16)]
    expected = interpret(saved, inputs)
    # LiteRT rounds FULLY_CONNECTED otherwise.
    np.testing.assert_allclose(litert_reference(path.read_bytes(), inputs), expected, 0, 1)
    assert_agree(tflite_micro(path.read_bytes())(inputs), expected)
    source = generate(saved, target_named("cortex-m4")).files["model.c"]
    assert b"tile_convolution" in source
    assert b"dsp_depthwise" in source
    assert b"conv_gemm" not in source


def test_an_export_of_int16_weights_points_to_it(tmp_path):
    model = roundel.quantize(perceptron(*random_layers(4, 3)), normal(16, 4), "int16")
    assert "--to w8a16" in roundel.export(model, tmp_path, "cortex-m4")["notes"][-1]

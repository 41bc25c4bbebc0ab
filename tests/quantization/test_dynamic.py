"""Dynamic per-token quantization, with its rotations and smoothing."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given
from hypothesis import strategies as st

import roundel
from roundel.api.model import ir_of
from roundel.api.quantize import quantization_result
from roundel.errors import OptionError
from roundel.ir import DType
from roundel.ir.dims import Symbol
from roundel.quantization.dynamic.transforms import choose_transform, error_variances
from tests.support.quantizing import normal, relative_error
from tests.support.sketch import F32, Sketch
from tests.support.transformer import tokens, transformer

MODEL, HELD_OUT = transformer(), tokens(3, seed=1)


@pytest.fixture(scope="module")
def calibrated():
    return roundel.quantize(MODEL, tokens(16), "dynamic")


@given(st.sampled_from([16, 24, 96, 128]), st.integers(0, 99), st.booleans())
def test_a_transform_keeps_the_products_and_never_adds_error(depth, seed, has_data):
    rng = np.random.default_rng(seed)
    rows = np.float32(rng.normal(size=(40, depth)) * rng.lognormal(0, 1.5, depth))
    weights = np.float32(rng.normal(size=(9, depth)))
    transform = choose_transform(rows if has_data else None, weights)
    new_rows, new_weights = transform.of_rows(rows), transform.of_weights(weights)
    exact = rows @ weights.T
    np.testing.assert_allclose(new_rows @ new_weights.T, exact, atol=1e-5 * np.abs(exact).max())
    if has_data:
        assert error_variances(new_rows, new_weights).sum() <= error_variances(rows, weights).sum()


def test_rotation_needs_no_data_and_data_helps_further(calibrated):
    plain, rotated = (roundel.quantize(MODEL, to=to) for to in ("w8", "dynamic"))
    errors = [relative_error(model, MODEL, HELD_OUT) for model in (plain, rotated, calibrated)]
    assert errors[1] < 0.7 * errors[0]
    assert errors[2] < min(0.5 * errors[1], 0.02)


def test_the_file_is_small_and_litert_runs_it(calibrated, tmp_path):
    MODEL.save(original := tmp_path / "float.tflite")
    calibrated.save(path := tmp_path / "dynamic.tflite")
    assert path.stat().st_size < 0.4 * original.stat().st_size
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], HELD_OUT[:1])
    interpreter.invoke()
    theirs = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    (ours,) = roundel.Session(path).run(HELD_OUT[:1])
    assert np.linalg.norm(theirs - ours) < 0.01 * np.linalg.norm(ours)


def test_diff_matches_the_layers_but_not_their_transformed_inputs(calibrated):
    comparison = roundel.diff(MODEL, calibrated, HELD_OUT)
    assert {"q", "v", "up", "down"} <= {layer.first_name for layer in comparison.layers}
    assert comparison.first_divergence is None


def test_a_pointwise_convolution_gets_a_scale_for_each_pixel_at_any_size():
    s = Sketch(dtype=F32)
    x = s.input(F32, [1, Symbol("h").dim, Symbol("w").dim, 32])
    model = roundel.Model(s.model(s.weighted("CONV_2D", x, [8, 1, 1, 32])))
    dynamic = roundel.Session(roundel.quantize(model, to="dynamic"))
    for size in ((3, 5), (6, 2)):
        image = normal(1, *size, 32) * np.float32(1e4) ** normal(1, *size, 1).clip(0, 1)
        (exact,), (found,) = roundel.Session(model).run(image), dynamic.run(image)
        errors = np.linalg.norm(found - exact, axis=-1) / np.linalg.norm(exact, axis=-1)
        assert errors.max() < 0.03


def test_a_configuration_mixes_dynamic_layers_into_an_integer_model():
    config = {"layers": [{"names": ["up", "down"], "dtype": "dynamic"}]}
    model = roundel.quantize(transformer(outlier=1), tokens(8), "int8", config=config)
    layers = {n.outputs[0].name: n for n in ir_of(model).main.nodes if n.op == "FULLY_CONNECTED"}
    types = {name: [t.dtype for t in layers[name].operands[:2]] for name in ("o", "up")}
    assert types == {"o": [DType.INT8, DType.INT8], "up": [DType.FLOAT32, DType.INT8]}
    assert set(quantization_result(model).layers.values()) == {"dynamic"}


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"name": "up", "dtype": "int16"}, "only be dynamic or float32"),
        ({"name": ir_of(MODEL).main.outputs[0].name, "dtype": "dynamic"}, "cannot be dynamic"),
    ],
)
def test_a_type_that_a_layer_cannot_have_is_named(layer, message):
    with pytest.raises(OptionError, match=message):
        roundel.quantize(MODEL, to="dynamic", config={"layers": [layer]})

"""What int8 cannot carry stays float when no type is named: joins, whole numbers and spectra."""

import numpy as np
import pytest

import roundel
from roundel.api.quantize import quantization_result
from roundel.errors import InputError
from roundel.ir import DType, Symbol
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.value import int32s
from tests.support.quantizing import normal

F32, I8 = DType.FLOAT32, DType.INT8
ROWS = Symbol("rows").dim
SAMPLES = [[normal(10 + n, 8, seed=n)] for n in range(16)]


def dense(b, x, units, gain=1.0):
    weights = normal(units, x.shape[-1], seed=units) * np.float32(gain / x.shape[-1] ** 0.5)
    return b.add("FULLY_CONNECTED", x, weights, None)


def built(function):
    b = GraphBuilder()
    return roundel.Model(b.model(function(b, b.input(F32, [ROWS, 8]))))


def run(model, *inputs):
    return roundel.Session(model, engine="reference", float_io=True).run(*inputs)[0]


def reasons(model):
    return {
        row["operator"]: row["reason"] for row in quantization_result(model).to_json()["left_float"]
    }


def types(model, op):
    return {node.outputs[0].dtype for node in model._ir.main.nodes if node.op == op}


def concatenated(b, x):
    scores = b.add("LOGISTIC", dense(b, x, 3))
    return b.add("CONCATENATION", dense(b, x, 4, 200), scores, axis=1)


def assigned(b, x):
    scores = b.add("LOGISTIC", dense(b, x, 7))
    return b.add("DYNAMIC_UPDATE_SLICE", scores, dense(b, x, 4, 200), int32s([0, 0]))


def masked_in(b, x):
    scores = b.add("LOGISTIC", dense(b, x, 7))
    return b.add("SELECT_V2", np.arange(7) < 4, dense(b, x, 7, 200), scores, dtype=F32)


def scaled_afterwards(b, x):
    return b.add("MUL", concatenated(b, x), np.float32([2, 2, 2, 2, 1, 1, 1]))


def scaled_unevenly(b, x):
    return b.add("MUL", b.add("LOGISTIC", dense(b, x, 7)), np.float32([640] * 4 + [1] * 3))


@pytest.mark.parametrize(
    ("head", "options"),
    [
        *((head, {}) for head in (concatenated, assigned, masked_in, scaled_afterwards)),
        (scaled_unevenly, {}),
        (concatenated, {"to": "int8", "output_type": "float32"}),
    ],
)
def test_scores_do_not_share_a_scale_with_boxes(head, options):
    model = built(head)
    quantized, x = roundel.quantize(model, SAMPLES, **options), normal(7, 8, seed=99)
    assert np.abs(run(quantized, x) - run(model, x))[:, 4:].max() < 0.02
    assert types(quantized, "FULLY_CONNECTED") == {I8}
    assert any("would share a scale" in reason for reason in reasons(quantized).values())


def test_a_named_type_is_obeyed_and_measured():
    with pytest.warns(UserWarning, match="ruined"):
        quantized = roundel.quantize(built(concatenated), SAMPLES, to="int8")
    assert types(quantized, "CONCATENATION") == {I8}


@pytest.mark.parametrize(("gain", "dtype"), [(10, I8), (1000, F32)])
def test_features_are_joined_in_int8_unless_one_would_vanish(gain, dtype):
    def features(b, x):
        joined = b.add("CONCATENATION", dense(b, x, 4, gain), dense(b, x, 5), axis=1)
        return dense(b, joined, 6)

    quantized = roundel.quantize(built(features), SAMPLES, equalize=False)
    assert types(quantized, "CONCATENATION") == {dtype}


def test_a_slightly_narrower_feature_is_not_requantized_for_a_join():
    def features(b, x):
        shared = dense(b, x, 8)
        wider = b.add("MUL", shared, np.float32(1.2))
        return dense(b, b.add("CONCATENATION", shared, wider, axis=1), 6)

    assert not types(roundel.quantize(built(features), SAMPLES, optimize=False), "QUANTIZE")


def test_an_input_stays_float_until_its_columns_are_normalized():
    units = np.float32([1e4] * 2 + [1] * 6)
    model = built(lambda b, x: dense(b, b.add("TANH", b.add("DIV", x, units)), 4))
    quantized = roundel.quantize(model, [[x * units] for (x,) in SAMPLES])
    graph = quantized._ir.main
    assert (graph.inputs[0].dtype, graph.outputs[0].dtype) == (F32, I8)


def test_scattered_values_do_not_swamp_those_that_they_are_added_to():
    b = GraphBuilder()
    x = b.input(F32, [1, 8])
    boxes = b.add("RESHAPE", dense(b, x, 2, 900), int32s([2]))
    boxes = b.add("SCATTER_ND", int32s([[0], [1]]), boxes, int32s([5]), dtype=F32)
    model = roundel.Model(b.model(b.add("ADD", boxes, b.add("LOGISTIC", dense(b, x, 5)))))
    quantized = roundel.quantize(model, [[x[:1]] for (x,) in SAMPLES])
    assert "would share a scale" in reasons(quantized)["ADD"]


def test_class_numbers_stay_whole():
    def head(b, x):
        logits = dense(b, x, 3)
        best = b.add("ARG_MAX", logits, int32s(1), dtype=DType.INT32, output_type=2)
        number = b.add("RESHAPE", b.add("CAST", best, dtype=F32), int32s([-1, 1]))
        return b.add("CONCATENATION", logits, b.add("ADD", number, np.float32(1)), axis=1)

    quantized = roundel.quantize(built(head), SAMPLES, budget=0.5)
    assert set(run(quantized, normal(50, 8))[:, 3]) == {1, 2, 3}
    assert "whole" in reasons(quantized)["CONCATENATION"]


def test_ids_that_come_as_floats_stay_whole():
    b = GraphBuilder()
    ids = b.add("CAST", b.input(F32, [6]), dtype=DType.INT32)
    model = roundel.Model(b.model(dense(b, b.add("GATHER", normal(1000, 8), ids), 4)))
    samples = [[np.float32(row)] for row in np.random.default_rng(0).integers(1000, size=(16, 6))]
    quantized = roundel.quantize(model, samples)
    assert types(quantized, "FULLY_CONNECTED") == {I8}
    np.testing.assert_allclose(run(quantized, *samples[0]), run(model, *samples[0]), atol=0.1)


def test_a_quiet_spectrum_survives_beside_a_loud_one():
    def spectrum(b, x):
        power = b.add("SQUARE", dense(b, x, 16))
        bands = b.add("FULLY_CONNECTED", power, np.abs(normal(6, 16)), None)
        return dense(b, b.add("LOG", b.add("ADD", bands, np.float32(1e-6))), 4)

    model = built(spectrum)
    samples = [[x * np.float32(0.6**n)] for n, (x,) in enumerate(SAMPLES)]
    quantized, quiet = roundel.quantize(model, samples), normal(9, 8) / 500
    np.testing.assert_allclose(run(quantized, quiet), run(model, quiet), atol=0.3)
    assert "logarithm" in reasons(quantized)["SQUARE"]
    assert quantized._ir.main.outputs[0].dtype is I8


def test_raw_audio_stays_float_even_if_int8_is_named():
    b = GraphBuilder()
    audio = b.add("RESHAPE", b.input(F32, [1, 64]), int32s([64, 1]))
    bins = b.add("AudioSpectrogram", audio, window_size=16, stride=16)
    model, samples = roundel.Model(b.model(dense(b, bins, 4))), normal(8, 64)
    main = roundel.quantize(model, samples, "int8")._ir.main
    assert (main.inputs[0].dtype, main.outputs[0].dtype) == (F32, I8)
    assert [node.op for node in main.nodes].count("QUANTIZE") == 1
    assert roundel.quantize(model, samples, "int8", input_type="int8").inputs[0].dtype is I8


def test_a_mask_of_minus_infinity_is_valid_data():
    b = GraphBuilder()
    scores = b.add("ADD", dense(b, b.input(F32, [ROWS, 8]), 6), b.input(F32, [1, 6]))
    model = roundel.Model(b.model(b.add("SOFTMAX", scores, beta=1.0)))
    masks = np.triu(np.full((6, 6), -np.inf, np.float32), 1)
    samples = [[x, masks[None, n % 6]] for n, (x,) in enumerate(SAMPLES)]
    quantized = roundel.quantize(model, samples)
    np.testing.assert_allclose(run(quantized, *samples[2]), run(model, *samples[2]), atol=0.02)
    assert [tensor.dtype for tensor in quantized._ir.main.inputs] == [I8, F32]
    with pytest.raises(InputError, match=r"sample 0.*(infinity|NaN)"):
        roundel.quantize(built(lambda b, x: dense(b, x, 4)), [[np.full((2, 8), -np.inf)]])

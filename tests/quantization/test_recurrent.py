"""Recurrent networks become all-integer, with their state in int16."""

import re

import numpy as np

import roundel
from roundel.api.quantize import quantization_result
from roundel.firmware.code import generate, target_named
from roundel.ir import DType
from roundel.quantization.subgraphs.samples import open_samples
from tests.support.engines import (
    assert_agree,
    assert_native_agrees,
    interpret,
    litert_reference,
    tflite_micro,
)
from tests.support.firmware import assert_exports_agree
from tests.support.models.recurrent import (
    FEATURES,
    UNITS,
    keras_lstm,
    lstm_cell,
    onnx_layer,
    unrolled_lstm,
)
from tests.support.optimizing import assert_same_results, operators, reasons
from tests.support.quantizing import normal, stored_inputs

ZEROS = np.zeros((1, UNITS), np.float32)


def sequences(steps, count=8):
    return [[normal(steps, 1, FEATURES, seed=seed)] for seed in range(count)]


def all_integer(model, samples, path):
    quantized = roundel.quantize(model, samples)
    assert not quantization_result(quantized).left_float
    quantized.save(path)
    saved = roundel.load(path)._ir
    assert DType.FLOAT32 not in {t.dtype for graph in saved.graphs for t in graph.tensors}
    return saved


def relative_error(got, expected):
    return np.linalg.norm(np.subtract(got, expected)) / np.linalg.norm(expected)


def test_a_layer_holds_on_sequences_far_longer_than_the_samples(tmp_path):
    source, path = onnx_layer(tmp_path / "layer.onnx", "LSTM"), tmp_path / "q.tflite"
    saved = all_integer(source, sequences(10), path)
    x = normal(2000, 1, FEATURES, seed=99)
    (got,), (expected,) = (roundel.Session(p, float_io=True).run(x) for p in (path, source))
    assert relative_error(got[-100:], expected[-100:]) < 0.03
    stored = stored_inputs(saved, [x[:12]])
    # LiteRT's FULLY_CONNECTED can differ by a step, which a state then carries on.
    theirs, ours = litert_reference(saved, stored), roundel.Session(path).run(*stored)
    assert relative_error(theirs, ours) < 0.001


def test_a_layer_of_a_fixed_length_gives_the_same_bits_on_tflite_micro(tmp_path):
    source = onnx_layer(tmp_path / "layer.onnx", "GRU", directions=2, steps=5)
    saved = all_integer(source, sequences(5), tmp_path / "q.tflite")
    stored = stored_inputs(saved, sequences(5)[0])
    assert_agree(tflite_micro(saved)(stored), interpret(saved, stored))


def test_a_wide_layer_takes_a_quarter_of_the_file_and_runs_any_batch(tmp_path):
    source = onnx_layer(tmp_path / "layer.onnx", "GRU", units=256, steps=3, batch="b")
    saved = all_integer(source, sequences(3, count=2), path := tmp_path / "q.tflite")
    assert path.stat().st_size < 0.3 * source.stat().st_size
    assert_native_agrees(saved, stored_inputs(saved, [normal(3, 5, FEATURES)]), ["host"])


def test_a_keras_loop_exports_with_no_floating_point_and_the_same_bits(tmp_path):
    model, path = roundel.Model(keras_lstm(40)), tmp_path / "q.tflite"
    saved = all_integer(model, sequences(40), path)
    x = normal(40, 1, FEATURES, seed=99)
    got, expected = (roundel.Session(m, float_io=True).run(x) for m in (path, model))
    assert relative_error(got, expected) < 0.03
    # The empty stack of outputs is not stored.
    assert operators(saved)["BROADCAST_TO"] == 1

    stored = stored_inputs(saved, [x])
    assert_agree(tflite_micro(saved)(stored), assert_native_agrees(saved, stored, ["host"]))
    assert_exports_agree([(saved, stored)], "portable", level="-O1")
    source = generate(saved, target_named("cortex-m4")).files["model.c"].decode()
    code = re.sub(r"/\*.*?\*/|//[^\n]*", "", source, flags=re.S)
    assert "int16_t" in code
    assert not re.search(r"\b(float|double)\b|math\.h|\d\.\d", code)


def test_a_streaming_cell_takes_its_own_state_back_though_the_samples_had_only_zeros(tmp_path):
    model, path = roundel.Model(lstm_cell(forget_bias=3)), tmp_path / "q.tflite"
    stream = normal(600, 1, FEATURES)
    saved = all_integer(model, [[x, ZEROS, ZEROS] for x in stream[:60]], path)
    states = [
        [(t.dtype, t.scale, t.zero_point) for t in side[-2:]]
        for side in (saved.main.inputs, saved.main.outputs)
    ]
    assert states[0] == states[1]
    assert {dtype for dtype, *_ in states[0]} == {DType.INT16}

    def streamed(session):
        state, hidden = [ZEROS, ZEROS], []
        for x in stream:
            state = session.run(x, *state)
            hidden.append(state[0])
        return hidden, np.abs(state[1]).max()

    (got, _), (expected, peak) = (
        streamed(roundel.Session(m, float_io=True)) for m in (path, model)
    )
    assert peak > 5
    assert relative_error(got, expected) < 0.04


def test_zero_states_are_replaced_by_those_of_the_stream():
    model, stream = lstm_cell(), normal(3, 1, FEATURES)
    first, second, _ = open_samples(model, [[x, ZEROS, ZEROS] for x in stream])
    assert_agree(list(second.arrays[1:]), interpret(model, first.arrays))
    given = [[x, ZEROS, ZEROS + number] for number, x in enumerate(stream)]
    assert not any(sample.arrays[1].any() for sample in open_samples(model, given))


def test_unrolled_steps_share_their_refined_weights(tmp_path):
    samples = [[x, ZEROS + 0.1, ZEROS] for (x,) in sequences(4)]
    saved = all_integer(roundel.Model(unrolled_lstm(4)), samples, tmp_path / "q.tflite")
    layers = [node for node in saved.main.nodes if node.op == "FULLY_CONNECTED"]
    assert [node.outputs[0].dtype for node in layers] == [DType.INT16] * 8
    assert len({node.operands[1].data.ctypes.data for node in layers}) == 2


def test_gptq_reaches_the_layers_of_a_body():
    def weights(**options):
        body = roundel.quantize(roundel.Model(keras_lstm(5)), sequences(5), **options)._ir.graphs[2]
        return [node.operands[1].value for node in body.nodes if node.op == "FULLY_CONNECTED"]

    refined, nearest = weights(), weights(compensate=False)
    assert [np.array_equal(a, b) for a, b in zip(refined, nearest, strict=True)] == [False] * 2


def test_a_row_set_by_slices_becomes_an_update_in_place():
    body = assert_same_results(keras_lstm(5), sequences(5)[0]).graphs[2]
    assert {"SLICE", "CONCATENATION"}.isdisjoint(node.op for node in body.nodes)
    why = reasons(keras_lstm(5, stride=2), "fuse_row_update")
    assert "the second slice does not start at the next row" in why

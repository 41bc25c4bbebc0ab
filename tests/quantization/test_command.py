"""`roundel quantize` and `roundel.quantize`, as users meet them."""

import io
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import roundel
from roundel.api.model import ir_of
from roundel.ir import DType
from tests.support.quantizing import (
    FRAGILE,
    fragile,
    interpreted,
    named,
    normal,
    perceptron,
    random_layers,
    relative_error,
)
from tests.support.sketch import F32, Sketch

MODEL, SAMPLES = perceptron(*random_layers(8, 32, 5)), normal(40, 8)
HELD_OUT = SAMPLES[[0, 10, 14, 25, 29, 33]]


@pytest.fixture
def run(cli):
    MODEL.save("float.tflite")
    np.save("data.npy", SAMPLES)
    return lambda line, model="float.tflite": cli(f"quantize {model} -o out.circle {line}")


def test_it_ends_with_the_size_the_error_and_the_accuracy(run):
    np.savez("labelled.npz", x=SAMPLES, y=interpreted(MODEL, SAMPLES).argmax(axis=1))
    status, out, err = run("--data labelled.npz")
    assert (status, err) == (0, "")
    assert f"Wrote out.circle ({Path('out.circle').stat().st_size:,} bytes" in out
    assert f"{relative_error('out.circle', MODEL, HELD_OUT):.2%}" in out
    assert "on 6 samples that were held out" in out
    assert "Accuracy goes from 100.0% to" in out
    assert roundel.load("out.circle").inputs[0].dtype == "int8"


@pytest.mark.parametrize(
    ("to", "weights", "most"),
    [
        ("uint8", DType.UINT8, 0.03),
        ("int16", DType.INT16, 0.0003),
        ("w8", DType.INT8, 0.02),
        ("w4", DType.INT4, 0.15),
    ],
)
def test_the_report_is_true_of_the_file(run, to, weights, most):
    report = run(f"--data data.npy --to {to} --input-type float32 --json").json
    written = roundel.load("out.circle")
    assert written.inputs[0].dtype == "float32"
    assert ir_of(written).main.nodes[-1].operands[1].dtype is weights
    error = relative_error(written, MODEL, HELD_OUT)
    assert report["outputs"][0]["error"] == pytest.approx(error, 0.01)
    assert error < most
    assert report["bytes"] == [Path(n).stat().st_size for n in ("float.tflite", "out.circle")]
    assert (report["to"], report["samples"], report["ruined"]) == (to, 6, False)


def test_weights_alone_need_no_data_and_random_data_is_called_so(run):
    assert "error was not measured" in run("--to w8").out
    assert "3 random samples" in run("--random 3").out


@pytest.mark.filterwarnings("always")
def test_a_named_type_that_ruins_the_model_is_obeyed_with_a_warning(run):
    fragile(4, 4, 1000, 4).save("fragile.tflite")
    outcome = run("--data data.npy --to int8 --json", "fragile.tflite")
    assert outcome.json["ruined"]
    assert outcome.err.startswith("warning: quantization has ruined the model: output 'layer4'")
    assert Path("out.circle").exists()


def test_a_winner_that_is_lost_beside_a_large_offset_counts_as_ruin():
    ((weights, bias),) = random_layers(8, 5)
    with pytest.warns(UserWarning, match="ruined the model"):
        roundel.quantize(perceptron((weights, bias + 5000)), SAMPLES, to="int8")


@pytest.mark.filterwarnings("error")
def test_by_default_a_model_that_int8_ruins_gets_other_types(run):
    ((weights, bias),) = random_layers(8, 5)
    model = perceptron((weights, bias + 5000))
    model.save("offset.tflite")
    report = run("--data data.npy --json", "offset.tflite").json
    assert not report["ruined"]
    assert "is off by" in report["int8_rejected"]
    session = roundel.Session("out.circle", float_io=True)
    winners = session.run_many(SAMPLES[:, None])[0].argmax(-1)[:, 0]
    assert np.mean(winners == interpreted(model, SAMPLES).argmax(-1)) > 0.9
    out = run("--data data.npy", "offset.tflite").out
    assert "because in plain int8 output 'layer0' is off by" in out
    assert "These outputs stay float32" in out


@pytest.mark.filterwarnings("error")
def test_an_image_has_no_winner_to_lose():
    s = Sketch(dtype=F32)
    model = roundel.Model(s.model(s.add("ADD", s.input(F32, [1, 4, 2]), np.float32([5000]))))
    assert roundel.quantize(model, SAMPLES.reshape(-1, 4, 2)).outputs[0].dtype == "int8"


def test_a_saved_search_gives_the_same_layers_again(run):
    FRAGILE.save("fragile.tflite")
    out = run("--data data.npy --budget 0.04 --save-config found.json", "fragile.tflite").out
    assert "layer2" in out
    again = run("--data data.npy --config found.json --json", "fragile.tflite").json
    assert [layer["name"] for layer in again["layers"]] == ["layer2", "layer3"]
    assert again["outputs"][0]["error"] < 0.04


def test_a_model_without_names_keeps_its_layers_apart(run):
    model = ir_of(FRAGILE)
    nameless = model.rewired({tensor: replace(tensor, name="") for tensor in model.main.tensors})
    roundel.Model(nameless).save("bare.tflite")
    found = run("--data data.npy --budget 0.04 --save-config found.json --json", "bare.tflite").json
    again = run("--data data.npy --config found.json --json", "bare.tflite").json
    assert [layer | {"reason": ""} for layer in again["layers"]] == [
        layer | {"reason": ""} for layer in found["layers"]
    ]
    assert len({layer["name"] for layer in again["layers"]}) == 2


def test_outputs_that_have_no_error_do_not_cost_the_model():
    s = Sketch(dtype=F32)
    scores = s.weighted("FULLY_CONNECTED", s.input(F32, [1, 8]), [2, 8], name="scores")
    best = s.add("ARG_MAX", scores, np.int32([1]), dtype=DType.INT32, output_type=2)
    label = s.add("GATHER", np.array([b"no", b"yes"], object), best, name="label")
    with pytest.warns(UserWarning, match="'label' is text, .* so it is left out"):
        roundel.quantize(roundel.Model(s.model(scores, label)), SAMPLES)
    with pytest.warns(UserWarning, match="the error is not known"):
        quantized = roundel.quantize(roundel.Model(s.model(label)), SAMPLES)
    assert quantized.inputs[0].dtype == "int8"
    with pytest.raises(roundel.ModelError, match="'label' is text"):
        roundel.diff(quantized, quantized, SAMPLES)


def test_a_configuration_may_name_a_layer_that_the_optimizer_fuses():
    s = Sketch(dtype=F32)
    x = s.weighted("FULLY_CONNECTED", s.input(F32, [1, 8]), [6, 8], name="dense")
    y = s.weighted("FULLY_CONNECTED", s.add("RELU", x), [3, 6])
    config = {"layers": [{"name": "dense", "dtype": "int16"}]}
    result = ir_of(roundel.quantize(roundel.Model(s.model(y)), SAMPLES, config=config))
    layers = [(n.op, n.outputs[0].dtype) for n in result.main.nodes if n.op != "QUANTIZE"]
    assert layers == [("FULLY_CONNECTED", DType.INT16), ("FULLY_CONNECTED", DType.INT8)]


@pytest.mark.parametrize("to", ["int8", "int16"])
def test_the_padding_of_a_pool_is_no_divergence(to):
    s = Sketch(dtype=F32)
    margins = np.int32([[0, 0], [1, 1], [1, 1], [0, 0]])
    padded = s.add("PADV2", s.input(F32, [1, 4, 2, 1]), margins, np.float32([-np.inf]), name="pad")
    pooled = s.add("MAX_POOL_2D", padded, filter_height=3, filter_width=3, padding=1)
    model, images = roundel.Model(s.model(pooled)), SAMPLES.reshape(-1, 4, 2, 1)
    found = roundel.diff(model, roundel.quantize(model, images, to, optimize=False), images)
    assert "pad" in [layer.name for layer in found.layers]
    assert found.first_divergence is None


def test_what_stays_float_is_listed_with_its_reason(run):
    s = Sketch(dtype=F32)
    roundel.Model(s.model(s.add("SIN", s.input(F32, [1, 8]), name="wave"))).save("sine.tflite")
    (row,) = run("--data data.npy --json", "sine.tflite").json["left_float"]
    assert row == {"name": "wave", "operator": "SIN", "reason": "TFLite has no int8 form of it"}


def test_a_name_that_the_terminal_cannot_show_is_escaped(run, monkeypatch):
    s = Sketch(dtype=F32)
    roundel.Model(s.model(s.add("SIN", s.input(F32, [1, 8]), name="Zoë"))).save("sine.tflite")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run("--data data.npy", "sine.tflite").status == 0
    assert rb"Zo\xeb" in terminal.buffer.getvalue()


def test_the_other_modes_each_take_the_last_ones_file(run):
    def tensors_after(line, model="out.circle"):
        assert run(line, model).status == 0
        return named(ir_of("out.circle"))

    assert tensors_after("--data data.npy --record-ranges", "float.tflite")["x"].dtype is F32
    Path("out.circle").rename("ranges.circle")
    assert tensors_after("", "ranges.circle")["x"].dtype is DType.INT8
    assert tensors_after("--requantize")["x"].dtype is DType.UINT8
    assert tensors_after("--force x=0.5,3")["x"].zero_point == 3
    assert tensors_after("--copy x=layer1")["layer1"].scale == 0.5
    assert tensors_after("--fake-quantize")["x"].dtype is F32


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 1, "there is no data; give"),
        ("--data nan.npy", 1, "nan.npy, sample 7"),
        ("--data wide.npy", 1, "got the shape [40, 9]"),
        ("--data empty", 1, "the folder empty has no files"),
        ("--data data.npy --to int3", 1, "none of int8"),
        ("--data data.npy --config missing.json", 1, "missing.json"),
        ("--data data.npy -o out.onnx", 1, "end its name in .circle, .tflite"),
        ("--data data.npy --save-config no/such.json", 1, "there is no folder no"),
        ("--data data.npy --save-config out.circle", 1, "end its name in .json"),
        ("--data data.npy --random 3", 2, "not both"),
        ("--fake-quantize", 1, "not quantized"),
        ("--fake-quantize --budget 0.1", 2, "--budget does not go with --fake-quantize"),
        ("--force x", 2, "NAME=SCALE,ZERO_POINT"),
    ],
)
def test_a_fault_is_named_and_the_old_file_stays(run, line, status, message):
    np.save("nan.npy", np.where(np.arange(40)[:, None] == 7, np.nan, SAMPLES))
    np.save("wide.npy", normal(40, 9))
    Path("empty").mkdir()
    Path("out.circle").write_text("old")
    outcome = run(line)
    assert (outcome.status, outcome.out) == (status, "")
    assert message in outcome.err
    assert Path("out.circle").read_text() == "old"


def test_progress_only_moves_forward_and_ends_at_one():
    shares = []
    roundel.quantize(FRAGILE, SAMPLES, budget=0.04, progress=shares.append)
    assert shares == sorted(shares)
    assert shares[0] < 0.2
    assert shares[-1] == pytest.approx(1)


def test_the_original_is_left_as_it_was():
    before = interpreted(MODEL, SAMPLES)
    roundel.quantize(MODEL, SAMPLES, granularity="layer")
    np.testing.assert_array_equal(interpreted(MODEL, SAMPLES), before)

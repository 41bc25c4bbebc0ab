"""Comparing two models: the metrics, the matching of layers, and the commands."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from typer.testing import CliRunner

import roundel
from roundel.api.diff import diff
from roundel.cli.main import app
from roundel.data import Sample
from roundel.errors import InputError, ModelError
from roundel.evaluation.comparison import compare
from roundel.evaluation.metrics import ErrorSums, measure, to_difference
from roundel.evaluation.probe import ActivationProbe
from roundel.evaluation.rewrite_record import EQUALIZATION
from roundel.evaluation.subgraphs import activations
from roundel.ir import DType, Model, Quantization, Symbol
from roundel.ops.core.builder import GraphBuilder
from tests.support.models.control_flow import accumulator, counted
from tests.support.sketch import Sketch

F32, I8 = DType.FLOAT32, DType.INT8
X = np.random.default_rng(1).normal(size=(20, 16)).astype(np.float32)
WEIGHTS = np.random.default_rng(2).normal(size=(4, 16, 16)).astype(np.float32) / 4
STEPS = Quantization.of(1 / 32, 3)


def chain(weights=WEIGHTS, prefix="", rounded=False):
    """Dense layers, each with a TANH. If `rounded`, the input is int8."""
    builder = GraphBuilder()
    shape = [Symbol("batch").dim, 16]
    x = builder.input(I8 if rounded else F32, shape, STEPS if rounded else None, f"{prefix}x")
    x = builder.add("DEQUANTIZE", x, dtype=F32, name="x_Dequantize") if rounded else x
    for number, matrix in enumerate(weights):
        x = builder.add("FULLY_CONNECTED", x, matrix, None, name=f"{prefix}dense{number}")
        x = builder.add("TANH", x, name=f"{prefix}tanh{number}")
    return builder.model(x)


def scores(x):
    for matrix in WEIGHTS:
        x = np.tanh(x @ matrix.T)
    return x


def single(op, shape, *constants, dtype=F32, **options):
    builder = GraphBuilder()
    return builder.model(builder.add(op, builder.input(dtype, shape), *constants, **options))


def difference(firsts, seconds, scale=None):
    tally = ErrorSums.empty()
    for a, b in zip(firsts, seconds, strict=True):
        tally = tally.merged(measure(np.asarray(a), np.asarray(b), is_output=True))
    return to_difference(tally, ("a", "b"), "ADD", scale, is_output=True)


def test_each_metric_on_a_worked_example():
    found = difference(
        [[1, 2, 4, 8, -2, 5], [2, 2, 2, 2, 2, 2]], [[1, 2, 4, 4, -1, 5], [2, 2, 2, 2, 2, 5]], 0.5
    )
    assert found.mae == pytest.approx((5 / 6 + 3 / 6) / 2)
    assert found.mape == pytest.approx(100 * (0.5 + 0.5 + 1.5) / 12)
    assert found.mse == pytest.approx((17 + 9) / 12)
    # The second sample's interval is empty: circle-eval-diff takes 1, and visq 1e-6.
    assert found.mpeir == pytest.approx((4 / 10 + 3 / 1) / 2)
    assert found.relaxed_mpeir == pytest.approx((4 / 10 + 3e6) / 2)
    assert (found.top1_match, found.top5_match) == (0, pytest.approx((1 + 4 / 5) / 2))
    assert (found.tae, found.max_error) == (4, 4)
    assert found.srmse == pytest.approx(np.sqrt(26 / 12) / 0.5)
    assert found.sqnr == pytest.approx(10 * np.log10((114 + 24) / 26))
    assert found.cosine == pytest.approx((80 + 30) / np.sqrt((114 + 24) * (63 + 45)))
    assert (found.first_range, found.second_range) == ((-2, 8), (-1, 5))


@given(arrays(np.int8, (2, 9), elements=st.integers(0, 3)))
def test_of_equal_scores_the_earlier_is_on_top(pair):
    found = difference(pair[:1], pair[1:])
    first, second = np.argsort(-pair, kind="stable")
    assert found.top1_match == (first[0] == second[0])
    assert found.top5_match == len(set(first[:5]) & set(second[:5])) / 5


def test_values_that_are_not_finite():
    masked = difference([[-np.inf, 1, 2]], [[-np.inf, 1, 3]])
    assert (masked.max_error, masked.top5_match) == (1, None)
    broken = difference([[1, 2]], [[1, np.nan]])
    assert (broken.samples_with_nan, broken.identical, np.isnan(broken.sqnr)) == (1, False, True)
    assert json.loads(json.dumps(broken.to_json(), allow_nan=False))["mae"] is None
    assert difference([[0, 0]], [[0, 0]]).sqnr == np.inf


def test_a_model_is_identical_to_itself():
    result = compare(chain(), chain(), X)
    assert (result.samples, result.threshold, result.first_divergence) == (20, 60, None)
    assert [layer.identical for layer in result.layers] == [True] * 9
    assert compare(chain(), chain(), X, layers=False).layers == ()


@pytest.mark.parametrize("prefix", ["", "renamed/"])
@pytest.mark.parametrize("damage", [0.02, 5])
def test_the_first_layer_that_diverges_is_found(prefix, damage):
    weights = WEIGHTS.copy()
    weights[2] += damage * WEIGHTS[0]
    result = compare(chain(), chain(weights, prefix), X)
    assert result.first_divergence.name == f"{prefix}dense2"
    assert [prefix + layer.first_name for layer in result.layers] == [
        tensor.name for tensor in activations(chain(weights, prefix).main)
    ]


def test_a_step_that_the_first_model_lacks_is_no_divergence(rng):
    def built(names, fused):
        builder = GraphBuilder()
        x, bias = builder.input(F32, [1, 16]), WEIGHTS[1, 0] / 8
        x = builder.add("FULLY_CONNECTED", x, WEIGHTS[0], bias if fused else None, name=names[0])
        x = x if fused else builder.add("ADD", x, bias, name=names[1])
        return builder.model(builder.add("TANH", x))

    result = compare(built("a", fused=True), built("bc", fused=False), X)
    assert (result.first_divergence, result.unmatched) == (None, ("b",))
    assert (result.layers[1].name, result.layers[1].first_name) == ("c", "a")


def test_nameless_layers_that_agree_on_the_first_sample_are_kept_apart():
    def nameless():
        graph = chain().main
        return Model((graph.rewired({t: replace(t, name="") for t in graph.tensors}),))

    result = compare(nameless(), nameless(), [X[0] * 1e-6, X[1]])
    assert [layer.identical for layer in result.layers] == [True] * 9


def test_a_conversion_that_both_models_make_is_no_error():
    def built(name):
        builder = GraphBuilder()
        x = builder.input(F32, [1, 16])
        x = builder.add("QUANTIZE", x, dtype=I8, quantization=Quantization.of(1), name=name)
        return builder.model(builder.add("DEQUANTIZE", x, dtype=F32))

    assert [layer.identical for layer in compare(built("a"), built("b"), X).layers] == [True] * 3


def test_a_folded_step_is_matched_at_its_end():
    def built(gain, *names):
        builder = GraphBuilder()
        x = builder.input(F32, [1, 16])
        x = builder.add("FULLY_CONNECTED", x, WEIGHTS[0] * gain, None, name=names[0])
        x = builder.add("MUL", x, np.float32([1.1]), name=names[1]) if names[1:] else x
        return builder.model(builder.add("TANH", x))

    result = compare(built(1, "product", "scaled"), built(1.1, "folded"), X)
    assert (result.layers[1].first_name, result.first_divergence) == ("scaled", None)


def test_layouts_may_differ(rng):
    def built(shape):
        builder = GraphBuilder()
        inner = builder.add("TANH", builder.input(F32, shape), name=f"inner{shape}")
        return builder.model(builder.add("NEG", inner))

    result = compare(built([1, 3, 4, 4]), built([1, 4, 4, 3]), rng.normal(size=(2, 3, 4, 4)))
    assert [layer.sqnr > 120 for layer in result.layers] == [True] * 3


def test_a_quantized_input_is_handled_in_either_place():
    rounding = np.abs(np.round(X * 32) / 32 - X).max()
    for models in ((chain(), chain(rounded=True)), (chain(rounded=True), chain())):
        result = compare(*models, X)
        assert (result.threshold, result.unmatched) == (20, ())
        assert result.layers[0].max_error == pytest.approx(rounding)
        assert result.layers[0].srmse == pytest.approx(12**-0.5, rel=0.1)
        stored = np.round(X * 32).astype(np.int8)
        assert compare(*models, stored).outputs[0].sqnr > 120


def test_equalization_is_undone():
    steps = np.arange(16) - 8
    factors = np.exp2(steps / 4).astype(np.float32)

    def built(k):
        builder = GraphBuilder()
        x = builder.input(F32, [1, 16])
        x = builder.add("FULLY_CONNECTED", x, WEIGHTS[0] * k[:, None], None, name="inner")
        return builder.model(builder.add("FULLY_CONNECTED", x, WEIGHTS[1] / k, None))

    plain, rescaled = built(np.ones_like(factors)), built(factors)
    assert compare(plain, rescaled, X).first_divergence.name == "inner"
    record = json.dumps({"inner": steps.tolist()}).encode()
    rescaled = replace(rescaled, metadata=((EQUALIZATION, record),))
    assert compare(plain, rescaled, X).layers[1].sqnr > 120
    assert compare(rescaled, plain, X).layers[1].sqnr > 120
    with pytest.raises(ModelError, match=r"the second model: its metadata .* is damaged"):
        compare(plain, replace(plain, metadata=((EQUALIZATION, b"[1"),)), X)


def test_accuracy():
    labels = scores(X).argmax(axis=1)
    labels[:5] = (labels[:5] + 1) % 16
    flipped = chain(WEIGHTS * np.float32([1, 1, 1, -1])[:, None, None])
    wrong = np.mean(scores(X).argmin(axis=1) == labels)
    assert compare(chain(), flipped, {"x": X, "y": labels}).accuracy == (0.75, wrong)
    batches = [(X[:18], labels[:18]), (X[18:], labels[18:])]
    assert compare(chain(), chain(), batches).accuracy == (0.75, 0.75)
    assert compare(chain(), chain(), X).accuracy is None
    with pytest.warns(UserWarning, match="20 of the 20 labels are not classes"):
        assert compare(chain(), chain(), {"x": X, "y": labels + 16}).accuracy is None


def test_a_single_score_may_be_a_logit_or_a_probability():
    logits = np.float32([0.2, 0.4, -0.3, 4]).reshape(4, 1, 1)
    data = {"x": logits, "y": np.array([1, 1, 0, 1])}
    raw, squashed = single("RESHAPE", [1, 1], new_shape=(1, 1)), single("LOGISTIC", [1, 1])
    assert compare(raw, squashed, data).accuracy == (1, 1)
    data = {"x": np.float32([0.2, 0.4, -0.1, 1.2]).reshape(4, 1, 1), "y": np.array([0, 0, 0, 1])}
    assert compare(raw, raw, data).accuracy == (1, 1)


def test_each_model_may_have_its_own_data():
    assert compare(chain(), chain(), X, second_data=-X).outputs[0].cosine == pytest.approx(-1)
    with pytest.raises(InputError, match="the second model's data ends after 19 samples"):
        compare(chain(), chain(), X, second_data=X[1:])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (single("NEG", [1, 8]), r"takes 'x' float32\[batch, 16\], and the .* --second-data"),
        (single("NEG", [1, 16], dtype=DType.INT32), "--second-data"),
        (single("SUM", [1, 16], np.int32([1])), "the outputs .* cannot be compared"),
        (accumulator(), "has 1 outputs, but the second model has 2"),
    ],
)
def test_models_that_cannot_be_compared(other, message):
    with pytest.raises(ModelError, match=message):
        compare(chain(), other, X)


def test_a_probe_starts_each_sample_from_fresh_state():
    model = accumulator()
    tap = ActivationProbe(model, activations(model.main))
    for _ in range(2):
        values = tap.run(Sample("", (np.float32([1, 2]),)))
        assert np.array(values).tolist() == [[1, 2], [10, 20], [11, 22]]


def test_loops_and_dynamic_dimensions():
    def doubling(times):
        return counted(times, [X[0]], lambda s, x: [s.add("ADD", x, x)], dynamic=[0])

    data = [[np.int32(0), np.ones(length)] for length in (3, 5)]
    turns, values = compare(doubling(2), doubling(3), data).outputs
    assert (turns.mae, values.mae, values.tae) == (1, 4, 16)


def test_kws_against_its_hybrid_twin(corpus):
    models = (corpus / f"models/kws_{kind}.tflite" for kind in ("hybrid", "int8"))
    result = diff(*models, corpus / "data/kws_eval.npz")
    assert (result.accuracy[1], len(result.layers), result.unmatched) == (662 / 729, 14, ())
    assert 20 < result.outputs[0].sqnr < 40


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    roundel.Model(chain()).save("a.tflite")
    roundel.Model(chain(rounded=True)).save("b.tflite")
    np.savez("d.npz", x=X, y=scores(X).argmax(axis=1))
    return lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False).stdout


def test_the_diff_command(command, tmp_path):
    report = json.loads(command("diff a.tflite b.tflite --data d.npz --limit 9 --json"))
    assert (report["samples"], report["accuracy"][0], report["first_divergence"]) == (9, 1, None)
    text = command("diff a.tflite b.tflite -d d.npz --threshold 50 --html page.html")
    assert "Accuracy goes from 100.00% to" in text
    assert "The first layer that diverges, below 50 dB, is INPUT 'x'" in text
    assert (tmp_path / "page.html").exists()
    assert "All 9 layers are identical" in command("diff a.tflite a.tflite --random 2")
    with pytest.raises(InputError, match="there is no data"):
        command("diff a.tflite b.tflite")
    with pytest.raises(roundel.OptionError, match=r"end its name in \.html"):
        command("diff a.tflite b.tflite -d d.npz --html b.tflite")
    with pytest.raises(roundel.FileError, match="there is no folder absent"):
        command("diff a.tflite b.tflite -d d.npz --html absent/page.html")


@pytest.mark.parametrize("line", ["run a.tflite -i d.npz", "diff a.tflite b.tflite --random 1"])
def test_a_mean_is_never_ignored(command, line):
    result = CliRunner().invoke(app, f"{line} --mean 3".split())
    assert result.exit_code == 2
    assert "--mean applies to --data" in result.output


def test_run_takes_data(command):
    shown = command("run a.tflite --data d.npz --mean 1 --deviation 2 -o out.npz")
    assert "d.npz, sample 19  19.output_0" in shown
    with pytest.raises(roundel.FileError, match=r"cat\.jpg is an image.*--data"):
        command("run a.tflite -i cat.jpg")
    with np.load("out.npz") as outputs:
        found = np.concatenate([outputs[f"{number}.output_0"] for number in range(20)])
    np.testing.assert_allclose(found, scores((X - 1) / 2), atol=1e-5)


def test_inspect_lists_what_a_model_holds(command):
    report = json.loads(command("inspect b.tflite --nodes --tensors --constants c.npz --json"))
    dense = report["nodes"][1]
    assert (dense["inputs"], dense["outputs"]) == (["x_Dequantize", "dense0_1", None], ["dense0"])
    assert dense["options"]["fused_activation_function"] == "NONE"
    assert (report["tensors"][0]["scales"], report["tensors"][0]["zero_points"]) == ([1 / 32], [3])
    with np.load("c.npz") as constants:
        np.testing.assert_array_equal(list(constants.values()), WEIGHTS)
    assert "fused_activation_function=NONE" in command("inspect b.tflite --nodes --tensors")


def test_a_layer_with_a_later_scale_folded_in_is_no_divergence():
    def attention_like(weight_scale, later_scale, name):
        s = Sketch(dtype=F32)
        x = s.input(F32, [1, 16], name="x")
        noisy = s.add("MUL", x, 1 + (later_scale == 1) * 0.05 * s.random(F32, [16]), name="noisy")
        weights = s.random(F32, [32, 16]) * np.float32(weight_scale)
        y = s.add("FULLY_CONNECTED", noisy, weights, None, name=name)
        y = s.add("RESHAPE", y, np.int32([4, 8]), name=f"{name} reshaped")
        y = s.add("TRANSPOSE", y, np.int32([1, 0]), name=f"{name} turned")
        y = s.add("TANH", s.add("MUL", y, np.float32([later_scale]), name="scaled"), name="y")
        return roundel.Model(s.model(y))

    samples = np.random.default_rng(0).normal(size=(4, 16)).astype(np.float32)
    first, second = attention_like(0.1, 0.5, "plain"), attention_like(0.05, 1, "folded")
    result = roundel.diff(first, second, samples, threshold=15)
    assert result.first_divergence is None
    assert "folded" in result.unmatched


def test_outputs_pair_by_name_as_far_as_their_names_match():
    def model(*outputs):
        s = Sketch(dtype=F32)
        x = s.operand([1, 4])
        return roundel.Model(s.model(*(s.add(op, x, name=name) for op, name in outputs)))

    first = model(("ABS", "size"), ("NEG", "opposite"), ("EXP", "growth"))
    second = model(("EXP", "growth"), ("ABS", "size"), ("NEG", "renamed"))
    found = roundel.diff(first, second, roundel.Data.random(), layers=False).outputs
    assert [(each.first_name, each.name, each.identical) for each in found] == [
        ("size", "size", True),
        ("opposite", "renamed", True),
        ("growth", "growth", True),
    ]

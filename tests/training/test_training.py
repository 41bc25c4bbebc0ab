"""`roundel.train`: its arithmetic, what it trains, and the data that it takes."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

import roundel
from roundel import demo
from roundel.api.model import ir_of
from roundel.compiler.patterns import with_fused_patterns
from roundel.demo.untrained import untrained
from roundel.ir import Model, Symbol, Tensor
from roundel.ops.core.inference import infer
from roundel.ops.core.linking import link
from roundel.ops.core.value import int32s
from roundel.passes.pipeline import for_session
from roundel.passes.simplify import simplify
from roundel.quantization.calibration.ranges import recorded_ranges, with_recorded_ranges
from roundel.training.network import Network
from roundel.training.reading import read_examples
from roundel.training.settings import MSE, Settings
from roundel.training.step import StepBuilder
from roundel.training.targets import prepare_targets
from tests.support.cases.common import seeds
from tests.support.engines import assert_agree, assert_native_agrees, litert_reference, next_target
from tests.support.finite_differences import gradient_graph
from tests.support.models.derivatives import Draws
from tests.support.sketch import F32, Sketch
from tests.support.tools import package
from tests.support.training import (
    changed,
    convolutional,
    dense,
    labelled,
    perceptron,
    train,
    training_metadata,
    weights_of,
)

#: As `--hypothesis-profile=thorough` asks.
IS_THOROUGH = not settings.default.derandomize
X, CLASSES = labelled()
ONE_HOT = np.eye(3, dtype=np.float32)[CLASSES]


def predict(model, *stacks):
    return roundel.Session(model, engine="reference").run_many(*stacks)[0]


def loss_of(model, *data, **options):
    return train(model, *data, learning_rate=0, **options).history[0]["loss"]


@pytest.mark.parametrize("loss", ["mse", "mae", "categorical", "sparse", "binary"])
@pytest.mark.parametrize("is_squashed", [False, True])
def test_a_loss_is_its_formula_whatever_the_batches(loss, is_squashed):
    model = perceptron(is_squashed and ("LOGISTIC" if loss == "binary" else "SOFTMAX"))
    y, odds = predict(model, X).reshape(10, 3), np.exp(predict(perceptron(None), X).reshape(10, 3))
    each = {
        "mse": (y - ONE_HOT) ** 2,
        "mae": np.abs(y - ONE_HOT),
        "binary": -np.log(np.where(ONE_HOT, odds, 1) / (1 + odds)),
    }.get(loss, -np.log((odds * ONE_HOT).sum(1) / odds.sum(1)))
    for targets, options in ((CLASSES, {}), (ONE_HOT, {"from_logits": not is_squashed})):
        found = loss_of(model, X, targets, loss=loss, batch_size=6, **options)
        assert found == pytest.approx(each.mean(), 1e-5)


def test_probabilities_that_were_rearranged_are_not_taken_for_logits():
    s = Sketch(0, F32)
    shares = s.add("SOFTMAX", dense(s, s.input(F32, [1, 4]), 3, "head"))
    model = roundel.Model(s.model(s.add("REVERSE_V2", shares, int32s([1]))))
    expected = -np.log(predict(model, X).reshape(10, 3)[np.arange(10), CLASSES]).mean()
    assert loss_of(model, X, CLASSES) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    "options",
    [{"optimizer": "sgd"}, {"optimizer": "sgd", "momentum": 0.8, "reduction": "sum"}, {}],
)
def test_an_optimizer_is_its_formula(options):
    s = Sketch(0, F32)
    model = roundel.Model(
        s.model(s.weighted("FULLY_CONNECTED", s.input(F32, [1, 4]), [3, 4], bias=False))
    )
    (weights,), mean, square = weights_of(model), 0, 0
    for count, rows in enumerate([slice(6), slice(6, 10)] * 2, 1):
        g = 2 / 3 * (X[rows] @ weights.T - ONE_HOT[rows]).T @ X[rows]
        g = g if "reduction" in options else g / len(X[rows])
        if options:
            change = mean = mean * options.get("momentum", 0) + g
        else:
            mean, square = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g * g
            change = mean / (1 - 0.9**count) / np.sqrt(square / (1 - 0.999**count))
        weights = weights - 0.05 * change
    plan = {"epochs": 2, "batch_size": 6, "shuffle": False, "learning_rate": 0.05, "loss": "mse"}
    np.testing.assert_allclose(
        weights_of(train(model, X, ONE_HOT, **plan, **options).model), [weights], atol=2e-5
    )


def test_the_batch_in_the_file_makes_no_difference():
    models = (perceptron(rows=rows) for rows in (1, 4, Symbol("batch").dim))
    first, *others = (weights_of(train(m, X, CLASSES, batch_size=6).model) for m in models)
    for other in others:
        assert_agree(other, first)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (None, [1, 1, 1, 1]),
        ("all", [1, 1, 1, 1]),
        (1, [0, 0, 1, 1]),
        ("hid*", [1, 1, 0, 0]),
        (["weights"], [1, 0, 0, 0]),
    ],
)
def test_only_the_chosen_layers_change(layers, expected):
    assert changed(perceptron(), train(perceptron(), X, CLASSES, layers=layers).model) == expected


def test_scales_and_shifts_are_trained_but_tables_and_masks_only_by_name():
    s, zeros = Sketch(0, F32), Tensor.constant("zeros", np.zeros(4, np.float32))
    x = s.add("ADD", s.input(F32, [1, 2, 4]), Tensor.constant("positions", s.random(F32, [2, 4])))
    x = s.add("ADD", s.add("TANH", s.add("ADD", s.add("MUL", x, np.float32([0.5])), zeros)), zeros)
    model = roundel.Model(s.model(s.add("SOFTMAX", s.add("ADD", x, np.float32([0, 0, 0, -1e9])))))
    data = labelled(4, (2, 4))[0], np.ones((4, 2), int)
    trained = train(model, *data, optimizer="sgd").model
    assert changed(model, trained) == [0, 0, 1, 1, 0]
    assert not np.array_equal(*weights_of(trained)[2:4]), "merged biases stayed one"
    assert changed(model, train(model, *data, layers="positions").model) == [1, 0, 0, 0, 0]


def test_half_precision_weights_are_widened_only_where_they_are_trained(tmp_path):
    s = Sketch(0, F32)
    x = s.input(F32, [1, 4])
    for shape in ([5, 4], [3, 5]):
        weights = s.add("DEQUANTIZE", s.random(F32, shape).astype(np.float16), dtype=F32)
        x = s.add("FULLY_CONNECTED", x, weights, None)
    planned = replace(s.model(x), metadata=(("OfflineMemoryAllocation", bytes(12)),))
    roundel.Model(planned).save(tmp_path / "half.tflite")
    trained = train(tmp_path / "half.tflite", X, CLASSES, layers=1)
    trained.save(tmp_path / "trained.tflite")
    graph = ir_of(tmp_path / "trained.tflite").main
    assert not ir_of(trained.model).metadata, "the plan was for other tensors"
    assert [t.dtype for t in graph.tensors if t.is_constant] == ["float16", "float32"]
    assert_agree(
        litert_reference((tmp_path / "trained.tflite").read_bytes(), [X[:1]]),
        [predict(trained.model, X[:1])[0].reshape(1, 3)],
    )


@pytest.mark.parametrize(("layer", "output"), [("head", "float32"), ("hidden", "int8")])
def test_a_float_layer_of_an_int8_model_learns(layer, output):
    """The int8 operators after it count as floats, so the losses are only near the model's own."""
    x, y = labelled(64)
    config = {"layers": [{"name": layer, "dtype": "float32", "granularity": "channel"}]}
    model = roundel.quantize(perceptron(), x, config=config, output_type=output)
    assert model.inputs[0].dtype == "int8"
    result = train(model, x, y, epochs=5, learning_rate=0.05, validation=(x, y))
    assert len(result.settings["layers"]) == 2
    (p,) = roundel.Session(result.model, engine="reference", float_io=True).run(x)
    after = -np.log(p[np.arange(64), y]).mean()
    assert after == pytest.approx(result.history[-1]["validation_loss"], abs=0.02)
    assert after < 0.9 * result.history[0]["loss"]


def test_a_model_that_is_all_int8_is_refused():
    with pytest.raises(roundel.UnsupportedError, match="no float weights to train; train before"):
        train(demo.MODEL, X, CLASSES)


def test_an_operator_without_a_derivative_is_named_with_the_layers_after_it():
    def diagonal(s, x):
        return s.add("RESHAPE", s.add("MATRIX_DIAG", x, name="square"), int32s([1, 25]))

    model = perceptron(between=diagonal)
    words = r"node 1 MATRIX_DIAG 'square' has no derivative; .* trained \('head'\), with --last 1"
    with pytest.raises(roundel.UnsupportedError, match=words):
        train(model, X, CLASSES)
    assert changed(model, train(model, X, CLASSES, layers=1).model) == [0, 0, 1, 1]


def test_a_gru_from_onnx_learns_through_its_loop(tmp_path):
    onnx, rng = package("onnx"), np.random.default_rng(0)
    shapes = {"w": (1, 9, 4), "r": (1, 9, 3), "b": (1, 18)}
    constants = [
        onnx.numpy_helper.from_array(np.float32(rng.normal(size=s) / 2), n)
        for n, s in shapes.items()
    ]
    node = onnx.helper.make_node(
        "GRU", ["x", *shapes], ["", "y"], hidden_size=3, linear_before_reset=1
    )
    x, y = (
        onnx.helper.make_tensor_value_info(n, 1, s) for n, s in (("x", [5, 1, 4]), ("y", [1, 1, 3]))
    )
    onnx.save(
        onnx.helper.make_model(onnx.helper.make_graph([node], "", [x], [y], constants)),
        tmp_path / "gru.onnx",
    )
    model, (x, y) = roundel.load(tmp_path / "gru.onnx"), labelled(6, (5, 1, 4))
    result = train(model, x, y, epochs=3, batch_size=6, learning_rate=0.05, validation=(x, y))
    assert sum(changed(model, result.model)) == 4, "two matrices, each with its bias"
    assert result.history[-1]["loss"] < result.history[0]["loss"]
    result.save(tmp_path / "gru.circle")
    odds = np.exp(predict(tmp_path / "gru.circle", x).reshape(6, 3))
    expected = -np.log(odds[np.arange(6), y] / odds.sum(1)).mean()
    assert result.history[-1]["validation_loss"] == pytest.approx(expected, 1e-5)


def test_sequences_of_several_lengths_share_the_weights():
    s = Sketch(0, F32)
    x = s.input(F32, [1, Symbol("steps").dim, 4])
    model = roundel.Model(s.model(s.weighted("FULLY_CONNECTED", x, [3, 4], keep_num_dims=True)))
    items = [(x, x[:, :3] * 2) for n in (2, 5, 2, 3, 5) for x in [labelled(n, seed=n)[0]]]
    history = train(model, items, epochs=30, batch_size=2, learning_rate=0.1).history
    assert history[-1]["loss"] < 0.01 * history[0]["loss"]


def test_each_output_has_targets_of_its_own():
    s = Sketch(0, F32)
    x = s.input(F32, [1, 4])
    model = roundel.Model(s.model(dense(s, x, 3, "wide"), dense(s, x, 1, "narrow")))
    wide, narrow = roundel.Session(model, engine="reference").run(X)
    assert loss_of(model, X, [wide + 1, narrow[:, 0] + 2]) == pytest.approx(5)
    with pytest.raises(roundel.InputError, match="has 2 outputs; give targets for each"):
        train(model, {"x": X, "y": wide})


def test_each_output_gets_the_loss_that_suits_it():
    s = Sketch(0, F32)
    x = s.input(F32, [1, 4])
    model = roundel.Model(s.model(s.add("SOFTMAX", dense(s, x, 3, "class")), dense(s, x, 4, "box")))
    (p, boxes), wanted = roundel.Session(model, engine="reference").run(X), np.full((10, 4), 0.5)
    surprise = -np.log(p[np.arange(10), CLASSES]).mean()
    (found,) = train(model, X, [ONE_HOT, wanted], learning_rate=0).history
    assert found["loss"] == pytest.approx(surprise + np.mean((boxes - wanted) ** 2))
    assert found["accuracy"] == np.mean(p.argmax(1) == CLASSES)
    named = loss_of(model, X, [CLASSES, wanted], loss="sparse, MAE")
    assert named == pytest.approx(surprise + np.mean(abs(boxes - wanted)))
    with pytest.raises(roundel.OptionError, match="3 losses for 2 outputs"):
        train(model, X, [CLASSES, wanted], loss=["mse"] * 3)


def test_ranges_that_were_recorded_for_the_old_weights_are_dropped():
    model = ir_of(perceptron())
    calibrated = with_recorded_ranges(model, dict.fromkeys(model.main.outputs, (0, 1)))
    assert recorded_ranges(calibrated)
    assert not recorded_ranges(ir_of(train(roundel.Model(calibrated), X, CLASSES).model))


def test_class_numbers_become_one_hot_only_a_batch_at_a_time():
    network = Network(ir_of(perceptron()), None)
    examples = prepare_targets(read_examples(network, X, CLASSES), network, Settings(loss=MSE))
    assert examples.groups[0].targets[0].shape == (10,)
    np.testing.assert_array_equal(examples.batches(4)[0].read()[1][0], ONE_HOT[:4], strict=True)


def test_every_form_of_data_gives_the_same_weights(tmp_path):
    for name, array in (("x", X), ("y", CLASSES)):
        np.save(tmp_path / name, array)
    np.savez(tmp_path / "both", features=X, labels=ONE_HOT)
    forms = [
        [(X, CLASSES)],
        [{"x": X, "y": CLASSES[:, np.newaxis]}],
        [tmp_path / "both.npz"],
        [tmp_path / "x.npy", tmp_path / "y.npy"],
        [X.astype(np.float64), CLASSES.tolist()],
        [zip(X, CLASSES, strict=True)],
        [lambda: ((X[n : n + 5], ONE_HOT[n : n + 5]) for n in (0, 5))],
        [roundel.Data(np.concatenate([X * 2, X]), deviation=2, limit=10), np.tile(CLASSES, 2)],
    ]
    expected = weights_of(train(perceptron(), X, CLASSES, batch_size=4).model)
    for form in forms:
        assert_agree(weights_of(train(perceptron(), *form, batch_size=4).model), expected, form)


def test_validation_and_metrics_are_those_of_the_model_that_results():
    (x, y), seen = labelled(7, seed=1), []
    metrics = ["accuracy", "MSE", "mae", "categorical"]
    result = train(
        perceptron(),
        X,
        CLASSES,
        batch_size=4,
        validation=(x, y),
        metrics=metrics,
        progress=seen.append,
    )
    p, wanted, (last,) = predict(result.model, x).reshape(7, 3), np.eye(3)[y], result.history
    assert last["validation_accuracy"] == np.mean(p.argmax(1) == y)
    assert last["validation_mean_squared_error"] == pytest.approx(np.mean((p - wanted) ** 2))
    assert last["validation_mean_absolute_error"] == pytest.approx(np.mean(abs(p - wanted)))
    assert last["validation_categorical_crossentropy"] == pytest.approx(last["validation_loss"])
    assert [(now.epoch, now.step, now.steps) for now in seen] == [(1, n, 3) for n in (1, 2, 3)]
    assert seen[-1].measures == last
    (held,) = train(perceptron(), X, CLASSES, learning_rate=0, validation=0.3).history
    whole = 0.7 * held["loss"] + 0.3 * held["validation_loss"]
    assert whole == pytest.approx(loss_of(perceptron(), X, CLASSES))


def test_settings_come_from_the_metadata_unless_they_are_given():
    def with_metadata(stored):
        return roundel.Model(replace(ir_of(perceptron()), metadata=(("CIRCLE_TRAINING", stored),)))

    result = train(with_metadata(training_metadata()), X, ONE_HOT, epochs=2)
    expected = {"optimizer": "adam", "learning_rate": 0.25, "beta1": 0.5, "beta2": 0.75}
    expected |= {"epsilon": 0.125, "loss": MSE, "reduction": "sum", "batch_size": 5, "epochs": 2}
    assert expected.items() <= result.settings.items()
    assert changed(perceptron(), result.model) == [0, 0, 1, 1]
    with pytest.raises(roundel.ModelError, match="CIRCLE_TRAINING metadata is damaged"):
        train(with_metadata(training_metadata()[:30]), X, ONE_HOT)


@pytest.mark.parametrize(
    ("targets", "options", "words"),
    [
        (None, {}, "has no target; store targets as `y`"),
        (CLASSES[:9], {}, "9 targets for 10 samples"),
        (CLASSES + 1, {}, "sample . has 3; the classes are 0 to 2"),
        (CLASSES + 0.5, {}, "sample 0 has ..5; the classes are"),
        (ONE_HOT * np.nan, {}, "sample 0 has nan"),
        (ONE_HOT * 2, {}, "has 2; categorical_crossentropy takes probabilities"),
        (ONE_HOT[:, :2], {}, r"each has the shape \[2\]; give \[3\]"),
        (CLASSES.astype(str), {}, "must be numbers"),
        (CLASSES, {"optimizer": "adamw"}, "did you mean 'adam'"),
        (CLASSES, {"learningrate": 1}, "did you mean 'learning_rate'"),
        (CLASSES, {"learning_rate": float("nan")}, "must be a number from 0 up"),
        (CLASSES, {"batch_size": 2.5}, "must be a whole number from 1"),
        (CLASSES, {"momentum": 0.9}, "momentum is a setting of sgd"),
        (CLASSES, {"optimizer": "SGD", "beta1": 0.5}, "beta1 is a setting of adam"),
        (CLASSES, {"shuffle": "no"}, "must be True or False"),
        (CLASSES, {"learning_rate": 10**400}, "must be a number from 0 up"),
        (CLASSES, {"layers": "heads"}, "did you mean 'head'"),
        (CLASSES, {"layers": 3}, "only 2 can be"),
        (CLASSES, {"layers": 0}, "give 'all', how many"),
        (CLASSES, {"validation": 0.99}, "leaves none"),
        (CLASSES, {"checkpoint": "no/such/folder/run"}, "there is no folder"),
    ],
)
def test_a_mistake_is_named(targets, options, words):
    with pytest.raises(roundel.RoundelError, match=words):
        train(perceptron(), X, targets, **options)


def test_digits_are_learned_from_random_weights():
    digits = package("sklearn.datasets").load_digits()
    x, options = demo.as_inputs(digits.images), {"learning_rate": 0.005, "schedule": "cosine"}
    held_out, seen = np.split(np.random.default_rng(1).permutation(len(x)), [360])
    model = roundel.Model(untrained(1))
    trained = roundel.train(model, x[seen], digits.target[seen], epochs=20, **options).model
    (scores,) = roundel.Session(trained, engine="reference").run(x[held_out])
    assert np.mean(scores.argmax(1) == digits.target[held_out]) >= 0.97


@pytest.mark.parametrize("op", ["CONV_2D", "DEPTHWISE_CONV_2D"])
@settings(max_examples=settings.default.max_examples // 4)
@given(seeds)
def test_compiled_filter_gradients_equal_the_references(op, seed):
    s = Draws(seed)
    depth, channels = s.pick(2, 3, 8, 19, 33), s.pick(1, 5, 16, 35)
    x = s.real(s.number(1, 3), s.number(18, 21), s.number(18, 21), depth)
    x = s.add("PAD", x, int32s([[0, 0], [2, 0], [1, 1], [0, 0]])) if s.flag() else x
    shape = (
        (channels, 2, s.number(1, 3), depth) if op == "CONV_2D" else (1, 3, s.number(1, 5), depth)
    )
    options = {"stride_h": s.number(1, 2), "stride_w": s.number(1, 2), "padding": s.pick(0, 1)}
    y = s.add(op, x, s.real(*shape), None, dilation_w_factor=s.pick(1, 1, 2), **options)
    graph = gradient_graph(link(s.model(y)))
    # In a whole step, the layer itself reads any padded image too.
    padded = [node.outputs[0] for node in graph.nodes if node.outputs[0].name == x.name]
    graph = replace(graph, outputs=(graph.outputs[1], *padded))
    assert "FILTER_GRADIENT" in [
        op.name for op in with_fused_patterns(for_session(simplify(graph).graph))
    ]
    assert_native_agrees(Model((graph,)), [*s.values, s.random(F32, y.shape)], next_target(op))


def test_a_step_is_an_ordinary_model(tmp_path):
    network = Network(ir_of(convolutional()), None)
    step = StepBuilder(network, Settings(batch_size=2, loss=MSE), ((1, 8, 8, 2),), weighted=False)
    roundel.Model(step.standalone()).save(tmp_path / "step.circle")
    model = ir_of(tmp_path / "step.circle")
    assert infer(link(model)).is_complete
    assert "CUSTOM" not in {node.op for graph in model.graphs for node in graph.nodes}
    session, x = (
        roundel.Session(tmp_path / "step.circle", engine="reference"),
        labelled(2, (8, 8, 2))[0],
    )
    losses = [session.run(x, ONE_HOT[:2], np.float32(rate))[0] for rate in (0, 0.01, 0, 0)]
    assert losses[0] == losses[1] > losses[2] == losses[3]


def exported_models():
    if not IS_THOROUGH:
        return ["resnet_like.onnx", "bert_like.circle", "llama_like_rmsnorm.circle"]
    names = (
        "resnet_like mobilenet_like bert_like vit_like llama_like llama_like_rmsnorm dynamic_seq"
    )
    return [f"{name}.{suffix}" for name in names.split() for suffix in ("circle", "onnx")]


@pytest.mark.parametrize("file", exported_models())
def test_an_exported_model_trains(corpus, file):
    """The targets are the model's own outputs, rotated by one position."""
    path, engine = corpus / "exported" / file, "native" if IS_THOROUGH else "reference"
    name, model, stored = path.stem, roundel.load(path), np.load(path.with_suffix(".npz"))
    sets = (0, 0) if name == "dynamic_seq" else (0, 1)
    inputs = [
        np.concatenate([stored[f"in{s}_{n}"] for s in sets]) for n in range(len(model.inputs))
    ]
    outputs = np.concatenate([stored[f"out{s}_0"] for s in sets])
    targets, options = (
        np.roll(outputs, 1, -1),
        {"loss": "mse", "learning_rate": 1e-4, "batch_size": 2},
    )
    result = roundel.train(
        model, inputs[0] if len(inputs) == 1 else inputs, targets, engine=engine, **options
    )
    before = result.history[0]["loss"]
    assert before == pytest.approx(np.mean((outputs - targets) ** 2), 1e-4)
    assert np.mean((predict(result.model, *inputs).reshape(targets.shape) - targets) ** 2) < before

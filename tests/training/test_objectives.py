"""The loss and the class axis that training chooses, against losses worked out in NumPy."""

import sys

import numpy as np
import pytest

import roundel
from roundel.api.model import ir_of
from roundel.cli.main import main
from roundel.compat.onert.experimental import train as onert
from roundel.ops.core.value import int32s
from roundel.training.device import device_step
from roundel.training.settings import BINARY, CATEGORICAL, MSE, SPARSE
from tests.support.sketch import F32, Sketch
from tests.support.tools import package
from tests.support.training import changed, dense, labelled, perceptron, train


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def from_onnx(folder, shape, steps, classes=4):
    """A 1x1 convolution of an input with channels first, and then each (operator, constants)."""
    onnx = package("onnx")
    weights = normal(classes, shape[0], *[1] * len(shape[1:]))
    nodes, constants = [], []
    for n, (op, operands, options) in enumerate([("Conv", [weights], {}), *steps]):
        names = ["" if value is None else f"c{n}_{k}" for k, value in enumerate(operands)]
        pairs = zip(operands, names, strict=True)
        constants += [onnx.numpy_helper.from_array(value, name) for value, name in pairs if name]
        nodes.append(onnx.helper.make_node(op, [f"t{n}", *names], [f"t{n + 1}"], **options))
    x = onnx.helper.make_tensor_value_info("t0", 1, [1, *shape])
    y = onnx.helper.make_empty_tensor_value_info(f"t{len(nodes)}")
    model = onnx.helper.make_model(onnx.helper.make_graph(nodes, "", [x], [y], constants))
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "model.onnx")
    return roundel.load(folder / "model.onnx")


def outputs_of(model, x):
    session = roundel.Session(model, engine="reference")
    return np.concatenate([session.run(sample[None])[0] for sample in x])


def resize(mode, *scales):
    return "Resize", [None, np.float32([1, 1, *scales])], {"mode": mode}


def one_hot(classes, count, axis):
    return np.moveaxis(np.eye(count, dtype=np.float32)[classes], -1, axis)


def log_softmax(y, axis):
    return y - np.logaddexp.reduce(y, axis, keepdims=True)


SOFTMAX, LOG_SOFTMAX = (("Softmax", [], {"axis": 1}), ("LogSoftmax", [], {"axis": 1}))
SIGMOID = "Sigmoid", [], {}
CHANNELS_FIRST = {
    "square": ((3, 4, 4), []),
    "oblong": ((3, 5, 6), []),
    "softmax": ((3, 4, 4), [SOFTMAX]),
    "log_softmax": ((3, 4, 4), [LOG_SOFTMAX]),
    "sequence": ((3, 4), []),
    "sequence_softmax": ((3, 4), [SOFTMAX]),
    "volume": ((3, 4, 4, 4), []),
    "pooled": ((3, 4, 4), [("GlobalAveragePool", [], {})]),
    "bilinear": ((3, 2, 2), [resize("linear", 2, 2)]),
    "nearest": ((3, 2, 2), [resize("nearest", 2, 2)]),
    "cubic": ((3, 2, 2), [resize("cubic", 2, 2)]),
    "softmax_bilinear": ((3, 2, 2), [SOFTMAX, resize("linear", 2, 2)]),
    "softmax_linear": ((3, 2), [SOFTMAX, resize("linear", 2)]),
    "softmax_stretched": ((3, 2, 2, 2), [SOFTMAX, resize("linear", 2, 1.5, 3)]),
    "flattened": ((3, 2, 2), [("Reshape", [np.int64([1, 4, 4])], {})]),
}


@pytest.mark.parametrize("name", CHANNELS_FIRST)
def test_classes_on_the_channel_axis(tmp_path, name):
    shape, steps = CHANNELS_FIRST[name]
    model, x = from_onnx(tmp_path, shape, steps), normal(6, *shape)
    y = outputs_of(model, x)
    classes = np.random.default_rng(1).integers(4, size=y[:, 0].shape)
    hot = one_hot(classes, 4, 1)
    logarithms = np.log(y) if SOFTMAX in steps else log_softmax(y, 1)
    loss = -(logarithms * hot).sum(1).mean()
    for targets, chosen in ((classes, SPARSE), (hot, CATEGORICAL)):
        metrics = ["accuracy", "categorical", "mse"]
        result = train(model, x, targets, learning_rate=0, batch_size=4, metrics=metrics)
        assert (result.settings["loss"], result.settings["class_axis"]) == (chosen, 1)
        assert result.history[0] == pytest.approx(
            {"loss": loss, CATEGORICAL: loss, MSE: np.mean((y - hot) ** 2)}
            | {"accuracy": np.mean(y.argmax(1) == classes)},
            1e-4,
        )


@pytest.mark.parametrize("loss", ["sparse", "categorical", "binary", "mse"])
def test_class_numbers_and_one_hot_targets_stand_in_for_each_other(tmp_path, loss):
    model, x = from_onnx(tmp_path, (3, 4, 4), []), normal(6, 3, 4, 4)
    classes = x.argmax(1)
    first, second = (train(model, x, t, loss=loss) for t in (classes, one_hot(classes, 4, 1)))
    assert first.history[0] == pytest.approx(second.history[0])


def test_a_confident_mistake_behind_a_transposed_softmax_keeps_its_gradient(tmp_path):
    model, x = from_onnx(tmp_path, (3, 4, 4), [SOFTMAX]), normal(6, 3, 4, 4) * 100
    classes = np.zeros((6, 4, 4), int)
    found = train(model, x, classes, learning_rate=0).history[0]["loss"]
    logits = outputs_of(from_onnx(tmp_path, (3, 4, 4), []), x)
    assert found == pytest.approx(-log_softmax(logits, 1)[:, 0].mean(), 1e-4)


def test_targets_in_another_layout_are_refused(tmp_path):
    model, x = from_onnx(tmp_path, (3, 4, 4), []), normal(6, 3, 4, 4)
    with pytest.raises(
        roundel.InputError, match=r"on axis 1, but the targets .* axis 3; transpose"
    ):
        train(model, x, one_hot(x.argmax(1), 4, -1))


def reshaped_dense(*shape):
    s = Sketch(0, F32)
    y = dense(s, s.input(F32, [1, 4]), int(np.prod(shape)), "head")
    return roundel.Model(s.model(s.add("RESHAPE", y, int32s([1, *shape]))))


def test_the_targets_or_a_setting_decide_what_the_model_leaves_open():
    x, classes = normal(8, 4), np.random.default_rng(0).integers(3, size=(8, 5))
    assert train(reshaped_dense(3, 5), x, classes).settings["class_axis"] == 1
    assert train(reshaped_dense(5, 3), x, classes).settings["class_axis"] == -1
    square, classes = reshaped_dense(3, 3), classes[:, :3]
    with pytest.raises(roundel.OptionError, match=r"which axis of .* --class-axis"):
        train(square, x, classes)
    stated = train(square, x, classes, class_axis=1)
    assert stated.history == train(square, x, one_hot(classes, 3, 1)).history
    with pytest.raises(roundel.OptionError, match="class_axis is 0, but"):
        train(square, x, classes, class_axis=0)


def test_a_checkpoint_knows_its_class_axis(tmp_path):
    data, path = (reshaped_dense(3, 3), normal(8, 4), np.ones((8, 3), int)), tmp_path / "run"
    train(*data, class_axis=1, checkpoint=path)
    assert len(train(*data, class_axis=-2, checkpoint=path, epochs=2).history) == 2
    with pytest.raises(roundel.OptionError, match="class_axis was"):
        train(*data, class_axis=2, checkpoint=path, epochs=3)


@pytest.mark.parametrize("dtype", [int, bool, np.float32])
@pytest.mark.parametrize("classes", [1, 4])
@pytest.mark.parametrize(
    "steps", [[], [SIGMOID], [SIGMOID, ("Transpose", [], {"perm": [0, 2, 1]})]]
)
def test_labels_of_0_and_1_get_binary_crossentropy(tmp_path, dtype, classes, steps):
    model, x = from_onnx(tmp_path, (3, 5), steps, classes), normal(6, 3, 5)
    y = outputs_of(model, x)
    p, labels = y if steps else 1 / (1 + np.exp(-y)), normal(*y.shape) > 0
    result = train(model, x, labels.squeeze().astype(dtype), learning_rate=0, batch_size=4)
    assert result.settings["loss"] == BINARY
    loss, accuracy = -np.log(np.where(labels, p, 1 - p)).mean(), np.mean((p > 0.5) == labels)
    assert result.history[0] == pytest.approx({"loss": loss, "accuracy": accuracy}, 1e-4)


def one_score(ending=None, activation=0):
    s = Sketch(0, F32)
    y = dense(s, s.input(F32, [1, 4]), 1, "head", activation)
    return roundel.Model(s.model(s.add(ending, y) if ending else y))


X, CLASSES = labelled()
SOFT = np.eye(3)[CLASSES] * 0.7 + 0.1


@pytest.mark.parametrize(
    ("model", "targets", "loss"),
    [
        (one_score(), CLASSES == 1, BINARY),
        (one_score(), CLASSES, MSE),
        (one_score(), CLASSES / 2, MSE),
        (one_score("RELU_0_TO_1"), CLASSES == 1, MSE),
        (one_score("TANH"), CLASSES == 1, MSE),
        (one_score(activation=1), CLASSES == 1, MSE),
        (perceptron(None), X[:, :3], MSE),
        (perceptron(None), SOFT / 2, MSE),
        (perceptron(None), SOFT, CATEGORICAL),
        (perceptron("LOG_SOFTMAX"), SOFT, CATEGORICAL),
        (perceptron("LOG_SOFTMAX"), np.log(SOFT), MSE),
    ],
)
def test_the_default_loss(model, targets, loss):
    assert train(model, X, targets).settings["loss"] == loss


def test_a_mask_that_looks_one_hot_is_binary_and_one_of_255_is_refused(tmp_path):
    model, x = from_onnx(tmp_path, (3, 4, 4), [], classes=1), normal(6, 3, 4, 4)
    masks = np.tile(np.eye(4)[[0, 0, 1, 2]], (6, 1, 1))
    assert train(model, x, masks).settings["loss"] == BINARY
    with pytest.raises(roundel.InputError, match="all 0 or 255"):
        train(model, x, masks * 255)


def test_an_exported_step_has_the_same_loss_and_axis(tmp_path):
    step = device_step(ir_of(from_onnx(tmp_path, (3, 5, 6), [LOG_SOFTMAX])), {})
    assert (step.settings.loss, step.model.main.inputs[1].shape) == (SPARSE, (1, 5, 6))
    assert device_step(ir_of(one_score()), {}, (X, CLASSES == 1)).settings.loss == BINARY
    with pytest.raises(roundel.OptionError, match=r"logits or .* give --data, or --loss"):
        device_step(ir_of(one_score()), {})


def test_the_command_takes_a_class_axis_and_writes_a_recipe(tmp_path, monkeypatch):
    model, classes = reshaped_dense(3, 3), normal(10, 3, 3).argmax(1)
    monkeypatch.chdir(tmp_path)
    model.save("model.circle")
    np.savez("data.npz", x=X, y=classes)
    words = "train model.circle --data data.npz --class-axis 1 --engine reference -o tuned.recipe"
    monkeypatch.setattr(sys, "argv", ["roundel", *words.split()])
    with pytest.raises(SystemExit) as stop:
        main()
    assert not stop.value.code
    assert not any(changed(train(model, X, classes, class_axis=1).model, "tuned.recipe"))


def onert_step(model, folder, loss, x, targets):
    model.save(folder / "model.circle")
    session = onert.session(folder / "model.circle")
    session.compile("sgd", loss, ["categorical_accuracy"], len(x))
    found = session.eval_step([x], [targets.astype(np.float32)])
    return found["loss"][0], found["metrics"]["CategoricalAccuracy"]


@pytest.mark.parametrize("is_evident", [True, False])
def test_onerts_api_finds_the_class_axis(tmp_path, is_evident):
    model = from_onnx(tmp_path, (3, 4), []) if is_evident else reshaped_dense(4, 4)
    x, classes = normal(6, *model.inputs[0].shape[1:]), normal(6, 4, 4).argmax(1)
    y, hot = outputs_of(model, x), one_hot(classes, 4, 1)
    expected = -(log_softmax(y, 1) * hot).sum(1).mean(), np.mean(y.argmax(1) == classes)
    found = onert_step(model, tmp_path, "categorical_crossentropy", x, hot)
    assert found == pytest.approx(expected, 1e-4)


def test_onerts_api_trains_one_logit(tmp_path):
    y, labels = outputs_of(one_score(), X), (CLASSES == 1)[:, None]
    expected = np.logaddexp(0, np.where(labels, -y, y)).mean(), np.mean((y > 0) == labels)
    found = onert_step(one_score(), tmp_path, "binary_crossentropy", X, labels)
    assert found == pytest.approx(expected, 1e-4)

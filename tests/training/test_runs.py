"""Training that is interrupted or diverges, and training on a board or through onert's API."""

import json
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from typer.testing import CliRunner

import roundel
from roundel import demo
from roundel.cli.main import app
from roundel.compat import onert
from roundel.ir import Quantization, Tensor
from roundel.training.checkpoint import Checkpoint
from tests.support.engines import assert_agree
from tests.support.firmware import rig_for
from tests.support.tools import package
from tests.support.training import changed, convolutional, labelled, perceptron, train, weights_of

X, CLASSES = labelled()
PLAN = {"epochs": 2, "batch_size": 4, "learning_rate": 0.05, "schedule": "cosine"}


def test_a_run_that_is_stopped_after_any_step_goes_on_to_the_same_bits(tmp_path):
    unbroken = train(perceptron(), X, CLASSES, **PLAN)
    for last in range(6):
        taken, kept = [], {"checkpoint": tmp_path / f"{last}", "checkpoint_every": 2}

        def stop(now, last=last):
            if (now.epoch - 1) * 3 + now.step > last:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            train(perceptron(), X, CLASSES, **PLAN, **kept, progress=stop)
        resumed = train(perceptron(), X, CLASSES, **PLAN, **kept, progress=taken.append)
        assert not any(changed(unbroken.model, resumed.model))
        assert resumed.history == unbroken.history
        assert len(taken) == [6, 6, 4, 3, 2, 2][last]


def test_a_killed_command_goes_on_to_the_same_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    perceptron().save("model.circle")
    np.savez("data.npz", x=X, y=CLASSES)
    words = ["train", "model.circle", "-d", "data.npz", "--epochs", "20", "--batch-size", "4"]
    report = json.loads(CliRunner().invoke(app, [*words, "-o", "whole.tflite", "--json"]).stdout)
    assert report["history"][-1]["loss"] < report["history"][0]["loss"]
    words += ["-o", "broken.tflite", "--checkpoint", "run", "--checkpoint-every", "1"]
    with subprocess.Popen([sys.executable, "-m", "roundel", *words], stdout=subprocess.PIPE) as run:
        assert run.stdout.readline().startswith(b"epoch 1/20  loss ")
        run.kill()
    assert Checkpoint.load("run").variables
    assert CliRunner().invoke(app, words).exit_code == 0
    assert (tmp_path / "broken.tflite").read_bytes() == (tmp_path / "whole.tflite").read_bytes()
    listed = json.loads(
        CliRunner().invoke(app, ["train", "model.circle", "--list", "--json"]).stdout
    )
    assert [(layer["name"], layer["weights"]) for layer in listed["layers"]] == [
        ("hidden", 25),
        ("head", 18),
    ]


def test_a_loss_that_is_not_finite_stops_the_run_and_leaves_good_weights(tmp_path):
    options = {"optimizer": "sgd", "loss": "mse", "checkpoint": tmp_path / "run"}
    words = r"the loss is (NaN|infinite) after epoch \d+; .*run keeps the last good weights, from"
    with pytest.raises(roundel.DivergenceError, match=words):
        train(perceptron(None), X, CLASSES, epochs=50, learning_rate=30, **options)
    done = len(Checkpoint.load(tmp_path / "run").position.history)
    history = train(
        perceptron(None), X, CLASSES, epochs=done + 1, learning_rate=0, **options
    ).history
    assert done > 0
    assert np.isfinite(history[done]["loss"])


def test_a_checkpoint_of_another_run_or_a_damaged_one_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "run"
    train(perceptron(), X, CLASSES, checkpoint=path, epochs=2)
    good = path.read_bytes()
    for x, options, words in (
        (X, {"batch_size": 3}, "batch_size was 32, not 3"),
        (X, {"layers": 1}, "layers are not the same"),
        (X + 1, {}, "data is not the same"),
        (X, {"epochs": 1}, "after epoch 2, past the 1 epochs"),
    ):
        with pytest.raises(roundel.OptionError, match=words):
            train(perceptron(), x, CLASSES, checkpoint=path, **options)
    assert path.read_bytes() == good
    arrays = dict(np.load(path))

    def with_header(old, new):
        header = np.frombuffer(arrays["header"].tobytes().replace(old, new), np.uint8)
        np.savez(tmp_path / "edited.npz", **arrays | {"header": header})
        return (tmp_path / "edited.npz").read_bytes()

    flipped = good.replace(arrays["variable2"].tobytes(), (arrays["variable2"] + 1).tobytes())
    for content, words in (
        (good[:-30], "damaged"),
        (flipped, "damaged"),
        (b"", "damaged"),
        (b"\xad\x01\x01\0", "a checkpoint of onert's"),
        (with_header(b'"version": 1', b'"version": 2'), "version 2.*upgrade"),
        (with_header(b'"step": 0', b'"step": 7'), "an epoch has no step 7"),
    ):
        path.write_bytes(content)
        with pytest.raises(roundel.RoundelError, match=words):
            train(perceptron(), X, CLASSES, checkpoint=path)
        assert path.read_bytes() == content


def test_a_checkpoint_knows_the_frozen_integer_layers_of_its_model(tmp_path):
    def with_body(stored):
        weights = Tensor.constant("body", np.full((5, 5), stored, np.int8), Quantization.of(0.1))
        return perceptron(between=lambda s, x: s.add("FULLY_CONNECTED", x, weights, None))

    train(with_body(1), X, CLASSES, layers=1, checkpoint=tmp_path / "run")
    with pytest.raises(roundel.OptionError, match="model is not the same"):
        train(with_body(2), X, CLASSES, layers=1, checkpoint=tmp_path / "run")


def test_a_cortex_m4_trains_the_last_layer_as_the_desktop_does(tmp_path):
    rig_for("cortex-m4")
    held_out, averages = np.load(demo.HELD_OUT), []
    data = demo.as_inputs(held_out["images"][:8]), (held_out["labels"][:8] + 1) % 10
    plan = {"layers": 1, "batch_size": 2, "learning_rate": 0.02}
    report = roundel.export(demo.FLOAT_MODEL, tmp_path, "cortex-m4", train=plan, data=data)
    roundel.train(
        demo.FLOAT_MODEL,
        data,
        **plan,
        epochs=5,
        shuffle=False,
        progress=lambda now: averages.append(now.measures["loss"]),
    )
    desktop = np.diff(np.reshape(averages, (5, 4)) * [1, 2, 3, 4], prepend=0).reshape(-1)
    np.testing.assert_allclose(report["losses"], desktop, atol=1e-3)
    assert desktop[-5:].mean() < desktop[:5].mean() / 2
    header = (tmp_path / "digits_float.h").read_text()
    assert "weights2, float32[10, 512]" in header
    assert report["arena_bytes"] - report["state_bytes"] < 1.5 * 20480, "only the gradient is held"
    assert "#define DIGITS_FLOAT_VARIABLE0_BYTES 20480" in header


@pytest.mark.parametrize(
    ("optimizer", "loss", "reduction", "operators"),
    [("SGD", "CategoricalCrossentropy", "mean", -1), ("Adam", "MeanSquaredError", "sum", 4)],
)
def test_a_program_for_onert_gets_onerts_losses(tmp_path, optimizer, loss, reduction, operators):
    path, (x, y) = str(tmp_path / "model.circle"), labelled(14, (8, 8, 2))
    convolutional().save(path)

    def program(train):
        session, descent = train.session(path), getattr(train.optimizer, optimizer)(0.01)
        descent.nums_trainable_ops = operators
        session.compile(
            descent, getattr(train.losses, loss)(reduction), ["categorical_accuracy"], 4
        )
        loader = train.DataLoader([x], [np.eye(3, dtype=np.float32)[y]], 4)
        steps = [session.train_step(*batch) for _ in range(5) for batch in loader]
        return session, loader, [step["loss"] for step in steps]

    session, loader, ours = program(onert.experimental.train)
    np.testing.assert_allclose(ours, program(package("onert.experimental.train"))[2], atol=1e-3)
    assert ours[-4][0] < ours[0][0] - 0.05

    batch = next(iter(loader))
    session.train_export_checkpoint(tmp_path / "kept")
    session.train_export_circle(tmp_path / "before.circle")
    before = session.train_step(*batch)["loss"]
    assert len(session.train(loader, 2)["EPOCH_TIMES"]) == 2
    session.train_import_checkpoint(tmp_path / "kept")
    session.train_export_circle(tmp_path / "after.circle")
    assert_agree(
        weights_of(tmp_path / "after.circle"), weights_of(tmp_path / "before.circle"), tolerance=0
    )
    judged = session.eval_step(*batch)
    assert judged["loss"] == pytest.approx(before)
    said = roundel.Session(tmp_path / "after.circle", engine="reference").run(x[:4])[0].argmax(1)
    assert judged["metrics"] == {"CategoricalAccuracy": np.mean(said == y[:4])}
    assert changed(path, tmp_path / "after.circle") == [operators < 0] * 4 + [True] * 4

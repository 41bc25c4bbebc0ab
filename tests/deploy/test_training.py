"""`nnfw_train` and its kin, under the sanitizers, against training in Python."""

import resource
import signal
import stat

import numpy as np
import pytest

import roundel
from roundel.api.model import ir_of
from roundel.formats.flatbuffer.training_metadata import stored_settings
from roundel.training.checkpoint import Checkpoint
from tests.deploy.library import ERROR, INVALID_STATE, SHORT_OUTPUT, TYPES
from tests.support.cli import command_runner

MSE, CATEGORICAL = MEAN, SUM = SGD, ADAM = 1, 2
RATE = 0.0625
_RNG = np.random.default_rng(0)
#: Two whole batches and a short one.
X, LABELS = _RNG.normal(size=(11, 6)).astype(np.float32), _RNG.integers(0, 3, 11, np.int32)
Y = np.eye(3, dtype=np.float32)[LABELS]
SETTINGS = {"batch_size": 4, "learning_rate": RATE, "shuffle": False, "loss": "categorical"}


def begin(api, path, *settings):
    api.load(path)
    api.ok("train_set_traininfo", *(settings or (RATE, 4, CATEGORICAL, MEAN, ADAM, -1)))
    api.ok("train_prepare")


def give(api, role, array, index=0):
    (api.folder / "batch").write_bytes(array.tobytes())
    info = TYPES[array.dtype.name], *array.shape
    return api.call(f"train_set_{role}", index, array.nbytes, "batch", *info).status


def step(api, x, y, learns=1):
    assert (give(api, "input", x), give(api, "expected", y)) == (0, 0)
    api.ok("train", learns)
    return float(np.float32(api.ok("train_get_loss", 0).text))


def epoch(api, targets=Y, size=4):
    """Returns the mean loss of a sample."""
    starts = range(0, len(X), size)
    losses = [step(api, X[at:][:size], targets[at:][:size]) * len(X[at:][:size]) for at in starts]
    return sum(losses) / len(X)


def predict(model):
    session = roundel.Session(model, engine="reference")
    return np.concatenate([session.run(x[None])[0] for x in X])


def test_losses_weights_and_predictions_are_those_of_python(sanitized, trainable, tmp_path):
    api, expected = sanitized, roundel.train(trainable, X, Y, epochs=3, **SETTINGS)
    api.load(trainable)
    assert api.ok("train_get_traininfo").text == f"0.001 4 {CATEGORICAL} {MEAN} {ADAM} -1"
    begin(api, trainable)
    assert api.ok("input_size").numbers == api.ok("output_size").numbers == [1]
    assert api.ok("input_tensorinfo", 0) == api.ok("train_input_tensorinfo", 0) == (0, "0 4 6")
    assert api.ok("output_tensorinfo", 0) == api.ok("train_expected_tensorinfo", 0) == (0, "0 4 3")
    losses = [epoch(api) for _ in range(3)]
    assert losses == [measures["loss"] for measures in expected.history]
    assert losses[-1] < losses[0]
    assert step(api, X[:4], Y[:4], learns=0) == step(api, X[:4], Y[:4], learns=0)
    api.ok("train_export_circle", "trained.circle")
    expected.save(tmp_path / "expected.circle")
    assert (tmp_path / "trained.circle").read_bytes() == (tmp_path / "expected.circle").read_bytes()

    # A prediction of one sample needs no target.
    give(api, "input", X[:1])
    api.ok("train_set_output", 0, 0, 12)
    api.ok("train", 0)
    np.testing.assert_allclose(api.buffer(0, "f"), predict(expected.model)[0], rtol=1e-4)
    assert "there is no loss" in api.failure("train_get_loss", 0).text


def test_checkpoints_pass_between_c_and_python(sanitized, trainable, tmp_path):
    api, path = sanitized, tmp_path / "run.npz"
    losses = [m["loss"] for m in roundel.train(trainable, X, Y, epochs=3, **SETTINGS).history]
    roundel.train(trainable, X, Y, checkpoint=path, **SETTINGS)
    begin(api, trainable)
    api.ok("train_import_checkpoint", path)
    assert epoch(api) == losses[1]
    api.ok("train_export_checkpoint", path)
    begin(api, trainable)
    api.ok("train_import_checkpoint", path)
    assert epoch(api) == losses[2]
    resumed = roundel.train(trainable, X, Y, checkpoint=path, **SETTINGS)
    assert resumed.history[0]["loss"] == losses[2]


def test_a_bad_checkpoint_changes_nothing(sanitized, trainable, tmp_path):
    api, path = sanitized, tmp_path / "run.npz"
    begin(api, trainable)
    epoch(api)
    api.ok("train_export_checkpoint", path)
    good, sound = path.read_bytes(), Checkpoint.load(path)
    epoch(api)
    loss = step(api, X[:4], Y[:4], learns=0)

    def refusal():
        status, message = api.failure("train_import_checkpoint", path)
        assert status == ERROR
        return message

    last = good.index(b"PK\1\2") - 1
    flipped = (good[:at] + bytes([good[at] ^ 0x80]) + good[at + 1 :] for at in (22, 27, 200, last))
    for content in (*(good[:size] for size in range(0, len(good), 97)), *flipped):
        path.write_bytes(content)
        assert "not a checkpoint" in refusal()
    Checkpoint({"model": "other"}, sound.position, sound.variables).save(path)
    assert "whose model is not the same" in refusal()
    weights = {key: value for key, value in sound.variables.items() if key[0] == "weights"}
    for variables in (weights, {key: value.T.copy() for key, value in sound.variables.items()}):
        Checkpoint({}, sound.position, variables).save(path)
        assert "another optimizer or other layers" in refusal()
    assert step(api, X[:4], Y[:4], learns=0) == loss
    Checkpoint({}, sound.position, dict(reversed(sound.variables.items()))).save(path)
    api.ok("train_import_checkpoint", path)
    api.ok("train_export_checkpoint", path)
    assert path.read_bytes() == good


def test_a_file_is_written_whole_or_not_at_all(start, trainable, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (path := folder / "file").write_text("earlier")
    path.chmod(0o640)
    (tmp_path / "link").symlink_to(path)
    # A blocked signal stays so in the driver, whose writes past the limit then only fail.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGXFSZ])
    with start("sanitized", ROUNDEL_QUIET="1") as api:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        begin(api, trainable)
        epoch(api)
        limits = resource.prlimit(api.process_id, resource.RLIMIT_FSIZE)
        resource.prlimit(api.process_id, resource.RLIMIT_FSIZE, (500, limits[1]))
        for name in ("circle", "circleplus", "checkpoint"):
            assert "File too large" in api.failure(f"train_export_{name}", path).text
            assert "cannot write" in api.failure(f"train_export_{name}", "missing/file").text
            assert "not a regular file" in api.failure(f"train_export_{name}", folder).text
        assert [file.read_text() for file in folder.iterdir()] == ["earlier"]
        resource.prlimit(api.process_id, resource.RLIMIT_FSIZE, limits)
        api.ok("train_export_checkpoint", "link")
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        give(api, "expected", np.full((3, 3), np.nan, np.float32))
        assert "the loss is NaN" in api.failure("train", 1).text
        assert "holds NaN" in api.failure("train_export_checkpoint", path).text
        api.ok("train_import_checkpoint", path)
        assert np.isfinite(epoch(api))


def test_the_settings_that_need_no_compiler(sanitized, trainable, tmp_path):
    api = sanitized
    begin(api, trainable)
    mean = step(api, X[:2], Y[:2])
    begin(api, trainable, RATE, 2, CATEGORICAL, SUM, ADAM, 0)
    assert api.ok("train_input_tensorinfo", 0).numbers == [0, 2, 6]
    assert step(api, X[:2], Y[:2]) == step(api, X[:2], Y[:2]) == 2 * mean
    begin(api, trainable, RATE, 4, CATEGORICAL, SUM, ADAM, 4)
    api.ok("train_export_circleplus", "plus.circle")
    stored = stored_settings(ir_of(tmp_path / "plus.circle"))
    expected = {"learning_rate": RATE, "reduction": "sum", "optimizer": "adam", "batch_size": 4}
    expected |= {"loss": "categorical_crossentropy", "layers": frozenset(range(4))}
    assert stored.items() >= expected.items()
    np.testing.assert_array_equal(predict(tmp_path / "plus.circle"), predict(trainable))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ((RATE, 5, CATEGORICAL, MEAN, ADAM, -1), "--train --batch-size 5"),
        ((RATE, 4, MSE, MEAN, ADAM, -1), "--train --loss mean_squared_error"),
        ((RATE, 4, CATEGORICAL, MEAN, SGD, -1), "needs a compiler; run roundel compile"),
        ((RATE, 4, CATEGORICAL, MEAN, ADAM, 2), "other weights than those of the last 2"),
        ((RATE, 4, CATEGORICAL, MEAN, ADAM, -7), "cannot train the last -7 of 4"),
        ((RATE, 4, 9, MEAN, ADAM, -1), "there is no loss 9"),
        ((RATE, 4, CATEGORICAL, 0, ADAM, -1), "there is no reduction 0"),
        ((RATE, 0, CATEGORICAL, MEAN, ADAM, -1), "the batch size is 0"),
        (("nan", 4, CATEGORICAL, MEAN, ADAM, -1), "the learning rate is nan"),
    ],
)
def test_settings_that_are_refused(sanitized, trainable, settings, message):
    sanitized.load(trainable)
    status, text = sanitized.failure("train_set_traininfo", *settings)
    assert (status, message in text) == (ERROR, True)


def test_wrong_orders_and_batches(sanitized, trainable, package):
    api = sanitized
    api.load(package)
    assert "run roundel compile with --train" in api.failure("train_prepare").text
    api.load(trainable)
    expected = INVALID_STATE, "nnfw_train can be called only after nnfw_train_prepare"
    assert api.failure("train", 1) == expected
    api.ok("train_prepare")
    early = ("train_get_loss", 0), ("train_export_circle", "f"), ("train_export_checkpoint", "f")
    for words in (*early, ("train_prepare",), ("prepare",), ("run",)):
        assert api.call(*words).status == INVALID_STATE
    assert "has no buffer; call nnfw_train_set_input" in api.failure("train", 1).text
    for wrong in (X[:5], X[:4, :5], X[:0], X[:4].astype(np.int32), X[:4].reshape([1] * 6 + [24])):
        assert give(api, "input", wrong) == ERROR
        assert "takes 1 to 4 samples, each of 6 float32 values" in api.message
    assert give(api, "input", X[:4], 1) == give(api, "expected", Y[:4], 1) == ERROR
    give(api, "input", X[:4])
    assert "call nnfw_train_set_expected" in api.failure("train", 1).text
    give(api, "expected", Y[:3])
    assert "'target' has 3 samples" in api.failure("train", 1).text
    loss = step(api, X[:4], Y[:4], learns=0)
    api.ok("train_set_output", 0, 0, 47)
    assert api.call("train", 1).status == SHORT_OUTPUT
    api.ok("train_set_output", 0, 0, 48)
    assert step(api, X[:4], Y[:4]) == loss
    assert api.failure("train_get_loss", 1) == (ERROR, "there is no output 1, since training has 1")


def test_the_command_trains_a_last_layer_on_class_numbers(
    sanitized, trainable, tmp_path, monkeypatch, capfd
):
    api, cli = sanitized, command_runner(tmp_path, monkeypatch, capfd)
    start = f"compile {trainable} -o head --target host --threads 1"
    assert "apply to --train" in cli(f"{start} --last 1").err
    options = "--train --last 1 --optimizer sgd --momentum 0.5 --loss sparse --batch-size 4"
    assert "Trains by sgd on sparse_categorical" in cli(f"{start} {options}").out
    settings = SETTINGS | {"layers": 1, "optimizer": "sgd", "momentum": 0.5, "loss": "sparse"}
    expected = roundel.train(trainable, X, LABELS, **settings)
    api.load("head")
    assert api.ok("train_get_traininfo").text == f"0.001 4 0 {MEAN} {SGD} 2"
    begin(api, "head", RATE, 4, 0, MEAN, SGD, 3)
    assert epoch(api, LABELS) == expected.history[0]["loss"]
    api.ok("train_export_circle", "trained.circle")
    np.testing.assert_array_equal(predict("trained.circle"), predict(expected.model))
    assert "cannot hold this package's" in api.failure("train_export_circleplus", "f").text
    give(api, "expected", np.int32([0, 3, 1]))
    assert "holds the class 3, but the model has 3" in api.failure("train", 1).text
    np.testing.assert_allclose(roundel.Session("head").run(X[:1])[0], predict(trainable)[:1], 1e-4)

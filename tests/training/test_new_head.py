"""`train` gives a classifier a new head where the data's classes need one, and only there."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import roundel
from roundel import InputError, OptionError, UnsupportedError
from roundel.data import Description
from tests.support.models.onnx_models import write_onnx
from tests.support.models.with_metadata import described
from tests.support.sketch import F32, Sketch

QUICKLY = {"epochs": 3, "learning_rate": 0.05, "batch_size": 8, "engine": "reference"}
ENDINGS = {
    "dense": "(float[n,4,1,1] x) => (float[n,8] y) { f = Flatten(x)  y = Gemm(f, w, b) }",
    "matmul": """(float[n,4,1,1] x) => (float[n,1,8] y) {
        s = Constant<value_ints = [-1, 1, 4]>()  f = Reshape(x, s)  p = MatMul(f, w)
        z = Add(p, b)  y = LogSoftmax(z) }""",
    "convolution": """(float[n,4,1,1] x) => (float[n,8] y) {
        c = Conv(x, k, b)  r = Relu(c)  p = GlobalAveragePool(r)  f = Flatten(p)
        y = Softmax(f) }""",
    "segmentation": """(float[n,4,1,1] x) => (float[n,8,2,2] y) {
        c = Conv(x, k, b)  s = Constant<value_floats = [1.0, 1.0, 2.0, 2.0]>()
        y = Resize(c, , s) }""",
}


def classifier(classes=8):
    sketch = Sketch(dtype=F32)
    features = sketch.weighted("FULLY_CONNECTED", sketch.operand([1, 4]), [16, 4])
    return roundel.Model(sketch.model(sketch.weighted("FULLY_CONNECTED", features, [classes, 16])))


def samples(classes):
    labels = np.arange(8 * classes) % classes
    return 2 * np.eye(4, dtype=np.float32)[labels], labels


def predictions(model, x):
    session = roundel.Session(model, engine="reference", float_io=True)
    return np.concatenate([session.run(sample[None])[0] for sample in x])


def write_table():
    names = ["cat", "dog", "eel"]
    rows = (",".join([*map(str, x), names[n]]) for x, n in zip(*samples(3), strict=True))
    Path("pets.csv").write_text("\n".join(["a,b,c,d,label", *rows]))


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_new_head_learns_the_classes(ending, tmp_path, rng):
    shapes = {"w": (4, 8), "k": (8, 4, 1, 1), "b": (8,)}
    weights = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    path = write_onnx(tmp_path / "old.onnx", f"g {ENDINGS[ending]}", **weights)
    x, labels = samples(3)
    x = x.reshape(-1, 4, 1, 1)
    if ending == "segmentation":
        labels = np.tile(labels[:, None, None], (1, 2, 2))
    roundel.train(path, x, labels, head="new", **QUICKLY).save(tmp_path / "new.circle")
    session = roundel.Session(tmp_path / "new.circle")
    scores = session.run(x)[0].squeeze()
    assert (session.outputs[0].name, scores.shape[1]) == ("y", 3)
    np.testing.assert_array_equal(scores.argmax(axis=1), labels)


def test_named_classes_get_a_head_with_their_labels(desk):
    write_table()
    roundel.Model(described(classifier()._ir, labels=list("abcdefgh"))).save("old.tflite")
    line = "train old.tflite --data pets.csv --last 1 --epochs 9 --lr 0.1 --engine reference -o"
    outcome = desk.roundel(f"{line} new.tflite")
    assert "3 classes and the model 8" in outcome.err
    assert "a new head of 3 classes" in " ".join(outcome.out.split())
    assert Description(Path("new.tflite")).metadata.labels == ("cat", "dog", "eel")
    x, labels = samples(3)
    np.testing.assert_array_equal(predictions("new.tflite", x).argmax(axis=1), labels)

    before = Path("old.tflite").read_bytes()
    for ending in ("old.tflite", "new.tflite --head keep"):
        assert "--head new" in " ".join(desk.roundel(f"{line} {ending}").err.split())
    assert Path("old.tflite").read_bytes() == before
    kept = desk.roundel(f"{line} new.tflite --classes cat=1,dog=5,eel=7 --json").json
    assert kept["settings"]["head"] == "keep"


def test_targets_that_do_not_fit_get_a_head():
    x, labels = samples(4)
    for old, targets in ((2, labels), (8, np.eye(4)[labels])):
        with pytest.warns(UserWarning, match=f"4 classes and the model {old}"):
            training = roundel.train(classifier(classes=old), x, targets, **QUICKLY)
        assert training.settings["head"] == 4
        assert training.model.outputs[0].shape == (1, 4)


def test_a_head_that_may_be_meant_is_kept():
    x, labels = samples(3)
    with pytest.warns(UserWarning, match="only 3 of the model's 8"):
        assert roundel.train(classifier(), x, labels, **QUICKLY).model.outputs[0].shape == (1, 8)
    with warnings.catch_warnings(action="error"):
        roundel.train(classifier(), x, labels, head="keep", **QUICKLY)
        regression = roundel.train(classifier(classes=1), x, labels, **QUICKLY)
    assert regression.settings["head"] == "keep"
    for wrong in (labels + 1, np.append(labels[:-1], 3)):
        with pytest.raises(InputError, match="the classes are 0 to 2"):
            roundel.train(classifier(classes=3), x, wrong, **QUICKLY)


def test_an_int8_model_gets_a_float_head():
    x, labels = samples(3)
    int8 = roundel.quantize(classifier(), x, to="int8")
    training = roundel.train(int8, x, labels, head=5, **QUICKLY | {"epochs": 9})
    assert (training.model.inputs[0].dtype, training.model.outputs[0].dtype) == ("int8", "float32")
    scores = predictions(training.model, x)
    assert scores.shape[1] == 5
    np.testing.assert_array_equal(scores.argmax(axis=1), labels)


def test_a_new_head_is_trained_beside_named_layers_and_resumes(tmp_path):
    x, labels = samples(3)
    model = classifier()
    first = model._ir.main.nodes[0].outputs[0].name
    options = QUICKLY | {"head": "new", "layers": first}
    whole = roundel.train(model, x, labels, **options)
    assert len(whole.settings["layers"]) == 4
    options["checkpoint"] = tmp_path / "run.ckpt"
    roundel.train(model, x, labels, **options | {"epochs": 1})
    assert roundel.train(model, x, labels, **options).history == whole.history


def test_what_has_no_single_head_is_refused():
    sketch, (x, labels) = Sketch(dtype=F32), samples(3)
    features = sketch.operand([1, 4])
    residual = sketch.add("ADD", features, sketch.weighted("FULLY_CONNECTED", features, [4, 4]))
    with pytest.raises(UnsupportedError, match="one layer alone"):
        roundel.train(roundel.Model(sketch.model(residual)), x, labels, head="new")
    with pytest.raises(InputError, match="how many classes"):
        roundel.train(classifier(), x, labels / 3, head="new")
    for head in ("fresh", 1, True):
        with pytest.raises(OptionError, match="head"):
            roundel.train(classifier(), x, labels, head=head)

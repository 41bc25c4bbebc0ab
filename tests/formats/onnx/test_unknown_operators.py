"""Unknown operators, models in memory, and Python numbers as inputs."""

import numpy as np
import pytest
from typer.testing import CliRunner

import roundel
from roundel.cli.main import app
from roundel.ops import OPERATORS
from tests.support.models.onnx_models import SCALING, with_external_data, write_onnx
from tests.support.tools import package

X = np.float32([[1, -2, 3], [-4, 5, 6]])
UNKNOWN = """g (float[n, 3] x) => (float[?, ?] y) <float[n, 2] u> {
    r = Relu(x)
    u = local.Head<count=2, gain=0.5, mode="first", axes=[1], offset=float[2] {10, 20}>(r)
    y = Neg(u) }"""


@pytest.fixture
def path(tmp_path):
    yield write_onnx(tmp_path / "m.onnx", UNKNOWN)
    OPERATORS.pop("CUSTOM 'local.Head'", None)


def test_it_is_inspected_and_cut_but_not_run(path):
    assert "local.Head" in CliRunner().invoke(app, ["inspect", str(path)]).stdout
    model = roundel.load(path)
    with pytest.raises(roundel.UnsupportedError, match=r"local\.Head.*register_operator"):
        roundel.Session(model)
    before, after = model.with_outputs("r"), model.select(2)
    assert (roundel.Session(before, engine="reference").run(X)[0] == X.clip(0)).all()
    assert (roundel.Session(after, engine="reference").run(X[:, :2])[0] == -X[:, :2]).all()


@pytest.mark.parametrize("engine", ["reference", "native"])
def test_a_registered_function_gets_the_attributes(path, engine):
    def head(x, offset, *, count, gain, mode, axes):
        assert (mode, axes) == ("first", [1])
        return x[:, :count] * gain + offset

    roundel.load(path).save(path.with_suffix(".circle"))
    roundel.register_operator("local.Head", head)
    for stored in path, path.with_suffix(".circle"):
        assert roundel.Session(stored, engine=engine).run(X)[0].tolist() == [
            [-10.5, -20],
            [-10, -22.5],
        ]
    roundel.register_operator("local.Head", lambda x, offset: x, options=False)
    with pytest.raises(roundel.ModelError, match=r"returned the shape \[2, 3]"):
        roundel.Session(path, engine=engine).run(X)


@pytest.mark.parametrize(
    ("nodes", "problem"),
    [
        ("u = local.Odd()  y = Neg(u)", "not declared"),
        ("u = local.Odd(x)  y = Transpose<perm=[2, 1, 0]>(u)", r"shapes of the unknown local\.Odd"),
        ("y = local.Odd<body = b () => (float z) { z = Neg(x) }>(x)", "attribute"),
    ],
)
def test_what_cannot_be_kept_is_refused(nodes, problem, tmp_path):
    with pytest.raises(roundel.RoundelError, match=problem):
        roundel.load(write_onnx(tmp_path / "m.onnx", f"g (float[2] x) => (y) {{ {nodes} }}"))


def test_bytes_and_messages_stand_for_files(tmp_path):
    path = write_onnx(tmp_path / "m.onnx", SCALING, w=np.float32([1, 2, 3, 4]))
    proto, ones = package("onnx").load(path), np.ones(4, np.float32)
    roundel.load(proto).save(tmp_path / "m.tflite")
    roundel.pack(path.read_bytes(), tmp_path / "m.zip")
    stored = [(tmp_path / name).read_bytes() for name in ("m.onnx", "m.tflite", "m.zip")]
    for given in proto, *stored, bytearray(stored[0]), roundel.optimize(proto):
        assert roundel.Session(given).run(ones)[0].tolist() == [1, 2, 3, 4]
    assert roundel.diff(proto, stored[1], [[ones]]).outputs[0].identical
    damaged = [b"", b"m.onnx", package("onnx").ModelProto(), proto.graph, *(s[:40] for s in stored)]
    for given in damaged:
        with pytest.raises(roundel.RoundelError):
            roundel.load(given)


def test_bytes_cannot_name_other_files(tmp_path, monkeypatch):
    (tmp_path / "w.bin").write_bytes(bytes(20))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(roundel.FileError, match="pass the model's path"):
        roundel.load(with_external_data(tmp_path, "w.bin").read_bytes())


@pytest.mark.parametrize("engine", ["reference", "native"])
def test_python_numbers_are_scalar_inputs(engine, tmp_path):
    text = """g (float a, int32[1] b, bool c) => (float[1] y) {
        f = Cast<to=1>(b)  y = Where(c, a, f) }"""
    session = roundel.Session(write_onnx(tmp_path / "m.onnx", text), engine=engine)
    assert session.run(0.5, 3, True)[0] == 0.5
    assert session.run(a=1, b=3, c=False)[0] == 3
    for wrong in (0.5, 2.5, True), (0.5, 2**40, True), (1e300, 3, True), (0.5, 3, 2):
        with pytest.raises(roundel.InputError):
            session.run(*wrong)

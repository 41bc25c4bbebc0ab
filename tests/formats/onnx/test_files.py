"""ONNX files: external data, damage, limits, refusals, and the commands."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import roundel
from roundel.analysis.summary import constant_bytes
from roundel.cli.main import app
from roundel.formats.source import ModelFile
from tests.support.models.onnx_models import SCALING, with_external_data, write_onnx
from tests.support.tools import package

ROOT = Path(__file__).parents[3]


def test_external_data_is_read_and_a_change_to_it_is_noticed(tmp_path):
    path, digests = with_external_data(tmp_path, "w.bin"), set()
    for first in (0, 10):
        stored = np.arange(first, first + 5, dtype=np.float32)
        stored.tofile(tmp_path / "w.bin")
        assert roundel.Session(path).run(np.ones(4, np.float32))[0].tolist() == stored[1:].tolist()
        digests.add(ModelFile(path).digest)
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("location", "problem"),
    [
        ("absent.bin", "is missing"),
        ("short.bin", "does not fill its shape"),
    ],
)
def test_unusable_external_data_is_refused(location, problem, tmp_path):
    (tmp_path / "short.bin").write_bytes(bytes(19))
    with pytest.raises(roundel.RoundelError, match=problem):
        roundel.Session(with_external_data(tmp_path, location))


def test_all_that_is_unsupported_is_listed_at_once(tmp_path):
    text = """g (float[2, 2] x, string[2] words, bool c) => (float y, float z) {
        d = Cast<to=17>(x)  y = Cast<to=17>(x)
        z = If(c) <then_branch = t () => (float a) { a = Cast<to=19>(x) },
                   else_branch = e () => (float b) { b = Identity(d) }> }"""
    with pytest.raises(roundel.UnsupportedError) as refusal:
        roundel.load(write_onnx(tmp_path / "m.onnx", text))
    for named in ("string", "float8e4m3fn (node 0 'd' and 1 more)", "float8e5m2"):
        assert named in str(refusal.value)


def test_a_function_that_calls_itself_is_refused(tmp_path):
    text = """g (float x) => (float y) { y = local.f(x) }
        <domain: "local", opset_import: ["local": 1]> f (x) => (y) { y = local.f(x) }"""
    with pytest.raises(roundel.ModelError, match="nests deeper than the limit"):
        roundel.load(write_onnx(tmp_path / "m.onnx", text))


def test_a_node_that_its_function_refuses(tmp_path):
    if not package("onnx").defs.has("Unpack"):
        pytest.skip("this release of onnx has no Unpack")
    text = "g (int64 n) => (uint8[2,5] y) { y = Unpack<group_size=5, radix=3>(n, n) }"
    with pytest.raises(roundel.ModelError, match="breaks its definition"):
        roundel.load(write_onnx(tmp_path / "m.onnx", text, opset=29))


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    path = write_onnx(tmp_path / "m.onnx", SCALING, w=np.ones(4, np.float32))
    whole = path.read_bytes()
    for end in range(len(whole) - 20):
        path.write_bytes(whole[:end])
        with pytest.raises(roundel.FileError):
            roundel.load(path)


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    path = write_onnx(tmp_path / "m.onnx", SCALING, w=np.ones(4, np.float32))
    for name in [name for name in sys.modules if name.startswith("roundel.formats.onnx")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(roundel.UnsupportedError, match=r"\[onnx].*pip install.*onnx>="):
        roundel.load(path)


def test_the_commands_take_an_onnx_file_under_any_name(tmp_path):
    path = write_onnx(tmp_path / "model.bin", SCALING, w=np.float32([1, 2, 3, 4]))

    def command(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    assert json.loads(command("inspect", path, "--json"))["format"] == "onnx"
    assert "onnxruntime" in command("bench", path, "--against", "onnxruntime", "--seconds", 0.02)
    command("convert", path, tmp_path / "m.circle")
    (y,) = roundel.Session(tmp_path / "m.circle").run(x=np.ones(4, np.float32))
    assert y.tolist() == [1, 2, 3, 4]


def test_the_list_of_operators_is_current():
    package("onnx")
    listed = subprocess.check_output([sys.executable, ROOT / "scripts" / "onnx_page.py"])
    assert listed == (ROOT / "docs" / "onnx.md").read_bytes(), "run `make docs`"


def test_a_small_file_cannot_fold_into_a_huge_constant(tmp_path):
    doublings = " ".join(f"c{n + 1} = Concat<axis=0>(c{n}, c{n})" for n in range(26))
    text = f"g (float[1] x) => (float[?] y) {{ {doublings} y = Add(x, c26) }}"
    model = ModelFile(write_onnx(tmp_path / "m.onnx", text, c0=np.ones(1, np.float32))).model
    assert constant_bytes(model) < 1 << 20

"""A folder to run ONE's commands in, with doubles for TensorFlow and for vendors' programs."""

import json
import os
import shlex
import sys
import warnings
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import typer

import roundel
from roundel.cli.main import app, main
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.writer import serialize
from roundel.formats.source import ModelFile
from roundel.ir import Tensor
from tests.support.cli import Outcome
from tests.support.models.onnx_models import write_onnx
from tests.support.sketch import F32, Sketch
from tests.support.tools import package

# Building it takes longer than most of these commands do.
_COMMAND = typer.main.get_command(app)
# It notes its name, each argument in brackets, and one variable.
_VENDOR_PROGRAM = """#!/bin/sh
echo "${0##*/} $(printf '[%s]' "$@")${SPM_SIZE:+ $SPM_SIZE}" >> calls.txt
[ "$1" != fail ] || exit 3
"""
_VENDOR_NAMES = """
    dummy-compile dummyV2-compile dummyEnv-compile dummy-profile dummyV2-profile dummyV3-profile
    dummy-infer dummy-inferV2 npu-compile npu-profile npu-infer
"""


def _stand_in():
    sketch = Sketch(dtype=F32)
    x = sketch.weighted("CONV_2D", sketch.operand([1, 4, 4, 3]), [2, 3, 3, 3], name="conv")
    x = sketch.add("RELU", x, name="relu")
    x = sketch.add("MAX_POOL_2D", x, filter_height=2, filter_width=2, name="pool")
    return sketch.model(sketch.weighted("FULLY_CONNECTED", x, [6, 32], name="scores"))


MODEL = _stand_in()
SAMPLES = np.random.default_rng(0).normal(size=(20, 1, 4, 4, 3)).astype(np.float32)


def coded_model():
    """A layer whose weights one bit for each describes exactly, and the constants that do so."""
    signs = np.random.default_rng(0).choice([-1, 1], (4, 32))
    scales = np.float32([1, 2, 3, 4])
    constants = {
        "w/bcqinfo_do_w_x": np.array([True]),
        "w/bcqinfo_alpha": scales,
        "w/bcqinfo_packed_binary_code": np.packbits(signs > 0, 1, bitorder="little").view(np.int32),
        "w/bcqinfo_number_of_clusters": np.int32([1]),
        "w/bcqinfo_size_of_clusters": np.int32([4]),
        "w/bcqinfo_qbits_of_clusters": np.int32([1]),
        "w": np.float32(signs * scales[:, None]),
    }
    tensors = {name: Tensor.constant(name, value) for name, value in constants.items()}
    sketch = Sketch(dtype=F32)
    product = sketch.add("FULLY_CONNECTED", sketch.operand([1, 32]), tensors["w"], name="MatMul")
    return sketch, tensors | {"MatMul": product}


class TensorFlow:
    """Its graphs are JSON lists of node names. It notes how it is called."""

    # PyTorch looks for TensorFlow as it is imported.
    __spec__ = ModuleSpec("tensorflow", None)

    def __init__(self):
        self.calls = []
        lite = [SimpleNamespace(TFLiteConverter=_Converters(self.calls, v)) for v in ("v1", "v2")]
        self.compat = SimpleNamespace(v1=SimpleNamespace(lite=lite[0], GraphDef=_GraphDef))
        self.lite = lite[1]


class _GraphDef:
    def ParseFromString(self, content):  # noqa: N802
        self.node = [SimpleNamespace(name=name) for name in json.loads(content)]


class _Converters:
    def __init__(self, calls, version):
        self.calls, self.version = calls, version

    def from_frozen_graph(self, path, inputs, outputs, shapes):
        self.calls.append((self.version, path, inputs, outputs, shapes))
        model = MODEL
        if "MatMul" in json.loads(Path(path).read_text()):
            sketch, tensors = coded_model()
            model = sketch.model(*(tensors[name] for name in outputs))
        return SimpleNamespace(convert=lambda: serialize(model, Dialect.TFLITE))

    def from_saved_model(self, path):
        self.calls.append((self.version, path))
        return SimpleNamespace(convert=lambda: serialize(MODEL, Dialect.TFLITE))


class Desk:
    """The current folder, holding `model` in each format, and its samples in each of ONE's."""

    def __init__(self, folder, monkeypatch, capfd):
        self._monkeypatch, self._capfd = monkeypatch, capfd
        self.tensorflow = TensorFlow()
        monkeypatch.chdir(folder)
        monkeypatch.setattr(typer.main, "get_command", lambda _: _COMMAND)
        monkeypatch.setitem(sys.modules, "tensorflow", self.tensorflow)
        monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "2")
        monkeypatch.setenv("PATH", f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
        Path("bin").mkdir()
        for program in (Path("bin", name) for name in _VENDOR_NAMES.split()):
            program.write_text(_VENDOR_PROGRAM)
            program.chmod(0o755)
        for suffix in ("tflite", "circle"):
            roundel.Model(MODEL).save(f"model.{suffix}")
        Path("model.pb").write_text("[]")
        Path("bcq.pb").write_text(json.dumps(list(coded_model()[1])))

    def add_onnx(self, name="model.onnx"):
        text = "g (float[N,3,4,4] x) => (float[N,2,4,4] y) { c = Conv(x, w) y = Relu(c) }"
        write_onnx(Path(name), text, w=SAMPLES[:2, 0, 0, 0].reshape(2, 3, 1, 1))

    def add_samples(self, hdf5="data.h5", listing="data.txt"):
        Path("raw").mkdir()
        with package("h5py").File(hdf5, "w") as file:
            for number, sample in enumerate(SAMPLES):
                file[f"value/{number}/0"] = sample
                sample.tofile(f"raw/{number:02}")
        Path(listing).write_text("".join(f"raw/{n:02}\n" for n in range(len(SAMPLES))))

    def roundel(self, line):
        self._monkeypatch.setattr(sys, "argv", ["roundel", *shlex.split(line)])
        with warnings.catch_warnings(action="always"), pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code, *self._capfd.readouterr())

    def passes(self, line):
        outcome = self.roundel(f"onecc {line}")
        assert outcome.status == 0, outcome.err
        return outcome

    def fails(self, line, status=1):
        outcome = self.roundel(f"onecc {line}")
        assert outcome.status == status, outcome
        return outcome.err

    @property
    def calls(self):
        return Path("calls.txt").read_text().splitlines() if Path("calls.txt").exists() else []


def read(path):
    file = ModelFile(path)
    assert file.format == "circle"
    return file.model


def ops(path):
    return [node.op for node in read(path).main.nodes]

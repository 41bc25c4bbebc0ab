"""Builds seed models in each format. `thorough` adds many more, and the corpus's if it is set."""

import io
import json
import os
import warnings
import zipfile
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import roundel
from fuzz.readers.case import Seed, written_files
from fuzz.readers.using import use_model
from roundel import RoundelError
from roundel.cli.deploy import show_package
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.writer import serialize
from roundel.formats.pytorch.pt2 import load_program
from roundel.ir import Array, Model
from tests.support.cases import FAMILIES, examples
from tests.support.models.control_flow import accumulator, choice, counted
from tests.support.models.networks import exotic_model
from tests.support.models.onnx_models import with_external_data, write_onnx
from tests.support.models.packages import package_files, write_zip
from tests.support.recipes import DENSE, written

_LARGEST_BYTES = 20_000
_FILLED = """
operand { name: "g" type: INT8 shape { dim: 4 } filler { tag: "gaussian" arg: ["0", "9"] }
          quant { min: -1 max: 1 scale: 0.5 zero_point: 1 quantized_dimension: 0 } }
operand { name: "c" type: INT4 shape { dim: 3 } filler { tag: "constant" arg: "2" } }
operand { name: "t" type: STRING shape { dim: 2 } filler { tag: "explicit" arg: "a" } }
operand { name: "s" shape { dim: [2, 2] } make_sparse: true filler { tag: "explicit" arg: "1" } }
operand { name: "v" type: INT8 shape { dim: 4 } filler { tag: "shared" arg: ["0", "g"] } }
operand { name: "i" shape { dim: [1, 2, 2, 1] } filler { tag: "constant" arg: "1" } }
operand { name: "m" } operand { name: "a" type: INT32 }
operation { type: "Custom" custom_code: "MaxPoolWithArgmax" input: "i" output: ["m", "a"] version: 2
            max_pool_with_argmax_options { padding: SAME stride_w: 2 output_type: INT32 } }
"""
_CONVOLUTION = """g (float[1, 2, 5, 5] x) => (float[?, ?] y) {
    c = Conv<pads=[1,0,1,0], strides=[2,1]>(x, w)  p = MaxPool<kernel_shape=[2,2]>(c)
    s = Slice(p, one, three, three)  r = Reshape(s, shape)  y = Softmax<axis=0>(r) }"""


def _alone(name: str, content: bytes, inputs: list[Array] | None = None) -> Seed:
    return Seed({name: content}, partial(use_model, name, inputs or ()))


def _from_corpus(pattern: str, thorough: bool) -> list[Seed]:
    corpus = os.environ.get("ROUNDEL_CORPUS")
    paths = sorted(Path(corpus).rglob(pattern)) if corpus and thorough else []
    small = (path for path in paths if path.stat().st_size < _LARGEST_BYTES)
    return [_alone(f"m{path.suffix}", path.read_bytes()) for path in small]


def _control_flow() -> list[Model]:
    x = np.ones((2, 3), np.float32)
    return [
        accumulator(),
        counted(3, [x], lambda s, value: [s.add("SOFTMAX", value)]),
        choice(x, lambda s, value: s.add("RELU", value), lambda s, value: value),
    ]


def _every_operator(thorough: bool) -> list[tuple[Model, list[Array] | None]]:
    strategies = list(FAMILIES.values())[:: 1 if thorough else 4]
    drawn = [case for strategy in strategies for case in examples(strategy, 6 if thorough else 1)]
    whole = [(model, None) for model in (*_control_flow(), exotic_model())]
    return whole * (20 if thorough else 1) + drawn


def flatbuffer_models(thorough: bool) -> list[Seed]:
    seeds = _from_corpus("*.circle", thorough) + _from_corpus("*.tflite", thorough)
    for number, (model, inputs) in enumerate(_every_operator(thorough)):
        try:
            content = serialize(model, list(Dialect)[number % 2])
        except RoundelError:
            content = serialize(model, Dialect.CIRCLE)
        if len(content) < _LARGEST_BYTES:
            seeds.append(_alone("m.circle", content, inputs))
    return seeds


def recipes(thorough: bool) -> list[Seed]:
    exotic = exotic_model()
    texts = [DENSE + _FILLED, written(replace(exotic, graphs=exotic.graphs[:1]), weights=True)]
    if thorough:
        drawn = [written(model, weights=True) for model, _ in _every_operator(False)]
        texts = texts * 50 + [text for text in drawn if len(text) < _LARGEST_BYTES]
    own = [_alone("m.recipe", text.encode()) for text in texts]
    return own + _from_corpus("*.recipe", thorough)


def onnx_models(thorough: bool) -> list[Seed]:
    weights = {"w": np.ones((1, 2, 2, 1), np.float32), "one": [1], "three": [3], "shape": [2, -1]}
    plain = _alone("m.onnx", write_onnx(Path("m.onnx"), _CONVOLUTION, **weights).read_bytes())
    external = _alone("m.onnx", with_external_data(Path(), "w.bin").read_bytes())
    seeds = [plain, plain, external._replace(beside={"w.bin": bytes(20)})]
    return seeds * 20 + _onnx_node_cases() if thorough else seeds


def _onnx_node_cases() -> list[Seed]:
    """Returns ONNX's own node tests, and a copy of each in which later inputs are constants."""
    import onnx
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    seeds = []
    for case in cases:
        assert case.model and case.data_sets
        inputs = list(case.data_sets[0][0])
        if not all(isinstance(array, np.ndarray | np.generic) for array in inputs):
            continue
        arrays = list(map(np.asarray, inputs))
        if "expanded" in case.name or any(a.dtype.kind not in "biuf" for a in arrays):
            continue
        seeds.append(_alone("m.onnx", case.model.SerializeToString(), arrays))
        for port, array in zip(case.model.graph.input[1:], arrays[1:], strict=False):
            case.model.graph.initializer.append(onnx.numpy_helper.from_array(array, port.name))
        seeds.append(_alone("m.onnx", case.model.SerializeToString(), arrays[:1]))
    return [seed for seed in seeds if len(seed.files["m.onnx"]) < _LARGEST_BYTES]


def packages(thorough: bool) -> list[Seed]:
    listings = [package_files()]
    if thorough:
        loose = {"models": ["add.circle", "mul.circle"], "pkg-outputs": ["0:0:0", "1:0:0"]}
        models = [*_control_flow(), exotic_model()]
        listings *= len(models)
        listings += [package_files(json.dumps(loose).encode(), add=m, mul=m) for m in models]
    seeds = []
    for files in listings:
        # The fixed date of a bare entry makes the archive the same each time.
        entries = {zipfile.ZipInfo(name): content for name, content in files.items()}
        for entry in list(entries)[1:]:
            entry.compress_type = zipfile.ZIP_DEFLATED
        seeds.append(_alone("m.zip", write_zip(Path("m.zip"), entries).read_bytes()))
        seeds.append(Seed(files, partial(use_model, ".")))
    return seeds


def compiled_packages(thorough: bool) -> list[Seed]:
    """A package is code, which only `inspect` may be given without trust."""

    def inspect() -> None:
        with redirect_stdout(io.StringIO()):
            show_package("p", as_json=False)

    seeds = []
    for model in _control_flow()[: None if thorough else 1]:
        roundel.compile(roundel.Model(model), "p", platform="x86_64-linux", target="portable")
        seeds.append(Seed(written_files("p/*.roundel"), inspect, written_files("p/*/*")))
    return seeds


def exported_programs(thorough: bool) -> list[Seed]:
    """Converting a program takes PyTorch a second, so most are only loaded."""
    import torch

    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.LayerNorm(3), torch.nn.Flatten(0))
    sizes = ({0: torch.export.Dim("batch")},)
    torch.export.save(
        torch.export.export(module, (torch.ones(2, 4),), None, dynamic_shapes=sizes), "m.pt2"
    )
    loaded = Seed(written_files("m.pt2"), lambda: load_program(Path("m.pt2").read_bytes()))
    if not thorough:
        return [loaded]
    # This imports the exporter, which takes longer than a case may.
    use_model("m.pt2")
    return [*[loaded] * 3, loaded._replace(use=partial(use_model, "m.pt2"))]

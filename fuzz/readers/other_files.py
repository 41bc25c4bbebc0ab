"""Builds seed files for the readers of data, settings, checkpoints and language models."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import roundel
from fuzz.readers.case import Seed
from fuzz.readers.using import use_model
from roundel.api.model import ir_of
from roundel.compat.onecc.plan import Overrides, plan_configuration
from roundel.compat.onecc.workflow import plan_workflows
from roundel.compiler.program import Port
from roundel.data import open_data
from roundel.formats.arrays import read_arrays
from roundel.ir import DType, Symbol
from roundel.training.fitting import Progress
from tests.support.models.llama import TEMPLATE, tiny_llama
from tests.support.training import labelled, perceptron, train, training_metadata

_PICTURE = Port("x", DType.FLOAT32, (1, 4, 4, 3))
_PORTS = [
    _PICTURE,
    Port("x", DType.INT8, (2, 4, 4, 3), 0.5, -3),
    Port("x", DType.INT32, (Symbol("n").dim, Symbol("height").dim, 4, 3)),
]
_PART = """[partition]
backends=cpu,npu
default=cpu
comply=opcode
[OPCODE]
SOFTMAX=npu
[OPNAME]
hidden=npu
"""
_CFG = """[Environment]
SIZE=4
[onecc]
include=O1
one-import-onnx=True
one-optimize=True
one-quantize=True
one-partition=False
one-codegen=True
[backend]
target=npu
[one-import-onnx]
input_path=a.onnx
output_path=a.circle
[one-optimize]
input_path=a.circle
output_path=b.circle
fuse_instnorm=True
[one-quantize]
input_path=b.circle
output_path=c.circle
quantized_dtype=int16
min_percentile=1.5
moving_avg_batch=16
[one-codegen]
backend=npu
command=-o "a b.bin" c.circle
"""
_FORCING = {"force_quantparam": "True", "tensor_name": ["x"], "scale": [0.5], "zero_point": [3]}
_STEP = {"one-cmd": "one-quantize", "commands": {"input_path": "a", "output_path": "b", **_FORCING}}
_WORKFLOW = {
    "workflows": ["second", "first"],
    "first": {"cfg-reference": {"path": "a.cfg"}},
    "second": {"run-after": ["first"], "steps": ["force"], "force": _STEP},
}
_QUANTIZATION = {
    "default_quantization_dtype": "uint8",
    "default_granularity": "channel",
    "layers": [
        {"name": "hidden", "dtype": "int16", "granularity": "channel"},
        {"names": ["last"], "dtype": "uint8", "alternate": {"0": ["head"]}},
    ],
}


def _written(pattern: str) -> dict[str, bytes]:
    paths = sorted(Path().glob(pattern))
    return {path.as_posix(): path.read_bytes() for path in paths}


def _json(document: object) -> bytes:
    return json.dumps(document, indent=1).encode()


def _read_samples(name: str, port: Port, resize: str | None = None) -> None:
    mean = 0 if resize else None
    for _ in open_data(roundel.Data(name, mean=mean, resize=resize, limit=100), [port]):
        pass


def arrays(_thorough: bool) -> list[Seed]:
    import h5py

    x = np.random.default_rng(0).integers(0, 9, (6, 4, 4, 3)).astype(np.float32)
    np.save("d.npy", x)
    np.savez_compressed("d.npz", x=x, y=np.arange(6), names=np.array(list("abcdef")))
    np.savez("pixels.npz", x=x.astype(np.uint8), y=np.eye(6))
    np.save("one.npy", x[:1])
    x[0].tofile("one.raw")
    with h5py.File("d.h5", "w") as plain, h5py.File("raw.h5", "w") as raw:
        raw.create_group("value").attrs["rawData"] = "1"
        for number in range(2):
            plain.create_dataset(f"value/{number}/0", data=x[:1], compression="gzip", chunks=True)
            raw[f"value/{number}/0"] = x[0].reshape(-1).view(np.uint8)
    listing = {"d.txt": b'# samples\none.npy\n\n"one.raw"\n./one.raw\n'}
    return [
        *(
            Seed(_written(name), partial(_read_samples, name, port))
            for name in ("d.npy", "d.npz")
            for port in _PORTS
        ),
        *(Seed(_written(n), partial(read_arrays, n)) for n in ("d.npy", "d.npz")),
        *(Seed(_written(n), partial(_read_samples, n, _PICTURE)) for n in ("d.h5", "raw.h5")),
        Seed(_written("pixels.npz"), partial(_read_samples, "pixels.npz", _PICTURE, "crop")),
        Seed(listing | _written("one.*"), partial(_read_samples, "d.txt", _PICTURE)),
    ]


def images(_thorough: bool) -> list[Seed]:
    from PIL import Image

    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 7, 3), np.uint8))
    rotation = Image.Exif()
    rotation[0x0112] = 6
    for suffix in (".jpg", ".png", ".bmp", ".gif", ".webp", ".tiff", ".ppm", ".pgm"):
        picture.save(f"colour{suffix}", exif=rotation.tobytes())
    for mode in ("P", "LA", "I;16"):
        picture.convert("L").convert(mode).save(f"{mode[0]}.png")
    return [
        Seed({name: content}, partial(_read_samples, name, _PICTURE, resize))
        for name, content in _written("*").items()
        for resize in ("crop", "8")
    ]


def settings(_thorough: bool) -> list[Seed]:
    """Returns configuration files. ONE's steps are only planned, as they may start any program."""
    model, cfg, part = perceptron(), {"a.cfg": _CFG.encode()}, {"a.part": _PART.encode()}
    Path("a.part").write_text(_PART)
    roundel.partition(model, "a.part", ".")
    parts = _written("*.circle")
    quantize = partial(roundel.quantize, roundel.calibrate(model, labelled()[0]), config="q.json")
    return [
        Seed(cfg, partial(plan_configuration, Path("a.cfg"), Overrides())),
        Seed(
            {"w.json": _json(_WORKFLOW)}, partial(plan_workflows, Path("w.json"), Overrides()), cfg
        ),
        Seed(part, partial(roundel.partition, model, "a.part", "parts")),
        Seed({"q.json": _json(_QUANTIZATION)}, quantize),
        *(
            Seed({name: content}, partial(use_model, name), parts)
            for name, content in _written("*.conn.*").items()
        ),
    ]


def training(_thorough: bool) -> list[Seed]:
    """Returns a checkpoint from the middle of an epoch, and a model's training metadata."""
    model, (x, y) = perceptron(), labelled()
    run = partial(train, model, x, y, epochs=2, batch_size=4, checkpoint="run.npz")

    def stop(now: Progress) -> None:
        if (now.epoch, now.step) == (2, 2):
            raise KeyboardInterrupt

    def train_as_stored() -> None:
        metadata = (("CIRCLE_TRAINING", Path("metadata").read_bytes()),)
        train(roundel.Model(replace(ir_of(model), metadata=metadata)), x, np.eye(3)[y], epochs=1)

    with suppress(KeyboardInterrupt):
        run(checkpoint_every=1, progress=stop)
    resumed = Seed(_written("run.npz"), run)
    return [resumed, resumed, Seed({"metadata": training_metadata()}, train_as_stored)]


def _reply(model: roundel.Model) -> str:
    return roundel.LanguageModel(model, engine="reference").generate("Hi", max_tokens=2).text


def language_models(_thorough: bool) -> list[Seed]:
    scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    tiny_llama(".", shards=2, rope_scaling=scaling, **sizes)
    Path("chat_template.jinja").write_text(TEMPLATE)
    checkpoint, converted = _written("*"), ir_of(roundel.convert(Path.cwd()))

    def reply_as_stored() -> None:
        metadata = tuple((name, Path(f"{name}").read_bytes()) for name, _ in converted.metadata)
        _reply(roundel.Model(replace(converted, metadata=metadata)))

    from_folder = Seed(checkpoint, lambda: _reply(roundel.convert(Path.cwd())))
    entries = {f"{name}": content for name, content in converted.metadata}
    return [from_folder, from_folder, Seed(entries, reply_as_stored)]

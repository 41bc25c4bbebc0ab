"""Builds seed files for the readers of data, settings and training checkpoints."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import roundel
from fuzz.readers.case import Seed, as_json, written_files
from fuzz.readers.using import use_model
from roundel.api.model import ir_of
from roundel.compat.onecc.plan import Overrides, plan_configuration
from roundel.compat.onecc.workflow import plan_workflows
from roundel.compiler.program import Port
from roundel.data import open_data
from roundel.data.description import Description
from roundel.data.request import for_model
from roundel.formats.arrays import read_arrays
from roundel.ir import DType, Symbol
from roundel.training.fitting import Progress
from tests.support.models.with_metadata import colour_classifier, described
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
            Seed(written_files(name), partial(_read_samples, name, port))
            for name in ("d.npy", "d.npz")
            for port in _PORTS
        ),
        *(Seed(written_files(n), partial(read_arrays, n)) for n in ("d.npy", "d.npz")),
        *(Seed(written_files(n), partial(_read_samples, n, _PICTURE)) for n in ("d.h5", "raw.h5")),
        Seed(written_files("pixels.npz"), partial(_read_samples, "pixels.npz", _PICTURE, "crop")),
        Seed(listing | written_files("one.*"), partial(_read_samples, "d.txt", _PICTURE)),
    ]


def images(_thorough: bool) -> list[Seed]:
    import imagecodecs
    import tifffile
    from PIL import Image

    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 7, 3), np.uint8))
    rotation = Image.Exif()
    rotation[0x0112] = 6
    for suffix in (".jpg", ".png", ".bmp", ".gif", ".webp", ".tiff", ".ppm", ".pgm"):
        picture.save(f"colour{suffix}", exif=rotation.tobytes())
    for mode in ("P", "LA", "I;16"):
        picture.convert("L").convert(mode).save(f"{mode[0]}.png")
    deep = np.asarray(picture).astype(np.uint16) * 257
    Path("deep.png").write_bytes(imagecodecs.png_encode(deep))
    tifffile.imwrite("deep.tiff", deep, compression="zlib")
    tifffile.imwrite("float.tiff", deep / np.float32(65535), photometric="rgb")
    return [
        Seed({name: content}, partial(_read_samples, name, _PICTURE, resize))
        for name, content in written_files("*").items()
        for resize in ("crop", "8")
    ]


def tables(_thorough: bool) -> list[Seed]:
    texts = {
        "named.csv": 'a,b,"c",label\n1,2.5,3,cat\n4,-5,6e1,dog\n',
        "commas.csv": "Readings\na;b;c\n1,5;2;3\n4;5,25;6\n",
        "plain.tsv": "1\t2\t3\n4\t5\t6\n",
    }
    ports = [
        Port("x", DType.FLOAT32, (1, 3)),
        Port("x", DType.INT8, (1, 3), 0.5, -3),
        Port("x", DType.FLOAT32, (1, Symbol("steps").dim, 3)),
    ]
    return [
        Seed({name: text.encode()}, partial(_read_samples, name, port))
        for name, text in texts.items()
        for port in ports
    ]


def recordings(_thorough: bool) -> list[Seed]:
    import soundfile

    sound = np.random.default_rng(0).uniform(-1, 1, (16, 2))
    for encoding in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT", "DOUBLE"):
        soundfile.write(f"{encoding}.wav", sound, 16_000, encoding)
    ports = [
        Port("x", DType.FLOAT32, (1, Symbol("time").dim)),
        Port("x", DType.INT16, (1, 16, 2)),
        Port("x", DType.INT8, (1, 16), 1 / 128, 0),
    ]
    return [
        Seed({name: content}, partial(_read_samples, name, port))
        for name, content in written_files("*").items()
        for port in ports
    ]


def descriptions(_thorough: bool) -> list[Seed]:
    """Returns a model's TFLite metadata and its file of labels, which say how to read images."""
    from PIL import Image

    model = described(colour_classifier(), [127.5] * 3, [127.5], ["red", "green", "blue"])
    Path("d/red").mkdir(parents=True)
    Image.new("RGB", (4, 4), "red").save("d/red/a.png")

    def read_images() -> None:
        metadata = tuple((name, Path(name).read_bytes()) for name, _ in model.metadata)
        attachments = (("labels.txt", Path("labels.txt").read_bytes()),)
        changed = replace(model, metadata=metadata, attachments=attachments)
        for _ in open_data(for_model("d", Description(changed), "scored"), [_PICTURE]):
            pass

    return [Seed(dict(model.metadata + model.attachments), read_images, written_files("d/*/*"))]


def settings(_thorough: bool) -> list[Seed]:
    """Returns configuration files. ONE's steps are only planned, as they may start any program."""
    model, cfg, part = perceptron(), {"a.cfg": _CFG.encode()}, {"a.part": _PART.encode()}
    Path("a.part").write_text(_PART)
    roundel.partition(model, "a.part", ".")
    parts = written_files("*.circle")
    quantize = partial(roundel.quantize, roundel.calibrate(model, labelled()[0]), config="q.json")
    return [
        Seed(cfg, partial(plan_configuration, Path("a.cfg"), Overrides())),
        Seed(
            {"w.json": as_json(_WORKFLOW)},
            partial(plan_workflows, Path("w.json"), Overrides()),
            cfg,
        ),
        Seed(part, partial(roundel.partition, model, "a.part", "parts")),
        Seed({"q.json": as_json(_QUANTIZATION)}, quantize),
        *(
            Seed({name: content}, partial(use_model, name), parts)
            for name, content in written_files("*.conn.*").items()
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
    resumed = Seed(written_files("run.npz"), run)
    return [resumed, resumed, Seed({"metadata": training_metadata()}, train_as_stored)]

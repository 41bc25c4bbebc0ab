"""Runs the demo on a built-in classifier of handwritten digits. `NOTICE` credits the data."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from roundel.analysis.bench import Latency, time_interleaved
from roundel.api.diff import Comparison, diff
from roundel.api.export import export
from roundel.api.quantize import quantize
from roundel.api.session import Session
from roundel.formats.arrays import read_arrays
from roundel.ir import Array

FLOAT_MODEL = Path(__file__).with_name("digits_float.tflite")
#: The int8 model that the demo produces from the float one.
MODEL = Path(__file__).with_name("digits.tflite")
HELD_OUT = Path(__file__).with_name("held_out.npz")
#: A subset of the training images.
CALIBRATION = Path(__file__).with_name("calibration.npz")
#: The images count the inked pixels in each 4×4 block of a scan.
FULL_INK = 16
DEVICE = "cortex-m4"
_TIMING_SECONDS = 0.1


class Evaluation(NamedTuple):
    """One model's size, accuracy and latency on the held-out images."""

    model_bytes: int
    #: [image, digit]
    probabilities: Array
    correct: int
    latency: Latency


class Demonstration(NamedTuple):
    target: str | None
    images: Array
    labels: Array
    original: Evaluation
    calibration_images: int
    quantized: Evaluation
    equals_reference: bool
    comparison: Comparison
    #: The export's report.
    exported: dict[str, Any]


def as_inputs(images: Array) -> Array:
    return np.asarray(images[..., np.newaxis] / FULL_INK, np.float32)


def demonstrate(folder: Path | None = None) -> Demonstration:
    """Runs, quantizes, compares and exports. A `folder` keeps the C and the int8 model."""
    held_out, calibration = read_arrays(HELD_OUT), read_arrays(CALIBRATION)["images"]
    pixels, labels = as_inputs(held_out["images"]), held_out["labels"]

    def evaluate(path: Path) -> Evaluation:
        session = Session(path, float_io=True)
        (probabilities,) = session.run(pixels)
        latency = time_interleaved({"": session.run}, [pixels[:1]], _TIMING_SECONDS)[""]
        correct = int((probabilities.argmax(axis=1) == labels).sum())
        return Evaluation(path.stat().st_size, probabilities, correct, latency)

    model = quantize(FLOAT_MODEL, as_inputs(calibration))
    with TemporaryDirectory() as scratch:
        destination = folder or Path(scratch)
        exported = export(model, destination, DEVICE, name=MODEL.stem)
        model.save(destination / MODEL.name)
        quantized = evaluate(destination / MODEL.name)
        target = Session(destination / MODEL.name, float_io=True).target
    (expected,) = Session(model, engine="reference", float_io=True).run(pixels)
    return Demonstration(
        target,
        held_out["images"],
        labels,
        evaluate(FLOAT_MODEL),
        len(calibration),
        quantized,
        np.array_equal(quantized.probabilities, expected),
        diff(FLOAT_MODEL, model, pixels, layers=False),
        exported,
    )

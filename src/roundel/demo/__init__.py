"""The built-in classifier of handwritten digits. `NOTICE` beside it credits the data."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from roundel.analysis.bench import Latency, time_interleaved
from roundel.api.comparing import Comparison, diff
from roundel.api.exporting import export
from roundel.api.quantizing import quantize
from roundel.api.session import Session
from roundel.formats.arrays import read_arrays
from roundel.ir import Array

FLOAT_MODEL = Path(__file__).with_name("digits_float.tflite")
#: What the demonstration makes of it.
MODEL = Path(__file__).with_name("digits.tflite")
HELD_OUT = Path(__file__).with_name("held_out.npz")
#: Some of the images that it was trained on.
CALIBRATION = Path(__file__).with_name("calibration.npz")
#: The images count the inked pixels in each 4×4 block of a scan.
FULL_INK = 16
DEVICE = "cortex-m4"
_TIMING_SECONDS = 0.1


class Trial(NamedTuple):
    """Of one model, on the images that training never saw."""

    model_bytes: int
    #: [image, digit]
    probabilities: Array
    correct: int
    latency: Latency


class Demonstration(NamedTuple):
    target: str | None
    images: Array
    labels: Array
    original: Trial
    calibration_images: int
    quantized: Trial
    equals_reference: bool
    comparison: Comparison
    #: The export's report.
    exported: dict[str, Any]


def as_inputs(images: Array) -> Array:
    return np.asarray(images[..., np.newaxis] / FULL_INK, np.float32)


def demonstrate(folder: Path | None = None) -> Demonstration:
    """Runs, quantizes, compares and exports. A `folder` keeps the C and the int8 model."""
    held_out, seen = read_arrays(HELD_OUT), read_arrays(CALIBRATION)["images"]
    pixels, labels = as_inputs(held_out["images"]), held_out["labels"]

    def trial(path: Path) -> Trial:
        session = Session(path, float_io=True)
        (probabilities,) = session.run(pixels)
        latency = time_interleaved({"": session.run}, [pixels[:1]], _TIMING_SECONDS)[""]
        correct = int((probabilities.argmax(axis=1) == labels).sum())
        return Trial(path.stat().st_size, probabilities, correct, latency)

    model = quantize(FLOAT_MODEL, as_inputs(seen))
    with TemporaryDirectory() as scratch:
        place = folder or Path(scratch)
        exported = export(model, place, DEVICE, name=MODEL.stem)
        model.save(place / MODEL.name)
        quantized = trial(place / MODEL.name)
        target = Session(place / MODEL.name, float_io=True).target
    (expected,) = Session(model, engine="reference", float_io=True).run(pixels)
    return Demonstration(
        target,
        held_out["images"],
        labels,
        trial(FLOAT_MODEL),
        len(seen),
        quantized,
        np.array_equal(quantized.probabilities, expected),
        diff(FLOAT_MODEL, model, pixels, layers=False),
        exported,
    )

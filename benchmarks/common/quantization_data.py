"""Splits the corpus's data into a calibration set and a held-out set."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import roundel
from roundel.ir import Array


class Split(NamedTuple):
    calibration: Array
    held_out: Array
    #: The labels of the held-out samples.
    labels: Array | None = None

    def mapped(self, change: Callable[[Array], Array]) -> "Split":
        return Split(change(self.calibration), change(self.held_out), self.labels)


def _crops(photos: Array, side: int, count: int, seed: int) -> Array:
    generator, crops = np.random.default_rng(seed), []
    for number in range(count):
        photo = photos[number % len(photos)]
        length = int(generator.uniform(0.4, 1) * len(photo))
        top, left = generator.integers(0, len(photo) - length, 2, endpoint=True)
        crop = photo[top : top + length, left : left + length][:, :: generator.choice([1, -1])]
        crops.append(Image.fromarray(crop).resize((side, side), Image.Resampling.BILINEAR))
    return np.array(crops, np.float32)


def photos(corpus: Path, side: int, calibration: int, held_out: int) -> Split:
    """Returns random crops with pixels from 0 to 255. No photo gives crops to both sets."""
    whole = np.load(corpus / "data/photos.npz")["x"]
    return Split(_crops(whole[::2], side, calibration, 0), _crops(whole[1::2], side, held_out, 1))


def toycar(corpus: Path) -> Split:
    """Splits the rows into halves, since neighbouring rows share frames."""
    first, second = np.array_split(np.load(corpus / "data/toycar_normal.npz")["x"], 2)
    return Split(first, second)


def keywords(corpus: Path) -> Split:
    stored = np.load(corpus / "data/kws_eval.npz")
    (port,) = roundel.load(corpus / "models/kws_int8.tflite").inputs
    real = (stored["x"].astype(np.float32) - port.zero_point) * np.float32(port.scale)
    is_held_out = np.arange(len(real)) % 6 > 0
    return Split(real[~is_held_out], real[is_held_out], stored["y"][is_held_out])


def tiny_split(corpus: Path, name: str, calibration: int = 128, held_out: int = 500) -> Split:
    """Returns the data for one of MLPerf Tiny's three float models."""
    if name == "ad01":
        return toycar(corpus)
    if name == "vww":
        return photos(corpus, 96, calibration, held_out).mapped(lambda x: x / np.float32(255))
    return photos(corpus, 32, calibration, held_out)


def real_outputs(model: roundel.Model | Path, samples: Array) -> Array:
    (outputs,) = roundel.Session(model, float_io=True).run_many(samples[:, None])
    return outputs.reshape(len(samples), -1)


def rms_error(outputs: Array, exact: Array) -> float:
    return float(np.sqrt(np.mean(np.square(outputs - exact))))


def agreement(outputs: Array, exact: Array) -> float:
    return float(np.mean(outputs.argmax(axis=1) == exact.argmax(axis=1)))

"""Lists the corpus's models that XNNPACK computes, and loads one with its recorded results.

Left out are recurrent models, toys, those that LiteRT refuses or that have custom operators, and
DeepLab, which is too large to emulate.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from roundel.formats.source import ModelFile
from roundel.ir import Array, Model

MODELS = {
    "int8": (
        "ad01_int8",
        "streaming_wakeword_int8",
        "kws_int8",
        "vww_int8",
        "resnet8_int8",
        "resnet_large_int8",
        "mobilenet_v1_025_128_uint8",
        "yamnet_int8",
        "movenet_lightning_int8",
        "mobilenet_v2_int8",
    ),
    "float": (
        "ad01_float",
        "vww_float",
        "resnet8_float",
        "resnet_large_float",
        "mobilenet_v1_025_224_float",
        "face_landmark_fp16",
        "iris_landmark_float",
        "face_detection_sparse",
        "hand_landmark_fp16",
    ),
}


class Recorded(NamedTuple):
    path: Path
    model: Model
    inputs: list[Array]
    outputs: list[Array]


def load(models: Path, name: str) -> Recorded:
    path = models / f"{name}.tflite"
    with np.load(path.with_suffix(".npz")) as saved:
        inputs, outputs = ([saved[k] for k in saved if k.startswith(p)] for p in ("in0_", "out0_"))
    return Recorded(path, ModelFile(path).model, inputs, outputs)


def relative_error(outputs: Sequence[Array], expected: Sequence[Array]) -> float:
    """Returns the largest error of any output, as a share of that output's largest magnitude."""
    errors = [
        np.abs(got - wanted.astype(np.float64)).max() / np.abs(wanted.astype(np.float64)).max()
        for got, wanted in zip(outputs, expected, strict=True)
    ]
    return float(np.max(errors))

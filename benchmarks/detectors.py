"""Prints the error and the speed of two YOLO-shaped detectors, quantized with default settings.

Usage: python benchmarks/detectors.py [--folder FOLDER] [--peer-python PYTHON]
The first run trains the detectors, which needs PyTorch. Exits with status 1 if a goal is missed.
"""

import sys
from argparse import ArgumentParser
from pathlib import Path
from time import perf_counter

import numpy as np
from common.command import add_folder_option, finish, unmet
from shapes.models import SCENES, model_path

import roundel
from roundel.analysis.bench import time_interleaved
from roundel.ir import Array

#: Each model's axis of boxes and scores.
MODELS = {"yolov8_head": 1, "yolov5_head": 2}
CALIBRATION_SAMPLES, TOP_SCORES = 32, 100
MAX_SCORE_ERROR, MIN_RATIO = 0.03, 1.8


def errors(exact: Array, rounded: Array) -> tuple[Array, Array]:
    """Returns the errors of the top scores and of their boxes, given rows of a box and scores."""
    rows = np.argsort(exact[:, 4:].max(axis=1))[-TOP_SCORES:]
    error = np.abs(rounded - exact)[rows]
    return error[np.arange(len(rows)), 4 + exact[rows, 4:].argmax(axis=1)], error[:, :4]


def row(path: Path, axis: int, scenes: Array) -> list[str]:
    model = roundel.load(path)
    samples = [[scene[np.newaxis] / np.float32(255)] for scene in scenes]
    began = perf_counter()
    quantized = roundel.quantize(model, samples[:CALIBRATION_SAMPLES])
    seconds = perf_counter() - began
    sessions = [roundel.Session(each, float_io=True) for each in (model, quantized)]
    found = [
        errors(*(np.moveaxis(session.run(*sample)[0], axis, -1)[0] for session in sessions))
        for sample in samples[CALIBRATION_SAMPLES:]
    ]
    scores, boxes = map(np.concatenate, zip(*found, strict=True))
    timed = time_interleaved({"float": sessions[0].run, "int8": sessions[1].run}, samples[-1], 3)
    slow, fast = (latency.median / 1e3 for latency in timed.values())
    print(
        f"| {path.stem} | {scores.mean():.3f} | {np.percentile(scores, 99):.3f} "
        f"| {scores.max():.3f} | {boxes.mean():.2f} "
        f"| {slow:.1f} | {fast:.1f} | {slow / fast:.2f}× | {seconds:.0f} |"
    )
    goals = {"scores": scores.max() <= MAX_SCORE_ERROR, "speed": slow / fast >= MIN_RATIO}
    return [f"{path.stem} {goal}" for goal in unmet(goals)]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add_folder_option(parser)
    parser.add_argument("--peer-python", default=sys.executable, help="one that has PyTorch")
    arguments = parser.parse_args()
    paths = {
        model_path(name, arguments.folder, arguments.peer_python): axis
        for name, axis in MODELS.items()
    }
    scenes = np.load(arguments.folder / SCENES)
    print(
        "| Detector | Top scores' mean error | 99th percentile | Largest | Boxes, pixels ", end=""
    )
    print("| Float, ms | Quantized, ms | Ratio | Quantizing, s |\n|---" + "|--:" * 8 + "|")
    finish([missed for path, axis in paths.items() for missed in row(path, axis, scenes)])


if __name__ == "__main__":
    main()

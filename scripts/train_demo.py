"""Trains the demo's digit classifier from random weights, and writes it with its images.

Run it from the project's root: .venv/bin/python scripts/train_demo.py
"""

import sys

import numpy as np
from sklearn.datasets import load_digits

import roundel
from roundel import demo
from roundel.demo.untrained import untrained

HELD_OUT_IMAGES = 360
CALIBRATION_IMAGES = 128
LEAST_ACCURACY = 0.97


def main() -> None:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = digits.images[order].astype(np.uint8), digits.target[order].astype(np.uint8)
    held_out, train = slice(HELD_OUT_IMAGES), slice(HELD_OUT_IMAGES, None)
    training = roundel.train(
        roundel.Model(untrained()),
        demo.as_inputs(images[train]),
        labels[train],
        epochs=40,
        learning_rate=0.005,
        schedule="cosine",
    )
    training.save(demo.FLOAT_MODEL)
    calibration = images[train][:CALIBRATION_IMAGES]
    np.savez_compressed(demo.CALIBRATION, images=calibration)
    np.savez_compressed(demo.HELD_OUT, images=images[held_out], labels=labels[held_out])
    roundel.quantize(training.model, demo.as_inputs(calibration)).save(demo.MODEL)
    result = demo.demonstrate()
    counts = result.original.correct, result.quantized.correct
    print("Of {} held-out images, float32 reads {} and int8 {}".format(HELD_OUT_IMAGES, *counts))
    sys.exit(min(counts) < LEAST_ACCURACY * HELD_OUT_IMAGES)


if __name__ == "__main__":
    main()

"""Prints the size, error and speed of quantized LSTMs and GRUs, beside their float forms.

Usage: python benchmarks/quantized_recurrent.py
Each layer has random weights, is calibrated on 32 sequences of 25 steps, and is measured on one of
1,000. Times are the least CPU time on one thread. Exits with status 1 if a figure misses its goal.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common.command import finish
from recurrent import FEATURES, layer, least_seconds, normal, save

import roundel

MAX_ERROR, STEPS = 0.03, 1000
#: The hidden size and the batch.
SIZES = (32, 1), (128, 1), (512, 1), (128, 8)


def measure(op: str, units: int, batch: int, folder: Path) -> Iterator[str]:
    """Prints a row, and yields the missed goals."""
    source, path = folder / "float.onnx", folder / "integer.tflite"
    save(*layer(op, units), source)
    roundel.quantize(source, [[normal(25, 1, FEATURES)] for _ in range(32)]).save(path)
    x = normal(STEPS, batch, FEATURES)
    sessions = roundel.Session(source), roundel.Session(path, float_io=True)
    (expected,), (got,) = (session.run(x) for session in sessions)
    error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
    times = least_seconds(*(partial(session.run, x) for session in sessions))
    before, after = (seconds / STEPS * 1e6 for seconds in times)
    label, size = f"{op}, {units} units, batch {batch}", path.stat().st_size / source.stat().st_size
    print(f"| {label} | {size:.0%} | {error:.1%} | {before:.2f} | {after:.2f} ", end="")
    print(f"| {before / after:.2f}× |")
    if error > MAX_ERROR or after >= before:
        yield f"an error under {MAX_ERROR:.0%} and more speed than float in {label}"


def main() -> None:
    print("| Layer | File | Error | Float, µs a step | Integer | Speed-up |")
    print("|---|--:|--:|--:|--:|--:|")
    with TemporaryDirectory() as folder:
        cases = [(op, *size, Path(folder)) for op in ("LSTM", "GRU") for size in SIZES]
        finish([goal for case in cases for goal in measure(*case)])


if __name__ == "__main__":
    main()

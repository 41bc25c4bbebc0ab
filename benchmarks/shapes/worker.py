"""Takes one measurement in a process of its own, and prints it as a line of JSON.

The process then waits for its input to close, so that its parent can read its memory use.
Only NumPy is imported beforehand, since importing an engine is part of what is measured.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from shapes.inputs import WORKLOADS

Run = Callable[..., Sequence[np.ndarray]]
MIN_ROUNDS, MIN_SECONDS = 3, 2
#: A model that compiles for each shape would take many minutes over all of them.
MAX_COMPILES = 8


def kilobytes(file: str, field: str, process: int | str = "self") -> int:
    lines = Path(f"/proc/{process}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def relative_error(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> float:
    """Returns the largest difference as a share of its output's largest magnitude."""
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return np.inf
    errors = [abs(a - b).max() / abs(b).max() for a, b in zip(ours, theirs, strict=True)]
    return float(np.nan_to_num(errors, nan=np.inf).max())


def cache_files() -> dict[Path, int]:
    paths = Path(os.environ["ROUNDEL_CACHE_DIR"]).rglob("*")
    return {path: path.stat().st_size for path in paths if path.is_file()}


def open_engine(engine: str, path: str) -> Run:
    if engine == "roundel":
        import roundel

        return roundel.Session(path).run
    # This does without `roundel.analysis.peers`, whose import would count against onnxruntime.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


class Measurements:
    def __init__(self, path: str, clock: str) -> None:
        self.path, self.workload = path, WORKLOADS[Path(path).stem]
        self.clock = getattr(time, clock)
        #: Keeps the session alive while the parent reads this process's memory use.
        self.run: Run

    def _timed(self, run: Run, inputs: Sequence[np.ndarray]) -> tuple[float, Any]:
        began = self.clock()
        outputs = run(*inputs)
        return self.clock() - began, outputs

    def first_result(self, engine: str, outputs_file: str | None = None) -> dict[str, float]:
        inputs = self.workload.inputs(*self.workload.typical)
        began = self.clock()
        self.run = open_engine(engine, self.path)
        outputs = self.run(*inputs)
        seconds, peak = self.clock() - began, kilobytes("status", "VmHWM")
        if outputs_file:
            np.savez(outputs_file, *outputs)
        return {"seconds": seconds, "peak": peak}

    def unseen_shapes(self, count: int) -> dict[str, float]:
        engines = ours, theirs = [open_engine(e, self.path) for e in ("roundel", "onnxruntime")]
        at_opening = cache_files()
        for run in engines:
            run(*self.workload.inputs(*self.workload.typical))
        series = [self.workload.inputs(*s) for s in self.workload.unseen_sizes(count, usual=True)]
        firsts, errors = [], []
        for inputs in series:
            seconds, outputs = self._timed(ours, inputs)
            firsts.append(seconds)
            errors.append(relative_error(outputs, theirs(*inputs)))
        # No engine meets one shape twice in a row.
        rounds: list[list[list[float]]] = []
        began = time.perf_counter()
        while len(rounds) < MIN_ROUNDS or time.perf_counter() - began < MIN_SECONDS:
            rounds.append([[self._timed(run, inputs)[0] for run in engines] for inputs in series])
        our_times, their_times = np.median(rounds, axis=0).T
        extras = firsts - our_times
        return {
            "compiled": len(cache_files().keys() - at_opening.keys()),
            "cache": sum(cache_files().values()),
            "median_extra": median(extras),
            "worst_extra": max(extras),
            "ours": our_times.mean(),
            "theirs": their_times.mean(),
            "error": max(errors),
        }

    def many_shapes(self, count: int, only_largest: bool) -> dict[str, float]:
        sizes, largest = self.workload.sizes_up_to_largest(count)
        self.run = open_engine("roundel", self.path)
        at_opening, done = cache_files(), 0
        # Repeating the largest lets the allocator settle, as it does over many shapes.
        for size in [largest] * MIN_ROUNDS if only_largest else sizes:
            self.run(*self.workload.inputs(*size))
            done += 1
            if len(cache_files().keys() - at_opening.keys()) > MAX_COMPILES:
                break
        resident = kilobytes("status", "VmRSS")
        return {"done": done, "resident": resident, "cache": sum(cache_files().values())}


if __name__ == "__main__":
    path, clock, name, arguments = json.loads(sys.argv[1])
    measurements = Measurements(path, clock)
    print(json.dumps(getattr(measurements, name)(*arguments)), flush=True)
    sys.stdin.read()

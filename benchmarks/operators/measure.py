"""Times a case on Roundel and its peer in alternating rounds, and compares their results."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import roundel
from operators.catalog import Case
from roundel.analysis.peers import Run, open_peer, turn_off_telemetry
from roundel.formats.source import ModelFile
from tests.support.engines import litert_reference

LEAST_RATIO = 0.8
_ERRORS_ONLY = 3
_PEERS = {"onnx": "onnxruntime", "tflite": "LiteRT"}
#: Short calls are repeated for this long, so that reading the clock costs nothing beside them.
_ROUND_SECONDS = 2e-4
#: The least rounds and seconds of the first timing, and of the second that a close case gets.
_FIRST, _SECOND = (3, 0.01), (9, 0.06)


class Timing(NamedTuple):
    peer: str
    operands: str
    ours: float
    theirs: float
    agrees: bool

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


def _agree(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> bool:
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    if np.array_equal(ours, theirs) or tolerance == np.inf:
        return True
    if ours.dtype.kind in "fc":
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        return bool(np.allclose(ours, theirs, 0, tolerance * float(largest), equal_nan=True))
    return bool(np.abs(ours.astype(np.int64) - theirs).max() <= tolerance)


def _all_agree(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray], tolerance: float) -> bool:
    return all(_agree(a, b, tolerance) for a, b in zip(ours, theirs, strict=True))


def _seconds(run: Run, inputs: Sequence[np.ndarray], calls: int) -> float:
    began = time.thread_time()
    for _ in range(calls):
        run(*inputs)
    return (time.thread_time() - began) / calls


def _race(
    runs: Sequence[Run], inputs: Sequence[np.ndarray], rounds: int, seconds: float
) -> list[float]:
    """Returns each engine's median time for a call."""
    calls = 1 + int(_ROUND_SECONDS / max(_seconds(run, inputs, 1) for run in runs))
    times: list[list[float]] = []
    end = time.thread_time() + seconds
    while len(times) < rounds or time.thread_time() < end:
        times.append([_seconds(run, inputs, calls) for run in runs])
    return list(np.median(times, axis=0))


def measure(case: Case, folder: Path) -> Timing:
    turn_off_telemetry()
    import onnxruntime

    onnxruntime.set_default_logger_severity(_ERRORS_ONLY)
    path, peer = folder / f"model.{case.format}", _PEERS[case.format]
    # An earlier session may still map the file, so it is replaced and not overwritten.
    path.unlink(missing_ok=True)
    path.write_bytes(case.content)
    runs = roundel.Session(path).run, open_peer(peer.lower(), ModelFile(path), case.inputs)
    # The peer has run once, and a recurrent layer's state must be the same in both.
    first = runs[0](*case.inputs)
    agrees = _all_agree(runs[0](*case.inputs), runs[1](*case.inputs), case.tolerance)
    if not agrees and case.format == "tflite":
        # LiteRT's fast kernels round in other ways than its reference ones, which Roundel follows.
        agrees = _all_agree(first, litert_reference(case.content, case.inputs), case.tolerance)
    ours, theirs = _race(runs, case.inputs, *_FIRST)
    if theirs < ours:
        ours, theirs = _race(runs, case.inputs, *_SECOND)
    return Timing(peer, case.operands, ours, theirs, agrees)

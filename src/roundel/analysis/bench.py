"""Measures latency, interleaving engines so that all meet the same state of the machine."""

import platform
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

from roundel.analysis.peers import Run, open_peer
from roundel.compiler.program import Port
from roundel.formats.source import ModelFile
from roundel.ir import Array, DType
from roundel.ir.dims import shape_hint
from roundel.progress import Progress
from roundel.runtime.host import architecture
from roundel.runtime.session import Session

#: Each engine's time slice is this long, or one run if that is longer.
_SLICE_SECONDS = 0.002
#: With several threads, an engine's workers go on spinning for part of the next one's slice.
THREADED_SLICE_SECONDS = 0.2
_MIN_ROUNDS = 5


class Latency(NamedTuple):
    """Percentiles of the time of one run, in microseconds."""

    median: float
    p10: float
    p90: float
    runs: int


class EngineResult(NamedTuple):
    name: str
    latency: Latency
    #: How many times as long as Roundel it takes.
    ratio: float
    #: The most that any output element differs from Roundel's; None if shapes, NaNs or texts do.
    difference: float | None


def cpu_name() -> str:
    with suppress(OSError):
        fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.M))
        if "model name" in fields and "cpu family" in fields:
            return (
                f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
            )
    return platform.processor() or architecture()


def random_inputs(ports: Sequence[Port], seed: int = 0, *, varied: bool = False) -> list[Array]:
    """Returns seeded data for `static_ports`. Plain integers may be indices, so they are zero.

    If `varied`, floats have either sign, and plain integers are mostly 1, as a mask's would be.
    """
    generator = np.random.default_rng(seed)

    def values(port: Port) -> Array:
        shape = shape_hint(port.shape)
        if port.dtype is DType.STRING:
            return np.full(shape, b"text", object)
        if port.dtype.is_float or port.dtype is DType.COMPLEX64:
            return generator.normal(size=shape) if varied else generator.random(shape)
        if port.dtype is DType.BOOL:
            return generator.random(shape) < 0.5
        if port.scale is None:
            return generator.random(shape) < 0.8 if varied else np.zeros(shape)
        return generator.integers(*port.dtype.limits, shape, endpoint=True)

    return [np.asarray(values(port), port.dtype.numpy) for port in ports]


def time_interleaved(
    engines: Mapping[str, Run],
    inputs: Sequence[Array],
    seconds: float,
    progress: Progress | None = None,
    slice_seconds: float = _SLICE_SECONDS,
) -> dict[str, Latency]:
    """Times every call singly. The engines alternate, so drift and noise reach them alike."""
    samples: dict[str, list[float]] = {name: [] for name in engines}
    began, rounds = perf_counter(), 0
    while rounds < _MIN_ROUNDS or perf_counter() - began < seconds:
        for name, run in engines.items():
            times = samples[name]
            end = perf_counter()
            deadline = end + slice_seconds
            while end < deadline:
                start = perf_counter()
                run(*inputs)
                end = perf_counter()
                times.append(end - start)
        rounds += 1
        if progress:
            progress(min((perf_counter() - began) / seconds, 1))
    return {name: _latency(times) for name, times in samples.items()}


def _latency(times: Sequence[float]) -> Latency:
    median, low, high = np.percentile(times, [50, 10, 90]) * 1e6
    return Latency(float(median), float(low), float(high), len(times))


def compare(
    session: Session,
    file: ModelFile,
    peers: Sequence[str],
    inputs: Sequence[Array],
    seconds: float,
    progress: Progress | None = None,
) -> list[EngineResult]:
    """Times Roundel and each peer, on the same inputs and with the same number of threads."""
    ours = session.run(*inputs)
    engines: dict[str, Run] = {"roundel": session.run}
    engines |= {name: open_peer(name, file, inputs, session.threads) for name in peers}
    differences = {name: _difference(ours, run(*inputs)) for name, run in engines.items()}
    slice_seconds = THREADED_SLICE_SECONDS if session.threads > 1 else _SLICE_SECONDS
    latencies = time_interleaved(engines, inputs, seconds, progress, slice_seconds)
    baseline = latencies["roundel"].median
    return [
        EngineResult(name, latency, latency.median / baseline, differences[name])
        for name, latency in latencies.items()
    ]


def _difference(ours: Sequence[Array], theirs: Sequence[Array]) -> float | None:
    if [array.size for array in ours] != [array.size for array in theirs]:
        return None
    errors = list(map(_absolute_errors, ours, theirs))
    greatest = float(np.max([error.max(initial=0) for error in errors], initial=0))
    return greatest if np.isfinite(greatest) else None


def _absolute_errors(ours: Array, theirs: Array) -> Array:
    a, b = ours.ravel(), theirs.ravel()
    if a.dtype == object:
        return np.where(a == b, 0, np.nan)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.abs(a.astype(np.result_type(a, float)) - b))

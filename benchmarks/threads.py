"""Prints what a second thread gains, beside LiteRT with two, and while a core is kept busy.

Usage: python benchmarks/threads.py CORPUS [--seconds S]
Exits with status 1 if a figure misses its goal.
"""

import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from common.command import corpus_parser, finish, models_in

from roundel.analysis.bench import THREADED_SLICE_SECONDS, random_inputs, time_interleaved
from roundel.analysis.peers import Run, open_peer
from roundel.formats.source import ModelFile
from roundel.ir import Array
from roundel.runtime.session import Session

SHORT = ("ad01_int8", "kws_int8", "resnet8_int8", "vww_int8")
LONG_MICROSECONDS = 1000
MIN_GAIN = 1.6
#: Two runs of the same code differ by about so much.
NO_SLOWER = 0.97


@contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def row(path: Path, seconds: float) -> list[str]:
    """Prints a row if the model is long or in `SHORT`, and returns the missed goals."""
    file = ModelFile(path)
    one = Session(file)
    inputs = random_inputs(one.inputs)
    is_long = time_interleaved({"": one.run}, inputs, 0.1)[""].median > LONG_MICROSECONDS
    if not is_long and path.stem not in SHORT:
        return []

    def medians(engines: dict[str, Run]) -> list[float]:
        timed = time_interleaved(engines, inputs, seconds, slice_seconds=THREADED_SLICE_SECONDS)
        return [latency.median for latency in timed.values()]

    ours: dict[str, Run] = {"one": one.run, "two": Session(file, threads=2).run}
    with ThreadPoolExecutor(1) as executor:

        def run_two_at_once(*arrays: Array) -> list[Array]:
            other = executor.submit(one.run, *arrays)
            one.run(*arrays)
            return other.result()

        peers = {"litert": open_peer("litert", file, inputs, 2), "pair": run_two_at_once}
        alone, shared, litert, pair = medians(ours | peers)
    with busy_core():
        busy_alone, busy_shared = medians(ours)
    gains = alone / shared, litert / shared, busy_alone / busy_shared
    cells = " | ".join(f"{gain:.2f}×" for gain in gains)
    ceiling = f"{2 * alone / pair:.2f}×" if is_long else ""
    print(f"| {path.stem} | {alone:,.0f} | {shared:,.0f} | {cells} | {ceiling} |", flush=True)
    goals = {"over one": MIN_GAIN if is_long else NO_SLOWER, "over LiteRT": 1, "busy": NO_SLOWER}
    pairs = zip(goals.items(), gains, strict=True)
    return [f"{path.stem} {what} {least}×" for (what, least), gain in pairs if gain < least]


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=8, help="how long to time each model")
    arguments = parser.parse_args()
    gains = "Gain | Over LiteRT's two | Gain, a core busy | Gain of two separate runs"
    print(f"| Model | One thread, µs | Two, µs | {gains} |\n|---|{'--:|' * 6}")
    paths = sorted(models_in(arguments.corpus).glob("*.tflite"))
    finish([goal for path in paths for goal in row(path, arguments.seconds)])


if __name__ == "__main__":
    main()

"""Prints how much resident memory grows over many runs and many sessions. It needs Linux.

Usage: python benchmarks/memory.py CORPUS
Exits with status 1 if a figure misses its goal.
"""

import gc
import mmap
from collections.abc import Callable
from pathlib import Path

from common.command import corpus_parser, finish, models_in

import roundel
from roundel.analysis.bench import random_inputs

MAX_GROWTH_KILOBYTES = 2000


def resident_kilobytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e3


def growth(act: Callable[[], object], count: int) -> float:
    """Returns the growth over `count` calls, after a warm-up that fills the allocators' pools."""
    sizes = []
    for calls in (count // 10, count):
        for _ in range(calls):
            act()
        sizes.append(resident_kilobytes())
    return sizes[1] - sizes[0]


def main() -> None:
    models = models_in(corpus_parser(__doc__).parse_args().corpus)
    path = models / "kws_int8.tflite"
    session = roundel.Session(path, threads=2)
    inputs = random_inputs(session.inputs)
    grown = {
        "1,000,000 runs": growth(lambda: session.run(*inputs), 1_000_000),
        "1,000 sessions, each run once and dropped": growth(
            lambda: roundel.Session(path, threads=2).run(*inputs), 1000
        ),
    }
    print(f"| {path.stem}, two threads | Growth, kB |\n|---|--:|")
    for what, kilobytes in grown.items():
        print(f"| {what} | {kilobytes:,.0f} |")
    finish([what for what, kilobytes in grown.items() if kilobytes > MAX_GROWTH_KILOBYTES])


if __name__ == "__main__":
    main()

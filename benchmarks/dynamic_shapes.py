"""Prints the cost of new input shapes, of starting and of several processes, beside onnxruntime.

Usage: python benchmarks/dynamic_shapes.py [--parts PART ...] [--models NAME ...]
           [--folder FOLDER] [--peer-python PYTHON] [--cpu-time]
Models that FOLDER lacks are downloaded, or exported by PYTHON, which needs torch, torchvision,
timm, transformers and onnx. It needs Linux. Exits with status 1 if a figure misses its goal.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory
from typing import TypeVar

import numpy as np
from common.command import add_folder_option, finish, print_header, print_row
from shapes.models import DYNAMIC, FIXED, model_path
from shapes.processes import Figures, Trial, WorkerError
from shapes.worker import kilobytes, relative_error

T = TypeVar("T")

ENGINES = ("roundel", "onnxruntime")
UNSEEN_SHAPES, MANY_SHAPES, STARTS, PROCESSES = 8, 200, 3, 4
SHARED = ("resnet50", "distilbert", "resnet18_dynamic", "whisper_decoder")

MAX_ERROR = 1e-3
MAX_EXTRA_SECONDS = 0.02
MIN_RATIO, MIN_MEAN_RATIO = 1.1, 1.6
#: Geometric means, relative to onnxruntime. Dynamic models are held to the cached ones.
MAX_START_RATIOS = {
    ("cold", "seconds"): 8,
    ("cold", "peak"): 1.7,
    ("cached", "seconds"): 0.8,
    ("cached", "peak"): 1.0,
}
#: What each further process may add: this share of the model's file, and an interpreter's memory.
MAX_UNSHARED, INTERPRETER_MEGABYTES = 0.5, 30
#: Allocators keep some freed memory, so "the same" allows this much.
MAX_MEMORY_GROWTH = 1.1


def header(*titles: str) -> None:
    print_header(["Model"], titles)


def megabytes(size_in_kilobytes: float) -> float:
    return size_in_kilobytes * 1024 / 1e6


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.missed: list[str] = []

    def expect(self, is_met: bool, goal: str) -> None:
        if not is_met:
            self.missed.append(goal)

    def each_model(
        self, names: Sequence[str], measure: Callable[[Trial], T]
    ) -> Iterator[tuple[str, T]]:
        """Measures those of the models that were asked for, each with an empty code cache."""
        arguments = self.arguments
        clock = "process_time" if arguments.cpu_time else "perf_counter"
        for name in (name for name in names if name in (arguments.models or names)):
            path = model_path(name, arguments.folder, arguments.peer_python)
            try:
                with TemporaryDirectory() as scratch:
                    result = measure(Trial(path, Path(scratch), clock))
            except WorkerError:
                print_row(name, "failed")
                self.missed.append(f"a result from {name}")
            else:
                yield name, result

    def speed(self) -> None:
        header(
            *("Compiles", "First call's extra, ms", "The worst"),
            *("Roundel, ms", "onnxruntime, ms", "Ratio", "Difference"),
        )
        ratios = []
        for name, got in self.each_model(
            DYNAMIC, lambda trial: trial.measure("unseen_shapes", UNSEEN_SHAPES)
        ):
            ratios.append(got["theirs"] / got["ours"])
            times = (got[key] * 1e3 for key in ("median_extra", "worst_extra", "ours", "theirs"))
            cells = *(f"{ms:,.2f}" for ms in times), f"{ratios[-1]:.2f}×", f"{got['error']:.0e}"
            # Compiles are counted in the cache, so one that stores nothing hides them.
            compiles = got["compiled"] if got["cache"] else "not cached"
            print_row(name, compiles, *cells)
            self.expect(compiles == 0, f"one compile of {name}")
            self.expect(got["worst_extra"] < MAX_EXTRA_SECONDS, f"a new shape's cost for {name}")
            self.expect(ratios[-1] >= MIN_RATIO, f"{MIN_RATIO}× for {name}")
            self.expect(got["error"] <= MAX_ERROR, f"the same outputs from {name}")
        if len(ratios) > 1:
            print_row("Geometric mean", *[""] * 5, f"{geometric_mean(ratios):.2f}×", "")
        if len(ratios) == len(DYNAMIC):
            self.expect(geometric_mean(ratios) >= MIN_MEAN_RATIO, f"a mean of {MIN_MEAN_RATIO}×")

    def _starts(self, trial: Trial) -> dict[str, Figures]:
        def start(engine: str, kind: str) -> Figures:
            return trial.measure("first_result", engine, trial.scratch / f"{kind}.npz")

        def outputs(kind: str) -> list[np.ndarray]:
            with np.load(trial.scratch / f"{kind}.npz") as arrays:
                return list(arrays.values())

        # Neither engine should pay for bringing the file into the page cache.
        trial.model.read_bytes()
        runs = {"cold": [start("roundel", "cold")], "cached": [], "peer": []}
        for _ in range(STARTS):
            runs["peer"].append(start("onnxruntime", "peer"))
            runs["cached"].append(start("roundel", "cached"))
        error = max(relative_error(outputs(kind), outputs("peer")) for kind in ("cold", "cached"))
        self.expect(error <= MAX_ERROR, f"the same first result from {trial.model.stem}")
        return {
            kind: {key: median(run[key] for run in found) for key in found[0]}
            for kind, found in runs.items()
        }

    def start(self) -> None:
        header("Cold, s", "MB", "Cached, s", "MB", "onnxruntime, s", "MB")
        for group, names in (("fixed", FIXED), ("dynamic", DYNAMIC)):
            results = []
            for name, got in self.each_model(names, self._starts):
                results.append(got)
                pairs = (f"{f['seconds']:.3f} | {megabytes(f['peak']):,.0f}" for f in got.values())
                print_row(name, *pairs)
            if not results:
                continue
            means = {
                (kind, key): geometric_mean(got[kind][key] / got["peer"][key] for got in results)
                for kind, key in MAX_START_RATIOS
            }
            cells = (f"**{mean:.2f}**" for mean in means.values())
            print_row(f"**Relative to onnxruntime, {group} shapes**", *cells, "", "")
            for (kind, key), most in MAX_START_RATIOS.items():
                if len(results) == len(names) and (group == "fixed" or kind == "cached"):
                    self.expect(means[kind, key] <= most, f"{kind} {key} of {most}×, {group}")

    def sharing(self) -> None:
        def totals(trial: Trial) -> list[float]:
            """Returns the file's size, and each engine's PSS with one process and with all."""
            trial.measure("first_result", "roundel")
            sizes = [trial.model.stat().st_size / 1e6]
            for engine in ENGINES:
                with ExitStack() as stack:
                    ids = []
                    for count in range(1, PROCESSES + 1):
                        ids.append(stack.enter_context(trial.running("first_result", engine))[0])
                        if count in (1, PROCESSES):
                            total = sum(kilobytes("smaps_rollup", "Pss", pid) for pid in ids)
                            sizes.append(megabytes(total))
            return sizes

        many = f"{PROCESSES} processes"
        header("File, MB", "Roundel, one process", many, "onnxruntime, one process", many)
        for name, sizes in self.each_model(self.arguments.models or SHARED, totals):
            print_row(name, *(f"{size:,.0f}" for size in sizes))
            file, one, together, *_ = sizes
            unshared = (together - one) / (PROCESSES - 1) - INTERPRETER_MEGABYTES
            self.expect(unshared <= MAX_UNSHARED * file, f"one copy of the weights of {name}")

    def growth(self) -> None:
        def largest_and_all(trial: Trial) -> list[Figures]:
            # The first process compiles, so that the compiler's memory counts in neither figure.
            alone = (True, True, False)
            return [trial.measure("many_shapes", MANY_SHAPES, x) for x in alone][1:]

        after = f"After {MANY_SHAPES} shapes"
        header("Memory for the largest, MB", after, "Cache for the largest, MB", after)
        for name, (largest, many) in self.each_model(DYNAMIC, largest_and_all):
            stopped = f" (stopped after {many['done']})" if many["done"] < MANY_SHAPES else ""
            memory = (f"{megabytes(got['resident']):,.0f}" for got in (largest, many))
            print_row(
                name + stopped, *memory, *(f"{got['cache'] / 1e6:,.1f}" for got in (largest, many))
            )
            is_flat = many["resident"] <= MAX_MEMORY_GROWTH * largest["resident"]
            self.expect(is_flat, f"the largest shape's memory for {name}")
            self.expect(0 < many["cache"] <= largest["cache"], f"a constant cache for {name}")


def main() -> None:
    parts = ("speed", "start", "sharing", "growth")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", choices=(*DYNAMIC, *FIXED), metavar="NAME")
    add_folder_option(parser)
    parser.add_argument("--peer-python", help="an interpreter that has PyTorch")
    parser.add_argument(
        "--cpu-time", action="store_true", help="count the process's CPU time, on a busy machine"
    )
    benchmark = Benchmark(parser.parse_args())
    for part in benchmark.arguments.parts:
        getattr(benchmark, part)()
        print()
    finish(benchmark.missed)


if __name__ == "__main__":
    main()

"""Prints the latency of current networks beside onnxruntime, OpenVINO and LiteRT, on one thread.

Usage: PYTHONPATH=benchmarks PEER_PYTHON -m zoo CORPUS [--folder FOLDER] [--avx2] [--models ...]
That interpreter needs what `quantized_networks.py` does. The first run exports and quantizes the
networks, and keeps them in the folder. Exits with status 1 if a figure misses its goal.
"""

import ctypes
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from typing import NamedTuple

from common.command import add_folder_option, corpus_parser, finish, unmet
from quantized.errors import relative_errors

import roundel
from roundel.analysis.bench import cpu_name, time_interleaved
from roundel.analysis.peers import Run
from zoo.networks import NETWORKS, PEERS, Workload

OURS, OURS_IN_FLOAT = "Roundel", "Roundel in float"
#: The least geometric mean and the least single ratio, in float and in int8.
GOALS = {"host": ((1.35, 1.1), (1.75, 1.1)), "avx2": ((1.0, 1.0), (1.0, 1.0))}
#: Each engine runs for this long at a time, so that short models find their weights in the cache.
_SLICE_SECONDS = 0.02
_ERROR_SAMPLES = 8
#: How far floats may be from onnxruntime's, as a share of the largest.
_TOLERANCE = 1e-4


class Race(NamedTuple):
    milliseconds: dict[str, float]

    @property
    def fastest_peer(self) -> str:
        return min(self.milliseconds.keys() & PEERS.keys(), key=self.milliseconds.__getitem__)

    @property
    def ratio(self) -> float:
        return self.milliseconds[self.fastest_peer] / self.milliseconds[OURS]

    def cells(self) -> list[str]:
        times = (self.milliseconds.get(name) for name in (OURS, *PEERS))
        shown = " / ".join("—" if time is None else f"{time:#.3g}".rstrip(".") for time in times)
        return [shown, f"{self.ratio:.2f}×"]


def race(engines: Mapping[str, Run], workload: Workload, seconds: float) -> Race:
    latencies = time_interleaved(engines, workload.inputs, seconds, slice_seconds=_SLICE_SECONDS)
    return Race({name: latency.median / 1e3 for name, latency in latencies.items()})


def hold_to_avx2() -> None:
    """Hides the CPU's newer extensions from the engines, none of which may be imported yet."""
    with TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("only_avx2.c"), Path(folder, "only_avx2.so")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        if ctypes.CDLL(str(library)).hold_to_avx2():
            sys.exit("this machine cannot make CPUID fault, so the peers cannot be held to AVX2")


def row(workload: Workload, target: str, seconds: float) -> tuple[Race, Race, list[str]]:
    """Prints a network's row. Returns its races in float and in int8, and what else it misses."""
    exact = roundel.Session(workload.path, target=target).run
    peers = workload.float_peers()
    in_float = race({OURS: exact, **peers}, workload, seconds)
    found, expected = (run(*workload.inputs)[0] for run in (exact, peers["onnxruntime"]))
    quantized = roundel.Session(workload.quantized_path(), target=target).run
    engines: dict[str, Run] = {OURS: quantized, **workload.int8_peers()}
    in_int8 = race(engines | {OURS_IN_FLOAT: exact}, workload, seconds)
    compared = [quantized, engines[in_int8.fastest_peer]]
    ours, theirs = relative_errors(compared, exact, workload.samples.held_out[:_ERROR_SAMPLES])
    title = NETWORKS[workload.name].title
    cells = [title, *in_float.cells(), *in_int8.cells(), f"{ours:.1%} / {theirs:.1%}"]
    print(f"| {' | '.join(cells)} |", flush=True)
    times = in_int8.milliseconds
    goals = {
        f"{title}'s floats": abs(found - expected).max() <= _TOLERANCE * abs(expected).max(),
        # LiteRT runs Roundel's own file, so the two differ only by chance.
        f"{title}'s error": ours <= theirs or in_int8.fastest_peer == "LiteRT",
        f"{title} as fast in int8": times[OURS] <= times[OURS_IN_FLOAT],
    }
    return in_float, in_int8, unmet(goals)


def summary(races: Sequence[Sequence[Race]], target: str) -> list[str]:
    """Prints the last rows, and returns the goals that they miss."""
    figures = [
        (geometric_mean(ratios), min(ratios))
        for ratios in ([race.ratio for race in column] for column in races)
    ]
    missed = []
    for number, title in enumerate(("Geometric mean", "Lowest")):
        in_float, in_int8 = (figure[number] for figure in figures)
        print(f"| **{title}** | | **{in_float:.2f}×** | | **{in_int8:.2f}×** | |")
        for kind, figure, goal in zip(("float", "int8"), figures, GOALS[target], strict=True):
            if figure[number] < goal[number]:
                missed.append(f"{title.lower()} of {goal[number]}× in {kind}")
    return missed


def main() -> None:
    parser = corpus_parser(__doc__)
    add_folder_option(parser)
    parser.add_argument("--models", nargs="+", choices=NETWORKS, default=NETWORKS, metavar="NAME")
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each race")
    parser.add_argument("--avx2", action="store_true", help="hold every engine to AVX2")
    arguments = parser.parse_args()
    target = "avx2" if arguments.avx2 else "host"
    if arguments.avx2:
        hold_to_avx2()
    print(f"{cpu_name()}. Times are {' / '.join((OURS, *PEERS))}.\n")
    print("| Network | Float, ms | Ratio | int8, ms | Ratio | Error / the fastest peer's |")
    print("|---|--:|--:|--:|--:|--:|")
    workloads = (Workload.of(name, arguments.corpus, arguments.folder) for name in arguments.models)
    *races, missed = zip(*(row(each, target, arguments.seconds) for each in workloads), strict=True)
    finish([*summary(races, target), *(goal for goals in missed for goal in goals)])


if __name__ == "__main__":
    main()

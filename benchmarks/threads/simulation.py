"""Prints the simulated gain of 2, 4 and 8 cores and of unequal ones, beside that of two real cores.

Usage: PYTHONPATH=benchmarks PEER_PYTHON -m threads.simulation CORPUS [--zoo FOLDER]
`virtual_cores` explains the simulation. That interpreter needs what the zoo does.
"""

from itertools import chain
from pathlib import Path
from statistics import geometric_mean, median

from common.command import corpus_parser

from roundel.analysis.bench import time_interleaved
from roundel.runtime.session import Session
from threads.models import Timed, corpus_models, zoo_models
from threads.virtual_cores import VirtualCpu

#: The speed of each core.
CPUS = {"2 cores": [1.0] * 2, "4": [1.0] * 4, "8": [1.0] * 8, "4 + 4 slow": [1.0] * 4 + [0.4] * 4}
CORPUS = "mobilenet_v2_int8", "movenet_lightning_int8", "selfie_segmentation_fp16"
ZOO = "mobilenet_v3_trained", "deit_tiny"
_ROUNDS, _RUNS = 7, 5


def simulated_gain(model: Timed, speeds: list[float]) -> float:
    """Alternates with one thread, since the machine's speed drifts."""
    cpu, gains = VirtualCpu(model.file, speeds, model.inputs), []
    for _ in range(_ROUNDS):
        alone = time_interleaved({"": model.one.run}, model.inputs, 0, slice_seconds=0.005)[""]
        gains.append(1e3 * alone.median / cpu.nanoseconds(_RUNS))
    return median(gains)


def gains_of(model: Timed) -> list[float]:
    alone, shared, pair = model.beside_two_runs({"two": Session(model.file, threads=2).run}, 2)
    simulated = (simulated_gain(model, speeds) for speeds in CPUS.values())
    return [2 * alone / pair, alone / shared, *simulated]


def print_row(title: str, gains: list[float]) -> None:
    print(f"| {title} | {' | '.join(f'{gain:.2f}×' for gain in gains)} |", flush=True)


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--zoo", type=Path, metavar="FOLDER", help="holds the zoo's networks")
    arguments = parser.parse_args()
    zoo = zoo_models(arguments.corpus, arguments.zoo, ZOO) if arguments.zoo else ()
    titles = "Measured: two separate runs | Two threads | Simulated: " + " | ".join(CPUS)
    print(f"| Model | {titles} |\n|---|{'--:|' * (2 + len(CPUS))}")
    rows = []
    for model in chain(corpus_models(arguments.corpus, CORPUS), zoo):
        rows.append(gains_of(model))
        print_row(model.title, rows[-1])
    print_row("**Geometric mean**", [geometric_mean(gains) for gains in zip(*rows, strict=True)])
    print_row("The cores' total speed", [2, 2, *map(sum, CPUS.values())])


if __name__ == "__main__":
    main()

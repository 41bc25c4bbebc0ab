"""Prints the error and speed of what `quantize` makes by default, beside its rivals' int8.

Usage: PEER_PYTHON benchmarks/quantized_networks.py CORPUS [--folder FOLDER] [--models NAME ...]
That interpreter needs Roundel, PyTorch, timm, transformers, onnxruntime, OpenVINO, NNCF and gensim,
and the machine eSpeak NG and the DejaVu fonts. Exits with status 1 if a figure misses its goal.
"""

import sys
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import eq
from pathlib import Path
from time import process_time
from typing import NamedTuple

import numpy as np
from common.command import add_folder_option, corpus_parser, finish, unmet
from quantized.errors import relative_errors
from quantized.rivals import RIVALS, Quantized, quantized_by
from quantized.samples import Inputs, samples_for
from shapes.models import model_path

import roundel
from roundel.analysis.bench import cpu_name, time_interleaved
from roundel.analysis.peers import Run
from roundel.api.quantize import quantization_result
from roundel.ir import Array

#: An error below this is good enough, whatever the rivals'.
SMALL_ERROR = 0.03


class Network(NamedTuple):
    title: str
    is_transformer: bool = True
    #: What a user reads from the output, and the share of samples on which it must stay the same.
    answer: Callable[[Array], object] | None = None
    min_agreement: float = 0


def _characters(scores: Array) -> list[int]:
    """Decodes CTC's scores greedily: repeats merge, and blanks go."""
    return [code for code, _ in groupby(scores[0].argmax(axis=-1).tolist()) if code]


NETWORKS = {
    "distilbert": Network("DistilBERT"),
    "dinov2_small": Network("DINOv2-small"),
    "minilm": Network("MiniLM"),
    "whisper_encoder": Network("Whisper-tiny's encoder"),
    "resnet50_trained": Network("ResNet-50", is_transformer=False),
    "sst2": Network("DistilBERT for SST-2", True, np.argmax, 0.99),
    "ppocr_rec": Network("PP-OCRv4's recognizer", False, _characters, 0.98),
}


def _agreement(
    answer: Callable[[Array], object], runs: Sequence[Run], exact: Run, held_out: Sequence[Inputs]
) -> list[float]:
    """Returns each run's share of unchanged answers."""
    expected, *found = ([answer(run(*x)[0]) for x in held_out] for run in (exact, *runs))
    return [sum(map(eq, answers, expected)) / len(expected) for answers in found]


def row(name: str, corpus: Path, folder: Path, seconds: float) -> list[str]:
    """Prints a network's row, and returns the goals that it misses."""
    network, original = NETWORKS[name], model_path(name, folder, sys.executable)
    calibration, held_out = samples_for(name, corpus, folder)
    start = process_time()
    model = roundel.quantize(original, calibration)
    spent = process_time() - start
    models = [Quantized(roundel.Session(model, float_io=True).run, spent)] + [
        quantized_by(rival, original, calibration, is_transformer=network.is_transformer)
        for rival in RIVALS
    ]
    runs, exact = [model.run for model in models], roundel.Session(original).run
    errors = relative_errors(runs, exact, held_out)
    same = _agreement(network.answer, runs, exact, held_out) if network.answer else []
    engines = dict(zip(("Roundel", *RIVALS, "float"), (*runs, exact), strict=True))
    timed = time_interleaved(engines, held_out[0], seconds)
    *times, float_time = (latency.median / 1000 for latency in timed.values())
    cells = [
        network.title,
        quantization_result(model).to_json()["to"],
        " / ".join(f"{error:.1%}" for error in errors),
        " / ".join(f"{share:.1%}" for share in same),
        " / ".join(f"{time:.1f}" for time in times),
        f"{float_time:.1f}",
        " / ".join(f"{model.seconds:.0f}" for model in models),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    if network.answer:
        return [f"{name}'s answers"] if same[0] < network.min_agreement else []
    goals = {
        f"{name}'s error": errors[0] <= max(errors[1:].min() / 2, SMALL_ERROR),
        f"{name}'s speed": times[0] <= min(times[1:]),
    }
    return unmet(goals)


def main() -> None:
    parser = corpus_parser(__doc__)
    add_folder_option(parser)
    parser.add_argument("--models", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each network")
    arguments = parser.parse_args()
    print(f"{cpu_name()}, one thread. Cells are Roundel / {' / '.join(RIVALS)}.\n")
    print("| Network | Chosen | Error | Same answer | Run, ms | Float, ms | Quantizing, s |")
    print("|---|---|--:|--:|--:|--:|--:|")
    options = arguments.corpus, arguments.folder, arguments.seconds
    finish([goal for name in arguments.models for goal in row(name, *options)])


if __name__ == "__main__":
    main()

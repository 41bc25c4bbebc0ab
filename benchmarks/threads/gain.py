"""Prints what a second thread gains, beside LiteRT with two, and while a core is kept busy.

Usage: PYTHONPATH=benchmarks python -m threads.gain CORPUS [--zoo FOLDER] [--models NAME ...]
With `--zoo` it runs the zoo's networks, in the interpreter that they need, and without LiteRT.
Exits with status 1 if a figure misses its goal.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common.command import corpus_parser, finish

from roundel.analysis.peers import Run, open_peer
from roundel.runtime.session import Session
from threads.models import Timed, corpus_models, zoo_models

CORPUS = (
    "ad01_int8",
    "kws_int8",
    "resnet8_int8",
    "vww_int8",
    "deeplabv3_uint8",
    "face_detection_sparse",
    "hand_landmark_fp16",
    "mobilenet_v2_int8",
    "movenet_lightning_int8",
    "selfie_segmentation_fp16",
    "ssd_mobilenet_v1_uint8",
)
ZOO = (
    "mobilenet_v2_trained",
    "mobilenet_v3_trained",
    "mobilenet_v4_trained",
    "efficientnet_b0_trained",
    "shufflenet_v2_x1_0",
    "regnet_y_400mf",
    "deit_tiny",
)
LONG_MICROSECONDS = 1000
#: A long model must gain this much, if two separate runs do.
MIN_GAIN = 1.5
#: Two runs of the same code differ by about so much.
NO_SLOWER = 0.97
#: In a shorter run, handing one to a Python thread takes too large a part.
_LEAST_FOR_TWO_RUNS = 500


@contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def row(model: Timed, seconds: float, *, with_litert: bool) -> list[str]:
    """Prints the model's row, and returns the missed goals."""
    engines: dict[str, Run] = {"two": Session(model.file, threads=2).run}
    if with_litert:
        engines["litert"] = open_peer("litert", model.file, model.inputs, 2)
    alone, shared, *litert, pair = model.beside_two_runs(engines, seconds)
    with busy_core():
        busy = model.microseconds({"one": model.one.run, "two": engines["two"]}, seconds / 2)
    ceiling = 2 * alone / pair
    must_gain = alone > LONG_MICROSECONDS and ceiling >= MIN_GAIN
    figures = [
        ("over one", alone / shared, MIN_GAIN if must_gain else NO_SLOWER),
        *(("over LiteRT", time / shared, 1) for time in litert),
        ("busy", busy[0] / busy[1], NO_SLOWER),
    ]
    cells = [f"{gain:.2f}×" for _, gain, _ in figures]
    cells.append(f"{ceiling:.2f}×" if alone > _LEAST_FOR_TWO_RUNS else "")
    print(f"| {model.title} | {alone:,.0f} | {shared:,.0f} | {' | '.join(cells)} |", flush=True)
    return [f"{model.title} {what} {least}×" for what, gain, least in figures if gain < least]


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--zoo", type=Path, metavar="FOLDER", help="holds the zoo's networks")
    parser.add_argument("--models", nargs="+", metavar="NAME")
    parser.add_argument("--seconds", type=float, default=2.5, help="how long to time each model")
    arguments = parser.parse_args()
    if with_litert := arguments.zoo is None:
        models = corpus_models(arguments.corpus, arguments.models or CORPUS)
    else:
        models = zoo_models(arguments.corpus, arguments.zoo, arguments.models or ZOO)
    peers = ["Over LiteRT's two"] if with_litert else []
    titles = ["One thread, µs", "Two, µs", "Gain", *peers, "Gain, a core busy"]
    titles.append("Gain of two separate runs")
    print(f"| Model | {' | '.join(titles)} |\n|---|{'--:|' * len(titles)}")
    finish([g for model in models for g in row(model, arguments.seconds, with_litert=with_litert)])


if __name__ == "__main__":
    main()

"""Prints each model's latency on every target that this CPU runs, and compares their outputs.

Usage: python benchmarks/targets.py CORPUS [--seconds S]
Exits with status 1 if integer outputs differ, or if AVX2 misses its share of AVX-512's speed.
"""

import numpy as np
from common.command import corpus_parser, finish, models_in
from latency import HEADLINE

from roundel.analysis.bench import cpu_name, random_inputs, time_interleaved
from roundel.formats.source import ModelFile
from roundel.ir import Array
from roundel.runtime.host import available_targets
from roundel.runtime.session import Session

MORE_INT8 = ("resnet_large_int8", "streaming_wakeword_int8")
FLOAT = (
    "ad01_float",
    "resnet8_float",
    "resnet_large_float",
    "vww_float",
    "mobilenet_v1_025_224_float",
)
UINT8 = ("mobilenet_v1_025_128_uint8",)
#: The share of the best AVX-512 target's speed that AVX2 must reach.
MIN_SHARES = dict.fromkeys((*HEADLINE, *MORE_INT8, *UINT8), 0.2) | dict.fromkeys(FLOAT, 0.4)
SAMPLES = 4


def integer_outputs(session: Session, inputs: list[Array]) -> list[bytes]:
    """Returns the integer outputs for several rotations of the inputs."""
    runs = (session.run(*(np.roll(x, 7 * n) for x in inputs)) for n in range(SAMPLES))
    return [output.tobytes() for run in runs for output in run if output.dtype.kind != "f"]


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each model")
    arguments = parser.parse_args()
    models = models_in(arguments.corpus)
    names = [target.isa.name for target in available_targets()]
    print(f"{cpu_name()}, one thread. Microseconds, and the share of {names[0]}'s speed.\n")
    print(f"| Model | {' | '.join(names)} | Integer outputs |\n|---|{'--:|' * len(names)}---|")
    missed = []
    for model, least in MIN_SHARES.items():
        file = ModelFile(models / f"{model}.tflite")
        sessions = {name: Session(file, target=name) for name in names}
        inputs = random_inputs(sessions[names[0]].inputs)
        first, *others = (integer_outputs(session, inputs) for session in sessions.values())
        is_identical = all(other == first for other in others)
        runs = {name: session.run for name, session in sessions.items()}
        times = time_interleaved(runs, inputs, arguments.seconds)
        shares = {name: times[names[0]].median / times[name].median for name in names}
        cells = (f"{times[name].median:,.1f} ({shares[name]:.0%})" for name in names)
        verdict = "" if not first else "identical" if is_identical else "differ"
        print(f"| {model} | {' | '.join(cells)} | {verdict} |", flush=True)
        if not is_identical:
            missed.append(f"the same outputs from {model}")
        if names[0].startswith("avx512") and shares["avx2"] < least:
            missed.append(f"{least:.0%} for {model}")
    finish(missed)


if __name__ == "__main__":
    main()

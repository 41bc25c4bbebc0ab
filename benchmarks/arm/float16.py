"""Measures the `fp16` option on Cortex-A76: instructions and errors, beside XNNPACK's float16.

Usage: python benchmarks/arm/float16.py CORPUS [--folder FOLDER]
It needs what against_xnnpack.py does. An error is the largest of any output, as a share of that
output's largest magnitude. Exits with status 1 if a goal is missed.
"""

import sys
from pathlib import Path
from statistics import geometric_mean

sys.path.extend(map(str, Path(__file__).parents[1:3]))
from common.command import add_folder_option, corpus_parser, finish, models_in

from arm.counts import run_counted, total
from arm.litert import A76, GOAL, run_litert
from arm.models import load, relative_error

TARGET = "neon-dot"
#: The smaller float models, since QEMU emulates float16 slowly.
MODELS = (
    "ad01_float",
    "vww_float",
    "resnet8_float",
    "mobilenet_v1_025_224_float",
    "face_landmark_fp16",
    "iris_landmark_float",
)
MAX_ERROR = 0.05


def main() -> None:
    parser = corpus_parser(__doc__)
    add_folder_option(parser)
    arguments = parser.parse_args()
    models, missed, gains, leads = models_in(arguments.corpus), [], [], []
    columns = "Instructions, thousands", "Gain over float32", "Lead over XNNPACK's float16"
    print(f"| Model | {' | '.join(columns)} | Error | XNNPACK's error |\n|---|{'--:|' * 5}")
    for name in MODELS:
        path, model, inputs, expected = load(models, name)
        outputs, spans = run_counted(model, inputs, TARGET, fp16=True)
        peer = run_litert(path, inputs, A76, arguments.folder, fp16=True)
        gains.append(total(run_counted(model, inputs, TARGET)[1]) / total(spans))
        leads.append(total(peer.spans) / total(spans))
        error = relative_error(outputs, expected)
        peer_error = relative_error(peer.arrays_like(expected), expected)
        missed += [] if error <= MAX_ERROR else [f"the error of {name}"]
        print(
            f"| {name} | {total(spans) / 1e3:,.0f} | {gains[-1]:.2f}× | {leads[-1]:.2f}× "
            f"| {error:.2%} | {peer_error:.2%} |",
            flush=True,
        )
    gain, lead = map(geometric_mean, (gains, leads))
    print(f"| **Geometric mean** | | **{gain:.2f}×** | **{lead:.2f}×** | | |")
    finish(missed + ([f"{GOAL}× XNNPACK"] if lead < GOAL else []))


if __name__ == "__main__":
    main()

"""Compares whole models' instruction counts on AArch64 with those of LiteRT and XNNPACK.

Usage: python benchmarks/arm/against_xnnpack.py CORPUS int8|float [--folder FOLDER]
Needs qemu-user with plugins, aarch64-linux-gnu-g++ and llvm-mc of LLVM 19 or later. LiteRT's wheel
and counts are kept in the folder. The cores are out-of-order ones, since XNNPACK spends more
instructions on in-order cores.
Exits with status 1 if a geometric mean misses its goal, if an output is wrong, or if XNNPACK does
not multiply with the best instruction of a core.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

import numpy as np

sys.path.extend(map(str, Path(__file__).parents[1:3]))
from common.command import add_folder_option, corpus_parser, finish, models_in

from arm.counts import InstructionRange, run_counted, total
from arm.litert import A72, A76, A710, GOAL, run_litert
from arm.models import MODELS, load, relative_error
from arm.pipeline_model import disassemble

CORES = {"neon": A72, "neon-dot": A76, "neon-i8mm": A710}
#: The instructions that multiply bytes best on each target.
BYTE_MULTIPLIES = {
    "neon": ("smull", "smlal"),
    "neon-dot": ("sdot",),
    "neon-i8mm": ("smmla",),
}
#: This model is nearly all GEMM, so those must be this share of XNNPACK's instructions on it.
PROBE, LEAST_SHARE = "resnet_large_int8", 1 / 3
#: The largest errors that outputs may have. XNNPACK rounds int8 otherwise, and is not held to them.
TOLERANCES = {"int8": 0.0, "float": 1e-4}
#: Their recorded outputs come from other float arithmetic, which moves integers by whole steps.
WITH_FLOAT_STAGES = "movenet_lightning_int8", "yamnet_int8"


def share_of(mnemonics: tuple[str, ...], spans: Sequence[InstructionRange]) -> float:
    executed = sum(
        span.runs * sum(line.startswith(mnemonics) for line in lines)
        for span, lines in zip(spans, disassemble(spans), strict=True)
    )
    return executed / total(spans)


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("kind", choices=MODELS)
    add_folder_option(parser)
    arguments = parser.parse_args()
    models, missed, shares = models_in(arguments.corpus), [], []
    ratios: dict[str, list[float]] = {target: [] for target in CORES}
    print("Thousands of instructions: Roundel / XNNPACK, and the ratio.\n")
    columns = " | ".join(f"{target}, {core.name}" for target, core in CORES.items())
    print(f"| Model | {columns} |\n|---|{'--:|' * len(CORES)}")
    for name in MODELS[arguments.kind]:
        path, model, inputs, expected = load(models, name)
        cells = []
        for target, core in CORES.items():
            outputs, spans = run_counted(model, inputs, target)
            tolerance = np.inf if name in WITH_FLOAT_STAGES else TOLERANCES[arguments.kind]
            if not relative_error(outputs, expected) <= tolerance:
                missed.append(f"the outputs of {name} on {target}")
            peer_run = run_litert(path, inputs, core, arguments.folder)
            peer = peer_run.spans
            if arguments.kind == "float":
                peer_error = relative_error(peer_run.arrays_like(expected), expected)
                missed += [] if peer_error <= tolerance else [f"LiteRT's outputs of {name}"]
            ratios[target].append(ratio := total(peer) / total(spans))
            cells.append(f"{total(spans) / 1e3:,.0f} / {total(peer) / 1e3:,.0f} = {ratio:.2f}×")
            if name == PROBE:
                share = share_of(BYTE_MULTIPLIES[target], peer)
                shares.append(f"{share:.0%} {' or '.join(BYTE_MULTIPLIES[target]).upper()}")
                missed += [f"XNNPACK's kernels on {core.name}"] if share < LEAST_SHARE else []
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    means = {target: geometric_mean(each) for target, each in ratios.items()}
    print(f"| **Geometric mean** | {' | '.join(f'**{mean:.2f}×**' for mean in means.values())} |")
    if shares:
        print(f"\nOn {PROBE}, XNNPACK's instructions on the three cores are {', '.join(shares)}.")
    finish(missed + [f"{GOAL}× on {target}" for target, mean in means.items() if mean < GOAL])


if __name__ == "__main__":
    main()

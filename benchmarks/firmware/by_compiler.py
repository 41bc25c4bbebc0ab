"""Prints the instructions for each multiply-accumulate on each core, by Clang and by GCC.

Usage: python benchmarks/firmware/by_compiler.py CORPUS kinds|small-cores
`kinds` builds small models of each kind and type. `small-cores` takes MLPerf Tiny's, in int8 on
cores without SIMD and in float on Cortex-M, and exits with status 1 if a figure misses its goal.
Both need QEMU, zig, arm-none-eabi-gcc and riscv64-unknown-elf-gcc.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.append(str(Path(__file__).parents[1]))
from common.command import corpus_parser, finish, models_in, print_header, print_row

import roundel
from firmware.models import device_models
from firmware.verification import verified

#: For each target, its MLPerf models and the most instructions for each multiply-accumulate.
GOALS = {
    "cortex-m4": (("ad01_float", "resnet8_float"), 2.2),
    "cortex-m55": (("ad01_float", "resnet8_float"), 0.8),
    "cortex-m0": (("ad01_int8", "kws_int8"), 5.5),
    "rv32imc": (("ad01_int8", "kws_int8", "resnet8_int8", "vww_int8"), 3.2),
}
MAX_GCC_RATIO = 1.25


def measure(label: str, model: Path | roundel.Model, target: str, macs: int = 0) -> list[float]:
    """Prints a row, and returns each compiler's instructions for each multiply-accumulate."""
    reports = [verified(model, target, compiler=compiler) for compiler in ("zig", "gcc")]
    macs = macs or sum(step["macs"] for step in reports[0]["steps"])
    per_mac = [report["instructions"] / macs for report in reports]

    def figures(key: str) -> str:
        return " / ".join(f"{report[key]:,}" for report in reports if report[key] is not None)

    counts = figures("instructions"), " / ".join(f"{count:.2f}" for count in per_mac)
    sizes = f"{reports[0]['arena_bytes']:,}", figures("flash_bytes")
    print_row(label, target, *counts, figures("estimated_cycles"), *sizes)
    return per_mac


def print_kinds() -> None:
    with TemporaryDirectory() as folder:
        for label, model, macs in device_models(Path(folder)):
            for target in GOALS:
                measure(label, model, target, macs)


def print_small_cores(models: Path) -> None:
    missed = []
    for target, (names, most) in GOALS.items():
        for name in names:
            clang, gcc = measure(name, models / f"{name}.tflite", target)
            if clang > most or gcc / clang > MAX_GCC_RATIO:
                missed.append(f"{target} {name}")
    finish(missed)


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("table", choices=["kinds", "small-cores"])
    arguments = parser.parse_args()
    print("A pair of figures is by Clang, then by GCC.\n")
    titles = ["Instructions", "For each MAC", "Estimated cycles", "RAM", "Flash"]
    print_header(["Model", "Target"], titles)
    if arguments.table == "kinds":
        print_kinds()
    else:
        print_small_cores(models_in(arguments.corpus))


if __name__ == "__main__":
    main()

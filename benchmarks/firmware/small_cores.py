"""Prints instructions for int8 on cores without SIMD and for float on Cortex-M, by both compilers.

Usage: python benchmarks/firmware/small_cores.py CORPUS
Needs QEMU, zig, arm-none-eabi-gcc and riscv64-unknown-elf-gcc.
Exits with status 1 if a figure misses its goal or an output differs from the reference's.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.append(str(Path(__file__).parents[1]))
from common.command import corpus_parser, finish, models_in

import roundel

#: For each target, its models and the most instructions for each multiply-accumulate.
GOALS = {
    "cortex-m0": (("ad01_int8", "kws_int8"), 5.5),
    "rv32imc": (("ad01_int8", "kws_int8", "resnet8_int8"), 3.2),
    "cortex-m4": (("ad01_float", "resnet8_float"), 2.2),
    "cortex-m55": (("ad01_float", "resnet8_float"), 0.8),
}
MAX_GCC_RATIO = 1.25


def main() -> None:
    models = models_in(corpus_parser(__doc__).parse_args().corpus)
    missed = []
    print("| Target | Model | Instructions, by Clang | Per MAC | GCC ÷ Clang | RAM | Flash |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for target, (names, most) in GOALS.items():
        for name in names:
            with TemporaryDirectory() as folder:
                clang, gcc = (
                    roundel.export(
                        models / f"{name}.tflite", folder, target, verify=True, compiler=compiler
                    )
                    for compiler in ("zig", "gcc")
                )
            per_mac = clang["instructions"] / sum(step["macs"] for step in clang["steps"])
            ratio = gcc["instructions"] / clang["instructions"]
            speed = f"{clang['instructions']:,} | {per_mac:.2f} | {ratio:.2f}"
            sizes = f"{clang['arena_bytes']:,} | {clang['flash_bytes']:,}"
            print(f"| {target} | {name} | {speed} | {sizes} |", flush=True)
            if per_mac > most or ratio > MAX_GCC_RATIO or not (clang["exact"] and gcc["exact"]):
                missed.append(f"{target} {name}")
    finish(missed)


if __name__ == "__main__":
    main()

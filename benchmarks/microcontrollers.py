"""Prints the microcontroller tables of docs/performance.md, from runs under QEMU.

Usage: python benchmarks/microcontrollers.py CORPUS [--compiler arm-none-eabi-gcc]
Exits with status 1 if a figure misses its goal.
"""

from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from common.command import corpus_parser, finish, models_in

import roundel

MODELS = ("ad01", "kws", "resnet8", "vww")
#: TensorFlow Lite Micro 90b983c2 with CMSIS-NN 4ab83cc3, tuned, and counted in the same way.
PEER_INSTRUCTIONS = {
    "cortex-m4": dict(zip(MODELS, (573_249, 7_226_403, 28_505_682, 22_609_127), strict=True)),
    "cortex-m55": dict(zip(MODELS, (63_346, 1_730_366, 4_606_786, 6_243_071), strict=True)),
}
MIN_RATIO = 1.2
MIN_MEAN_RATIO = 2.0
MAX_RAM = dict(zip(MODELS, (2_300, 14_000, 40_000, 45_000), strict=True))
TIGHT_RAM = {"kws": 10_000, "vww": 34_000}
MAX_STACK = 1023
MAX_FLASH_BEYOND_FILE = 8192


class Table(NamedTuple):
    models: Path
    target: str
    compiler: str | None
    missed: list[str]

    def row(self, name: str, note: str = "", **options: Any) -> float:
        """Prints a row, and returns how many times fewer instructions than the peer it takes."""
        file = self.models / f"{name}_int8.tflite"
        with TemporaryDirectory() as folder:
            report = roundel.export(
                file, folder, self.target, verify=True, compiler=self.compiler, **options
            )
        ratio: float = PEER_INSTRUCTIONS[self.target][name] / report["instructions"]
        limits = {
            "arena_bytes": options.get("ram", MAX_RAM[name]),
            "stack_bytes": MAX_STACK,
            "flash_bytes": file.stat().st_size + MAX_FLASH_BEYOND_FILE,
        }
        sizes = " | ".join(f"{report[measure]:,}" for measure in limits)
        print(f"| {name}{note} | {report['instructions']:,} | {ratio:.2f}× | {sizes} |", flush=True)
        faults = [measure for measure, most in limits.items() if report[measure] > most]
        if ratio < MIN_RATIO:
            faults.append("instructions")
        self.missed.extend(f"{self.target} {name}{note} {fault}" for fault in faults)
        return ratio

    def print(self) -> None:
        print(f"| {self.target} | Instructions | Fewer by | RAM | Stack | Flash |")
        print("|---|--:|--:|--:|--:|--:|")
        ratios = {name: self.row(name) for name in MODELS}
        self._mean("", ratios)
        # Weights that can be replaced must all be there, whatever their values.
        ratios["vww"] = self.row("vww", ", no channel left out (`--blob`)", blob=True)
        self._mean(" with that", ratios)
        for name, ram in TIGHT_RAM.items():
            self.row(name, f", `--ram {ram}`", ram=ram)
        print()

    def _mean(self, note: str, ratios: dict[str, float]) -> None:
        mean = geometric_mean(ratios.values())
        print(f"| **Geometric mean{note}** | | **{mean:.2f}×** | | | |")
        if mean < MIN_MEAN_RATIO:
            self.missed.append(f"{self.target} geometric mean{note}")


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--compiler", help="by default the one in the ziglang wheel")
    arguments = parser.parse_args()
    missed: list[str] = []
    for target in PEER_INSTRUCTIONS:
        Table(models_in(arguments.corpus), target, arguments.compiler, missed).print()
    finish(missed)


if __name__ == "__main__":
    main()

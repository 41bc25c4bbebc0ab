"""Prints MLPerf Tiny's int8 models on Cortex-M4 and M55 beside CMSIS-NN, from runs under QEMU.

Usage: python benchmarks/microcontrollers.py CORPUS [--compiler arm-none-eabi-gcc]
Exits with status 1 if a figure misses its goal.
"""

from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from common.command import corpus_parser, finish, models_in, print_header, print_row
from firmware.verification import verified

M4, M55 = "cortex-m4", "cortex-m55"
MODELS = ("ad01", "kws", "resnet8", "vww")
#: TensorFlow Lite Micro 90b983c2 with CMSIS-NN 4ab83cc3, tuned, and counted in the same way.
PEER_INSTRUCTIONS = {
    M4: dict(zip(MODELS, (573_249, 7_226_403, 28_505_682, 22_609_127), strict=True)),
    M55: dict(zip(MODELS, (63_346, 1_730_366, 4_606_786, 6_243_071), strict=True)),
}
#: Its Cortex-M4 cycles by the same timings. Only these two models were traced.
PEER_CYCLES = {"ad01": 719_000, "kws": 9_400_000}
MAX_CYCLES = {"ad01": 330_000, "kws": 3_300_000}
MIN_RATIO = 1.2
MIN_MEAN_RATIO = 2.0
#: With default options, no model may come to need more RAM or flash than this.
MAX_RAM = {
    M4: dict(zip(MODELS, (2_048, 9_344, 23_584, 29_416), strict=True)),
    M55: dict(zip(MODELS, (1_024, 9_728, 22_640, 28_224), strict=True)),
}
MAX_FLASH = {
    M4: dict(zip(MODELS, (275_938, 42_118, 101_954, 90_186), strict=True)),
    M55: dict(zip(MODELS, (274_684, 37_792, 95_418, 81_958), strict=True)),
}
TIGHT_RAM = {"kws": 10_000, "vww": 34_000}
MAX_STACK = 1023
MAX_FLASH_BEYOND_FILE = 8192


class Table(NamedTuple):
    """MLPerf Tiny's models on one target."""

    models: Path
    target: str
    compiler: str | None
    missed: list[str]

    def row(self, name: str, note: str = "", **options: Any) -> float:
        """Prints a row, and returns how many times fewer instructions than the peer it takes."""
        file = self.models / f"{name}_int8.tflite"
        report = verified(file, self.target, compiler=self.compiler, **options)
        ratio: float = PEER_INSTRUCTIONS[self.target][name] / report["instructions"]
        limits = {
            "arena_bytes": options.get("ram", MAX_RAM[self.target][name]),
            "stack_bytes": MAX_STACK,
            "flash_bytes": MAX_FLASH[self.target][name],
        }
        if options or self.compiler:
            limits["flash_bytes"] = file.stat().st_size + MAX_FLASH_BEYOND_FILE
        cells = [f"{report['instructions']:,}", f"{ratio:.2f}×"]
        cells += [f"{report[measure]:,}" for measure in limits]
        if self.target == M4:
            cycles = report["estimated_cycles"]
            lead = f"**{PEER_CYCLES[name] / cycles:.2f}×**" if name in PEER_CYCLES else ""
            cells = [f"{cycles:,}", lead, *cells]
            if name in MAX_CYCLES and not options:
                limits["estimated_cycles"] = MAX_CYCLES[name]
        print_row(name + note, *cells)
        faults = [measure for measure, most in limits.items() if report[measure] > most]
        if ratio < MIN_RATIO:
            faults.append("instructions")
        self.missed.extend(f"{self.target} {name}{note} {fault}" for fault in faults)
        return ratio

    @property
    def _cycle_titles(self) -> list[str]:
        return ["Estimated cycles", "Fewer by"] if self.target == M4 else []

    def print(self) -> None:
        titles = [*self._cycle_titles, "Instructions", "Fewer by", "RAM", "Stack", "Flash"]
        print_header([self.target], titles)
        ratios = {name: self.row(name) for name in MODELS}
        self._mean("", ratios)
        # Weights that can be replaced must all be there, whatever their values.
        ratios["vww"] = self.row("vww", ", no channel left out (`--blob`)", blob=True)
        self._mean(" with that", ratios)
        for name, ram in TIGHT_RAM.items():
            self.row(name, f", `--ram {ram}`", ram=ram)
        print()
        if self.target == M4:
            known = " and ".join(f"{name} ({cycles:,})" for name, cycles in PEER_CYCLES.items())
            print(f"The peer's cycles are known only for {known}.\n")

    def _mean(self, note: str, ratios: dict[str, float]) -> None:
        mean = geometric_mean(ratios.values())
        blanks = [""] * (len(self._cycle_titles) + 1)
        print_row(f"Geometric mean{note}", *blanks, f"{mean:.2f}×", "", "", "")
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

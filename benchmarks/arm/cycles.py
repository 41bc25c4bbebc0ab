"""Estimates the inner loops' cycles on Cortex-A53, A55 and A76, and the share of each core's peak.

Usage: python benchmarks/arm/cycles.py
Needs qemu-user with plugins, aarch64-linux-gnu-gcc, and llvm-mca and llvm-mc of LLVM 19 or later.
Neoverse N1 stands for Cortex-A76, whose design it shares: LLVM gives the A76 the A57's model.
Exits with status 1 if a share misses its goal.
"""

import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

sys.path.extend(map(str, Path(__file__).parents[1:3]))
from common.command import finish

from arm.counts import InstructionRange, inner_loops, run_counted
from arm.layers import LAYERS
from arm.pipeline_model import total_cycles


class Core(NamedTuple):
    name: str
    llvm_model: str
    target: str
    #: The multiply-accumulates in a cycle, for each type that the core has. Without SDOT, 16 bytes
    #: take SMULL, SMLAL and SADALP.
    peaks: dict[str, float]


CORES = (
    Core("Cortex-A53", "cortex-a53", "neon", {"int8": 16 / 3, "float32": 4}),
    Core("Cortex-A55", "cortex-a55", "neon-dot", {"int8": 16, "float32": 4, "float16": 8}),
    Core("Cortex-A76", "neoverse-n1", "neon-dot", {"int8": 32, "float32": 8, "float16": 16}),
)
#: Each row's layer, the type that it multiplies, and the least share of the peak on each core.
ROWS = (
    ("int8 convolution", "int8", (0.75, 0.7, 0.95)),
    ("uint8 convolution", "int8", (0.63, 0.46, 0.8)),
    ("int8, one pixel", "int8", (0.65, 0.27, 0.57)),
    ("int8 depthwise 3×3", "int8", (0.2, 0.1, 0.15)),
    ("float convolution", "float32", (0.58, 0.7, 0.95)),
    ("float depthwise 3×3", "float32", (0.23, 0.5, 0.58)),
    ("float convolution", "float16", (0, 0.7, 0.9)),
    ("float depthwise 3×3", "float16", (0, 0.45, 0.45)),
)


@cache
def loops_of(layer: str, target: str, *, fp16: bool) -> list[InstructionRange]:
    model, inputs = LAYERS[layer].make()
    return inner_loops(run_counted(model, inputs, target, fp16=fp16)[1])


def main() -> None:
    print("Multiply-accumulates in a cycle, and their share of the core's peak.\n")
    print(f"| Inner loop | {' | '.join(core.name for core in CORES)} |\n|---|--:|--:|--:|")
    missed = []
    for layer, element, goals in ROWS:
        fp16, cells = element == "float16", []
        name = layer.replace("float", "float16") if fp16 else layer
        for core, goal in zip(CORES, goals, strict=True):
            if element not in core.peaks:
                cells.append("")
                continue
            loops = loops_of(layer, core.target, fp16=fp16)
            rate = LAYERS[layer].macs / total_cycles(loops, core.llvm_model)
            share = rate / core.peaks[element]
            cells.append(f"{rate:.1f} ({share:.0%})")
            missed += [f"{name} on {core.name} {goal:.0%}"] if share < goal else []
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    finish(missed)


if __name__ == "__main__":
    main()

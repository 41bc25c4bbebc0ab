"""Prints instructions per multiply-accumulate on the Arm targets, as a proxy for time.

Usage: python benchmarks/arm/instructions.py CORPUS
Needs qemu-user with plugins, aarch64-linux-gnu-gcc and arm-linux-gnueabihf-gcc. The code is the
engine's own, and the counts repeat exactly.
Exits with status 1 if a figure misses its goal or an output differs from the reference's.
A goal leaves about a tenth above what the code needs, which is less than a spilled tile costs.
That of 32-bit Arm is a multiple of the count on AArch64's plain NEON.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.extend(map(str, Path(__file__).parents[1:3]))
from common.command import corpus_parser, finish, models_in

from arm.counts import ARM, Goals, InstructionRange, inner_loops, run_counted, total
from arm.layers import LAYERS
from roundel.analysis.bench import random_inputs
from roundel.compiler.pipeline import compile_declared
from roundel.formats.source import ModelFile
from roundel.ir import Array, Model
from roundel.ir.dims import size_hint
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from roundel.runtime.session import Session
from tests.support.engines import assert_agree
from tests.support.standalone import ARMV7

MODELS: dict[str, Goals] = {
    "ad01_int8": (0.3, 0.13, 0.15),
    "kws_int8": (0.31, 0.16, 0.14),
    "resnet8_int8": (0.26, 0.11, 0.08),
    "vww_int8": (0.38, 0.21, 0.2),
    "mobilenet_v2_int8": (0.3, 0.15, 0.125),
    "mobilenet_v1_025_128_uint8": (0.42, 0.2, 0.19),
    "resnet8_float": (0.21, 0.21, 0.21),
    "vww_float": (0.4, 0.39, 0.39),
}
#: The most instructions that 32-bit Arm may take for each of `neon`.
ARMV7_RATIO = 2.5
COUNTED = (*ARM, ARMV7)


def counted(model: Model, inputs: list[Array]) -> Iterator[list[InstructionRange]]:
    """Yields the instruction counts on each Arm target, after checking the outputs."""
    expected = Session(model, engine="reference").run(*inputs)
    for target in COUNTED:
        outputs, spans = run_counted(model, inputs, target)
        assert_agree(outputs, expected, target)
        yield spans


def row(name: str, macs: int, counts: list[int], goals: Goals) -> list[str]:
    """Prints a row, and returns the missed goals."""
    all_goals = *goals, ARMV7_RATIO * counts[0] / macs
    figures = list(zip(COUNTED, (count / macs for count in counts), all_goals, strict=True))
    cells = " | ".join(f"{figure:.3f}" for _, figure, _ in figures)
    print(f"| {name} | {cells} | {counts[-1] / counts[0]:.2f}× |", flush=True)
    return [f"{name} on {target} {goal:g}" for target, figure, goal in figures if figure > goal]


def heading(first: str) -> None:
    columns = *COUNTED, f"{ARMV7} over neon"
    print(f"\n| {first} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")


def main() -> None:
    parser = corpus_parser(__doc__)
    models = models_in(parser.parse_args().corpus)
    print("Instructions per multiply-accumulate.")
    missed = []
    heading("Inner loop")
    for name, (make, macs, goals) in LAYERS.items():
        counts = [total(inner_loops(spans)) for spans in counted(*make())]
        missed += row(name, macs, counts, goals)
    heading("Whole model")
    for name, goals in MODELS.items():
        model = ModelFile(models / f"{name}.tflite").model
        program = compile_declared(link(model), TARGETS["portable"])
        assert program is not None
        macs = sum(size_hint(step.macs) for step in program.manifest.steps)
        runs = counted(model, random_inputs(program.manifest.inputs))
        missed += row(name, macs, list(map(total, runs)), goals)
    finish(missed)


if __name__ == "__main__":
    main()

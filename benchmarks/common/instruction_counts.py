"""Counts the instructions that a model's Arm code executes, from QEMU's execution trace."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import dropwhile, groupby, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from roundel.compiler.entry import ENTRY
from roundel.ir import Array, Model

# The tests know how to link a program and run it under QEMU.
sys.path.append(str(Path(__file__).parents[2]))
from tests.support.standalone import run_on_emulated_arm

ARM = ("neon", "neon-dot", "neon-i8mm")
#: The maximum instructions per multiply-accumulate, for each target of `ARM`.
Goals = tuple[float, float, float]
#: The compiler's 32-bit run-time helpers are Thumb code, which QEMU prints in halfwords.
_INSTRUCTION = re.compile(r"0x(\w+): +(\w{8}|\w{4}(?: \w{4})?) ")
_EXECUTION = re.compile(r"\[\w+/(\w+)/.*\] ?(.*)")


class InstructionRange(NamedTuple):
    """Neighbouring instructions that ran equally often, such as the body of a loop."""

    function: str
    encodings: list[str]
    runs: int

    @property
    def executed(self) -> int:
        return len(self.encodings) * self.runs


def run_counted(
    model: Model, inputs: list[Array], target: str
) -> tuple[list[Array], list[InstructionRange]]:
    """Returns the outputs of one run, and the instructions that it executed."""
    with TemporaryDirectory() as folder:
        log = Path(folder, "log")
        # Without chaining, QEMU logs a translation block every time that it runs.
        options = ["-d", "in_asm,exec,nochain", "-D", str(log)]
        outputs = run_on_emulated_arm(model, inputs, target, "llvm", options)
        with log.open() as lines:
            return outputs, list(_parse_trace(lines))


def _parse_trace(lines: Iterable[str]) -> Iterator[InstructionRange]:
    blocks: dict[int, list[tuple[int, str]]] = {}

    def executions() -> Iterator[str]:
        block: list[tuple[int, str]] = []
        for line in lines:
            if line.startswith("Trace"):
                block = []
                yield line
            elif found := _INSTRUCTION.match(line):
                block.append((int(found[1], 16), found[2]))
                if len(block) == 1:
                    blocks[int(found[1], 16)] = block

    started = dropwhile(lambda line: not line.endswith(f" {ENTRY}\n"), executions())
    runs: Counter[tuple[int, str, str]] = Counter()
    for line, count in Counter(takewhile(lambda x: not x.endswith(" main\n"), started)).items():
        start, function = _EXECUTION.findall(line)[0]
        for address, encoding in blocks[int(start, 16)]:
            runs[address, function, encoding] += count
    for (function, count), alike in groupby(sorted(runs), lambda at: (at[1], runs[at])):
        yield InstructionRange(function, [encoding for _, _, encoding in alike], count)

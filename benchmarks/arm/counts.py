"""Counts the instructions that Arm code executes, with a QEMU plugin that counts its blocks."""

import re
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from roundel.compiler.entry import ENTRY
from roundel.ir import Array, Model
from tests.support.standalone import run_on_emulated_arm

HERE = Path(__file__).parent
ARM = ("neon", "neon-dot", "neon-i8mm")
#: The maximum instructions per multiply-accumulate, for each target of `ARM`.
Goals = tuple[float, float, float]
#: A loop is an inner one if it executes at least this share of what the busiest does.
_INNER_SHARE = 0.5
_SCRATCH = TemporaryDirectory()
_LOG = Path(_SCRATCH.name, "blocks")


class InstructionRange(NamedTuple):
    """Neighbouring instructions that ran equally often, such as the body of a loop."""

    function: str
    encodings: list[int]
    runs: int

    @property
    def executed(self) -> int:
        return len(self.encodings) * self.runs


def total(spans: Iterable[InstructionRange]) -> int:
    return sum(span.executed for span in spans)


def inner_loops(spans: list[InstructionRange]) -> list[InstructionRange]:
    threshold = _INNER_SHARE * max(span.executed for span in spans)
    return [span for span in spans if span.executed >= threshold]


def run_counted(
    model: Model, inputs: list[Array], target: str, *, fp16: bool = False
) -> tuple[list[Array], list[InstructionRange]]:
    """Returns the outputs of one run, and the instructions that it executed."""
    options = counting_options(ENTRY)
    return run_on_emulated_arm(model, inputs, target, "llvm", options, fp16=fp16), last_counts()


@cache
def counting_options(function: str) -> list[str]:
    """Builds the plugin, and returns the options with which QEMU counts a call of `function`."""
    banner = subprocess.check_output(["qemu-aarch64", "--version"], text=True)
    # QEMU 9 refuses plugins of the first version, though the functions in use did not change.
    version = 1 if int(re.findall(r"\d+(?=\.)", banner)[0]) < 9 else 2
    plugin = Path(_SCRATCH.name, f"{function}.so")
    flags = ["-O2", "-shared", "-fPIC", f"-DAPI_VERSION={version}", f'-DENTRY="{function}"']
    subprocess.run(["cc", *flags, HERE / "count_blocks.c", "-o", plugin], check=True)
    return ["-plugin", f"{plugin},output={_LOG}"]


def last_counts() -> list[InstructionRange]:
    """Returns what the last run with `counting_options` executed."""
    return list(_ranges(_LOG.read_text().splitlines()))


def _ranges(blocks: Iterable[str]) -> Iterator[InstructionRange]:
    runs: Counter[tuple[int, str, int]] = Counter()
    for count, function, *instructions in map(str.split, blocks):
        for instruction in instructions:
            address, encoding = (int(part, 16) for part in instruction.split(":"))
            runs[address, function, encoding] += int(count)
    for (function, repeats), alike in groupby(sorted(runs), lambda at: (at[1], runs[at])):
        yield InstructionRange(function, [encoding for _, _, encoding in alike], repeats)

"""Estimates the cycles of executed AArch64 code with llvm-mca, LLVM's model of a core's pipeline.

Each range of instructions is simulated as the body of a loop. Every load hits the L1 cache, and
every branch is predicted.
"""

import re
import shutil
import subprocess
import sys
from collections.abc import Sequence

from arm.counts import InstructionRange

#: Older versions have no model of Neoverse N1, or a cruder one of Cortex-A55.
_VERSIONS = range(30, 18, -1)
_TARGET = ["-mattr=+dotprod,+i8mm,+fullfp16,+lse"]
_ITERATIONS = 20
#: The simulator takes a call for 100 cycles, and a hint for a barrier.
_NOT_SIMULATED = re.compile(r"\s*(\.|bl\s|blr\s|ret|hint|bti|paci|auti|mrs|msr)")
#: The model of Cortex-A55 issues two 128-bit FMLA in a cycle, and the core only one. It times MLA
#: as the core runs FMLA.
_WIDE_FMLA = re.compile(r"^fmla(\s+v\d+\.(4s|8h))")
#: The model has 3, and counts each vector load as two operations besides.
_N1_DECODE_WIDTH = 4


def _tool(name: str) -> str:
    found = next(filter(None, (shutil.which(f"{name}-{version}") for version in _VERSIONS)), None)
    return found or sys.exit(f"this needs {name} of LLVM {_VERSIONS[-1]} or later: install llvm-22")


def disassemble(spans: Sequence[InstructionRange]) -> list[list[str]]:
    """Returns the instructions of each range as text."""
    words = [encoding.to_bytes(4, "little") for span in spans for encoding in span.encodings]
    source = "\n".join(" ".join(map(hex, word)) for word in words)
    command = [_tool("llvm-mc"), "--disassemble", "-triple=aarch64", *_TARGET]
    text = subprocess.check_output(command, input=source, text=True)
    lines = [line.strip() for line in text.splitlines() if line.strip() != ".text"]
    assert len(lines) == len(words), "an instruction is unknown"
    remaining = iter(lines)
    return [[next(remaining) for _ in span.encodings] for span in spans]


def cycles_per_run(spans: Sequence[InstructionRange], cpu: str) -> list[float]:
    """Returns the cycles that one run of each range takes on the CPU that LLVM calls `cpu`."""
    regions = []
    for lines in disassemble(spans):
        simulated = ["nop" if _NOT_SIMULATED.match(line) else line for line in lines]
        if cpu == "cortex-a55":
            simulated = [_WIDE_FMLA.sub(r"mla\1", line) for line in simulated]
        regions += ["# LLVM-MCA-BEGIN", *simulated, "# LLVM-MCA-END", ""]
    views = ["-instruction-info=false", "-resource-pressure=false"]
    command = [_tool("llvm-mca"), "-mtriple=aarch64", f"-mcpu={cpu}", *_TARGET, *views]
    if cpu == "neoverse-n1":
        command.append(f"-dispatch={_N1_DECODE_WIDTH}")
    report = subprocess.check_output(
        [*command, f"-iterations={_ITERATIONS}"], input="\n".join(regions), text=True
    )
    return [int(cycles) / _ITERATIONS for cycles in re.findall(r"Total Cycles: +(\d+)", report)]


def total_cycles(spans: Sequence[InstructionRange], cpu: str) -> float:
    cycles = cycles_per_run(spans, cpu)
    return sum(span.runs * each for span, each in zip(spans, cycles, strict=True))

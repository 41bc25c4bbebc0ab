"""Implements Python's side of harness/driver.c: the model table, the request and the reply."""

import io
import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from roundel.firmware.code import ExportedCode
from roundel.firmware.plan import ExportPlan
from roundel.firmware.verify.boards import CLOCK_SHIFT, Board
from roundel.firmware.verify.samples import lengths_of
from roundel.ir import Array

_SPIN_INSTRUCTIONS = 2 << 18
_Time = tuple[int, int]


class VerificationJob(NamedTuple):
    """An exported model, and the inputs of its consecutive runs."""

    code: ExportedCode
    samples: Sequence[Sequence[Array]]


class RunResult(NamedTuple):
    status: int
    outputs: list[Array]
    stack_bytes: int
    #: Whether the bytes around the arena and the state are as they were.
    stayed_inside: bool
    #: None where there is no board to count them.
    instructions: int | None
    #: Valid only if the model was built to mark its steps.
    step_instructions: list[int]


class Reply(NamedTuple):
    load_status: int
    runs: list[RunResult]


def print_table(plans: Sequence[ExportPlan]) -> str:
    listed = "".join(f"&entry_{number}, " for number in range(len(plans)))
    entries = [_entry(plan, number) for number, plan in enumerate(plans)]
    table = f"const harness_model *const harness_models[] = {{{listed}0}};\n"
    return "\n".join([*entries, table])


def _entry(plan: ExportPlan, n: int) -> str:
    name, macro = plan.name, plan.macro
    arguments = ["state"] if plan.state else []
    if plan.has_blob:
        arguments.append(f"&weights_{n}")
    prefixes = (f"{macro}_{slot.label.upper()}" for slot in (*plan.inputs, *plan.outputs))
    # Any lengths come as one more input, in front of the model's own arena.
    room = _length_bytes(plan)
    slots = f"{{0, {room}}}, " if room else ""
    slots += "".join(f"{{{room} + {prefix}_OFFSET, {prefix}_BYTES}}, " for prefix in prefixes)
    lengths = [f"((const int32_t *)arena)[{number}]" for number in range(len(plan.lengths))]
    run_arguments = ", ".join([f"(char *)arena + {room}", *arguments, *lengths])
    lines = [
        f'#include "{name}.h"',
        f"static const harness_slot slots_{n}[] = {{{slots}{{0, 0}}}};",
    ]
    load = reset = state_bytes = "0"
    if plan.has_blob:
        load = f"load_{n}"
        lines.append(f"static {name}_weights weights_{n};")
        lines.append(f"static int {load}(const void *blob, size_t size) {{")
        lines.append(f"  return {name}_load(&weights_{n}, blob, size);\n}}")
    if plan.state:
        reset, state_bytes = f"reset_{n}", f"{macro}_STATE_BYTES"
        lines.append(
            f"static int {reset}(void *state) {{ return {name}_reset({', '.join(arguments)}); }}"
        )
    counts = f"{len(plan.manifest.steps)}, {len(plan.inputs) + bool(room)}, {len(plan.outputs)}"
    return "\n".join(
        [
            *lines,
            f"static int run_{n}(void *arena, void *state) {{",
            f"  (void)state;\n  return {name}_run({run_arguments});\n}}",
            f"static const harness_model entry_{n} = {{",
            f"  {room} + {macro}_ARENA_BYTES, {state_bytes}, {counts}, slots_{n},",
            f"  {load}, {reset}, run_{n}}};",
        ]
    )


def _length_bytes(plan: ExportPlan) -> int:
    """Twice the alignment divides this, so the arena is aligned no better than it was."""
    return 2 * plan.alignment * len(plan.lengths)


def request(jobs: Sequence[VerificationJob]) -> Iterator[bytes]:
    for code, samples in jobs:
        blob = code.blob or b""
        yield struct.pack("<II", len(samples), len(blob)) + blob
        for sample in samples:
            lengths = lengths_of(sample, code.plan)
            yield np.array([*lengths.values()], "<i4").tobytes().ljust(_length_bytes(code.plan))
            for slot, array in zip(code.plan.inputs, sample, strict=True):
                assert array.nbytes == slot.size or lengths, slot
                yield array.tobytes().ljust(slot.size, b"\xff")


class ReplyReader:
    """Parses the driver's reply, and raises EOFError if it is truncated.

    QEMU's clock advances by a fixed step for each instruction, and a loop of known length
    calibrates it, so times convert to exact instruction counts.
    """

    def __init__(self, content: bytes, board: Board | None) -> None:
        self._file, self._board = io.BytesIO(content), board
        empty, mark, spin = (self._times(2) for _ in range(3))
        # The rate is measured, since it differs between versions of QEMU. It is whole megahertz.
        ticks = (spin[1][0] - spin[0][0]) % 2**32
        self._megahertz = round(ticks / _SPIN_INSTRUCTIONS * 1000 / (1 << CLOCK_SHIFT))
        self._run_cost, self._mark_cost = self._between(*empty), self._between(*mark)

    def reply(self, job: VerificationJob) -> Reply:
        (status,) = struct.unpack("<i", self._take(4))
        return Reply(status, [self._run(job.code.plan, sample) for sample in job.samples])

    def _run(self, plan: ExportPlan, sample: Sequence[Array]) -> RunResult:
        status, stack_bytes, is_intact = struct.unpack("<iII", self._take(12))
        total = self._between(*self._times(2)) - self._run_cost
        marks = self._times(len(plan.manifest.steps) + 1)
        steps = [max(self._between(*pair) - self._mark_cost, 0) for pair in pairwise(marks)]
        outputs = []
        for slot in plan.outputs:
            shape = slot.shape_at(lengths_of(sample, plan))
            elements = np.frombuffer(self._take(slot.size), slot.port.dtype.numpy, prod(shape))
            outputs.append(elements.reshape(shape))
        instructions = total if self._board else None
        return RunResult(status, outputs, stack_bytes, bool(is_intact), instructions, steps)

    def _take(self, size: int) -> bytes:
        content = self._file.read(size)
        if len(content) < size:
            raise EOFError
        return content

    def _times(self, count: int) -> list[_Time]:
        return list(struct.iter_unpack("<II", self._take(8 * count)))

    def _between(self, start: _Time, end: _Time) -> int:
        """Returns the number of instructions between two clock readings."""
        if not self._board or not self._megahertz:
            return 0
        ticks, slow_ticks = ((b - a) % 2**32 for a, b in zip(start, end, strict=True))
        roughly = slow_ticks / self._board.coarse_hertz * self._megahertz * 1e6
        ticks += round((roughly - ticks) / 2**32) * 2**32
        return round(ticks * 1000 / self._megahertz / (1 << CLOCK_SHIFT))

"""Estimates each step's Cortex-M4 cycles from QEMU's trace of the translation blocks that it runs.

The trace gives only each block's address, and is read from a pipe. Pairs of consecutive blocks are
counted, so each distinct pair is decoded once, from the program's own code.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import IO

from roundel.firmware.verify import elf
from roundel.firmware.verify.timings import REFILL_CYCLES, Kind, Timing, decode

#: Tracing a longer run could take minutes. A Cortex-M4 would itself take over a second.
MAX_TRACED_INSTRUCTIONS = 200_000_000
#: The harness's functions that loop or read the clock, which are left out of the trace.
_UNTRACED = "harness_measure", "machine_spin", "machine_clock"
#: A step's mark is a move and a call.
_MARK_CYCLES = 2 + REFILL_CYCLES
#: A block that is about to run is "Trace 0: HOST [BASE/PC/FLAGS/CFLAGS]". Another line withdraws
#: it, if QEMU's main loop interrupts the core just then.
_BLOCK = re.compile(rb"\[\w+/\w*(\w{8})/")
_WITHDRAWAL = b"\nStopped execution"
_WITHDRAWN_BLOCK = re.compile(rb"\[\w+/.*" + _WITHDRAWAL)
#: No block of an M-profile core runs on into another page.
_PAGE_BYTES = 1024
_CHUNK_BYTES = 1 << 20


class CycleEstimator:
    """Reads the trace of a program that was built to mark its steps."""

    def __init__(self, program: Path) -> None:
        self._functions = elf.functions(program)
        self._segments = elf.code_segments(program)
        self._marker = next(f for f in self._functions if f.name == "roundel_step")
        self._mark = b"%08x" % self._marker.start

    @property
    def qemu_options(self) -> list[str]:
        """The options that write the trace to standard error."""
        holes = sorted((f.start, f.size) for f in self._functions if _is_untraced(f.name))
        starts = [0, *(start + size for start, size in holes)]
        ends = [*(start for start, _ in holes), 2**32]
        ranges = (f"{a:#x}..{b - 1:#x}" for a, b in zip(starts, ends, strict=True) if a < b)
        return ["-d", "exec,nochain", "-dfilter", ",".join(ranges)]

    def step_cycles(self, trace: IO[bytes]) -> list[int]:
        """Returns the cycles before each mark, since the one before it."""
        spans = self._edges_between_marks(_blocks(trace))
        return [max(self._cycles(edges) - _MARK_CYCLES, 0) for edges in spans]

    def _edges_between_marks(
        self, chunks: Iterable[list[bytes]]
    ) -> Iterator[Counter[tuple[bytes, bytes]]]:
        """Yields, at each mark, how often each block has followed each other since the last."""
        edges: Counter[tuple[bytes, bytes]] = Counter()
        last: list[bytes] = []
        for chunk in chunks:
            blocks, start = last + chunk, 0
            for _ in range(chunk.count(self._mark)):
                end = blocks.index(self._mark, start + 1)
                edges.update(pairwise(blocks[start : end + 1]))
                yield edges
                edges, start = Counter(), end
            edges.update(pairwise(blocks[start:]))
            last = blocks[-1:]

    def _cycles(self, edges: Counter[tuple[bytes, bytes]]) -> int:
        return sum(
            count * self._block_cycles(int(block, 16), int(successor, 16))
            for (block, successor), count in edges.items()
            if not self._marker.holds(int(block, 16))
        )

    def _block_cycles(self, start: int, successor: int) -> int:
        """A block ends at its first branch, unless QEMU cut it short where its successor starts."""
        origin, code = next(s for s in self._segments if 0 <= start - s[0] < len(s[1]))
        address, cycles, previous = start, 0, Timing()
        cycles_if_cut = None
        for size, timing in decode(code[start - origin :]):
            if address == successor and address != start:
                cycles_if_cut = cycles
            cycles += timing.cycles_after(previous)
            address, previous = address + size, timing
            if timing.kind is Kind.BRANCH:
                # The successor may also be the top of a loop that this block enters and closes.
                is_in_page = (address - 1) // _PAGE_BYTES == start // _PAGE_BYTES
                if is_in_page and successor - (address - size) == timing.jump:
                    cycles_if_cut = None
                break
        return cycles_if_cut or cycles + (0 if address == successor else REFILL_CYCLES)


def _is_untraced(function: str) -> bool:
    # GCC names a specialized copy of a function like f.constprop.0.
    return function.partition(".")[0] in _UNTRACED


def _blocks(trace: IO[bytes]) -> Iterator[list[bytes]]:
    """Yields the blocks' addresses in hexadecimal, many at a time."""
    pending = b""
    for chunk in iter(partial(trace.read, _CHUNK_BYTES), b""):
        text = pending + chunk
        # The last block waits for the next chunk, which may complete it or withdraw it.
        cut = max(text.rfind(b"Trace "), 0)
        text, pending = text[:cut], text[cut:]
        yield _BLOCK.findall(_WITHDRAWN_BLOCK.sub(b"", text) if _WITHDRAWAL in text else text)
    yield _BLOCK.findall(pending)

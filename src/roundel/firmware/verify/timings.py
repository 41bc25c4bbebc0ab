"""Decodes Thumb instructions just far enough to give their cycles on a Cortex-M4.

The timings are those of the core's Technical Reference Manual (Arm DDI 0439), for aligned accesses
to memory without wait states. Where it gives a range, they take the middle. The encodings are those
of the Armv7-M Architecture Reference Manual, chapters A5 and A6.
"""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

#: A taken branch refills the pipeline, in 1 to 3 cycles.
REFILL_CYCLES = 2
#: An integer division takes 2 to 12 cycles, by its operands.
_DIVIDE_CYCLES = 7
_FLOAT_DIVIDE_CYCLES = 14
_FLOAT_ACCUMULATE_CYCLES = 3
_SP, _PC = 13, 15
#: Registers s0 to s31 are numbered after the core's.
_S0 = 16


class Kind(Enum):
    OTHER = auto()
    #: Accesses of one register, whose address phase can overlap the data phase of a load before.
    LOAD = auto()
    STORE = auto()
    FLOAT_ARITHMETIC = auto()
    #: Any instruction that may write the program counter.
    BRANCH = auto()


class Timing(NamedTuple):
    """An instruction's cost alone, and the registers that make it depend on its neighbors."""

    cycles: int = 1
    kind: Kind = Kind.OTHER
    #: The registers of an address, or the floats that are read.
    reads: tuple[int, ...] = ()
    result: int | None = None
    #: How far a branch goes from its own address. It is known for any that closes a short loop.
    jump: int | None = None

    def cycles_after(self, previous: "Timing") -> int:
        depends = previous.result in self.reads
        if previous.kind is Kind.LOAD and self.kind in (Kind.LOAD, Kind.STORE) and not depends:
            return 1
        return self.cycles + int(previous.kind is Kind.FLOAT_ARITHMETIC and depends)


_BRANCH = Timing(kind=Kind.BRANCH)


def decode(code: memoryview) -> Iterator[tuple[int, Timing]]:
    """Yields the size in bytes and the timing of each instruction of little-endian code."""
    halfwords = iter(code[: len(code) & ~1].cast("H"))
    for first in halfwords:
        if first < 0xE800:
            yield 2, _narrow(first)
        else:
            yield 4, _wide(first, next(halfwords, 0))


def _single(is_load: bool, register: int, *address: int) -> Timing:
    if not is_load:
        # With an immediate offset, the write buffer hides the data phase.
        return Timing(len(address), Kind.STORE, address)
    return Timing(2, Kind.BRANCH if register == _PC else Kind.LOAD, address, register)


def _multiple(registers: int, *, loads_pc: bool = False) -> Timing:
    return Timing(1 + registers.bit_count(), Kind.BRANCH if loads_pc else Kind.OTHER)


def _branch(halfwords: int, bits: int) -> Timing:
    """The offset is the low `bits` of `halfwords`, signed, from four bytes past the branch."""
    sign = 1 << (bits - 1)
    return Timing(kind=Kind.BRANCH, jump=4 + 2 * ((halfwords & (sign - 1)) - (halfwords & sign)))


def _narrow(op: int) -> Timing:
    is_load, low, base = bool(op & 0x800), op & 7, op >> 3 & 7
    if 0x4800 <= op < 0x5000:  # LDR from a literal pool
        return _single(True, op >> 8 & 7, _PC)
    if 0x5000 <= op < 0x6000:  # LDR and STR with a register offset
        return _single(op >= 0x5600, low, base, op >> 6 & 7)
    if 0x6000 <= op < 0x9000:  # LDR and STR with an immediate offset
        return _single(is_load, low, base)
    if 0x9000 <= op < 0xA000:
        return _single(is_load, op >> 8 & 7, _SP)
    if op & 0xF600 == 0xB400:  # PUSH and POP
        return _multiple(op & 0x1FF, loads_pc=op >> 8 == 0xBD)
    if 0xC000 <= op < 0xD000:  # LDM and STM
        return _multiple(op & 0xFF)
    if op >= 0xD000:  # B
        return _branch(op, 11 if op >= 0xE000 else 8)
    # BX and BLX, then CBZ and CBNZ, then ADD and MOV to the program counter.
    if op >> 8 == 0x47 or op & 0xF500 == 0xB100 or op & 0xFD87 == 0x4487:
        return _BRANCH
    return Timing()


def _wide(op: int, rest: int) -> Timing:
    is_load, base = bool(op & 0x10), op & 15
    if op & 0xFE40 == 0xE800:  # LDM, STM, PUSH and POP
        return _multiple(rest, loads_pc=is_load and rest >= 0x8000)
    if op & 0xFFF0 == 0xE8D0 and rest & 0xFFE0 == 0xF000:  # TBB and TBH
        return Timing(2, Kind.BRANCH)
    if op & 0xFE40 == 0xE840:  # LDRD and STRD, or an exclusive access
        return Timing(3 if op & 0x120 else 2)
    if op & 0xFC00 == 0xEC00:
        return _floating_point(op, rest)
    if op & 0xF800 == 0xF000 and rest & 0x8000:  # B and BL, or a hint, a barrier, MSR or MRS
        if op & 0x380 == 0x380 and not rest & 0x5000:
            return Timing()
        is_near_and_backward = op & 0x43F == 0x43F and rest & 0x6C00 == 0x2C00
        return _branch(rest, 11) if is_near_and_backward else _BRANCH
    if op & 0xFE00 == 0xF800:  # LDR and STR
        if rest >> 12 == _PC and not op & 0x40:  # PLD
            return Timing()
        has_index = not (op & 0x80 or rest & 0xFC0 or base == _PC)
        return _single(is_load, rest >> 12, *((base, rest & 15) if has_index else (base,)))
    if op & 0xFFD0 == 0xFB90:  # SDIV and UDIV
        return Timing(_DIVIDE_CYCLES)
    return Timing()


def _floating_point(op: int, rest: int) -> Timing:
    d = _S0 + (rest >> 12 << 1 | op >> 6 & 1)
    n = _S0 + ((op & 15) << 1 | rest >> 7 & 1)
    m = _S0 + ((rest & 15) << 1 | rest >> 5 & 1)
    is_load = bool(op & 0x10)
    if op & 0xFFE0 == 0xEC40:  # VMOV of two core registers
        return Timing(2)
    if op & 0xFF20 == 0xED00:  # VLDR and VSTR
        if rest & 0x100:
            return Timing(3)
        if is_load:
            return Timing(2, Kind.LOAD, (op & 15,))
        return Timing(2, Kind.STORE, (op & 15, d))
    if not op & 0x200:  # VLDM, VSTM, VPUSH and VPOP
        return Timing(1 + (rest & 0xFF))
    if rest & 0x10:  # VMOV of one core register, VMRS and VMSR
        return Timing(reads=(n,) if op & 0xF0 == 0x10 else ())
    opcode = op & 0xB0
    if opcode in (0x00, 0x10, 0x90, 0xA0):  # VMLA, VFMA and their negations
        return Timing(_FLOAT_ACCUMULATE_CYCLES, Kind.FLOAT_ARITHMETIC, (d, n, m), d)
    if opcode != 0xB0:  # VMUL, VADD, VSUB and VDIV
        cycles = _FLOAT_DIVIDE_CYCLES if opcode == 0x80 else 1
        return Timing(cycles, Kind.FLOAT_ARITHMETIC, (n, m), d)
    if not rest & 0x40:  # VMOV of an immediate
        return Timing()
    if op & 15 == 1 and rest & 0x80:  # VSQRT
        return Timing(_FLOAT_DIVIDE_CYCLES, Kind.FLOAT_ARITHMETIC, (m,), d)
    if op & 14 == 4:  # VCMP
        return Timing(reads=(d,) if op & 1 else (d, m))
    # VMOV, VABS and VNEG have their result at once, and VCVT does not.
    return Timing(1, Kind.FLOAT_ARITHMETIC if op & 14 else Kind.OTHER, (m,), d)

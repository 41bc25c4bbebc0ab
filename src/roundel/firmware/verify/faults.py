"""Explains why a test program died: a CPU exception, a lock-up or a signal."""

import re
import signal
from pathlib import Path

from roundel.firmware.verify.elf import function_at

#: What the harness prints: the exception, the program counter, the status and the data address.
_BOARD_FAULT = re.compile(r"harness: (arm|riscv) fault (\w{8}) (\w{8}) (\w{8}) (\w{8})")
_SIGNAL_ADDRESS = re.compile(r"harness: signal at (\w+)")
#: QEMU gives up when a fault cannot be handled, and prints the registers.
_LOCKUP = re.compile(r"Lockup:.*?R15=(\w{8})", re.DOTALL)
#: The harness's program counter when the core could not push an exception frame.
_UNKNOWN = 0xFFFF_FFFF

_ARM_EXCEPTIONS = {
    2: "NMI",
    3: "HardFault",
    4: "MemManage fault",
    5: "BusFault",
    6: "UsageFault",
    7: "SecureFault",
    11: "SVCall",
    12: "DebugMonitor exception",
}
#: The meaning of each bit of the Configurable Fault Status Register.
_ARM_CAUSES = {
    0: "MemManage: fetch from memory that is not executable",
    1: "MemManage: data access violation",
    3: "MemManage: bad stack on return from an exception",
    4: "MemManage: bad stack pointer",
    8: "BusFault: instruction fetch",
    9: "BusFault: data access",
    10: "BusFault: imprecise data access",
    11: "BusFault: bad stack on return from an exception",
    12: "BusFault: bad stack pointer",
    16: "UsageFault: undefined instruction",
    17: "UsageFault: jump to an address that is not Thumb code",
    18: "UsageFault: bad return from an exception",
    19: "UsageFault: no such coprocessor",
    20: "UsageFault: stack overflow",
    24: "UsageFault: unaligned access",
    25: "UsageFault: division by zero",
}
#: MMARVALID and BFARVALID.
_ARM_HAS_ADDRESS = 1 << 7 | 1 << 15
#: The meaning of each mcause. For a load or a store, mtval holds the address.
_RISCV_TRAPS = {
    0: "misaligned instruction",
    1: "instruction access fault",
    2: "illegal instruction",
    3: "breakpoint",
    4: "misaligned load",
    5: "load access fault",
    6: "misaligned store",
    7: "store access fault",
    11: "environment call",
}
_RISCV_HAS_ADDRESS = range(4, 8)
#: Windows ends a process with the exception's code, which has both top bits set.
_WINDOWS_EXCEPTION = 0xC000_0000


def describe_fault(status: int, stderr: str, program: Path) -> str | None:
    """Describes the fault that a program's or emulator's `stderr` reports, or returns None."""
    if fault := _BOARD_FAULT.search(stderr):
        exception, pc, causes, address = (int(word, 16) for word in fault.groups()[1:])
        if fault[1] == "arm":
            kind, has_address = _arm_fault(exception, causes), bool(causes & _ARM_HAS_ADDRESS)
        else:
            kind = f"trap {exception} ({_RISCV_TRAPS.get(exception, 'unknown')})"
            has_address = exception in _RISCV_HAS_ADDRESS
        accessed = f", accessing {address:#010x}" if has_address else ""
        return f"{kind}{_location(pc, program)}{accessed}"
    if lockup := _LOCKUP.search(stderr):
        return f"lock-up (a fault while handling one){_location(int(lockup[1], 16), program)}"
    if (place := _SIGNAL_ADDRESS.search(stderr)) and status < 0:
        name = signal.Signals(-status).name
        return f"{name} ({signal.strsignal(-status)}) at address {int(place[1], 16):#x}"
    return f"exception {status:#x}" if status >= _WINDOWS_EXCEPTION else None


def _arm_fault(exception: int, causes: int) -> str:
    name = _ARM_EXCEPTIONS.get(exception, f"exception {exception}")
    found = [cause for bit, cause in _ARM_CAUSES.items() if causes >> bit & 1]
    return f"{name} ({'; '.join(found)})" if found else name


def _location(pc: int, program: Path) -> str:
    if pc == _UNKNOWN:
        return ""
    function = function_at(program, pc)
    return f" at {pc:#010x} in {function}" if function else f" at {pc:#010x}"

"""A program that faults is reported at once, with the kind of fault and its address."""

import pytest

from roundel.errors import VerificationError
from roundel.firmware.code import target_named
from roundel.firmware.verify.boards import BOARDS
from roundel.firmware.verify.runner import HarnessProgram, VerificationRig
from tests.support.firmware import look_up, patched, rig_for
from tests.support.tools import program

HERE = "at 0x[0-9a-f]{8} in case0_run"
TRAP = "__builtin_trap();"


def store(address):
    return f"*(volatile int *){address:#x} = 1;"


def jump(address):
    return f"((void (*)(void)){address:#x})();"


LOSE_STACK = '__asm__ volatile("mov sp, %0\\npush {r0}" : : "r"(0xd0000000));'
#: With faults masked, one more has nowhere to go.
LOCK_UP = '__asm__ volatile("cpsid f");' + TRAP
UNALIGNED = '__asm__ volatile("ldm %0, {r2, r3}" : : "r"((char *)arena + 1) : "r2", "r3");'

FAULTS = [
    ("cortex-m0", TRAP, f"QEMU's microbit: HardFault {HERE}"),
    ("cortex-m0", jump(0x2100_0001), "HardFault at 0x210"),
    ("cortex-m4", TRAP, rf"HardFault \(UsageFault: undefined instruction\) {HERE}"),
    ("cortex-m4", store(0xD000_0004), rf"\(BusFault: data access\) {HERE}, accessing 0xd0000004"),
    ("cortex-m4", store(8), rf"data access violation\) {HERE}, accessing 0x00000008"),
    ("cortex-m4", jump(0x2180_0001), r"not executable\) at 0x21800000"),
    ("cortex-m4", LOSE_STACK, "bad stack pointer.*accessing 0xcffffffc"),
    ("cortex-m4", LOCK_UP, f"lock-up .* {HERE}"),
    ("cortex-m55", jump(0x6800_0001), r"not executable\) at 0x68000000"),
    ("cortex-m55", UNALIGNED, rf"unaligned access\) {HERE}"),
    ("rv32imc", TRAP, rf"QEMU's virt: trap 2 \(illegal instruction\) {HERE}"),
    ("rv32imc", store(0x50), rf"store access fault\) {HERE}, accessing 0x00000050"),
    ("portable", store(0x50), r"this machine: SIGSEGV \(.*\) at address 0x50"),
]


def built(target, statement, folder):
    is_board = target in BOARDS
    rig = (
        rig_for(target, "zig")
        if is_board
        else VerificationRig.of(target_named(target), program("cc"))
    )
    firmware = HarnessProgram(rig, [patched(look_up(), target, statement)], folder)
    firmware.build()
    return firmware


@pytest.mark.parametrize(("target", "statement", "said"), FAULTS)
def test_a_fault_is_named_with_its_address(tmp_path, target, statement, said):
    with pytest.raises(VerificationError, match=f"case0 failed on .*{said}"):
        built(target, statement, tmp_path).run(seconds=20)


def test_a_hang_is_reported(tmp_path):
    with pytest.raises(VerificationError, match="had not finished after 1 s"):
        built("cortex-m4", 'for (;;) __asm__ volatile("");', tmp_path).run(seconds=1)

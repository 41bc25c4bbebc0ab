"""Describes 32-bit RISC-V microcontrollers, which run the portable scalar kernels."""

from dataclasses import replace

from roundel.lang.targets.registry import ANY_DEVICE, register_device

RV32IMC = register_device(
    replace(ANY_DEVICE, name="rv32imc", triple="riscv32-none-elf", pointer_bits=32, registers=20)
)

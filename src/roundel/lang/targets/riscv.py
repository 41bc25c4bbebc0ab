"""Describes 32-bit RISC-V microcontrollers, whose kernels are scalar C."""

from roundel.lang.targets.microcontroller import Microcontroller
from roundel.lang.targets.registry import register_device

RV32IMC = register_device(Microcontroller("rv32imc", triple="riscv32-none-elf", registers=24))

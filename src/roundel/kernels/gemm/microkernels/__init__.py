"""Holds the GEMM microkernels: the multiply-accumulate steps of one register tile.

`base` defines the interface, and `Int8DotMicrokernel` there is the int8 GEMM microkernel to read
first. `selection` picks by instruction set and operand type:

Target        int8                           Operands that need int16   float32
x86, VNNI     VPDPBUSD                       VPDPWSSD                   FMA
x86, no VNNI  as int16, or VPMADDUBSW in a   VPMADDWD                   FMA
              kernel of its own
neon          SMULL, SMLAL and SADALP, on    SMLAL by lane              FMLA by lane
              rotated or broadcast inputs
neon-dot      SDOT by lane                   SMLAL by lane              FMLA by lane
neon-i8mm     SMMLA, or SDOT for one pixel   SMLAL by lane              FMLA by lane
              or short runs
WebAssembly   as int16                       i32x4.dot_i16x8_s          multiply and add, or FMA
armv7-neon    VMULL, VMLAL and VPADAL        VMLAL by lane              VMLA by lane

On request, floats are multiplied in `bfloat16` on x86, or in `float16` on Arm.
"""

import importlib
import pkgutil

# Microkernels register themselves, so a new instruction set needs no mention here.
for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

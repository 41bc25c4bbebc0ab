"""The instruction sets that kernels can be generated for."""

from roundel.lang.targets.arm import NEON, NEON_DOT, NEON_I8MM
from roundel.lang.targets.base import PORTABLE, Isa
from roundel.lang.targets.devices import (
    ANY_DEVICE,
    CORTEX_M0,
    CORTEX_M4,
    CORTEX_M55,
    DEVICE_OPTIONS,
    RV32IMC,
)
from roundel.lang.targets.options import CompileOptions, Target
from roundel.lang.targets.x86 import AVX2, AVX2_VNNI, AVX512, AVX512_VNNI

#: By name, the fastest first.
TARGETS = {
    isa.name: Target(isa)
    for isa in (AVX512_VNNI, AVX512, AVX2_VNNI, AVX2, NEON_I8MM, NEON_DOT, NEON, PORTABLE)
}
#: What C can be exported for, beside the host.
DEVICES = {
    isa.name: Target(isa, DEVICE_OPTIONS)
    for isa in (ANY_DEVICE, CORTEX_M0, CORTEX_M4, CORTEX_M55, RV32IMC)
}

__all__ = ["DEVICES", "TARGETS", "CompileOptions", "Isa", "Target"]

"""Holds the inline assembly that makes GCC and Clang emit the same inner loops on small cores.

Each helper has a definition in plain C too, for other compilers and for cores without an FPU.
"""

from roundel.lang.c.floats import HAS_HELIUM_FLOATS
from roundel.lang.c.prelude import Prelude, short_name
from roundel.lang.types import Type

#: AArch64 defines the last two as well, but has other registers and mnemonics.
_HAS_FPU = (
    "defined(__GNUC__) && defined(__arm__) && defined(__ARM_FP) && defined(__ARM_FEATURE_FMA)"
)
_FUSED_SCALAR = f"""\
static INLINE float muladd_f32(float a, float b, float c) {{
#if {_HAS_FPU}
  __asm__("vfma.f32 %0, %1, %2" : "+t"(c) : "t"(a), "t"(b));
  return c;
#else
  return c + a * b;
#endif
}}"""


def fused_scalar(prelude: Prelude) -> str:
    """Declares a function for a * b + c on floats, which is Arm's VFMA if there is an FPU."""
    prelude.declarations["muladd_f32"] = _FUSED_SCALAR
    return "muladd_f32"


def schedule_barrier(prelude: Prelude, type: Type) -> str:
    """Declares a function that has its operand computed before any later load or store."""
    if type.lanes > 1:
        has_vectors = HAS_HELIUM_FLOATS if type.is_float else "defined(__ARM_FEATURE_MVE)"
        operands = {has_vectors: '"w"(x)' if type.bytes == 16 else ""}
    elif type.is_float:
        operands = {_HAS_FPU: '"t"(x)'}
    else:
        # Most of Armv6-M's instructions reach only the low registers.
        is_thumb1 = "defined(__GNUC__) && defined(__thumb__) && !defined(__thumb2__)"
        operands = {is_thumb1: '"l"(x)', "defined(__GNUC__)": '"r"(x)'}
    branches = "#elif ".join(
        f'{condition}\n  __asm__ volatile("" : : {operand} : "memory");\n'
        for condition, operand in operands.items()
    )
    name = f"computed_{short_name(type)}"
    prelude.declarations[name] = f"""\
static INLINE void {name}({prelude.type(type)} x) {{
#if {branches}#endif
  (void)x;
}}"""
    return name

"""Describes 32-bit Arm with NEON (ARMv7-A), which shares AArch64's kernels by legalization.

Its integer instructions are AArch64's under other names. Its float instructions have three gaps:

- Nothing rounds to a whole number, so that is expanded inline. The code then calls no function
  with a float argument, and so suits both the hard-float and the softfp calling convention.
- NEON reads and writes subnormal numbers as zero. Strict floats are therefore computed lane by
  lane on the scalar VFP unit, which follows IEEE 754, and are compared as integers.
- NEON has no division or square root, which LLVM does on VFP too. Nor is there a fused multiply-add
  by lane, so products use VMLA, which rounds twice and which every core has.
"""

from collections.abc import Mapping, Sequence

from roundel.lang.legalize import Expansion, Legalizer
from roundel.lang.shuffles import concatenate
from roundel.lang.syntax import COMPARISONS, Intrinsic, Operation
from roundel.lang.targets.arm import Neon, halves, pair_sums, widening_multiply
from roundel.lang.targets.base import Isa
from roundel.lang.targets.registry import register_host
from roundel.lang.types import F32, I32, U8, Type
from roundel.lang.values import Operand, Value, select

_PAIR_SUMS = "llvm.aarch64.neon.saddlp.v4i32.v8i16"
#: AArch32's name in LLVM for each of AArch64's instructions.
_INSTRUCTIONS = {
    "fmax": "arm.neon.vmaxs",
    "fmin": "arm.neon.vmins",
    "saddlp": "arm.neon.vpaddls",
    "smull": "arm.neon.vmulls",
    "sqadd": "sadd.sat",
    "sqrdmulh": "arm.neon.vqrdmulh",
    "sqxtn": "arm.neon.vqmovns",
    "sqxtun": "arm.neon.vqmovnsu",
    "srshl": "arm.neon.vrshifts",
}
_SIGN = -(2**31)
#: Every float32 from here on is a whole number.
_WHOLE = 2.0**23


def _instruction(name: str, result: Type, *arguments: Value) -> Value:
    return arguments[0].builder.intrinsic(Intrinsic(f"llvm.{name}", "", ""), result, *arguments)


def _expand_intrinsic(_: Legalizer, operation: Operation) -> Value | None:
    """Replaces one of AArch64's instructions by AArch32's."""
    name, _dot, types = operation.detail.llvm.removeprefix("llvm.aarch64.neon.").partition(".")
    if name.startswith(("tbl", "tbx")):
        *parts, indices = operation.arguments
        beyond = parts.pop(0) if name.startswith("tbx") else None
        return _from_table(parts, indices, beyond)
    if name not in _INSTRUCTIONS:
        return None
    assert operation.result is not None
    renamed = f"{_INSTRUCTIONS[name]}.{types}"
    return _instruction(renamed, operation.result.type, *operation.arguments)


def _from_table(parts: Sequence[Value], indices: Value, beyond: Value | None) -> Value:
    """Looks up bytes by VTBL and VTBX, which each take 8 indices and a table of up to 32."""
    found = [[], []] if beyond is None else [[half] for half in halves(beyond)]
    for first in range(0, len(parts), 2):
        table = [half for part in parts[first : first + 2] for half in halves(part)]
        name = f"arm.neon.vtb{'x' if found[0] else 'l'}{len(table)}"
        found = [
            [_instruction(name, half.type, *so_far, *table, half)]
            for so_far, half in zip(found, halves(indices - 16 * first), strict=True)
        ]
    return concatenate([*found[0], *found[1]])


def _expand_add(legalizer: Legalizer, operation: Operation) -> Value | None:
    """Fuses the addition of pairwise sums into VPADAL, which LLVM does only for AArch64."""
    total, term = operation.arguments
    source = legalizer.definition_of(term)
    if source and source.name == "intrinsic" and source.detail.llvm == _PAIR_SUMS:
        return _instruction("arm.neon.vpadals.v4i32.v8i16", total.type, total, *source.arguments)
    return _scalarize(legalizer, operation)


def _needs_subnormals(legalizer: Legalizer, x: Value) -> bool:
    return legalizer.strict and x.type.scalar == F32 and x.lanes > 1


def _scalarize(legalizer: Legalizer, operation: Operation) -> Value | None:
    """Computes strict floats lane by lane, so that subnormal numbers survive."""
    a, b = operation.arguments
    if not _needs_subnormals(legalizer, a):
        return None
    return concatenate([a.lane(n).binary(operation.name, b.lane(n)) for n in range(a.lanes)])


def _expand_comparison(legalizer: Legalizer, operation: Operation) -> Value | None:
    """Compares floats by integers that have the same order, with both zeros equal."""
    a, b = operation.arguments
    if not _needs_subnormals(legalizer, a):
        return None
    # A normal number lies on the same side of every subnormal as of zero.
    if isinstance(b.literal, int | float) and abs(b.literal) >= 2.0**-126:
        return None
    left, right = (select(n < 0, _SIGN - n, n) for n in (a.bitcast(I32), b.bitcast(I32)))
    holds, is_ordered = left.compare(operation.name, right), a.equals(a) & b.equals(b)
    return holds | ~is_ordered if operation.name == "not_equal" else holds & is_ordered


def _expand_rounding(_: Legalizer, operation: Operation) -> Value | None:
    """Rounds to a whole number, in steps whose results do not depend on flushing subnormals."""
    (x,), function = operation.arguments, operation.detail
    if function in ("sqrt", "fabs"):
        return None
    assert x.type.scalar == F32
    size, sign = x.math("fabs"), x.bitcast(I32) & _SIGN
    whole = (size + _WHOLE) - _WHOLE if function == "rint" else size.to(I32).to(F32)
    if function in ("floor", "ceil"):
        has_fraction = whole.bitcast(I32).not_equal(size.bitcast(I32))
        goes_outward = sign.not_equal(0) if function == "floor" else sign.equals(0)
        whole = select(has_fraction & goes_outward, whole + 1.0, whole)
    return select(size < _WHOLE, (whole.bitcast(I32) | sign).bitcast(F32), x)


_EXPANSIONS: Mapping[str, Expansion] = {
    "intrinsic": _expand_intrinsic,
    "math": _expand_rounding,
    "add": _expand_add,
    "subtract": _scalarize,
    "multiply": _scalarize,
    **dict.fromkeys(COMPARISONS, _expand_comparison),
}


class Armv7Neon(Neon):
    @property
    def expansions(self) -> Mapping[str, Expansion]:
        return _EXPANSIONS

    def shuffle_bytes(self, table: Value, indices: Value) -> Value:
        parts, table_halves = halves(indices), halves(table)
        return concatenate(
            [_instruction("arm.neon.vtbl2", U8.of(8), *table_halves, part) for part in parts]
        )

    def dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        pairs = map(pair_sums, map(widening_multiply, halves(inputs), halves(weights)))
        quads = [_instruction("arm.neon.vpadd.v2i32", I32.of(2), *halves(p)) for p in pairs]
        return sums + concatenate(quads)

    def widen_half(self, bits: Value) -> Value:
        # The conversion is an extension, which the Cortex-A8 lacks.
        return Isa.widen_half(self, bits)

    def extreme(self, a: Value, b: Operand, *, greater: bool) -> Value:
        if a.builder.strict:
            return Isa.extreme(self, a, b, greater=greater)
        return super().extreme(a, b, greater=greater)


def is_armv7(isa: Isa) -> bool:
    return isinstance(isa, Armv7Neon)


ARMV7_NEON = register_host(
    Armv7Neon(
        "armv7-neon",
        triple="armv7a-unknown-linux-gnueabihf",
        pointer_bits=32,
        features=("neon",),
        # LLVM's default scheduler for this architecture reorders a tile until it spills.
        hint_features=("use-misched",),
        rank=5,
        lanes=4,
        registers=16,
        has_lane_multiply=True,
        translates_bytes=True,
        flushes_subnormals=True,
        unroll_budget=64,
    )
)

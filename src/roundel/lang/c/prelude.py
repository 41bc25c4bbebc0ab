"""Types and literals, and the top of the file, which holds only what the code below has used."""

import math
import struct

from roundel.lang.c.floats import NO_CONTRACTION, rounding_barrier
from roundel.lang.c.ranges import wrapped
from roundel.lang.print_assembly import NAKED_MACRO
from roundel.lang.types import F32, U32, Kind, Type

_ATTRIBUTES = """\
#ifdef __GNUC__
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define INLINE inline __attribute__((always_inline))
#define MAY_ALIAS __attribute__((may_alias))
#if defined(__thumb__) && !defined(__thumb2__) && !defined(__clang__) && __GNUC__ >= 8
/* At -Os, GCC's callers may count on a register that the callee pops its padding into. */
#define NOINLINE __attribute__((noipa))
#else
#define NOINLINE __attribute__((noinline))
#endif
#else
#define ALIGNED(bytes)
#define INLINE inline
#define MAY_ALIAS
#define NOINLINE
#endif
"""
_BUILTINS = {"INFINITY": "__builtin_inff()", "NAN": '__builtin_nanf("")'}
_WRAPPING = {"add": "ADD", "subtract": "SUB", "multiply": "MUL", "shift_left": "SHL"}
#: By lanes: when there is a fused instruction, where it is declared and how it is called.
_FUSED = {
    4: [
        ("defined(__FMA__)", "immintrin.h", "_mm_fmadd_ps(a, b, c)"),
        ("defined(__aarch64__)", "arm_neon.h", "vfmaq_f32(c, a, b)"),
    ],
    8: [("defined(__FMA__)", "immintrin.h", "_mm256_fmadd_ps(a, b, c)")],
    16: [("defined(__AVX512F__)", "immintrin.h", "_mm512_fmadd_ps(a, b, c)")],
}


def float_literal(number: float) -> str:
    """The shortest that reads back as the same finite float32."""
    single = struct.pack("f", number)
    exact = struct.unpack("f", single)[0]
    for digits in range(1, 10):
        near = float(f"{exact:.{digits}g}")
        if abs(near) < 3.4028235e38 and struct.pack("f", near) == single:
            return f"{near!r}f"
    return f"{exact:.9g}f"


def double_literal(number: float) -> str:
    """GCC's -fsingle-precision-constant rounds a literal without a suffix to a float."""
    return f"(double){float(number).hex()}L"


def short_name(type: Type) -> str:
    kind = "i" if type.kind is Kind.BOOL else type.kind.value
    return f"{kind}{type.bits}" + (f"x{type.lanes}" if type.lanes > 1 else "")


class Prelude:
    def __init__(self, *, for_helium: bool = False) -> None:
        self.for_helium = for_helium
        self.headers = {"stddef.h", "stdint.h"}
        self.has_floats = False
        self.has_assembly = False
        #: Functions and routines, which come after all the types.
        self.declarations: dict[object, str] = {}
        self._library: dict[str, str] = {}
        self._aliases: dict[str, str] = {}
        self._vectors: dict[str, str] = {}
        self._macros: dict[str, str] = {}
        self._extremes: dict[str, str] = {}

    def __str__(self) -> str:
        sections = [
            NO_CONTRACTION * self.has_floats,
            "".join(f"#include <{header}>\n" for header in sorted(self.headers)),
            self._library_section(),
            _ATTRIBUTES,
            _section("In memory that holds other types at other times.", self._aliases),
            _section("Vectors.", self._vectors),
            _section("Arithmetic that wraps, which signed numbers may not do in C.", self._macros),
            "\n".join(self._extremes.values()),
            NAKED_MACRO * self.has_assembly,
            *self.declarations.values(),
        ]
        return "\n".join(section.strip("\n") + "\n" for section in sections if section)

    @property
    def uses_libm(self) -> bool:
        return any(not name.startswith("mem") and name.islower() for name in self._library)

    def _library_section(self) -> str:
        if not self._library:
            return ""
        builtins = "".join(
            f"#undef {name}\n#define {name} {_BUILTINS.get(name, f'__builtin_{name}')}\n"
            for name in sorted(self._library)
        )
        headers = "".join(f"#include <{name}>\n" for name in sorted({*self._library.values()}))
        reason = "/* A freestanding build has no headers for these. */"
        return f"{reason}\n#ifdef __GNUC__\n{builtins}#else\n{headers}#endif\n"

    def library(self, name: str) -> str:
        """A function or constant of the C library."""
        self._library[name] = "string.h" if name.startswith("mem") else "math.h"
        return name

    def type(self, type: Type, *, const: bool = False) -> str:
        """A vector of comparisons has all bits set where true; a single one is 0 or 1."""
        if type.pointee is not None:
            if type.pointee.pointee is not None:
                return f"{self.type(type.pointee)}{'const ' * const}*"
            return f"{'const ' * const}{self._in_memory(type.pointee)} *"
        self.has_floats |= type.is_float
        if type.lanes == 1:
            floating = "double" if type.bits == 64 else "float"
            named = {Kind.FLOAT: floating, Kind.INDEX: "ptrdiff_t", Kind.BOOL: "int"}
            return named.get(type.kind, f"{'u' * (type.kind is Kind.UINT)}int{type.bits}_t")
        element = type.scalar._replace(kind=Kind.INT) if type.kind is Kind.BOOL else type.scalar
        name, size = short_name(type), f"__attribute__((vector_size({type.bytes})))"
        self._vectors[name] = f"typedef {self.type(element)} {name} {size};"
        return name

    def _in_memory(self, element: Type) -> str:
        plain = self.type(element)
        if element.bits == 8:
            return plain
        name = f"{plain.removesuffix('_t')}_m"
        self._aliases[name] = f"typedef {plain} MAY_ALIAS {name};"
        return name

    def number(self, type: Type, number: float) -> str:
        if type.is_float:
            self.has_floats = True
            if math.isnan(number):
                return self.library("NAN")
            if math.isinf(number):
                return "-" * (number < 0) + self.library("INFINITY")
            return double_literal(number) if type.bits == 64 else float_literal(number)
        if type.kind is Kind.POINTER:
            return "NULL"
        whole = wrapped(type, number)
        if type.kind is Kind.BOOL:
            return str(-whole if type.lanes > 1 else whole)
        if whole == -(2**63):
            return "INT64_MIN"
        if type.bits == 64 and type.kind is not Kind.INDEX:
            return f"{'U' * (not type.is_signed)}INT64_C({whole})"
        if whole == -(2**31):
            return "INT32_MIN"
        return f"{whole}u" if type.scalar == U32 else str(whole)

    def wrapping(self, operation: str, symbol: str, bits: int) -> str:
        name, signed = f"{_WRAPPING[operation]}{bits}", f"int{bits}_t"
        body = f"(({signed})((u{signed})(a) {symbol} (u{signed})(b)))"
        self._macros[name] = f"#define {name}(a, b) {body}"
        return name

    def extreme(self, which: str, type: Type) -> str:
        """A function for "min" or "max". If either operand is NaN, it gives the first."""
        name = f"{which}_{'index' if type.kind is Kind.INDEX else short_name(type)}"
        scalar, beyond = self.type(type), ">" if which == "min" else "<"
        head = f"static INLINE {scalar} {name}({scalar} a, {scalar} b)"
        self._extremes[name] = f"{head} {{ return a {beyond} b ? b : a; }}"
        return name

    def bit_cast(self, source: Type, wanted: Type) -> str:
        name = f"{short_name(source)}_as_{short_name(wanted)}"
        given, result = self.type(source), self.type(wanted)
        self.declarations[name] = (
            f"static inline {result} {name}({given} x) {{\n  {result} same_bits;\n"
            f"  {self.library('memcpy')}(&same_bits, &x, sizeof x);\n  return same_bits;\n}}"
        )
        return name

    def rounded(self, type: Type) -> str:
        """A function that keeps a product from being fused with a sum."""
        name = f"rounded_{short_name(type)}"
        self.declarations[name] = rounding_barrier(name, self.type(type), type)
        return name

    def fused(self, type: Type) -> str | None:
        """A function for a * b + c on vectors, in one instruction where there is one."""
        if type.scalar != F32 or type.lanes not in _FUSED:
            return None
        vector = self.type(type)
        name, ways = f"muladd_{vector}", []
        for number, (condition, header, call) in enumerate(_FUSED[type.lanes]):
            ways += [f"#{'el' * bool(number)}if {condition}", f"#include <{header}>"]
            ways += [f"static inline {vector} {name}({vector} a, {vector} b, {vector} c) {{"]
            ways += [f"  return {call};", "}"]
        plain = f"#define {name}(a, b, c) ((a) * (b) + (c))"
        self.declarations[name] = "\n".join([*ways, "#else", plain, "#endif"])
        return name


def _section(title: str, lines: dict[str, str]) -> str:
    return "\n".join([f"/* {title} */", *sorted(lines.values())]) if lines else ""

"""Formats C types and literals, and collects the headers and helpers that the code has used."""

import math
import struct
from collections.abc import Collection
from textwrap import wrap

from roundel.lang.c.floats import HAS_HELIUM_FLOATS, NO_CONTRACTION, rounding_barrier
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

_FUSED_ON_HELIUM = [(HAS_HELIUM_FLOATS, "arm_mve.h", "vfmaq_f32(c, a, b)")]


def float_literal(number: float) -> str:
    """Returns the shortest literal that reads back as the same finite float32."""
    single = struct.pack("f", number)
    exact = struct.unpack("f", single)[0]
    for digits in range(1, 10):
        near = float(f"{exact:.{digits}g}")
        if abs(near) < 3.4028235e38 and struct.pack("f", near) == single:
            return f"{near!r}f"
    return f"{exact:.9g}f"


def double_literal(number: float) -> str:
    """Returns a literal with a suffix, which -fsingle-precision-constant cannot round to float."""
    return f"(double){float(number).hex()}L"


def short_name(type: Type) -> str:
    kind = "i" if type.kind is Kind.BOOL else type.kind.value
    return f"{kind}{type.bits}" + (f"x{type.lanes}" if type.lanes > 1 else "")


class Prelude:
    """What precedes the functions of a C file. Using a type or a helper declares it here."""

    def __init__(self, features: Collection[str] = ()) -> None:
        self.for_helium = "mve" in features
        #: Whether the target's cores usually have an FPU, as those with the DSP extension do.
        self.for_cortex_fpu = "dsp" in features
        self.headers = {"stddef.h", "stdint.h"}
        self.has_floats = False
        self.has_assembly = False
        #: Functions and routines, which come after all the types.
        self.declarations: dict[object, str] = {}
        #: What precedes the definition of a table, such as a macro that names its section.
        self.table_attributes = ""
        self._tables: dict[object, str] = {}
        self._library: dict[str, str] = {}
        self._aliases: dict[str, str] = {}
        self._vectors: dict[str, str] = {}
        self._macros: dict[str, str] = {}
        self._extremes: dict[str, str] = {}

    def __str__(self) -> str:
        sections = [
            NO_CONTRACTION if self.has_floats else "",
            "".join(f"#include <{header}>\n" for header in sorted(self.headers)),
            self._library_section(),
            _ATTRIBUTES,
            _section("In memory that holds other types at other times.", self._aliases),
            _section("Vectors.", self._vectors),
            _section("Arithmetic that wraps, which signed numbers may not do in C.", self._macros),
            "\n".join(self._extremes.values()),
            NAKED_MACRO if self.has_assembly else "",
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
        """Declares a function or constant of the C library, and returns its name."""
        self._library[name] = "string.h" if name.startswith("mem") else "math.h"
        return name

    def table(self, entry: Type, entries: tuple[float, ...]) -> str:
        """Defines a constant array, once for all the functions that use it. Returns its name."""
        if (entry, entries) not in self._tables:
            name = self._tables[entry, entries] = f"lookup_table_{len(self._tables)}"
            numbers = ", ".join(self.number(entry, number) for number in entries)
            head = f"{self.table_attributes}static const {self.type(entry)} {name}[] = {{"
            lines = wrap(numbers, 96, break_on_hyphens=False)
            self.declarations[name] = "\n    ".join([head, *lines]) + "\n};"
        return self._tables[entry, entries]

    def type(self, type: Type, *, const: bool = False) -> str:
        """Returns the C type. True is all ones in a vector of comparisons, and 1 in a scalar."""
        if type.pointee is not None:
            qualifier = "const " if const else ""
            if type.pointee.pointee is not None:
                return f"{self.type(type.pointee)}{qualifier}*"
            return f"{qualifier}{self._in_memory(type.pointee)} *"
        self.has_floats |= type.is_float
        if type.lanes == 1:
            floating = "double" if type.bits == 64 else "float"
            named = {Kind.FLOAT: floating, Kind.INDEX: "ptrdiff_t", Kind.BOOL: "int"}
            integer = "uint" if type.kind is Kind.UINT else "int"
            return named.get(type.kind, f"{integer}{type.bits}_t")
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
                infinity = self.library("INFINITY")
                return f"-{infinity}" if number < 0 else infinity
            return double_literal(number) if type.bits == 64 else float_literal(number)
        if type.kind is Kind.POINTER:
            return "NULL"
        integer = wrapped(type, number)
        if type.kind is Kind.BOOL:
            return str(-integer if type.lanes > 1 else integer)
        if integer == -(2**63):
            return "INT64_MIN"
        if type.bits == 64 and type.kind is not Kind.INDEX:
            return f"INT64_C({integer})" if type.is_signed else f"UINT64_C({integer})"
        if integer == -(2**31):
            return "INT32_MIN"
        return f"{integer}u" if type.scalar == U32 else str(integer)

    def wrapping(self, operation: str, symbol: str, bits: int) -> str:
        """Declares a macro for a signed operation that wraps on overflow, and returns its name."""
        name, signed = f"{_WRAPPING[operation]}{bits}", f"int{bits}_t"
        body = f"(({signed})((u{signed})(a) {symbol} (u{signed})(b)))"
        self._macros[name] = f"#define {name}(a, b) {body}"
        return name

    def extreme(self, which: str, type: Type) -> str:
        """Declares a "min" or "max" function, which returns its first operand if either is NaN."""
        name = f"{which}_{'index' if type.kind is Kind.INDEX else short_name(type)}"
        scalar, beyond = self.type(type), ">" if which == "min" else "<"
        head = f"static INLINE {scalar} {name}({scalar} a, {scalar} b)"
        self._extremes[name] = f"{head} {{ return a {beyond} b ? b : a; }}"
        return name

    def bit_cast(self, source: Type, wanted: Type) -> str:
        name = f"{short_name(source)}_as_{short_name(wanted)}"
        parameter, result = self.type(source), self.type(wanted)
        self.declarations[name] = (
            f"static inline {result} {name}({parameter} x) {{\n  {result} same_bits;\n"
            f"  {self.library('memcpy')}(&same_bits, &x, sizeof x);\n  return same_bits;\n}}"
        )
        return name

    def rounded(self, type: Type) -> str:
        """Declares a function that keeps a product from being fused with a sum."""
        name = f"rounded_{short_name(type)}"
        self.declarations[name] = rounding_barrier(name, self.type(type), type)
        return name

    def fused(self, type: Type) -> str | None:
        """Declares a function for a * b + c on vectors, which is an FMA where the CPU has one."""
        if type.scalar != F32 or type.lanes not in _FUSED:
            return None
        vector = self.type(type)
        name, lines = f"muladd_{vector}", []
        forms = _FUSED_ON_HELIUM if self.for_helium and type.lanes == 4 else _FUSED[type.lanes]
        for number, (condition, header, call) in enumerate(forms):
            lines += [
                f"{'#elif' if number else '#if'} {condition}",
                f"#include <{header}>",
                f"static inline {vector} {name}({vector} a, {vector} b, {vector} c) {{",
                f"  return {call};",
                "}",
            ]
        plain = f"#define {name}(a, b, c) ((a) * (b) + (c))"
        self.declarations[name] = "\n".join([*lines, "#else", plain, "#endif"])
        return name


def _section(title: str, lines: dict[str, str]) -> str:
    return "\n".join([f"/* {title} */", *sorted(lines.values())]) if lines else ""

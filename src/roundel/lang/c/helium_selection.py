"""Selects Helium instructions for patterns that GCC would compile lane by lane, or at length.

It is a peephole pass before printing. Widening loads, narrowing stores, conversions, minima and
maxima, float selects and arithmetic with a scalar become intrinsics, so that GCC's code is close to
Clang's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from roundel.lang.c.floats import HAS_HELIUM_FLOATS
from roundel.lang.c.flow import value_key
from roundel.lang.c.prelude import short_name
from roundel.lang.syntax import (
    Function,
    Intrinsic,
    Operation,
    Statement,
    map_blocks,
)
from roundel.lang.types import F32, I32, INDEX, Kind, Type
from roundel.lang.values import Value

_VECTOR_BITS = 128
_FLOATS, _WORDS = F32.of(4), I32.of(4)
_SCALAR_OPERAND_FORMS = {"add": "vaddq_n", "subtract": "vsubq_n", "multiply": "vmulq_n"}
#: The C operator, and VCMP's condition and operands. Its "lt" and "le" would be true of NaN.
_FLOAT_TESTS = {
    "less": ("<", "gt, %q2, %q1"),
    "less_or_equal": ("<=", "ge, %q2, %q1"),
    "greater": (">", "gt, %q1, %q2"),
    "greater_or_equal": (">=", "ge, %q1, %q2"),
    "equal": ("==", "eq, %q1, %q2"),
    "not_equal": ("!=", "ne, %q1, %q2"),
}


def with_helium_instructions(function: Function) -> Function:
    return replace(function, body=_Selector().block(function.body))


def _is_integer(type: Type) -> bool:
    return type.kind in (Kind.INT, Kind.UINT)


def _is_full(type: Type) -> bool:
    """Whether the type fills a vector register with lanes of at most 32 bits."""
    return type.bits * type.lanes == _VECTOR_BITS and type.lanes >= 4


def _acle(name: str, type: Type, operands: str) -> Intrinsic:
    """Returns one of arm_mve.h's functions. `operands` has v for a vector, and s for any other."""
    vector = f"{'int' if type.is_signed else 'uint'}{type.bits}x{type.lanes}_t"
    arguments = (f"({vector}){{{n}}}" if k == "v" else f"{{{n}}}" for n, k in enumerate(operands))
    call = f"{name}_{'s' if type.is_signed else 'u'}{type.bits}({', '.join(arguments)})"
    return Intrinsic("", call, "arm_mve.h")


def _float_select(test: str, type: Type) -> Intrinsic:
    """Returns a function that compares two vectors of floats, and picks lanes of two others."""
    (symbol, condition), vector = _FLOAT_TESTS[test], short_name(type)
    name, hidden = f"if_{test}_{vector}", "a" if symbol.startswith(">") else "b"
    definition = f"""\
static INLINE {vector} {name}(f32x4 a, f32x4 b, {vector} yes, {vector} no) {{
#ifdef __clang__
  /* Knowing this side, Clang may turn the test round into a VCMP that is true of NaN. */
  __asm__("" : "+w"({hidden}));
  __typeof__(a < b) mask = a {symbol} b;
  return ({vector})((mask & (__typeof__(mask))yes) | (~mask & (__typeof__(mask))no));
#elif {HAS_HELIUM_FLOATS}
  __asm__("vcmp.f32 {condition}\\n vpsel %q0, %q3, %q4"
      : "=w"(no) : "w"(a), "w"(b), "w"(yes), "w"(no) : "p0");
  return no;
#else
  for (int i = 0; i < 4; i++) no[i] = a[i] {symbol} b[i] ? yes[i] : no[i];
  return no;
#endif
}}"""
    return Intrinsic("", f"{name}({{0}}, {{1}}, {{2}}, {{3}})", "", definition)


def _with_scalar(name: str, mnemonic: str, meaning: str, scalar: str = "float") -> Intrinsic:
    """Returns a fused multiply-add that overwrites a, and takes a float in a core register."""
    definition = f"""\
static INLINE f32x4 {name}(f32x4 a, f32x4 b, {scalar} bits) {{
#if {HAS_HELIUM_FLOATS}
  __asm__("{mnemonic}.f32 %q0, %q1, %2" : "+w"(a) : "w"(b), "r"(bits));
  return a;
#else
  union {{ {scalar} bits; float real; }} c = {{bits}};
  return {meaning};
#endif
}}"""
    return Intrinsic("", f"{name}({{0}}, {{1}}, {{2}})", "", definition)


def _conversion(source: Type, result: Type) -> Intrinsic:
    """Returns VCVT as a function, between floats and int32."""
    name, vector = f"{short_name(source)}_to_{short_name(result)}", short_name(result)
    suffixes = ".".join("f32" if type.is_float else "s32" for type in (result, source))
    definition = f"""\
static INLINE {vector} {name}({short_name(source)} x) {{
#if {HAS_HELIUM_FLOATS}
  {vector} converted;
  __asm__("vcvt.{suffixes} %q0, %q1" : "=w"(converted) : "w"(x));
  return converted;
#else
  return __builtin_convertvector(x, {vector});
#endif
}}"""
    return Intrinsic("", f"{name}({{0}})", "", definition)


_SCALAR_FACTOR = _with_scalar("add_scaled", "vfma", "a + b * c.real")
_FACTOR_AS_BITS = _with_scalar("add_scaled_by_bits", "vfma", "a + b * c.real", "int32_t")
_SCALAR_ADDEND = _with_scalar("multiply_add_scalar", "vfmas", "a * b + c.real")


def _replaced(operation: Operation, intrinsic: Intrinsic, *arguments: Value) -> Operation:
    return Operation("intrinsic", operation.result, arguments, intrinsic)


class _Selector:
    """Rewrites operations. Those that it leaves unused are removed later, as dead code."""

    def __init__(self) -> None:
        self._definitions: dict[str, Operation] = {}
        #: For each narrow vector that was loaded, the same lanes loaded into a full one.
        self._widened: dict[str, Value] = {}

    def block(self, statements: Sequence[Statement]) -> list[Statement]:
        block: list[Statement] = []
        for statement in statements:
            match statement:
                case Operation(name="load" | "store"):
                    block += self._widening_access(statement)
                case Operation(result=result):
                    block.append(self._arithmetic(statement) or statement)
                    if result is not None:
                        self._definitions[result.name] = statement
                case _:
                    block.append(map_blocks(statement, self.block))
        return block

    def _operands(self, value: Value, *names: str) -> tuple[Value, ...]:
        """Returns the operands of the operation that defines a value, if it has such a name."""
        definition = self._definitions.get(value.name)
        return definition.arguments if definition and definition.name in names else ()

    def _scalar(self, vector: Value) -> Value | None:
        """Returns the scalar that fills a vector, if one does."""
        if isinstance(vector.literal, int | float):
            return vector.builder.constant(vector.type.scalar, vector.literal)
        return next(iter(self._operands(vector, "splat")), None)

    def _widening_access(self, operation: Operation) -> Iterator[Operation]:
        """Yields a widening load or a narrowing store for a vector of under 128 bits."""
        pointer, *others = operation.arguments
        narrow = others.pop(0) if operation.result is None else operation.result
        type, (offset, length) = narrow.type, operation.detail
        is_whole = length == type.lanes and length in (4, 8) and not others
        if not (is_whole and _is_integer(type) and type.bits * length < _VECTOR_BITS):
            yield operation
            return
        builder, wide = narrow.builder, type._replace(bits=_VECTOR_BITS // length)
        size = "b" if type.bits == 8 else "h"
        address = Value(builder, pointer.type, f"address_{len(self._definitions)}h")
        advance = Operation("advance", address, (pointer, builder.constant(INDEX, offset)))
        self._definitions[address.name] = advance
        yield advance
        if operation.result is not None:
            self._widened[narrow.name] = loaded = Value(builder, wide, f"{narrow.name}h")
            yield Operation("intrinsic", loaded, (address,), _acle(f"vldr{size}q", wide, "s"))
            yield operation
            return
        source = self._operands(narrow, "convert")
        if source and _is_integer(source[0].type) and _is_full(source[0].type):
            store = _acle(f"vstr{size}q", wide, "sv")
            yield _replaced(operation, store, address, source[0])
        else:
            yield operation

    def _arithmetic(self, operation: Operation) -> Operation | None:
        result = operation.result
        if result is None or not _is_full(result.type):
            return None
        match operation.name, operation.arguments:
            case "convert", (narrow,) if narrow.name in self._widened:
                wide = self._widened[narrow.name]
                if (wide.type, result.type) == (_WORDS, _FLOATS):
                    return _replaced(operation, _conversion(_WORDS, _FLOATS), wide)
                name = "reinterpret" if _is_integer(result.type) else "convert"
                return Operation(name, result, (wide,)) if result.type.kind != Kind.BOOL else None
            case "convert", (source,) if {source.type, result.type} == {_WORDS, _FLOATS}:
                return _replaced(operation, _conversion(source.type, result.type), source)
            case "convert", (source,) if result.type == _WORDS and _is_integer(source.type):
                if splat := self._operands(source, "splat"):
                    return _replaced(operation, _acle("vdupq_n", _WORDS, "s"), *splat)
            case "select", (condition, yes, no):
                return self._select(operation, condition, yes, no)
            case name, (a, b) if name in _FLOAT_TESTS and a.type == _FLOATS:
                truths = (a.builder.constant(_WORDS, number) for number in (-1, 0))
                return _replaced(operation, _float_select(name, _WORDS), a, b, *truths)
            case "muladd", (a, b, addend) if result.type == _FLOATS:
                for vector, factor in ((a, b), (b, a)):
                    if (scalar := self._scalar(factor)) is not None:
                        bits = self._operands(scalar, "reinterpret")
                        if bits and bits[0].type == I32:
                            return _replaced(operation, _FACTOR_AS_BITS, addend, vector, *bits)
                        return _replaced(operation, _SCALAR_FACTOR, addend, vector, scalar)
                if (scalar := self._scalar(addend)) is not None:
                    return _replaced(operation, _SCALAR_ADDEND, a, b, scalar)
            case "add", (a, b) if result.type == _WORDS:
                for product, addend in ((a, b), (b, a)):
                    factors = self._operands(product, "multiply")
                    for vector, factor in zip(factors, factors[::-1], strict=True):
                        if splat := self._operands(factor, "splat"):
                            vmla = _acle("vmlaq_n", result.type, "vvs")
                            return _replaced(operation, vmla, addend, vector, *splat)
        return self._with_core_register(operation) if result.type == _WORDS else None

    def _with_core_register(self, operation: Operation) -> Operation | None:
        """Takes a scalar operand from a core register, which leaves the eight vectors for data."""
        if operation.name not in _SCALAR_OPERAND_FORMS:
            return None
        a, b = operation.arguments
        for vector, other in [(a, b)] if operation.name == "subtract" else [(a, b), (b, a)]:
            if (scalar := self._scalar(other)) is not None and vector.literal is None:
                intrinsic = _acle(_SCALAR_OPERAND_FORMS[operation.name], _WORDS, "vs")
                return _replaced(operation, intrinsic, vector, scalar)
        return None

    def _select(
        self, operation: Operation, condition: Value, yes: Value, no: Value
    ) -> Operation | None:
        sides = self._operands(condition, *_FLOAT_TESTS)
        if not sides or sides[0].lanes != yes.lanes or yes.type.kind is Kind.BOOL:
            return None
        test = self._definitions[condition.name].name
        if sides[0].type == _FLOATS:
            return _replaced(operation, _float_select(test, yes.type), *sides, yes, no)
        keys, choices = (list(map(value_key, two)) for two in (sides, (yes, no)))
        is_extreme = test in ("less", "greater") and choices in (keys, keys[::-1])
        if is_extreme and sides[0].type == yes.type:
            name = "vminq" if (choices == keys) == (test == "less") else "vmaxq"
            return _replaced(operation, _acle(name, yes.type, "vv"), *sides)
        return None

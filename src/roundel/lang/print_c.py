"""Prints recorded functions as C. Scalar code is plain C99; vectors need GCC 12 or Clang."""

import math
import struct
from collections.abc import Sequence

from roundel.lang.assembly import Routine
from roundel.lang.print_assembly import print_routine
from roundel.lang.syntax import Branch, Function, Loop, Operation, Statement, While, walk
from roundel.lang.types import U32, Kind, Type
from roundel.lang.values import Literal, Value

_ARITHMETIC = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "remainder": "%",
    "shift_left": "<<",
    "shift_right": ">>",
    "and": "&",
    "or": "|",
    "xor": "^",
}
_COMPARISONS = {
    "less": "<",
    "less_or_equal": "<=",
    "greater": ">",
    "greater_or_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
# Signed overflow is undefined in C, so these are done on unsigned numbers.
_WRAPPING = {"add", "subtract", "multiply", "shift_left"}


def print_c(functions: Sequence[Function]) -> str:
    """One translation unit. A function must come after those that it calls."""
    unit = _Unit({function.name for function in functions})
    bodies = [_FunctionPrinter(unit).print(function) for function in functions]
    includes = "".join(f"#include <{header}>\n" for header in sorted(unit.headers))
    return "\n".join([includes, *unit.declarations.values(), *bodies])


class _Unit:
    def __init__(self, defined: set[str]) -> None:
        self.defined = defined
        self.headers = {"stddef.h", "stdint.h", "string.h"}
        self.declarations: dict[object, str] = {}
        self.routines: dict[Routine, str] = {}

    def type(self, type: Type) -> str:
        """A vector of comparisons has all bits set where true; a single one is 0 or 1."""
        if type.pointee is not None:
            return f"{self.type(type.pointee)} *"
        if type.lanes == 1:
            floating = "double" if type.bits == 64 else "float"
            named = {Kind.FLOAT: floating, Kind.INDEX: "ptrdiff_t", Kind.BOOL: "int"}
            return named.get(type.kind, f"{'u' * (type.kind is Kind.UINT)}int{type.bits}_t")
        element = type.scalar._replace(kind=Kind.INT) if type.kind is Kind.BOOL else type.scalar
        name = f"{element.kind.value}{type.bits}x{type.lanes}"
        size = f"__attribute__((vector_size({type.bytes})))"
        self.declarations.setdefault(name, f"typedef {self.type(element)} {name} {size};")
        return name

    def number(self, type: Type, number: float) -> str:
        if type.is_float:
            if not math.isfinite(number):
                self.headers.add("math.h")
                return "NAN" if math.isnan(number) else f"({'-' * (number < 0)}INFINITY)"
            if type.bits == 64:
                return repr(float(number))
            (single,) = struct.unpack("f", struct.pack("f", number))
            return f"{single:#.9g}f"
        if type.kind is Kind.POINTER:
            return "NULL"
        if type.kind is Kind.BOOL:
            return str(-bool(number) if type.lanes > 1 else int(bool(number)))
        least, greatest = type.limits
        wrapped = (int(number) - least) % (greatest - least + 1) + least
        if type.bits == 64 and type.kind is not Kind.INDEX:
            macro = f"{'U' * (not type.is_signed)}INT64"
            return "INT64_MIN" if wrapped == -(2**63) else f"{macro}_C({wrapped})"
        if wrapped == -(2**31):
            return "INT32_MIN"
        return f"{wrapped}u" if type.scalar == U32 else str(wrapped)

    def literal(self, type: Type, literal: Literal) -> str:
        numbers = literal if isinstance(literal, tuple) else (literal,) * type.lanes
        lanes = ", ".join(self.number(type, number) for number in numbers)
        return lanes if type.lanes == 1 else f"(({self.type(type)}){{{lanes}}})"

    def routine(self, routine: Routine, arguments: Sequence[Value]) -> str:
        if routine not in self.routines:
            name = self.routines[routine] = f"{routine.stem}_{len(self.routines)}"
            types = [self.type(argument.type) for argument in arguments]
            self.declarations[name] = print_routine(routine, name, types)
        return self.routines[routine]

    def call(self, name: str, result: str, arguments: Sequence[Value], spelled: list[str]) -> str:
        if name not in self.defined:
            parameters = ", ".join(self.type(argument.type) for argument in arguments)
            self.declarations[name] = f"extern {result} {name}({parameters or 'void'});"
        return f"{name}({', '.join(spelled)})"


class _FunctionPrinter:
    def __init__(self, unit: _Unit) -> None:
        self.unit = unit
        self.lines: list[str] = []
        self.depth = 1
        self.used: set[str] = set()

    def print(self, function: Function) -> str:
        self.used = _used_names(function)
        for parameter in function.parameters:
            if parameter.name not in self.used:
                self.line(f"(void){parameter.name};")
        self.block(function.body)
        parameters = ", ".join(map(self.declaration, function.parameters)) or "void"
        linkage = "" if function.exported else "static "
        head = f"\n{linkage}{self.unit.type(function.result)} {function.name}({parameters}) {{"
        return "\n".join([head, *self.lines, "}\n"])

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def spell(self, value: Value) -> str:
        return value.name if value.literal is None else self.unit.literal(value.type, value.literal)

    def declaration(self, value: Value) -> str:
        return f"{self.unit.type(value.type)} {value.name}".replace("* ", "*")

    def nested(self, head: str, statements: list[Statement]) -> None:
        self.line(f"{head} {{")
        self.depth += 1
        self.block(statements)
        self.depth -= 1
        self.line("}")

    def block(self, statements: list[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Loop):
                i, start, stop = map(self.spell, statement[:3])
                head = f"for (ptrdiff_t {i} = {start}; {i} < {stop}; {i} += {statement.step})"
                self.nested(head, statement.body)
            elif isinstance(statement, While):
                leave = Branch(statement.condition, [], [Operation("break", None, ())])
                self.nested("for (;;)", [*statement.test, leave, *statement.body])
            elif isinstance(statement, Branch):
                self.nested(f"if ({self.spell(statement.condition)})", statement.then)
                if statement.otherwise:
                    self.nested("else", statement.otherwise)
            elif statement.result is None or statement.result.name not in self.used:
                if statement.result is None or statement.name == "call":
                    self.line(f"{self.effect(statement)};")
            else:
                self.line(f"{self.definition(statement, statement.result)};")

    def effect(self, operation: Operation) -> str:
        spelled = [self.spell(argument) for argument in operation.arguments]
        match operation.name, operation.arguments:
            case "store", (_, value):
                offset, count = operation.detail
                if value.lanes == 1:
                    return f"{spelled[0]}[{offset}] = {spelled[1]}"
                size = count * value.type.scalar.bytes
                return f"memcpy({spelled[0]} + {offset}, &{spelled[1]}, {size})"
            case "prefetch", _:
                address = f"(uintptr_t){spelled[0]} + (uintptr_t){spelled[1]}"
                return f"__builtin_prefetch((const void *)({address}), 0, 2)"
            case "move", _:
                return "memmove({}, {}, (size_t){})".format(*spelled)
            case "fill", _:
                return "memset({}, {}, (size_t){})".format(*spelled)
            case "routine", arguments:
                return f"{self.unit.routine(operation.detail, arguments)}({', '.join(spelled)})"
            case "declare", (slot, _):
                return f"{self.declaration(slot)} = {spelled[1]}"
            case "assign", _:
                return " = ".join(spelled)
            case "call", arguments:
                result = (
                    self.unit.type(operation.result.type)
                    if operation.result is not None
                    else "void"
                )
                return self.unit.call(operation.detail, result, arguments, spelled)
            case "break", _:
                return "break"
            case "return", _:
                return f"return {spelled[0]}"
        raise AssertionError(operation.name)

    def definition(self, operation: Operation, result: Value) -> str:
        declared, name, type = self.declaration(result), result.name, result.type
        match operation.name, operation.arguments:
            case "load", (pointer,) if type.lanes > 1:
                offset, count = operation.detail
                source = f"{self.spell(pointer)} + {offset}"
                cleared = " = {0}" * (count < type.lanes)
                return (
                    f"{declared}{cleared}; memcpy(&{name}, {source}, {count * type.scalar.bytes})"
                )
            case "reinterpret", (value,) if type.pointee is None and 1 in (type.lanes, value.lanes):
                source = f"&({self.unit.type(value.type)}){{{self.spell(value)}}}"
                source = source if value.lanes == 1 else f"&{self.spell(value)}"
                return f"{declared}; memcpy(&{name}, {source}, sizeof {name})"
            case "table", ():
                assert type.pointee is not None
                element = self.unit.type(type.pointee)
                entries = ", ".join(self.unit.number(type.pointee, e) for e in operation.detail)
                table = f"static const {element} {name}_entries[] = {{{entries}}}"
                return f"{table}; {declared} = ({element} *){name}_entries"
        return f"{declared} = {self.expression(operation, type)}"

    def expression(self, operation: Operation, type: Type) -> str:
        spelled = [self.spell(argument) for argument in operation.arguments]
        result = self.unit.type(type)
        match operation.name, operation.arguments:
            case name, _ if name in _COMPARISONS:
                return f"({result})({spelled[0]} {_COMPARISONS[name]} {spelled[1]})"
            case name, _ if name in _ARITHMETIC:
                return self.arithmetic(name, type, spelled)
            case "load", _:
                return f"{spelled[0]}[{operation.detail.offset}]"
            case "read", _:
                return spelled[0]
            case "advance", _:
                return " + ".join(spelled)
            case "convert", (value,):
                return self.conversion(spelled[0], value.type, type)
            case "reinterpret", _:
                return f"({result}){spelled[0]}"
            case "select", (condition, *_):
                return self.selection(condition, type, spelled[1], spelled[2])
            case "splat", _:
                lane = f"-{spelled[0]}" if type.kind is Kind.BOOL else spelled[0]
                return f"{{{', '.join([lane] * type.lanes)}}}"
            case "shuffle", _:
                picks = [str(pick or 0) for pick in operation.detail]
                return f"__builtin_shufflevector({', '.join(spelled + picks)})"
            case "lane", _:
                return f"{'!!' * (type.kind is Kind.BOOL)}{spelled[0]}[{operation.detail}]"
            case "math", _:
                self.unit.headers.add("math.h")
                lanes = [f"[{lane}]" for lane in range(type.lanes)] if type.lanes > 1 else [""]
                calls = ", ".join(f"{operation.detail}f({spelled[0]}{lane})" for lane in lanes)
                return calls if type.lanes == 1 else f"{{{calls}}}"
            case "muladd", _:
                return "{} * {} + {}".format(*spelled)
            case "intrinsic", _:
                self.unit.headers.add(operation.detail.header)
                return f"({result}){operation.detail.c.format(*spelled)}"
            case "call", arguments:
                return self.unit.call(operation.detail, result, arguments, spelled)
        raise AssertionError(operation.name)

    def arithmetic(self, name: str, type: Type, spelled: list[str]) -> str:
        plain = f" {_ARITHMETIC[name]} ".join(spelled)
        if type.kind not in (Kind.INT, Kind.UINT):
            return plain
        if name in _WRAPPING:
            # A narrow scalar would be promoted to a signed int.
            bits = max(type.bits, 32) if type.lanes == 1 else type.bits
            unsigned = self.unit.type(Type(Kind.UINT, bits, type.lanes))
            plain = f" {_ARITHMETIC[name]} ".join(f"({unsigned}){operand}" for operand in spelled)
        return f"({self.unit.type(type)})({plain})"

    def conversion(self, spelled: str, source: Type, wanted: Type) -> str:
        if wanted.lanes == 1:
            return f"({self.unit.type(wanted)}){spelled}"
        if source.kind is Kind.BOOL and wanted.kind is not Kind.BOOL:
            spelled = f"-{spelled}"
        return f"__builtin_convertvector({spelled}, {self.unit.type(wanted)})"

    def selection(self, condition: Value, type: Type, if_true: str, if_false: str) -> str:
        if condition.lanes == 1:
            return f"{self.spell(condition)} ? {if_true} : {if_false}"
        mask_type = Type(Kind.BOOL, type.bits, type.lanes)
        bits, mask = self.unit.type(mask_type), self.spell(condition)
        if condition.type != mask_type:
            mask = self.conversion(mask, condition.type, mask_type)
        chosen = f"({mask} & ({bits}){if_true}) | (~{mask} & ({bits}){if_false})"
        return f"({self.unit.type(type)})({chosen})"


def _used_names(function: Function) -> set[str]:
    """The values that have a bearing on what the function does."""
    statements = list(walk(function.body))
    used = {s.condition.name for s in statements if isinstance(s, Branch | While)}
    for statement in reversed(statements):
        if isinstance(statement, Loop):
            used.update((statement.start.name, statement.stop.name))
        elif isinstance(statement, Operation) and (
            statement.result is None or statement.result.name in used or statement.name == "call"
        ):
            used.update(argument.name for argument in statement.arguments)
    return used

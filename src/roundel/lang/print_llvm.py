"""Prints recorded functions as LLVM IR."""

import struct
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import count

from roundel.lang.legalize import legalized
from roundel.lang.syntax import Access, Branch, Function, Loop, Operation, Statement, While
from roundel.lang.targets.base import PORTABLE, Isa
from roundel.lang.types import BOOL, INDEX, Kind, Type
from roundel.lang.values import Literal, Value

# For signed, unsigned and float operands.
_INSTRUCTIONS = {
    "add": ("add", "add", "fadd"),
    "subtract": ("sub", "sub", "fsub"),
    "multiply": ("mul", "mul", "fmul"),
    "divide": ("sdiv", "udiv", "fdiv"),
    "remainder": ("srem", "urem", "frem"),
    "shift_left": ("shl", "shl", ""),
    "shift_right": ("ashr", "lshr", ""),
    "and": ("and", "and", ""),
    "or": ("or", "or", ""),
    "xor": ("xor", "xor", ""),
    "less": ("icmp slt", "icmp ult", "fcmp olt"),
    "less_or_equal": ("icmp sle", "icmp ule", "fcmp ole"),
    "greater": ("icmp sgt", "icmp ugt", "fcmp ogt"),
    "greater_or_equal": ("icmp sge", "icmp uge", "fcmp oge"),
    "equal": ("icmp eq", "icmp eq", "fcmp oeq"),
    "not_equal": ("icmp ne", "icmp ne", "fcmp une"),
}


def print_llvm(functions: Sequence[Function], isa: Isa = PORTABLE) -> str:
    """Returns one module, whose indices are as wide as the pointers of `isa`."""
    module = _Module({function.name for function in functions})
    bodies = [
        _FunctionPrinter(module, isa).print(legalized(function, isa.expansions))
        for function in functions
    ]
    # Without the width, LLVM splits 512-bit vectors on CPUs that prefer narrower ones.
    attributes = 'nounwind "min-legal-vector-width"="512"'
    if isa.flushes_subnormals:
        # Otherwise LLVM would turn a test of a float's bits into a comparison with zero.
        attributes += ' "denormal-fp-math"="dynamic,dynamic"'
    return "\n".join([*module.globals.values(), *bodies, f"attributes #0 = {{ {attributes} }}", ""])


@cache
def _type(type: Type) -> str:
    named = {
        Kind.FLOAT: {16: "half", 64: "double"}.get(type.bits, "float"),
        Kind.BFLOAT: "bfloat",
        Kind.BOOL: "i1",
        Kind.POINTER: "ptr",
    }
    scalar = named.get(type.kind, f"i{type.bits}")
    return scalar if type.lanes == 1 else f"<{type.lanes} x {scalar}>"


def _suffix(type: Type) -> str:
    """Returns the type as it is mangled into the name of an overloaded intrinsic."""
    scalar = f"{'f' if type.is_float else 'i'}{type.bits}"
    return scalar if type.lanes == 1 else f"v{type.lanes}{scalar}"


def _literal(type: Type, literal: Literal) -> str:
    if isinstance(literal, tuple):
        lanes = [f"{_type(type.scalar)} {_literal(type.scalar, number)}" for number in literal]
        return f"<{', '.join(lanes)}>" if type.lanes > 1 else _literal(type, literal[0])
    if type.lanes > 1:
        return f"splat ({_type(type.scalar)} {_literal(type.scalar, literal)})"
    if type.is_float:
        if type.bits == 32:
            (literal,) = struct.unpack("f", struct.pack("f", literal))
        return f"0x{struct.pack('>d', literal).hex()}"
    if type.kind is Kind.BOOL:
        return "true" if literal else "false"
    return "null" if type.kind is Kind.POINTER else str(int(literal))


def _bare(value: Value) -> str:
    return f"%{value.name}" if value.literal is None else _literal(value.type, value.literal)


@cache
def _mask(lanes: int, length: int) -> tuple[str, str]:
    """Returns the type and the literal of a mask for the leading lanes."""
    mask = BOOL.of(lanes)
    return _type(mask), _literal(mask, tuple(lane < length for lane in range(lanes)))


@lru_cache(maxsize=1024)
def _shuffle_mask(picks: tuple[int | None, ...], spare: int) -> str:
    lanes = ", ".join(f"i32 {spare if pick is None else pick}" for pick in picks)
    return f"<{len(picks)} x i32> <{lanes}>"


def _conversion(source: Type, result: Type) -> str:
    if source.kind is Kind.BOOL and not result.is_float:
        return "bitcast" if result.kind is Kind.BOOL else "zext"
    if source.is_float and result.is_float:
        return "fpext" if source.bits < result.bits else "fptrunc"
    if source.is_float:
        return "fptosi" if result.is_signed else "fptoui"
    if result.is_float:
        return "sitofp" if source.is_signed else "uitofp"
    if source.bits >= result.bits:
        return "trunc" if source.bits > result.bits else "bitcast"
    return "sext" if source.is_signed else "zext"


class _Module:
    def __init__(self, defined: set[str]) -> None:
        self.defined = defined
        self.globals: dict[object, str] = {}

    def call(self, name: str, result: str, arguments: Sequence[tuple[str, str]]) -> str:
        if name not in self.defined and name not in self.globals:
            self.globals[name] = f"declare {result} @{name}({', '.join(t for t, _ in arguments)})"
        return f"call {result} @{name}({', '.join(map(' '.join, arguments))})"

    def table(self, element: Type, entries: tuple[float, ...]) -> str:
        items = ", ".join(f"{_type(element)} {_literal(element, entry)}" for entry in entries)
        array = f"[{len(entries)} x {_type(element)}] [{items}]"
        line = f"@table_{len(self.globals)} = private constant {array}, align 64"
        return self.globals.setdefault(array, line).split()[0]


class _FunctionPrinter:
    def __init__(self, module: _Module, isa: Isa) -> None:
        self.index = INDEX._replace(bits=isa.pointer_bits)
        self.lowest_address = isa.lowest_address
        self.module = module
        self.lines: list[str] = []
        # Only allocations in the first block are promoted to registers.
        self.allocations: list[str] = []
        self.numbers = count()
        self.has_masks = True
        self.type_names: dict[Type, str] = {}

    def print(self, function: Function) -> str:
        self.has_masks = function.has_masks
        self.block(function.body)
        linkage = "" if function.exported else "internal "
        parameters = self.typed(*function.parameters)
        signature = f"{self.type_name(function.result)} @{function.name}({parameters})"
        tuning = f' "tune-cpu"="{function.tuning}"' if function.tuning else ""
        head = f"define {linkage}{signature} #0{tuning} {{"
        return "\n".join([head, *self.allocations, *self.lines, "unreachable", "}"])

    def sized(self, type: Type) -> Type:
        """Gives an index the width of the target's pointers."""
        return self.index.of(type.lanes) if type.kind is Kind.INDEX else type

    def type_name(self, type: Type) -> str:
        if (name := self.type_names.get(type)) is None:
            name = self.type_names[type] = _type(self.sized(type))
        return name

    def pointee(self, pointer: Value) -> str:
        assert pointer.type.pointee is not None
        return self.type_name(pointer.type.pointee)

    def typed(self, *values: Value) -> str:
        return ", ".join([f"{self.type_name(value.type)} {_bare(value)}" for value in values])

    def temporary(self, instruction: str) -> str:
        name = f"%.{next(self.numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def block(self, statements: list[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Operation):
                if (result := statement.result) is None:
                    self.lines.append(self.effect(statement))
                else:
                    instruction = self.instruction(statement, result.type)
                    self.lines.append(f"%{result.name} = {instruction}")
            elif isinstance(statement, Loop):
                self.loop(statement)
            elif isinstance(statement, While):
                self.while_(statement)
            else:
                self.branch(statement)

    def loop(self, loop: Loop) -> None:
        # Printed with the test at the bottom, since no pass that would rotate it is run.
        i, start, stop = f"%{loop.counter.name}", _bare(loop.start), _bare(loop.stop)
        label, index = loop.counter.name, self.type_name(INDEX)
        self.lines += [
            f"br label {i}.guard\n{label}.guard:",
            f"{i}.any = icmp slt {index} {start}, {stop}",
            f"br i1 {i}.any, label {i}.body, label {i}.done\n{label}.body:",
        ]
        head = len(self.lines)
        self.block(loop.body)
        # The increment goes in the body's last block. Given a block of its own, LLVM would sink the
        # body's arithmetic into it, in an order that needs many more registers.
        labels = (line for line in reversed(self.lines) if line.endswith(":"))
        last = next(labels).splitlines()[-1].removesuffix(":")
        self.lines.insert(head, f"{i} = phi {index} [{start}, {i}.guard], [{i}.next, %{last}]")
        self.lines += [
            f"{i}.next = add nsw {index} {i}, {loop.step}",
            f"{i}.more = icmp slt {index} {i}.next, {stop}",
            f"br i1 {i}.more, label {i}.body, label {i}.done\n{label}.done:",
        ]

    def while_(self, loop: While) -> None:
        label = f"while.{next(self.numbers)}"
        self.lines.append(f"br label %{label}\n{label}:")
        self.block(loop.test)
        jump = f"br {self.typed(loop.condition)}, label %{label}.body, label %{label}.done"
        self.lines.append(f"{jump}\n{label}.body:")
        self.block(loop.body)
        self.lines.append(f"br label %{label}\n{label}.done:")

    def branch(self, branch: Branch) -> None:
        label = f"if.{next(self.numbers)}"
        self.lines.append(f"br {self.typed(branch.condition)}, label %{label}.0, label %{label}.1")
        for number, arm in enumerate((branch.then, branch.otherwise)):
            self.lines.append(f"{label}.{number}:")
            self.block(arm)
            self.lines.append(f"br label %{label}.done")
        self.lines.append(f"{label}.done:")

    def call(self, name: str, result: str, arguments: Sequence[Value]) -> str:
        return self.module.call(
            name, result, [(self.type_name(a.type), _bare(a)) for a in arguments]
        )

    def address(self, pointer: Value, access: Access) -> str:
        if not access.offset:
            return _bare(pointer)
        assert pointer.type.pointee is not None
        element, size = self.pointee(pointer), pointer.type.pointee.bytes
        # WebAssembly's loads and stores can add the offset themselves only if it does not wrap.
        flag = "nuw " if 0 < access.offset * size <= self.lowest_address else ""
        return self.temporary(
            f"getelementptr {flag}{element}, {self.typed(pointer)}, i64 {access.offset}"
        )

    def pieces(self, address: str, type: Type, length: int) -> Iterator[tuple[str, str, str, int]]:
        """Covers the leading lanes by integers, the largest first, so that each is a whole lane.

        Yields its address, its type, a vector of such that is as large as `type`, and its lane.
        """
        done, size = 0, length * type.scalar.bytes
        while done < size:
            piece = min(1 << ((size - done).bit_length() - 1), 8)
            place = self.temporary(f"getelementptr i8, ptr {address}, i64 {done}")
            yield place, f"i{8 * piece}", f"<{type.bytes // piece} x i{8 * piece}>", done // piece
            done += piece

    def mask(self, lanes: int, access: Access, limit: Value | None = None) -> tuple[str, str]:
        """Returns the type and the value of the mask for a load or store."""
        if limit is None:
            return _mask(lanes, access.length)
        word, mask = self.type_name(limit.type), _type(BOOL.of(lanes))
        bits = self.temporary(f"xor {word} {self.temporary(f'shl {word} -1, {_bare(limit)}')}, -1")
        if word != f"i{lanes}":
            bits = self.temporary(f"trunc {word} {bits} to i{lanes}")
        return mask, self.temporary(f"bitcast i{lanes} {bits} to {mask}")

    def load_pieces(self, address: str, type: Type, length: int) -> str:
        if type.bytes <= 4:
            # No CPU has vectors so small, and LLVM would widen each lane.
            loaded = self.temporary(f"load i{length * type.bits}, ptr {address}, align 1")
            padded = self.temporary(f"zext i{length * type.bits} {loaded} to i{8 * type.bytes}")
            return f"bitcast i{8 * type.bytes} {padded} to {self.type_name(type)}"
        whole = f"{self.type_name(type)} zeroinitializer"
        for place, piece, vector, lane in self.pieces(address, type, length):
            so_far = self.temporary(f"bitcast {whole} to {vector}")
            loaded = self.temporary(f"load {piece}, ptr {place}, align 1")
            inserted = f"insertelement {vector} {so_far}, {piece} {loaded}, i32 {lane}"
            whole = f"{vector} {self.temporary(inserted)}"
        return f"bitcast {whole} to {self.type_name(type)}"

    def store_pieces(self, address: str, value: Value, length: int) -> str:
        stores = []
        for place, piece, vector, lane in self.pieces(address, value.type, length):
            whole = self.temporary(f"bitcast {self.typed(value)} to {vector}")
            part = self.temporary(f"extractelement {vector} {whole}, i32 {lane}")
            stores.append(f"store {piece} {part}, ptr {place}, align 1")
        return "\n".join(stores)

    def effect(self, operation: Operation) -> str:
        match operation.name, operation.arguments:
            case "store", (pointer, value, *limit):
                address = self.address(pointer, operation.detail)
                if operation.detail.length == value.lanes and not limit:
                    return f"store {self.typed(value)}, ptr {address}, align 1"
                if not self.has_masks and not limit:
                    return self.store_pieces(address, value, operation.detail.length)
                mask = self.mask(value.lanes, operation.detail, *limit)
                arguments = [(self.type_name(value.type), _bare(value)), ("ptr", address), mask]
                return self.module.call(
                    f"llvm.masked.store.{_suffix(value.type)}.p0", "void", arguments
                )
            case "prefetch", (pointer, distance):
                address = self.temporary(f"getelementptr i8, {self.typed(pointer, distance)}")
                writes = str(int(operation.detail))
                arguments = [("ptr", address), ("i32", writes), ("i32", "2"), ("i32", "1")]
                return self.module.call("llvm.prefetch.p0", "void", arguments)
            case "schedule_barrier", vectors:
                constraints = ",".join(["w"] * len(vectors) + ["~{memory}"])
                return f'call void asm sideeffect "", "{constraints}"({self.typed(*vectors)})'
            case "declare" | "assign", (slot, value):
                if operation.name == "declare":
                    self.allocations.append(f"%{slot.name} = alloca {self.type_name(slot.type)}")
                return f"store {self.typed(value)}, ptr %{slot.name}"
            case "atomic_store", (pointer, value):
                operands, order = self.typed(value, pointer), operation.detail
                return f"store atomic {operands} {order}, align {value.type.bytes}"
            case "call", values:
                return self.call(operation.detail, "void", values)
            case "return", (value,):
                return f"ret {self.typed(value)}\nafter.{next(self.numbers)}:"
        raise AssertionError(operation.name)

    def instruction(self, operation: Operation, type: Type) -> str:
        detail, result = operation.detail, self.type_name(type)
        match operation.name, operation.arguments:
            case name, (a, b) if name in _INSTRUCTIONS:
                signed, unsigned, floating = _INSTRUCTIONS[name]
                chosen = floating if a.type.is_float else signed if a.type.is_signed else unsigned
                return f"{chosen} {self.typed(a)}, {_bare(b)}"
            case "load", (pointer, *limit):
                address = self.address(pointer, detail)
                if detail.length == type.lanes and not limit:
                    return f"load {result}, ptr {address}, align 1"
                if not self.has_masks and not limit:
                    return self.load_pieces(address, type, detail.length)
                mask = self.mask(type.lanes, detail, *limit)
                arguments = [("ptr", address), mask, (result, "zeroinitializer")]
                return self.module.call(f"llvm.masked.load.{_suffix(type)}.p0", result, arguments)
            case "read", (slot,):
                return f"load {result}, ptr %{slot.name}"
            case "advance", (pointer, elements):
                element = self.pointee(pointer)
                step = f"getelementptr {element}, {self.typed(pointer, elements)}"
                # This call does nothing, but strength reduction cannot see through it. That pass
                # would give each load of a tile its own running pointer, and spill them all.
                opaque = "llvm.strip.invariant.group.p0"
                return self.module.call(opaque, "ptr", [("ptr", self.temporary(step))])
            case "table", ():
                assert type.pointee is not None
                return f"bitcast ptr {self.module.table(type.pointee, detail)} to ptr"
            case "convert", (value,):
                opcode = _conversion(self.sized(value.type), self.sized(type))
                return f"{opcode} {self.typed(value)} to {result}"
            case "reinterpret", (value,):
                return f"bitcast {self.typed(value)} to {result}"
            case "after_loads", values:
                return f'call {result} asm sideeffect "", "=w,0,~{{memory}}"({self.typed(*values)})'
            case "select", values:
                return f"select {self.typed(*values)}"
            case "splat", (value,):
                first = self.temporary(f"insertelement {result} poison, {self.typed(value)}, i32 0")
                picks = f"<{type.lanes} x i32> zeroinitializer"
                return f"shufflevector {result} {first}, {result} poison, {picks}"
            case "shuffle", (a, b):
                return self.shuffle(a, b, detail)
            case "lane", (value,):
                return f"extractelement {self.typed(value)}, i32 {detail}"
            case "math", values:
                return self.call(f"llvm.{detail}.{_suffix(type)}", result, values)
            case "muladd", values:
                return self.call(f"llvm.fmuladd.{_suffix(type)}", result, values)
            case "intrinsic", values:
                return self.call(detail.llvm, result, values)
            case "atomic_load", (pointer,):
                return f"load atomic {result}, {self.typed(pointer)} seq_cst, align {type.bytes}"
            case "atomic_add", values:
                return f"atomicrmw add {self.typed(*values)} seq_cst"
            case "compare_exchange", (pointer, old, new):
                both = self.temporary(f"cmpxchg {self.typed(pointer, old, new)} seq_cst seq_cst")
                return f"extractvalue {{ {self.type_name(old.type)}, i1 }} {both}, 1"
            case "address_of", ():
                return f"bitcast ptr @{detail} to ptr"
            case "call_through", (address, *rest):
                return f"call {result} {_bare(address)}({self.typed(*rest)})"
            case "call", values:
                return self.call(detail, result, values)
        raise AssertionError(operation.name)

    def shuffle(self, a: Value, b: Value, picks: Sequence[int | None]) -> str:
        # Poison in a spare lane could spread through a reinterpretation, or make a division
        # undefined. A lane of undef is merely arbitrary, and as free.
        spare = a.lanes if a is b else 0
        second = f"{self.type_name(a.type)} undef" if a is b and None in picks else self.typed(b)
        return f"shufflevector {self.typed(a)}, {second}, {_shuffle_mask(tuple(picks), spare)}"

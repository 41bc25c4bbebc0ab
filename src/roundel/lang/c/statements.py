"""Prints the body of one function, inlining each single-use value into the expression using it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from roundel.lang.c import microcontroller
from roundel.lang.c.expressions import (
    Code,
    ExpressionPrinter,
    Precedence,
    advanced,
    called,
    element,
    number,
)
from roundel.lang.c.flow import VARIABLE_WRITES, Flow
from roundel.lang.c.names import Namer, stem_for, stem_of
from roundel.lang.c.prelude import Prelude
from roundel.lang.syntax import Branch, Loop, Operation, Statement, While, walk
from roundel.lang.types import Kind
from roundel.lang.values import Value

#: A longer expression gets a name.
_MAX_INLINED_LENGTH = 56
_COUNTERS = "ijklmn"
#: Among the names of variables that an expression reads, this stands for all memory.
_MEMORY = ""
#: Operations that print an operand more than once, or take its address.
_NEED_NAMES = ("splat", "shuffle")
#: Operations whose line is still easy to read with a conditional expression in it.
_TAKE_CONDITIONALS = (*VARIABLE_WRITES, "store", "return")


@dataclass
class _Pending:
    """An expression that has not been printed yet, because it may be inlined at its use."""

    value: Value
    code: Code
    #: What must not change before it is printed.
    reads: frozenset[str]
    uses_left: int


class Body:
    """Prints statements into `lines`.

    `call` formats a call or a routine, given its arguments and whether each is const. The values
    named in `contractible` pass a barrier that keeps them from being fused with a sum.
    """

    def __init__(
        self,
        flow: Flow,
        prelude: Prelude,
        written: set[str],
        call: Callable[[Operation, Sequence[Code], Sequence[bool]], Code],
        *,
        returns: bool,
        contractible: Collection[str],
        inline_operands: bool,
    ) -> None:
        self._flow, self._prelude, self._written = flow, prelude, written
        self._call, self._returns = call, returns
        self._expressions = ExpressionPrinter(prelude, flow.ranges)
        self._contractible = contractible
        self._inline_operands = inline_operands
        self._namer = Namer()
        self._names: dict[str, str] = {}
        self._stems: dict[str, str] = {}
        self._pending: dict[str, _Pending] = {}
        #: What the operands of the statement in hand read.
        self._reads: set[str] = set()
        self._depth, self._loops = 1, 0
        self.lines: list[str] = []
        for counter in _COUNTERS:
            self._namer(counter)

    def declare(self, value: Value, stem: str = "") -> str:
        self._stems[value.name] = stem or self._stems.get(value.name) or stem_of(value.name)
        name = self._names[value.name] = self._namer(self._stems[value.name])
        return f"{self._type(value)} {name}".replace("* ", "*")

    def name(self, value: Value) -> str:
        return self._names[value.name]

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def block(self, statements: Sequence[Statement], last: Statement | None = None) -> None:
        """Prints a block. `last` is a statement that belongs to it, but that the caller prints."""
        here = {id(statement) for statement in (*statements, last)}
        for statement in statements:
            self._reads = set()
            if isinstance(statement, Loop):
                self._loop(statement)
            elif isinstance(statement, While):
                self._while(statement)
            elif isinstance(statement, Branch):
                self._branch(statement)
            elif statement.result is None or statement.name == "call":
                self._effect(statement)
            else:
                self._define(statement, statement.result, here)

    def _type(self, value: Value) -> str:
        return self._prelude.type(value.type, const=value.name not in self._written)

    def _format(self, value: Value, *, converted: bool = False) -> Code:
        if value.literal is not None:
            return self._expressions.literal(value, converted=converted)
        if pending := self._pending.get(value.name):
            self._reads |= pending.reads
            pending.uses_left -= 1
            if not pending.uses_left:
                del self._pending[value.name]
            return pending.code
        return Code(self._names[value.name])

    def _flush(self, changed: set[str]) -> None:
        """Assigns to variables the pending values that read what is about to change."""
        for name, pending in list(self._pending.items()):
            if not changed.isdisjoint(pending.reads):
                del self._pending[name]
                self.line(f"{self.declare(pending.value)} = {pending.code.text};")

    def _flush_before(self, statement: Statement) -> None:
        changed = set()
        for inner in walk([statement]):
            if isinstance(inner, Operation) and inner.name in VARIABLE_WRITES:
                changed.add(inner.arguments[0].name)
            elif isinstance(inner, Operation) and (inner.result is None or inner.name == "call"):
                changed.add(_MEMORY)
        self._flush(changed)

    @contextmanager
    def _braces(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def _loop(self, loop: Loop) -> None:
        self._flush_before(loop)
        start, stop = self._format(loop.start), self._format(loop.stop)
        i = _COUNTERS[self._loops] if self._loops < len(_COUNTERS) else self._namer("i")
        self._names[loop.counter.name], self._stems[loop.counter.name] = i, "index"
        step = f"{i}++" if loop.step == 1 else f"{i} += {loop.step}"
        self._loops += 1
        test = f"{i} < {stop.within(Precedence.SUM)}"
        with self._braces(f"for (ptrdiff_t {i} = {start.text}; {test}; {step})"):
            self.block(loop.body)
        self._loops -= 1

    def _while(self, loop: While) -> None:
        self._flush_before(loop)
        with self._braces("for (;;)"):
            head = len(self.lines)
            self.block(loop.test, loop)
            condition = self._format(loop.condition)
            if len(self.lines) == head:
                self.lines[-1] = self.lines[-1].replace("for (;;)", f"while ({condition.text})")
            else:
                self.line(f"if (!{condition.within(Precedence.ATOM)}) break;")
            self._flush_before(loop)
            self.block(loop.body)

    def _branch(self, branch: Branch) -> None:
        condition = self._format(branch.condition)
        self._flush_before(branch)
        with self._braces(f"if ({condition.text})"):
            self.block(branch.then)
        if branch.otherwise:
            self.lines.pop()
            with self._braces("} else"):
                self.block(branch.otherwise)

    def _effect(self, operation: Operation) -> None:
        arguments, library = operation.arguments, self._prelude.library
        converted = operation.name not in ("intrinsic", "prefetch")
        inputs = arguments[1:] if operation.name in VARIABLE_WRITES else arguments
        codes = [self._format(value, converted=converted) for value in inputs]
        self._flush_before(operation)
        if operation.name in VARIABLE_WRITES and self._loses_const(*arguments):
            codes = [codes[0].cast(self._type(arguments[0]))]
        match operation.name:
            case "declare":
                stem = stem_of(arguments[0].name).replace("var", self._role(arguments[0]))
                text = f"{self.declare(arguments[0], stem)} = {codes[0].text}"
            case "assign":
                text = _assignment(self.name(arguments[0]), codes[0])
            case "store" if arguments[1].lanes == 1:
                text = f"{element(codes[0], operation.detail.offset).text} = {codes[1].text}"
            case "store":
                offset, count = operation.detail
                place = advanced(codes[0], number(offset))
                size = _byte_count(count, arguments[1], codes[2:])
                text = f"{library('memcpy')}({place.text}, &{codes[1].text}, {size})"
            case "move" | "fill":
                size_t = codes[2] if arguments[2].literal is not None else codes[2].cast("size_t")
                function = library("memmove" if operation.name == "move" else "memset")
                text = called(function, *codes[:2], size_t).text
            case "prefetch":
                address = " + ".join(code.cast("uintptr_t").text for code in codes)
                text = f"__builtin_prefetch((const void *)({address}), 0, 2)"
            case "schedule_barrier":
                barriers = (
                    microcontroller.schedule_barrier(self._prelude, a.type) for a in arguments
                )
                text = "; ".join(call.text for call in map(called, barriers, codes))
            case "intrinsic":
                text = self._expressions.intrinsic(operation, codes).text
            case "call" | "routine":
                const = [value.name not in self._written for value in arguments]
                text = self._call(operation, codes, const).text
                if operation.result is not None and operation.result.name in self._flow.readers:
                    text = f"{self.declare(operation.result, 'status')} = {text}"
            case "return" if self._returns:
                text = f"return {codes[0].text}"
            case "return":
                if self._depth == 1:
                    return
                text = "return"
            case _:
                raise AssertionError(operation.name)
        self.line(f"{text};")

    def _loses_const(self, variable: Value, value: Value) -> bool:
        return variable.name in self._written and value.name not in self._written

    def _role(self, variable: Value) -> str:
        kind = variable.type.kind
        return {Kind.POINTER: "cursor", Kind.INDEX: "position", Kind.BOOL: "flag"}.get(kind, "acc")

    def _define(self, operation: Operation, result: Value, here: set[int]) -> None:
        arguments = operation.arguments
        first = self._stems.get(arguments[0].name, "value") if arguments else ""
        self._stems[result.name] = stem_for(operation, first)
        if operation.name == "table":
            self._table(operation, result)
            return
        codes = [self._format(a, converted=_converts_implicitly(operation, a)) for a in arguments]
        if operation.name == "load" and result.lanes > 1:
            offset, count = operation.detail
            source, size = advanced(codes[0], number(offset)), _byte_count(count, result, codes[1:])
            initializer = " = {0}" if count < result.lanes or codes[1:] else ""
            self.line(f"{self.declare(result)}{initializer};")
            copy = self._prelude.library("memcpy")
            self.line(f"{copy}(&{self.name(result)}, {source.text}, {size});")
            return
        code = self._expressions.result(operation, codes, self._type(result))
        if result.name in self._contractible:
            code = called(self._prelude.rounded(result.type), code)
        has_pointers = any(argument.type.pointee is not None for argument in arguments)
        if operation.name == "read":
            self._reads.add(arguments[0].name)
        elif operation.name == "load" or (operation.name == "intrinsic" and has_pointers):
            self._reads.add(_MEMORY)
        readers = self._flow.readers[result.name]
        if operation.name == "read" or (
            self._inline_operands
            and len(readers) == 1
            and id(readers[0]) in here
            and _can_inline(readers[0], result, code)
        ):
            self._pending[result.name] = _Pending(
                result, code, frozenset(self._reads), len(readers)
            )
        else:
            self.line(f"{self.declare(result)} = {code.text};")

    def _table(self, operation: Operation, result: Value) -> None:
        entry = result.type.pointee
        assert entry is not None
        self._names[result.name] = self._prelude.table(entry, operation.detail)


def _converts_implicitly(operation: Operation, literal: Value) -> bool:
    """Returns whether C's implicit conversions give a literal operand the right type."""
    if operation.name in ("intrinsic", "select") or len(operation.arguments) != 2:
        return False
    if operation.name in ("min", "max"):
        return True
    a, b = operation.arguments
    if operation.name.startswith("shift"):
        return literal is b and a is not b
    return literal.type.is_signed and (a.literal is None or b.literal is None)


def _can_inline(reader: Statement, value: Value, code: Code) -> bool:
    if not isinstance(reader, Operation):
        # A loop's end is evaluated at every iteration.
        is_cheap = code.precedence <= Precedence.SUM and "[" not in code.text
        return is_cheap or not isinstance(reader, Loop)
    if reader.name in _NEED_NAMES or len(code.text) > _MAX_INLINED_LENGTH:
        return False
    if value.lanes > 1 and reader.name in ("store", "math", "lane"):
        return False
    if reader.name == "select" and value.lanes > 1 and reader.arguments[0] is value:
        return False
    return code.precedence < Precedence.CONDITIONAL or reader.name in _TAKE_CONDITIONALS


def _assignment(name: str, code: Code) -> str:
    if code.parts and code.parts[0].text == name and code.parts[1] in (*"+-*/&|^", "<<", ">>"):
        return f"{name} {code.parts[1]}= {code.parts[2].text}"
    return f"{name} = {code.text}"


def _byte_count(count: int, vector: Value, limit: Sequence[Code]) -> str:
    """Returns the bytes that a load or store touches, given its run-time limit if it has one."""
    size = vector.type.scalar.bytes
    return f"(size_t)({limit[0].text}) * {size}" if limit else str(count * size)

"""Moves address arithmetic out of loops: loop-invariant code motion, with value numbering.

With fixed shapes a stride is a constant, which LLVM's code generator folds into its addresses. With
symbolic ones it is a product of arguments, which the code generator would compute again in the
innermost loop. Only operations that cannot trap are moved, so they may leave a branch too.
"""

from roundel.lang.syntax import Branch, Function, Loop, Operation, Statement, While
from roundel.lang.types import Kind
from roundel.lang.values import Value

_MOVABLE = {"add", "subtract", "multiply", "advance", "reinterpret", "select", "less", "greater"}
_DIVISIONS = {"divide", "remainder"}


def hoist_invariants(function: Function) -> None:
    """Computes each index and address once, in the outermost block that has its operands."""
    function.body[:] = _Hoister().block(function.body)


def _is_movable(operation: Operation) -> bool:
    if operation.name in _DIVISIONS:
        divisor = operation.arguments[1].literal
        if not isinstance(divisor, int) or divisor < 1:
            return False
    elif operation.name not in _MOVABLE:
        return False
    type = operation.arguments[-1].type
    return type.kind in (Kind.INDEX, Kind.POINTER) and type.lanes == 1


class _Hoister:
    def __init__(self) -> None:
        #: The open blocks, outermost first. A loop joins its block only after its invariants.
        self._blocks: list[list[Statement]] = []
        #: For each open block, the results of the movable operations in it.
        self._computed: list[dict[tuple[object, ...], Value]] = []
        #: The depth of the block that defines each value. Parameters and literals have 0.
        self._depths: dict[str, int] = {}
        self._duplicates: dict[str, Value] = {}

    def block(self, statements: list[Statement]) -> list[Statement]:
        self._open(statements)
        return self._close()

    def _open(self, statements: list[Statement]) -> None:
        self._blocks.append([])
        self._computed.append({})
        for statement in statements:
            if isinstance(statement, Operation):
                self._place(statement)
            else:
                compound = self._compound(statement)
                self._blocks[-1].append(compound)

    def _close(self) -> list[Statement]:
        self._computed.pop()
        return self._blocks.pop()

    def _value(self, value: Value) -> Value:
        return self._duplicates.get(value.name, value)

    def _compound(self, statement: Loop | Branch | While) -> Statement:
        if isinstance(statement, Loop):
            self._depths[statement.counter.name] = len(self._blocks)
            start, stop = self._value(statement.start), self._value(statement.stop)
            return statement._replace(start=start, stop=stop, body=self.block(statement.body))
        if isinstance(statement, Branch):
            then, otherwise = self.block(statement.then), self.block(statement.otherwise)
            return Branch(self._value(statement.condition), then, otherwise)
        # The body may use what the test computes, so the test stays open around it.
        self._open(statement.test)
        body = self.block(statement.body)
        return While(self._close(), self._value(statement.condition), body)

    def _place(self, operation: Operation) -> None:
        name, result, given, detail = operation
        arguments = tuple([self._duplicates.get(value.name, value) for value in given])
        depth = len(self._blocks) - 1
        if result is not None:
            if _is_movable(operation):
                depth = max([self._depths.get(value.name, 0) for value in arguments])
                key = name, result.type, *[value.name or value.literal for value in arguments]
                if (first := self._computed[depth].setdefault(key, result)) is not result:
                    self._duplicates[result.name] = first
                    return
            self._depths[result.name] = depth
        self._blocks[depth].append(Operation(name, result, arguments, detail))

"""Simplifies a function by constant folding and dead-code elimination, and finds its use-defs."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress

from roundel.lang.c.ranges import Ranges
from roundel.lang.syntax import (
    Branch,
    Function,
    Loop,
    Operation,
    Statement,
    While,
    map_blocks,
    walk,
)
from roundel.lang.types import Kind
from roundel.lang.values import Value

#: Operations whose first operand is the variable that they write.
VARIABLE_WRITES = ("declare", "assign")
#: Operations whose result aliases one of their pointer operands.
_ALIASING = ("advance", "reinterpret", "select", "read")


class Flow:
    """A simplified function with the uses of each value.

    `used_parameters` says, for each earlier function, which of its parameters remain.
    """

    def __init__(self, function: Function, used_parameters: Mapping[str, Sequence[bool]]) -> None:
        self.function = function
        self.ranges = Ranges()
        self._used_parameters = used_parameters
        self._replacements: dict[str, Value] = {}
        self._comparisons: dict[str, Operation] = {}
        body = self._simplified(function.body)
        self.body = _without_dead_code(body, _live_names(body))
        #: The statements that read each value, once for each use.
        self.readers: dict[str, list[Statement]] = defaultdict(list)
        for statement in walk(self.body):
            for value in operands(statement):
                self.readers[value.name].append(statement)
        #: For each parameter, whether it stays in the signature.
        self.kept = [function.exported or p.name in self.readers for p in function.parameters]

    @property
    def has_floats(self) -> bool:
        return any(value.type.is_float for s in walk(self.body) for value in operands(s))

    def operations(self, *names: str) -> Iterator[Operation]:
        return (s for s in walk(self.body) if isinstance(s, Operation) and s.name in names)

    def _simplified(self, block: Sequence[Statement]) -> list[Statement]:
        """Returns the block with constants folded, and the branches on them resolved."""
        statements: list[Statement] = []
        for statement in block:
            if isinstance(statement, Loop):
                start, stop = self._resolve(statement.start), self._resolve(statement.stop)
                body = self._simplified(statement.body)
                statements.append(statement._replace(start=start, stop=stop, body=body))
            elif isinstance(statement, While):
                test, body = self._simplified(statement.test), self._simplified(statement.body)
                statements.append(While(test, self._resolve(statement.condition), body))
            elif isinstance(statement, Branch):
                condition = self._resolve(statement.condition)
                then, otherwise = map(self._simplified, (statement.then, statement.otherwise))
                if condition.literal is None:
                    statements.append(Branch(condition, then, otherwise))
                else:
                    statements += then if condition.literal else otherwise
            elif operation := self._fold(statement):
                statements.append(operation)
            if statements and getattr(statements[-1], "name", "") == "return":
                break
        return statements

    def _resolve(self, value: Value) -> Value:
        return self._replacements.get(value.name, value)

    def _fold(self, operation: Operation) -> Operation | None:
        """Returns the operation with its operands replaced, or None if it folds away."""
        arguments = tuple(map(self._resolve, operation.arguments))
        if operation.name == "call" and operation.detail in self._used_parameters:
            arguments = tuple(compress(arguments, self._used_parameters[operation.detail]))
        operation, result = operation._replace(arguments=arguments), operation.result
        if result is None:
            return operation
        if result.type.kind is Kind.BOOL and (truth := self.ranges.outcome(operation)) is not None:
            self._replacements[result.name] = result.builder.constant(result.type, truth)
        elif operation.name == "select" and isinstance(arguments[0].literal, int):
            self._replacements[result.name] = arguments[1 if arguments[0].literal else 2]
        else:
            operation = self._as_min_or_max(operation, result)
            self.ranges.record(operation)
            if (known := self.ranges.only_value(result)) is None:
                return operation
            self._replacements[result.name] = result.builder.constant(result.type, known)
        return None

    def _as_min_or_max(self, operation: Operation, result: Value) -> Operation:
        """Turns a scalar select between the two sides of its condition into "min" or "max"."""
        if operation.name in ("less", "greater"):
            self._comparisons[result.name] = operation
        if operation.name != "select" or result.lanes > 1 or result.type.pointee:
            return operation
        condition, other, default = operation.arguments
        comparison = self._comparisons.get(condition.name)
        if comparison is None or any(side.type != result.type for side in comparison.arguments):
            return operation
        sides, choices = (
            list(map(value_key, two)) for two in (comparison.arguments, (other, default))
        )
        if choices not in (sides, sides[::-1]):
            return operation
        is_least = (choices == sides) == (comparison.name == "less")
        return operation._replace(name="min" if is_least else "max", arguments=(default, other))

    def written(
        self, read_only: Collection[str], writes: Callable[[Operation], Sequence[Value]]
    ) -> set[str]:
        """Returns the pointers that cannot be const. `writes` gives those of one statement."""
        sources: dict[str, list[str]] = defaultdict(list)
        constant = set(read_only)
        pending: list[str] = []
        for operation in (s for s in walk(self.body) if isinstance(s, Operation)):
            result = operation.result
            pointers = [a.name for a in operation.arguments if a.type.pointee is not None]
            if operation.name in VARIABLE_WRITES:
                sources[operation.arguments[0].name] += pointers[1:]
            elif result is not None and operation.name == "table":
                constant.add(result.name)
            elif result is not None and operation.name in _ALIASING:
                sources[result.name] += pointers
                if constant.issuperset(pointers):
                    constant.add(result.name)
            else:
                pending += [value.name for value in writes(operation)]
        written: set[str] = set()
        while pending:
            if (name := pending.pop()) not in written and name not in constant:
                written.add(name)
                pending += sources[name]
        return written


def value_key(value: Value) -> str:
    """Returns a key that is equal for two uses of one value, or of one literal."""
    return value.name if value.literal is None else repr(value.literal)


def operands(statement: Statement) -> Sequence[Value]:
    """Returns the values that a statement itself reads."""
    if isinstance(statement, Loop):
        return statement.start, statement.stop
    if isinstance(statement, Branch | While):
        return (statement.condition,)
    return statement.arguments[1:] if statement.name in VARIABLE_WRITES else statement.arguments


def _is_needed(statement: Statement, live: set[str]) -> bool:
    if not isinstance(statement, Operation) or statement.name == "call":
        return True
    if statement.name in VARIABLE_WRITES:
        return statement.arguments[0].name in live
    return statement.result is None or statement.result.name in live


def _live_names(body: list[Statement]) -> set[str]:
    """Computes liveness, by iterating to a fixed point."""
    statements = list(walk(body))
    live = {s.condition.name for s in statements if isinstance(s, While)}
    count = -1
    # A variable may be read before the statement that sets it for the next iteration.
    while count < len(live):
        count = len(live)
        for statement in reversed(statements):
            if _is_needed(statement, live):
                live.update(value.name for value in operands(statement))
    return live


def _without_dead_code(block: Sequence[Statement], live: set[str]) -> list[Statement]:
    prune = partial(_without_dead_code, live=live)
    return [map_blocks(statement, prune) for statement in block if _is_needed(statement, live)]

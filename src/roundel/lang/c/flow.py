"""A function without what has no bearing on it, and where each remaining value goes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import compress

from roundel.lang.c.ranges import Ranges
from roundel.lang.syntax import Branch, Function, Loop, Operation, Statement, While, walk
from roundel.lang.types import Kind
from roundel.lang.values import Value

SETTING = ("declare", "assign")
#: Their result is one of their pointers, or lies in the same buffer.
_POINTING = ("advance", "reinterpret", "select", "read")


class Flow:
    """`taken` says, for each function that came before, which of its parameters it has kept."""

    def __init__(self, function: Function, taken: Mapping[str, Sequence[bool]]) -> None:
        self.function = function
        self.ranges = Ranges()
        self._taken = taken
        self._same: dict[str, Value] = {}
        self._comparisons: dict[str, Operation] = {}
        body = self._simplified(function.body)
        self.body = _pruned(body, _live_names(body))
        #: The statements that read each value, once for each reading.
        self.readers: dict[str, list[Statement]] = defaultdict(list)
        for statement in walk(self.body):
            for value in operands(statement):
                self.readers[value.name].append(statement)
        self.kept = [function.exported or p.name in self.readers for p in function.parameters]

    @property
    def has_floats(self) -> bool:
        return any(value.type.is_float for s in walk(self.body) for value in operands(s))

    def operations(self, *names: str) -> Iterator[Operation]:
        return (s for s in walk(self.body) if isinstance(s, Operation) and s.name in names)

    def _simplified(self, block: Sequence[Statement]) -> list[Statement]:
        """Without what is decided already, and the choices that hang on it."""
        statements: list[Statement] = []
        for statement in block:
            if isinstance(statement, Loop):
                start, stop = self._now(statement.start), self._now(statement.stop)
                body = self._simplified(statement.body)
                statements.append(statement._replace(start=start, stop=stop, body=body))
            elif isinstance(statement, While):
                test, body = self._simplified(statement.test), self._simplified(statement.body)
                statements.append(While(test, self._now(statement.condition), body))
            elif isinstance(statement, Branch):
                condition = self._now(statement.condition)
                then, otherwise = map(self._simplified, (statement.then, statement.otherwise))
                if condition.literal is None:
                    statements.append(Branch(condition, then, otherwise))
                else:
                    statements += then if condition.literal else otherwise
            elif operation := self._undecided(statement):
                statements.append(operation)
            if statements and getattr(statements[-1], "name", "") == "return":
                break
        return statements

    def _now(self, value: Value) -> Value:
        return self._same.get(value.name, value)

    def _undecided(self, operation: Operation) -> Operation | None:
        arguments = tuple(map(self._now, operation.arguments))
        if operation.name == "call" and operation.detail in self._taken:
            arguments = tuple(compress(arguments, self._taken[operation.detail]))
        operation, result = operation._replace(arguments=arguments), operation.result
        if result is None:
            return operation
        if result.type.kind is Kind.BOOL and (truth := self.ranges.outcome(operation)) is not None:
            self._same[result.name] = result.builder.constant(result.type, truth)
        elif operation.name == "select" and isinstance(arguments[0].literal, int):
            self._same[result.name] = arguments[1 if arguments[0].literal else 2]
        else:
            operation = self._as_extreme(operation, result)
            self.ranges.note(operation)
            if (known := self.ranges.only_value(result)) is None:
                return operation
            self._same[result.name] = result.builder.constant(result.type, known)
        return None

    def _as_extreme(self, operation: Operation, result: Value) -> Operation:
        """A scalar "min" or "max" in place of a choice between the two sides of its condition."""
        if operation.name in ("less", "greater"):
            self._comparisons[result.name] = operation
        if operation.name != "select" or result.lanes > 1 or result.type.pointee:
            return operation
        condition, other, default = operation.arguments
        comparison = self._comparisons.get(condition.name)
        if comparison is None or any(side.type != result.type for side in comparison.arguments):
            return operation
        sides, choices = (list(map(_key, two)) for two in (comparison.arguments, (other, default)))
        if choices not in (sides, sides[::-1]):
            return operation
        is_least = (choices == sides) == (comparison.name == "less")
        return operation._replace(name="min" if is_least else "max", arguments=(default, other))

    def written(
        self, read_only: Collection[str], writes: Callable[[Operation], Sequence[Value]]
    ) -> set[str]:
        """The pointers that cannot be const. `writes` gives those that a statement may store by."""
        sources: dict[str, list[str]] = defaultdict(list)
        constant = set(read_only)
        pending: list[str] = []
        for operation in (s for s in walk(self.body) if isinstance(s, Operation)):
            result = operation.result
            pointers = [a.name for a in operation.arguments if a.type.pointee is not None]
            if operation.name in SETTING:
                sources[operation.arguments[0].name] += pointers[1:]
            elif result is not None and operation.name == "table":
                constant.add(result.name)
            elif result is not None and operation.name in _POINTING:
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


def _key(value: Value) -> str:
    return value.name if value.literal is None else repr(value.literal)


def operands(statement: Statement) -> Sequence[Value]:
    """The values that a statement itself reads."""
    if isinstance(statement, Loop):
        return statement.start, statement.stop
    if isinstance(statement, Branch | While):
        return (statement.condition,)
    return statement.arguments[1:] if statement.name in SETTING else statement.arguments


def _matters(statement: Statement, live: set[str]) -> bool:
    if not isinstance(statement, Operation) or statement.name == "call":
        return True
    if statement.name in SETTING:
        return statement.arguments[0].name in live
    return statement.result is None or statement.result.name in live


def _live_names(body: list[Statement]) -> set[str]:
    statements = list(walk(body))
    live = {s.condition.name for s in statements if isinstance(s, While)}
    count = -1
    # A variable may be read before the statement that sets it for the next turn.
    while count < len(live):
        count = len(live)
        for statement in reversed(statements):
            if _matters(statement, live):
                live.update(value.name for value in operands(statement))
    return live


def _pruned(block: Sequence[Statement], live: set[str]) -> list[Statement]:
    def inside(statement: Statement) -> Statement:
        match statement:
            case Loop():
                return statement._replace(body=_pruned(statement.body, live))
            case While(test, condition, body):
                return While(_pruned(test, live), condition, _pruned(body, live))
            case Branch(condition, then, otherwise):
                return Branch(condition, _pruned(then, live), _pruned(otherwise, live))
        return statement

    return [inside(statement) for statement in block if _matters(statement, live)]

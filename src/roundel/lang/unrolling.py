"""Unrolls short loops of a known length, for cores that pay for every branch and counter.

Doing it here, and not by a pragma, gives the same code from every C compiler and in plain C99.
"""

from itertools import count

from roundel.lang.syntax import Function, Loop, Operation, Statement, map_blocks
from roundel.lang.types import INDEX, Kind
from roundel.lang.values import Value

#: A loop is fully unrolled if its iterations together have no more operations than this.
_MAX_FULL_UNROLL = 16
#: Otherwise its body is repeated, by a power of two, up to this many operations.
#: Float loops on a core with an FPU take twice as many, since each access needs its own address.
_MAX_BODY = 16
#: These take no instruction of their own.
_FREE = {"declare", "read", "assign", "convert", "reinterpret"}
#: These mark a loop that is tuned already, or whose overhead does not matter.
_LEFT_ALONE = {"schedule_barrier", "call", "routine", "return", "table", "move", "fill"}


def unroll_short_loops(function: Function, *, only_floats: bool) -> None:
    """Unrolls the function's innermost loops or, with `only_floats`, its float and copy loops."""
    function.body[:] = _Unroller(only_floats).block(function.body)


def _cost(operation: Operation) -> int:
    """Counts an operation, unless it becomes part of an address."""
    kind = operation.result.type.kind if operation.result is not None else None
    is_free = operation.name in _FREE or kind in (Kind.INDEX, Kind.POINTER)
    return 0 if is_free else 1


def _strides(counter: Value, body: list[Operation]) -> dict[str, int | None]:
    """Returns how much each of the body's values grows with the counter, or None if unevenly."""
    strides: dict[str, int | None] = {counter.name: 1}
    for name, result, arguments, _ in body:
        if result is None:
            continue
        parts = [strides.get(argument.name, 0) for argument in arguments]
        known = [part for part in parts if part is not None]
        strides[result.name] = None
        if len(known) == len(parts) and result.type.kind in (Kind.INDEX, Kind.POINTER):
            if name in ("add", "advance") or (name == "subtract" and not known[1]):
                strides[result.name] = sum(known)
            elif name == "multiply" and isinstance(factor := arguments[1].literal, int):
                strides[result.name] = known[0] * factor
            elif name == "multiply" and not any(known):
                strides[result.name] = 0
    return strides


def _at_fixed_offset(
    first: Operation, copy: Operation, strides: dict[str, int | None], distance: int
) -> Operation:
    """Has a copied load or store use the first iteration's pointer, which saves computing one."""
    if copy.name not in ("load", "store") or not (stride := strides.get(first.arguments[0].name)):
        return copy
    access = copy.detail._replace(offset=copy.detail.offset + stride * distance)
    return copy._replace(arguments=(first.arguments[0], *copy.arguments[1:]), detail=access)


class _Unroller:
    def __init__(self, only_floats: bool) -> None:
        self._only_floats = only_floats
        self._numbers = count()

    def block(self, statements: list[Statement]) -> list[Statement]:
        unrolled: list[Statement] = []
        for statement in statements:
            rewritten = map_blocks(statement, self.block)
            unrolled += self._loop(rewritten) if isinstance(rewritten, Loop) else [rewritten]
        return unrolled

    def _loop(self, loop: Loop) -> list[Statement]:
        start, stop = loop.start.literal, loop.stop.literal
        body = [s for s in loop.body if isinstance(s, Operation) and s.name not in _LEFT_ALONE]
        if not (isinstance(start, int) and isinstance(stop, int)) or len(body) < len(loop.body):
            return [loop]
        has_floats = any(a.type.is_float for s in body for a in s.arguments)
        is_copy = [s.name for s in body if _cost(s)] == ["load", "store"]
        if self._only_floats and not (has_floats or is_copy):
            return [loop]
        counters, cost = range(start, stop, loop.step), max(sum(map(_cost, body)), 1)
        builder, unrolled = loop.counter.builder, list[Statement]()
        if len(counters) * cost > _MAX_FULL_UNROLL:
            budget = _MAX_BODY * (2 if self._only_floats and has_floats else 1)
            factor = 1 << (max(budget // cost, 1).bit_length() - 1)
            if factor == 1:
                return [loop]
            repeated, strides = list(loop.body), _strides(loop.counter, body)
            for offset in range(loop.step, factor * loop.step, loop.step):
                counter = self._renamed(loop.counter)
                addition = loop.counter, builder.constant(INDEX, offset)
                repeated.append(Operation("add", counter, addition))
                for first, copy in zip(body, self._copy(loop, body, counter), strict=True):
                    repeated.append(_at_fixed_offset(first, copy, strides, offset))
            whole = len(counters) - len(counters) % factor
            end = builder.constant(INDEX, start + whole * loop.step)
            unrolled.append(loop._replace(stop=end, step=factor * loop.step, body=repeated))
            counters = counters[whole:]
        for number in counters:
            unrolled += self._copy(loop, body, builder.constant(INDEX, number))
        return unrolled

    def _renamed(self, value: Value) -> Value:
        return Value(value.builder, value.type, f"{value.name}x{next(self._numbers)}")

    def _copy(self, loop: Loop, body: list[Operation], counter: Value) -> list[Operation]:
        """Returns one iteration, with new names for the values and variables that it defines."""
        values, copies = {loop.counter.name: counter}, []
        for name, result, arguments, detail in body:
            defined = arguments[0] if name == "declare" else result
            if defined is not None:
                values[defined.name] = self._renamed(defined)
            operands = tuple(values.get(argument.name, argument) for argument in arguments)
            renamed = None if result is None else values[result.name]
            copies.append(Operation(name, renamed, operands, detail))
        return copies

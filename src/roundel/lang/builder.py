"""Records one function: its parameters, variables, control flow and calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING, Any

from roundel.lang.pointers import Pointer
from roundel.lang.syntax import Branch, Function, Intrinsic, Loop, Operation, Statement, While
from roundel.lang.types import I32, INDEX, U8, Type
from roundel.lang.values import Index, Literal, Value

if TYPE_CHECKING:
    from roundel.lang.assembly import Routine


class Builder:
    def __init__(self, name: str, result: Type = I32, *, exported: bool = False) -> None:
        assert name.isidentifier() and name.isascii()
        self.function = Function(name, result, exported)
        #: Whether multiplies and adds are kept from being fused.
        self.strict = False
        self._block = self.function.body
        self._numbers = count()

    def _fresh(self, type: Type, stem: str = "v") -> Value:
        assert stem.isidentifier() and stem.isascii()
        return Value(self, type, f"{stem}_{next(self._numbers)}")

    def parameter(self, stem: str, type: Type) -> Value:
        self.function.parameters.append(self._fresh(type, stem))
        return self.function.parameters[-1]

    def constant(self, type: Type, literal: Literal) -> Value:
        return Value(self, type, "", literal)

    def index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else self.constant(INDEX, number)

    def table(self, element: Type, entries: Sequence[float]) -> Pointer:
        """A small read-only array that is part of the code."""
        return Pointer(self.record("table", element.pointer, detail=tuple(entries)))

    def variable(self, initial: Value) -> Variable:
        return Variable(self._fresh(initial.type, "var"), initial)

    def record(self, name: str, type: Type, *arguments: Value, detail: Any = None) -> Value:
        result = self._fresh(type)
        self._block.append(Operation(name, result, arguments, detail))
        return result

    def effect(self, name: str, *arguments: Value, detail: Any = None) -> None:
        self._block.append(Operation(name, None, arguments, detail))

    def intrinsic(self, intrinsic: Intrinsic, type: Type, *arguments: Value) -> Value:
        return self.record("intrinsic", type, *arguments, detail=intrinsic)

    def call(self, name: str, type: Type, *arguments: Value) -> Value:
        """Calls another recorded function, or one that the linker is to find."""
        return self.record("call", type, *arguments, detail=name)

    def address_of(self, name: str) -> Value:
        """Of a recorded function. Only LLVM is printed for this and for `call_through`."""
        return self.record("address_of", U8.pointer, detail=name)

    def call_through(self, address: Value, type: Type, *arguments: Value) -> Value:
        return self.record("call_through", type, address, *arguments)

    def call_void(self, name: str, *arguments: Value) -> None:
        self.effect("call", *arguments, detail=name)

    def run(self, routine: Routine, *arguments: Pointer | Index) -> None:
        values = (a.value if isinstance(a, Pointer) else self.index(a) for a in arguments)
        self.effect("routine", *values, detail=routine)

    def return_(self, result: Value | int) -> None:
        if not isinstance(result, Value):
            result = self.constant(self.function.result, result)
        self.effect("return", result)

    @contextmanager
    def _inside(self, block: list[Statement]) -> Iterator[None]:
        outer, self._block = self._block, block
        yield
        self._block = outer

    @contextmanager
    def loop(self, start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
        """A loop at run time. One that is known to turn exactly once is just its body."""
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield start
            return
        loop = Loop(self._fresh(INDEX, "i"), self.index(start), self.index(stop), step, [])
        self._block.append(loop)
        with self._inside(loop.body):
            yield loop.counter

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A loop that asks before each turn. What `condition` records is part of the loop."""
        test: list[Statement] = []
        with self._inside(test):
            loop = While(test, condition(), [])
        self._block.append(loop)
        with self._inside(loop.body):
            yield

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        branch = Branch(condition, [], [])
        self._block.append(branch)
        with self._inside(branch.then):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other arm of the `when` that has just ended."""
        branch = self._block[-1]
        assert isinstance(branch, Branch)
        with self._inside(branch.otherwise):
            yield


class Variable:
    """A value that changes, such as a sum that a loop adds to."""

    def __init__(self, slot: Value, initial: Value) -> None:
        self._slot = slot
        slot.builder.effect("declare", slot, initial)

    @property
    def value(self) -> Value:
        return self._slot.builder.record("read", self._slot.type, self._slot)

    @value.setter
    def value(self, new: Value) -> None:
        assert new.type == self._slot.type, (new.type, self._slot.type)
        self._slot.builder.effect("assign", self._slot, new)

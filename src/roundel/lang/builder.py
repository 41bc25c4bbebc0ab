"""Records one function of the kernel language: parameters, variables, control flow and calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, zip_longest
from typing import TYPE_CHECKING, Any

from roundel.lang.pointers import Pointer
from roundel.lang.syntax import Branch, Function, Intrinsic, Loop, Operation, Statement, While
from roundel.lang.types import I32, INDEX, U8, Type
from roundel.lang.values import Index, Literal, Value

if TYPE_CHECKING:
    from roundel.lang.assembly import Routine


class Builder:
    """Appends statements to a function, in whichever loop or branch is open."""

    def __init__(self, name: str, result: Type = I32, *, exported: bool = False) -> None:
        assert name.isidentifier() and name.isascii()
        self.function = Function(name, result, exported)
        self._block = self.function.body
        self._numbers = count()

    @property
    def strict(self) -> bool:
        """Whether floats are the same bits on every target, so that no multiply-add is fused."""
        return self.function.strict

    @strict.setter
    def strict(self, strict: bool) -> None:
        self.function.strict = strict

    def finish(self) -> Function:
        """Returns the function and forgets it, which breaks the cycle through its values."""
        function = self.function
        del self.function, self._block
        return function

    def _fresh(self, type: Type, stem: str) -> Value:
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
        """Returns a small read-only array that is embedded in the code."""
        return Pointer(self.record("table", element.pointer, detail=tuple(entries)))

    def variable(self, initial: Value) -> Variable:
        return Variable(self._fresh(initial.type, "var"), initial)

    def record(self, name: str, type: Type, *arguments: Value, detail: Any = None) -> Value:
        """Appends an operation and returns its result."""
        result = Value(self, type, f"v_{next(self._numbers)}")
        self._block.append(Operation(name, result, arguments, detail))
        return result

    def effect(self, name: str, *arguments: Value, detail: Any = None) -> None:
        """Appends an operation that has a side effect and no result."""
        self._block.append(Operation(name, None, arguments, detail))

    def intrinsic(self, intrinsic: Intrinsic, type: Type, *arguments: Value) -> Value:
        return self.record("intrinsic", type, *arguments, detail=intrinsic)

    def call(self, name: str, type: Type, *arguments: Value) -> Value:
        """Calls another recorded function, or one that the linker is to find."""
        return self.record("call", type, *arguments, detail=name)

    def address_of(self, name: str) -> Value:
        """Returns the address of a recorded function. The C printer does not support this."""
        return self.record("address_of", U8.pointer, detail=name)

    def call_through(self, address: Value, type: Type, *arguments: Value) -> Value:
        """Makes an indirect call. The C printer does not support this."""
        return self.record("call_through", type, address, *arguments)

    def call_void(self, name: str, *arguments: Value) -> None:
        self.effect("call", *arguments, detail=name)

    def schedule_barrier(self, *values: Value) -> None:
        """Has these values computed before any later load, on Arm and on microcontrollers.

        That stops the instruction scheduler from loading so far ahead that registers spill.
        """
        self.effect("schedule_barrier", *values)

    def after_loads(self, vector: Value) -> Value:
        """Returns the vector, but has LLVM schedule its uses after every earlier load."""
        return self.record("after_loads", vector.type, vector)

    def run(self, routine: Routine, *arguments: Pointer | Index) -> None:
        """Calls a routine that is written in assembly."""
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

    def interleave(self, streams: Iterable[Callable[[], Value]]) -> list[Value]:
        """Records independent computations, an operation of each in turn, and returns their values.

        A CPU looks only so far ahead for work, so long dependent chains overlap only if mixed.
        """
        blocks: list[list[Statement]] = []
        results = []
        for stream in streams:
            blocks.append([])
            with self._inside(blocks[-1]):
                results.append(stream())
        self._block += [step for steps in zip_longest(*blocks) for step in steps if step]
        return results

    @contextmanager
    def loop(self, start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
        """Records a counted loop. One that is known to run exactly once is just its body."""
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield start
            return
        loop = Loop(self._fresh(INDEX, "i"), self.index(start), self.index(stop), step, [])
        self._block.append(loop)
        with self._inside(loop.body):
            yield loop.counter

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Records a while loop. What `condition` records runs before each iteration."""
        test: list[Statement] = []
        with self._inside(test):
            loop = While(test, condition(), [])
        self._block.append(loop)
        with self._inside(loop.body):
            yield

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Records an if statement."""
        branch = Branch(condition, [], [])
        self._block.append(branch)
        with self._inside(branch.then):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Records the else branch of the `when` that has just ended."""
        branch = self._block[-1]
        assert isinstance(branch, Branch)
        with self._inside(branch.otherwise):
            yield


class Variable:
    """A mutable value, such as an accumulator."""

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

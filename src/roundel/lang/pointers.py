"""Typed addresses, and the loads and stores through them."""

from __future__ import annotations

from dataclasses import dataclass

from roundel.lang.syntax import Access
from roundel.lang.types import BOOL, INDEX, Type, lanes_for
from roundel.lang.values import Index, Value


@dataclass(frozen=True)
class Pointer:
    """An address. Known offsets build up in `offset`, and cost nothing until they are used."""

    base: Value
    offset: int = 0

    @property
    def element(self) -> Type:
        assert self.base.type.pointee is not None
        return self.base.type.pointee

    @property
    def value(self) -> Value:
        if not self.offset:
            return self.base
        return (Pointer(self.base) + self.base.builder.constant(INDEX, self.offset)).base

    def __add__(self, elements: Index) -> Pointer:
        if isinstance(elements, int):
            return Pointer(self.base, self.offset + elements)
        moved = self.base.builder.record("advance", self.base.type, self.base, elements.to(INDEX))
        return Pointer(moved, self.offset)

    def to(self, element: Type) -> Pointer:
        if element == self.element:
            return self
        return Pointer(self.base.builder.record("reinterpret", element.pointer, self.value))

    def load(self, count: int = 1, lanes: int | None = None) -> Value:
        """Reads `count` elements and no more. The lanes beyond them hold zero."""
        loaded = self.element.of(lanes or lanes_for(count))
        return self.base.builder.record(
            "load", loaded, self.base, detail=Access(self.offset, count)
        )

    def prefetch(self, distance: Index, *, to_write: bool = False) -> None:
        """Asks for the memory `distance` bytes on, which need not exist, to come into L2."""
        builder = self.base.builder
        builder.effect("prefetch", self.value, builder.index(distance), detail=to_write)

    def atomic_load(self) -> Value:
        """Like the next three, it is atomic and keeps its order. Only LLVM is printed for them."""
        return self.base.builder.record("atomic_load", self.element, self.value)

    def atomic_store(self, value: Value | int) -> None:
        self.base.builder.effect("atomic_store", self.value, self._as_element(value))

    def atomic_add(self, value: Value) -> None:
        self.base.builder.record("atomic_add", self.element, self.value, value)

    def compare_exchange(self, expected: Value | int, new: Value | int) -> Value:
        """Whether it held the expected value, and now holds the new one."""
        values = map(self._as_element, (expected, new))
        return self.base.builder.record("compare_exchange", BOOL, self.value, *values)

    def _as_element(self, value: Value | int) -> Value:
        return (
            value if isinstance(value, Value) else self.base.builder.constant(self.element, value)
        )

    def memmove(self, source: Pointer, length: Index) -> None:
        """Copies bytes by the C library, even if they overlap. Only C is printed for this."""
        builder = self.base.builder
        builder.effect("move", self.value, source.value, builder.index(length))

    def memset(self, byte: Value, length: Index) -> None:
        """Sets bytes by the C library. Only C is printed for this."""
        builder = self.base.builder
        builder.effect("fill", self.value, byte, builder.index(length))

    def store(self, value: Value | float, count: int | None = None) -> None:
        """Writes the first `count` lanes, or all of them."""
        builder = self.base.builder
        if not isinstance(value, Value):
            value = builder.constant(self.element.of(lanes_for(count or 1)), value)
        assert value.type.scalar == self.element, (value.type, self.element)
        count = count or value.lanes
        stored = value.resized(lanes_for(count))
        builder.effect("store", self.base, stored, detail=Access(self.offset, count))

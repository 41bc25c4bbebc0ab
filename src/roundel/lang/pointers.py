"""Records loads, stores and atomic operations through typed pointers."""

from __future__ import annotations

from dataclasses import dataclass

from roundel.lang.syntax import Access
from roundel.lang.types import BOOL, INDEX, Type, lanes_for
from roundel.lang.values import Index, Value


@dataclass(frozen=True)
class Pointer:
    """An address. Constant offsets collect in `offset`, and cost nothing until they are used."""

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

    def load(self, count: int = 1, lanes: int | None = None, limit: Value | None = None) -> Value:
        """Reads `count` elements and no more. The lanes beyond them hold zero.

        A `limit`, which is below `count`, makes it a masked load of only that many.
        """
        operands = [self.base] if limit is None else [self.base, limit]
        loaded = self.element.of(lanes or lanes_for(count))
        return self.base.builder.record(
            "load", loaded, *operands, detail=Access(self.offset, count)
        )

    def prefetch(self, distance: Index, *, to_write: bool = False) -> None:
        """Prefetches into L2 the memory `distance` bytes ahead, which need not exist."""
        builder = self.base.builder
        builder.effect("prefetch", self.value, builder.index(distance), detail=to_write)

    def atomic_load(self) -> Value:
        """Loads atomically. All atomics are sequentially consistent, and for LLVM only."""
        return self.base.builder.record("atomic_load", self.element, self.value)

    def atomic_store(self, value: Value | int) -> None:
        self._atomic_store(value, "seq_cst")

    def release_store(self, value: Value | int) -> None:
        """Stores atomically after all earlier writes, without waiting for other cores."""
        self._atomic_store(value, "release")

    def _atomic_store(self, value: Value | int, order: str) -> None:
        self.base.builder.effect("atomic_store", self.value, self._as_element(value), detail=order)

    def atomic_add(self, value: Value) -> None:
        self.base.builder.record("atomic_add", self.element, self.value, value)

    def compare_exchange(self, expected: Value | int, new: Value | int) -> Value:
        """Stores `new` if the memory holds `expected`, and returns whether it did."""
        values = map(self._as_element, (expected, new))
        return self.base.builder.record("compare_exchange", BOOL, self.value, *values)

    def _as_element(self, value: Value | int) -> Value:
        return (
            value if isinstance(value, Value) else self.base.builder.constant(self.element, value)
        )

    def memmove(self, source: Pointer, length: Index) -> None:
        """Copies `length` bytes, which may overlap. Only the C printer supports this."""
        builder = self.base.builder
        builder.effect("move", self.value, source.value, builder.index(length))

    def memset(self, byte: Value, length: Index) -> None:
        """Sets `length` bytes. Only the C printer supports this."""
        builder = self.base.builder
        builder.effect("fill", self.value, byte, builder.index(length))

    def store(
        self, value: Value | float, count: int | None = None, limit: Value | None = None
    ) -> None:
        """Writes the first `count` lanes, or all of them. `limit` is as for `load`."""
        builder = self.base.builder
        if not isinstance(value, Value):
            value = builder.constant(self.element.of(lanes_for(count or 1)), value)
        assert value.type.scalar == self.element, (value.type, self.element)
        count = count or value.lanes
        stored = value.resized(lanes_for(count))
        operands = [stored] if limit is None else [stored, limit]
        builder.effect("store", self.base, *operands, detail=Access(self.offset, count))

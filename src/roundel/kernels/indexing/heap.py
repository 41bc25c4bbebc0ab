"""Emits a binary heap of keys and their indices, in scratch memory."""

from dataclasses import dataclass

from roundel.lang import BOOL, Builder, Index, Pointer, Value, minimum, select


@dataclass(frozen=True)
class HeapEntry:
    key: Value
    index: Value

    def outranks(self, other: "HeapEntry") -> Value:
        """Compares by the greater key, and between equal keys by the lower index."""
        return (self.key > other.key) | (self.key.equals(other.key) & (self.index < other.index))


@dataclass(frozen=True)
class Heap:
    builder: Builder
    keys: Pointer
    indices: Pointer
    #: Whether the root is the best entry, or the worst.
    best_first: bool

    def read(self, place: Index) -> HeapEntry:
        return HeapEntry((self.keys + place).load(), (self.indices + place).load())

    def write(self, place: Index, entry: HeapEntry) -> None:
        (self.keys + place).store(entry.key)
        (self.indices + place).store(entry.index)

    def _above(self, a: HeapEntry, b: HeapEntry) -> Value:
        return a.outranks(b) if self.best_first else b.outranks(a)

    def sift_down(self, entry: HeapEntry, place: Index, size: Index) -> None:
        """Replaces the entry at `place`, and sifts the new one down to restore the heap."""
        builder, end = self.builder, self.builder.index(size)
        hole = builder.variable(builder.index(place))
        sinking = builder.variable(builder.constant(BOOL, True))
        with builder.while_(lambda: sinking.value & (hole.value * 2 + 1 < end)):
            left = hole.value * 2 + 1
            right = minimum(left + 1, end - 1)
            child = select(self._above(self.read(right), self.read(left)), right, left)
            rising = self.read(child)
            sinking.value = self._above(rising, entry).to(BOOL)
            with builder.when(sinking.value):
                self.write(hole.value, rising)
                hole.value = child
        self.write(hole.value, entry)

    def heapify(self, size: Index) -> None:
        """Makes a heap of entries that were written in any order."""
        parents = size // 2
        with self.builder.loop(0, parents) as iteration:
            place = parents - 1 - iteration
            self.sift_down(self.read(place), place, size)

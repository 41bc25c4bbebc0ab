"""A binary heap of keys and their indices, in scratch memory."""

from dataclasses import dataclass

from roundel.lang import BOOL, Builder, Index, Pointer, Value, minimum, select


@dataclass(frozen=True)
class HeapEntry:
    key: Value
    index: Value

    def outranks(self, other: "HeapEntry") -> Value:
        """The greater key is the better, and between equal keys the lower index."""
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

    def sink(self, entry: HeapEntry, place: Index, size: Index) -> None:
        """Puts an entry in place of another, and lets it go down to where it belongs."""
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

    def arrange(self, size: Index) -> None:
        """Makes a heap of entries that were written in any order."""
        parents = size // 2
        with self.builder.loop(0, parents) as turn:
            place = parents - 1 - turn
            self.sink(self.read(place), place, size)

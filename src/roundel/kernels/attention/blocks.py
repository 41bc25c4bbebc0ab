"""Describes the blocks of queries and keys that flash attention works on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from roundel.ir import Dim, Shape
from roundel.kernels.attention.visibility import KeyLimits
from roundel.kernels.kernel import KernelBuilder
from roundel.lang import I32, Index, Value, maximum, minimum

#: Blocks of keys start at multiples of this, so no result depends on which queries share a run.
KEY_BLOCK = 128
#: Up to this many queries for a head make a decoding step, which is bound by reading the keys.
FEW_QUERIES = 8

_Length = TypeVar("_Length", int, Dim, Index)


def round_up(length: _Length, multiple: int) -> _Length:
    return (length + (multiple - 1)) // multiple * multiple


class QueryBlock(NamedTuple):
    """Consecutive queries of one key head, ordered by token and then by query head."""

    builder: KernelBuilder
    head: list[Index]
    #: The query heads that share the key head, and the tokens.
    shape: Shape
    start: Index
    length: Index

    @contextmanager
    def each(self) -> Iterator[tuple[Index, list[Index]]]:
        """Loops over the queries. Gives each one's number in the block, and its position."""
        with self.builder.loop(0, self.length) as number:
            token, member = self.builder.unravel(self.start + number, self.shape[::-1])
            yield number, [*self.head, member, token]

    def visible_keys(self, limits: KeyLimits, keys: Index) -> tuple[Index, Index]:
        """Returns the start and end of the keys that any query sees, from a block's start."""
        if limits.first is None and limits.last is None:
            return 0, keys
        builder = self.builder
        start, end = builder.variable(builder.index(keys)), builder.variable(builder.index(0))
        with self.each() as (_, position):
            own_start, own_end = limits.of_query(builder, position, keys)
            start.value, end.value = minimum(start.value, own_start), maximum(end.value, own_end)
        return start.value // KEY_BLOCK * KEY_BLOCK, end.value


class KeyBlock(NamedTuple):
    start: Index
    length: Index
    #: The length in whole vectors and K steps. The keys that pad it get no weight.
    padded: Index


def lane_numbers(builder: KernelBuilder, start: Index) -> Value:
    """Returns the int32 vector that counts up from `start`."""
    lanes = builder.isa.lanes
    numbers = builder.constant(I32.of(lanes), tuple(range(lanes)) if lanes > 1 else 0)
    return numbers + builder.index(start).to(I32)

"""Implements searches: for non-zero elements, for unique values, and among sorted keys."""

from contextlib import nullcontext
from dataclasses import dataclass

from roundel.ir import Dim, DType
from roundel.kernels.copy import copy_run
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View
from roundel.lang import I64, INDEX, U32, U64, Index, Value, concatenate, select

#: The odd constants of SplitMix64's finalizer, which spreads evenly spaced keys as well as any.
_MIXERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_SEARCHED_TOGETHER = 8


@dataclass(frozen=True)
class NonZeroIndices(Kernel):
    """Lists the positions of the non-zero elements, and counts them."""

    x: View
    #: [as many as x has elements, axis]
    positions: View
    count: View

    def emit(self, builder: KernelBuilder) -> None:
        found = builder.variable(builder.index(0))
        with builder.nest(self.x.shape) as position:
            # Writing every position, and keeping only some, needs no branch to mispredict.
            for axis, index in enumerate(position):
                place = builder.pointer(self.positions, [found.value, axis])
                place.store(builder.index(index).to(place.element))
            found.value += select(builder.pointer(self.x, position).load().not_equal(0), 1, 0)
        builder.pointer(self.count).store(found.value.to(I64))


@dataclass(frozen=True)
class UniqueValues(Kernel):
    """Lists the distinct values and each element's place among them, by an open-addressing hash."""

    x: View
    #: All zeros at first. Each slot that is taken holds 1 more than a place in `distinct`.
    slots: View
    distinct: View
    places: View
    count: View

    @staticmethod
    def slots_for(x: View) -> View:
        """Allocates over twice the slots needed, so that probes are short and always end."""
        most = 256 if x.element.bits == 8 else x.shape[0]
        return View.scratch(DType.UINT32, (2 * most + 1,))

    def _first_slot(self, builder: KernelBuilder, value: Value) -> Value:
        # Adding zero turns -0.0 into 0.0, so that both hash alike.
        key = ((value + 0.0).bitcast(U32) if value.type.is_float else value).to(U64)
        key = (key ^ (key >> 30)) * _MIXERS[0]
        key = (key ^ (key >> 27)) * _MIXERS[1]
        size = builder.index(builder.size(self.slots.shape[0])).to(U64)
        return (((key >> 32) * size) >> 32).to(INDEX)

    def emit(self, builder: KernelBuilder) -> None:
        found = builder.variable(builder.index(0))
        with builder.loop(0, builder.size(self.x.shape[0])) as position:
            value = builder.pointer(self.x, [position]).load()
            # The value goes where it will be if it is new, which is where a NaN always stays.
            builder.pointer(self.distinct, [found.value]).store(value)
            place = builder.variable(found.value)
            with builder.when(value.equals(value)) if value.type.is_float else nullcontext():
                place.value = self._place_of(builder, value, found.value)
            stored = place.value.to(self.places.element)
            builder.pointer(self.places, [position]).store(stored)
            found.value += select(place.value.equals(found.value), 1, 0)
        builder.pointer(self.count).store(found.value.to(I64))

    def _place_of(self, builder: KernelBuilder, value: Value, if_new: Value) -> Value:
        slot = builder.variable(self._first_slot(builder, value))

        def place() -> Value:
            held = builder.pointer(self.slots, [slot.value]).load().to(INDEX)
            return select(held.equals(0), if_new, held - 1)

        with builder.while_(
            lambda: builder.pointer(self.distinct, [place()]).load().not_equal(value)
        ):
            following = slot.value + 1
            slot.value = select(following < builder.size(self.slots.shape[0]), following, 0)
        result = place()
        builder.pointer(self.slots, [slot.value]).store((result + 1).to(U32))
        return result


@dataclass(frozen=True)
class ExpectSorted(Kernel):
    """Fails with the first two neighbours that are out of order."""

    keys: View

    def emit(self, builder: KernelBuilder) -> None:
        with builder.loop(0, builder.size(self.keys.shape[0]) - 1) as place:
            first, second = (builder.pointer(self.keys, [place + n]).load() for n in (0, 1))
            with builder.when(first > second):
                builder.fail(first, second)


@dataclass(frozen=True)
class SortedLookup(Kernel):
    """Finds each query by binary search, and copies its row or writes the default."""

    queries: View
    keys: View
    #: [key, slice]
    values: View
    #: [query, slice]
    output: View
    hits: View
    #: A scalar.
    default: View

    @property
    def rows(self) -> Dim:
        return self.queries.shape[0]

    def _key(self, builder: KernelBuilder, place: Index) -> Value:
        return builder.pointer(self.keys, [place]).load().to(I64)

    def emit(self, builder: KernelBuilder) -> None:
        together = _SEARCHED_TOGETHER if builder.target.has_fast_vectors else 1
        for first, count in builder.sweep(builder.start, builder.stop, together):
            queries = [builder.pointer(self.queries, [first + n]).load() for n in range(count)]
            places = self._places(builder, concatenate(queries).to(I64))
            for n, query in enumerate(queries):
                self._answer(builder, first + n, query.to(I64), places.lane(n).to(INDEX))

    def _places(self, builder: KernelBuilder, queries: Value) -> Value:
        """Counts the keys below each lane. All searches take the same steps, without branches."""
        place_type = INDEX if queries.lanes == 1 else I64
        left = builder.variable(builder.index(builder.size(self.values.shape[0])).to(place_type))
        places = builder.variable(builder.constant(place_type.of(queries.lanes), 0))
        with builder.while_(lambda: left.value > 0):
            half = left.value >> 1
            keys = builder.isa.look_up(builder.pointer(self.keys), places.value + half).to(I64)
            places.value = select(keys < queries, places.value + (left.value - half), places.value)
            left.value = half
        return places.value

    def _answer(self, builder: KernelBuilder, row: Index, query: Value, place: Value) -> None:
        count, width = map(builder.size, self.values.shape)
        hit, destination = (builder.pointer(view, [row]) for view in (self.hits, self.output))
        hit.store(0)
        copy_run(builder, destination, builder.pointer(self.default).load(), width)
        with builder.when(place < count), builder.when(self._key(builder, place).equals(query)):
            hit.store(1)
            copy_run(builder, destination, builder.pointer(self.values, [place]), width)

"""Searches: for the elements that are true, for distinct values, and among sorted keys."""

from contextlib import nullcontext
from dataclasses import dataclass

from roundel.ir import Dim, DType
from roundel.kernels.copy import copy_run
from roundel.kernels.kernel import Frame, Kernel
from roundel.kernels.view import View
from roundel.lang import I64, INDEX, U32, U64, Index, Value, select

#: The odd constants of SplitMix64's finalizer, which spreads evenly spaced keys as well as any.
_MIXERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


@dataclass(frozen=True)
class ListTruths(Kernel):
    x: View
    #: [as many as x has elements, axis]
    positions: View
    count: View

    def emit(self, frame: Frame) -> None:
        found = frame.variable(frame.index(0))
        with frame.nest(self.x.shape) as position:
            # Writing every position, and keeping only some, needs no branch to mispredict.
            for axis, index in enumerate(position):
                place = frame.pointer(self.positions, [found.value, axis])
                place.store(frame.index(index).to(place.element))
            found.value += select(frame.pointer(self.x, position).load().differs(0), 1, 0)
        frame.pointer(self.count).store(found.value.to(I64))


@dataclass(frozen=True)
class ListDistinct(Kernel):
    """Looks each element up in a hash table with open addressing."""

    x: View
    #: All zeros at first. Each slot that is taken holds 1 more than a place in `distinct`.
    slots: View
    distinct: View
    places: View
    count: View

    @staticmethod
    def slots_for(x: View) -> View:
        """Over twice as many as there can be values, so that probes are short and always end."""
        most = 256 if x.element.bits == 8 else x.shape[0]
        return View.scratch(DType.UINT32, (2 * most + 1,))

    def _first_slot(self, frame: Frame, value: Value) -> Value:
        # Adding zero makes the two zeros one.
        key = ((value + 0.0).bits_as(U32) if value.type.is_float else value).to(U64)
        key = (key ^ (key >> 30)) * _MIXERS[0]
        key = (key ^ (key >> 27)) * _MIXERS[1]
        size = frame.index(frame.size(self.slots.shape[0])).to(U64)
        return (((key >> 32) * size) >> 32).to(INDEX)

    def emit(self, frame: Frame) -> None:
        found = frame.variable(frame.index(0))
        with frame.loop(0, frame.size(self.x.shape[0])) as position:
            value = frame.pointer(self.x, [position]).load()
            # The value goes where it will be if it is new, which is where a NaN always stays.
            frame.pointer(self.distinct, [found.value]).store(value)
            place = frame.variable(found.value)
            with frame.when(value.equals(value)) if value.type.is_float else nullcontext():
                place.value = self._place_of(frame, value, found.value)
            stored = place.value.to(self.places.element)
            frame.pointer(self.places, [position]).store(stored)
            found.value += select(place.value.equals(found.value), 1, 0)
        frame.pointer(self.count).store(found.value.to(I64))

    def _place_of(self, frame: Frame, value: Value, if_new: Value) -> Value:
        slot = frame.variable(self._first_slot(frame, value))

        def place() -> Value:
            held = frame.pointer(self.slots, [slot.value]).load().to(INDEX)
            return select(held.equals(0), if_new, held - 1)

        with frame.while_(lambda: frame.pointer(self.distinct, [place()]).load().differs(value)):
            following = slot.value + 1
            slot.value = select(following < frame.size(self.slots.shape[0]), following, 0)
        result = place()
        frame.pointer(self.slots, [slot.value]).store((result + 1).to(U32))
        return result


@dataclass(frozen=True)
class ExpectSorted(Kernel):
    """Fails with the first two neighbours that are out of order."""

    keys: View

    def emit(self, frame: Frame) -> None:
        with frame.loop(0, frame.size(self.keys.shape[0]) - 1) as place:
            first, second = (frame.pointer(self.keys, [place + n]).load() for n in (0, 1))
            with frame.when(first > second):
                frame.fail(first, second)


@dataclass(frozen=True)
class LookUp(Kernel):
    """Finds each key by bisection, and copies its row or writes zeros."""

    asked: View
    keys: View
    #: [key, slice]
    values: View
    #: [asked, slice]
    output: View
    hits: View

    @property
    def rows(self) -> Dim:
        return self.asked.shape[0]

    def _key(self, frame: Frame, place: Index) -> Value:
        return frame.pointer(self.keys, [place]).load().to(I64)

    def emit(self, frame: Frame) -> None:
        count, width = map(frame.size, self.values.shape)
        with frame.loop(frame.start, frame.stop) as row:
            wanted = frame.pointer(self.asked, [row]).load().to(I64)
            low, high = (frame.variable(frame.index(end)) for end in (0, count))
            with frame.while_(lambda: low.value < high.value):
                middle = low.value + ((high.value - low.value) >> 1)
                is_before = self._key(frame, middle) < wanted
                low.value = select(is_before, middle + 1, low.value)
                high.value = select(is_before, high.value, middle)
            hit, destination = (frame.pointer(view, [row]) for view in (self.hits, self.output))
            hit.store(0)
            copy_run(frame, destination, frame.constant(destination.element, 0), width)
            with (
                frame.when(low.value < count),
                frame.when(self._key(frame, low.value).equals(wanted)),
            ):
                hit.store(1)
                copy_run(frame, destination, frame.pointer(self.values, [low.value]), width)

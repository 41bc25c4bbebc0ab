"""Passes sequences and optionals out of the branches of an If and around a Loop, as tensors.

Every subgraph must use the same tensors for a sequence, which only tracing them all can tell. So
a layout is assumed, and widened until it suits them all, as in a dataflow analysis.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import islice
from typing import NamedTuple, NoReturn, TypeAlias, TypeVar

from roundel.errors import UnsupportedError
from roundel.formats.onnx.builder import OnnxBuilder
from roundel.formats.onnx.control import sequences
from roundel.formats.onnx.control.sequences import (
    ABSENT,
    Absent,
    Appended,
    ElementShape,
    Item,
    Listed,
    Stacked,
    as_sequence,
    as_stacked,
    as_tensor,
)
from roundel.formats.onnx.control.subgraphs import Iteration, branch, repeat
from roundel.formats.onnx.values import builder_of
from roundel.ir import DType
from roundel.ops.core.checks import expect
from roundel.ops.core.value import Value, stack
from roundel.ops.numerics.fixed_point import INT32_MAX

_Result = TypeVar("_Result")


class _StackLayout(NamedTuple):
    dtype: DType
    element_shape: ElementShape


#: A tensor as it is, nothing, a list of that many tensors, or a stack.
_Layout: TypeAlias = type[Value] | Absent | int | _StackLayout


class _TraceAgainError(Exception):
    """An assumption of the `_Carrier` that is the argument has turned out wrong."""


class _Carrier:
    """Holds the layouts of the items that cross the boundary of one If or Loop."""

    def __init__(self, builder: OnnxBuilder) -> None:
        self._builder = builder
        # The copy stays in the outer graph while the builder is in a subgraph.
        self._outside = copy(builder)
        self._layouts: dict[int, _Layout] = {}
        #: An example of each list, from which to tell its layout as a stack.
        self._lists: dict[int, Listed] = {}

    def settle(self, trace: Callable[[], _Result]) -> _Result:
        """Calls `trace` until it gets through without changing an assumption."""
        subgraphs = len(self._builder.subgraphs)
        while True:
            try:
                return trace()
            except _TraceAgainError as error:
                if error.args[0] is not self:
                    raise
            del self._builder.subgraphs[subgraphs:]

    def trace_again(self) -> NoReturn:
        raise _TraceAgainError(self)

    def is_known_outside(self, x: Value) -> bool:
        return all(map(self._outside.can_measure, x.shape))

    def flatten(self, slot: int, item: Item) -> list[Value]:
        """Returns the item's tensors, or widens the slot's layout to suit it and traces again."""
        assumed = self._layouts.get(slot)
        layout = self._layouts[slot] = self._widened(slot, item)
        if assumed is not None and layout != assumed:
            self.trace_again()
        if not isinstance(layout, _StackLayout):
            return list(item.elements) if isinstance(item, Listed) else _tensor_or_none(item)
        if sequences.is_empty_list(item):
            zero = self._builder.value(0, layout.dtype)
            item = sequences.empty_stack(zero, layout.element_shape)
        whole = as_stacked(as_sequence(item))
        return [whole.tensor, whole.shape_table()] if None in layout[1] else [whole.tensor]

    def restore(self, slot: int, tensors: Iterator[Value]) -> Item:
        """Takes an item's tensors from the iterator."""
        match layout := self._layouts[slot]:
            case Absent():
                return ABSENT
            case int():
                return Listed(tuple(islice(tensors, layout)))
            case _StackLayout(_, shape):
                return Stacked(next(tensors), shape, next(tensors) if None in shape else None)
        return next(tensors)

    def _widened(self, slot: int, item: Item) -> _Layout:
        assumed = self._layouts.get(slot)
        if isinstance(item, Value | Absent) or assumed in (Value, ABSENT):
            layout = Value if isinstance(item, Value) else item
            if assumed not in (None, layout) and ABSENT in (assumed, item):
                raise UnsupportedError("with an optional that is filled or not at run time")
            expect(assumed in (None, layout), "a value is a sequence in only one of two subgraphs")
            return Value if isinstance(item, Value) else ABSENT
        sequence = as_sequence(item)
        if isinstance(sequence, Listed) and assumed in (None, len(sequence.elements)):
            self._lists[slot] = sequence
            return len(sequence.elements)
        found = [assumed] if isinstance(assumed, _StackLayout) else []
        for example in (self._lists.pop(slot, Listed(())), sequence):
            if isinstance(example, Stacked):
                found.append(_StackLayout(example.tensor.dtype, example.element_shape))
            else:
                found += [_StackLayout(x.dtype, x.shape) for x in example.elements]
        dtype, shape = found[0]
        for other in found:
            expect(other.dtype is dtype, f"a sequence holds both {dtype} and {other.dtype}")
            shape = sequences.common_shape(shape, other.element_shape)
        known = (
            dim if dim is not None and self._outside.can_measure(dim) else None for dim in shape
        )
        return _StackLayout(dtype, tuple(known))


def _tensor_or_none(item: Item) -> list[Value]:
    return [] if item is ABSENT else [as_tensor(item)]


def conditional(
    condition: Value,
    then: Callable[[], Sequence[Item]],
    otherwise: Callable[[], Sequence[Item]],
    *,
    any_ranks: bool = False,
) -> list[Item]:
    """Like `subgraphs.branch`, for arms that may give sequences."""
    carrier, counts = _Carrier(builder_of(condition)), set()

    def flattened(arm: Callable[[], Sequence[Item]]) -> list[Value]:
        items = arm()
        counts.add(len(items))
        expect(len(counts) == 1, "its branches have different numbers of outputs")
        return [x for slot, item in enumerate(items) for x in carrier.flatten(slot, item)]

    arms = partial(flattened, then), partial(flattened, otherwise)
    tensors = iter(carrier.settle(lambda: branch(condition, *arms, any_ranks=any_ranks)))
    return [carrier.restore(slot, tensors) for slot in range(*counts)]


#: Takes the index and the state. Returns the next state, and whether to go on.
Step: TypeAlias = Callable[[Value, Sequence[Item]], tuple[Sequence[Item], Value]]


class Loop:
    """Adds a loop like `subgraphs.repeat`, whose state may hold sequences.

    A sequence that the body only appends to becomes a scan output, which is written in place. Any
    other is a loop variable, and is copied when it grows.
    """

    def __init__(
        self,
        builder: OnnxBuilder,
        step: Step,
        state: Sequence[Item],
        count: Value | None,
        condition: Value | None = None,
    ) -> None:
        self._step, self._condition = step, condition
        self._count = count or builder.value(INT32_MAX, DType.INT32)
        self._carrier = _Carrier(builder)
        self._state = state
        #: For each sequence that is only appended to, the elements that an iteration adds.
        self._appends = {
            slot: 0 for slot, item in enumerate(state) if not isinstance(item, Value | Absent)
        }
        #: Exporters write a `for` with a condition that always holds. Its stacks need not grow.
        self._is_counted = bool(count and (condition is None or condition.number))

    def build(self) -> list[Item]:
        """Returns the final state."""
        final, stacks = map(iter, self._carrier.settle(self._trace))
        results: list[Item] = []
        for slot, item in enumerate(self._state):
            if slot not in self._appends:
                results.append(self._carrier.restore(slot, final))
            elif added := list(islice(stacks, self._appends[slot])):
                results.append(sequences.joined([as_sequence(item), _interleaved(added)]))
            else:
                results.append(item)
        return results

    def _flattened(self, state: Sequence[Item]) -> list[Value]:
        carried = ((slot, item) for slot, item in enumerate(state) if slot not in self._appends)
        return [x for slot, item in carried for x in self._carrier.flatten(slot, item)]

    def _trace(self) -> tuple[list[Value], list[Value]]:
        condition = None if self._is_counted else self._condition
        return repeat(self._iterate, self._flattened(self._state), self._count, condition)

    def _carry_whole(self, slot: int) -> NoReturn:
        del self._appends[slot]
        self._carrier.trace_again()

    def _iterate(self, index: Value, tensors: Sequence[Value]) -> Iteration:
        given = iter(tensors)
        before = [
            Appended(partial(self._carry_whole, slot))
            if slot in self._appends
            else self._carrier.restore(slot, given)
            for slot in range(len(self._state))
        ]
        after, keep_going = self._step(index, before)
        if self._is_counted and self._condition and not keep_going.number:
            self._is_counted = False
            self._carrier.trace_again()
        added: list[Value] = []
        for slot in self._appends:
            old, new = before[slot], after[slot]
            assert isinstance(old, Appended)
            if not isinstance(new, Appended) or new.demand_whole is not old.demand_whole:
                old.demand_whole()
            is_uniform = len({x.shape for x in new.elements}) <= 1
            if not is_uniform or not all(map(self._carrier.is_known_outside, new.elements)):
                old.demand_whole()
            self._appends[slot] = len(new.elements)
            added += new.elements
        return Iteration(self._flattened(after), added, None if self._is_counted else keep_going)


def _interleaved(stacks: Sequence[Value]) -> Stacked:
    count, *shape = stacks[0].shape
    if len(stacks) == 1:
        return Stacked.of(stacks[0])
    return Stacked.of(stack(stacks, 1).reshape([count * len(stacks), *shape]))

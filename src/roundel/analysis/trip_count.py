"""Derives how often a WHILE runs its body, by induction variable analysis.

It understands the loops that exporters write: a conjunction of tests `counter < limit`, where the
body adds a constant to each counter and leaves each limit as it is.
"""

from collections.abc import Sequence
from functools import reduce

from roundel.ir import Dim, DType, Graph, Tensor
from roundel.ir.analysis import UseDef
from roundel.ir.dims import maximum, minimum

_COUNTER_TYPES = (DType.INT32, DType.INT64)


def trip_count(condition: Graph, body: Graph, initial: Sequence[Dim | None]) -> Dim | None:
    """Returns the number of iterations. `initial` has each carried scalar's value, if known."""
    bounds = _Loop(condition, body, initial).bounds(condition.outputs[0])
    return maximum(reduce(minimum, bounds), 0) if bounds else None


def _constant(tensor: Tensor) -> int | None:
    is_scalar = tensor.size == 1 and tensor.dtype in (*_COUNTER_TYPES, DType.BOOL)
    return int(tensor.value.item()) if is_scalar and tensor.value is not None else None


class _Loop:
    def __init__(self, condition: Graph, body: Graph, initial: Sequence[Dim | None]) -> None:
        self.body, self.initial = body, initial
        self.positions = {tensor: number for number, tensor in enumerate(condition.inputs)}
        self.producers = {**UseDef.of(condition).producers, **UseDef.of(body).producers}

    def source(self, tensor: Tensor) -> Tensor:
        """Looks through the RESHAPE nodes that exporters use as copies."""
        while (node := self.producers.get(tensor)) and node.op == "RESHAPE":
            tensor = node.operands[0]
        return tensor

    def induction(self, tensor: Tensor) -> tuple[Dim, int] | None:
        """Returns the first value of a tensor of the condition, and what each iteration adds."""
        tensor = self.source(tensor)
        if (value := _constant(tensor)) is not None:
            return value, 0
        position = self.positions.get(tensor)
        if position is None or (start := self.initial[position]) is None:
            return None
        before, after = self.body.inputs[position], self.source(self.body.outputs[position])
        if after is before or _constant(after) == start:
            return start, 0
        node = self.producers.get(after)
        if node is None or node.op != "ADD" or after.dtype not in _COUNTER_TYPES:
            return None
        others = [t for t in map(self.source, node.operands) if t is not before]
        step = _constant(others[0]) if len(others) == 1 else None
        return None if step is None else (start, step)

    def bounds(self, test: Tensor) -> list[Dim] | None:
        """Returns the iteration at which each part of a test fails, or None if one is unknown."""
        bounds: list[Dim] = []
        pending, seen = [test], set[Tensor]()
        while pending:
            tensor = self.source(pending.pop())
            node = self.producers.get(tensor)
            if tensor in seen or self.induction(tensor) == (1, 0):
                continue
            seen.add(tensor)
            if node and node.op == "LOGICAL_AND":
                pending += node.operands
            elif node and (bound := self.bound(node.op, node.operands)) is not None:
                bounds.append(bound)
            else:
                return None
        return bounds

    def bound(self, comparison: str, operands: Sequence[Tensor]) -> Dim | None:
        if comparison not in ("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
            return None
        low, high = map(self.induction, operands[:: 1 if comparison.startswith("LESS") else -1])
        if low is None or high is None or (step := low[1] - high[1]) <= 0:
            return None
        gap = high[0] - low[0] + (1 if comparison.endswith("EQUAL") else 0)
        return (gap + step - 1) // step

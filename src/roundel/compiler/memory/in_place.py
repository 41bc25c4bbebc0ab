"""Lets results take over the buffers of dead values, so that a loop copies nothing it carries.

DYNAMIC_UPDATE_SLICE and WHILE update an operand in place if nothing reads it afterwards. A loop's
body computes each carried value straight into the buffer that holds the old one, if the old one is
dead by then (copy coalescing). So an iteration costs what it computes, however much it carries.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from roundel.compiler.fusion import Group
from roundel.compiler.patterns.gated_map import GatedMap
from roundel.ir import Graph, Tensor
from roundel.ops.control.control_flow import While
from roundel.ops.tensor.slicing import DynamicUpdateSlice


def coalesce_buffers(
    graph: Graph, groups: Sequence[Group], aliases: dict[Tensor, Tensor], *, is_loop_body: bool
) -> set[Tensor]:
    """Adds to `aliases`, and returns the results that now overwrite an operand of their group."""
    buffers = _Buffers(graph, groups, aliases)
    for group in groups:
        for value, result in _loop_values(group, invariant=True):
            buffers.alias_invariant(value, result)
    ends = zip(graph.inputs, graph.outputs, strict=True) if is_loop_body else ()
    carried = [(before, after) for before, after in ends if before is not after]
    buffers.carried.update(buffers.storage_of(before) for before, _ in carried)
    for position, group in enumerate(groups):
        for operand, result in _updates(group):
            buffers.update_in_place(operand, result, position)
    for before, after in carried:
        buffers.compute_in_place(before, after)
    return buffers.overwriting


def _loop_values(group: Group, *, invariant: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the initial and final tensors of a WHILE's invariant values, or of its others."""
    if isinstance(loop := group.main, While):
        _, body = loop.node.subgraphs
        ends = zip(loop.values, loop.outputs, body.inputs, body.outputs, strict=True)
        for first, last, before, after in ends:
            if (before is after) == invariant and first.shape == last.shape:
                yield first, last


def _updates(group: Group) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each operand and result for which the group starts by copying one to the other."""
    op = group.main
    if isinstance(op, DynamicUpdateSlice) and not op.converts(op.x, op.output):
        yield op.x, op.output
    yield from _loop_values(group, invariant=False)


class _Buffers:
    """The buffers of one graph, with the positions of the groups that write and read them."""

    def __init__(
        self, graph: Graph, groups: Sequence[Group], aliases: dict[Tensor, Tensor]
    ) -> None:
        self._groups, self._aliases, self._outputs = groups, aliases, set(graph.outputs)
        #: The caller's buffers that this graph may overwrite.
        self.carried: set[Tensor] = set()
        self.overwriting: set[Tensor] = set()
        #: Only for the buffers that are the graph's own.
        self._first_write: dict[Tensor, int] = {}
        self._last_read: dict[Tensor, int] = defaultdict(lambda: -1)
        self._sharers: dict[Tensor, list[Tensor]] = defaultdict(list)
        for tensor, storage in aliases.items():
            self._sharers[storage].append(tensor)
        computed = {tensor for group in groups for tensor in group.outputs}
        for position, group in enumerate(groups):
            self._last_read.update(dict.fromkeys(map(self.storage_of, group.inputs), position))
            for storage in map(self.storage_of, group.outputs):
                if storage in computed and not storage.is_variable:
                    self._first_write.setdefault(storage, position)
        self._last_read.update(dict.fromkeys(map(self.storage_of, graph.outputs), len(groups)))

    def storage_of(self, tensor: Tensor) -> Tensor:
        return self._aliases.get(tensor, tensor)

    def alias_invariant(self, value: Tensor, result: Tensor) -> None:
        old, new = self.storage_of(value), self.storage_of(result)
        if new in self._first_write and new not in self._outputs and not old.is_variable:
            self._merge(new, old)

    def update_in_place(self, operand: Tensor, result: Tensor, position: int) -> None:
        old, new = self.storage_of(operand), self.storage_of(result)
        is_writable = old in self._first_write or old in self.carried
        reads = [self.storage_of(tensor) for tensor in self._groups[position].inputs].count(old)
        is_dead = self._last_read[old] == position and reads == 1
        if is_writable and is_dead and new in self._first_write and old.size == new.size:
            self.overwriting.add(result)
            # An output of the model has to stay in the buffer that the caller provides.
            if new in self._outputs and old not in self.carried:
                self._merge(old, new)
            else:
                self._merge(new, old)

    def compute_in_place(self, before: Tensor, after: Tensor) -> None:
        old, new = self.storage_of(before), self.storage_of(after)
        if new not in self._first_write or before.shape != after.shape or old.size != new.size:
            return
        position = self._first_write[new]
        writer = self._groups[position]
        if self._last_read[old] == position and self._reads_elementwise(writer, old):
            self.overwriting.update(t for t in writer.outputs if self.storage_of(t) is new)
        elif self._last_read[old] >= position:
            return
        self._merge(new, old)

    def _reads_elementwise(self, group: Group, storage: Tensor) -> bool:
        """Whether the group reads each element of the buffer only for the result in its place."""
        shapes = {tensor.shape for tensor in group.inputs if self.storage_of(tensor) is storage}
        is_map = group.main is None or isinstance(group.main, GatedMap)
        return is_map and shapes == {group.outputs[0].shape}

    def _merge(self, dropped: Tensor, kept: Tensor) -> None:
        moved = [dropped, *self._sharers.pop(dropped, ())]
        self._aliases.update(dict.fromkeys(moved, kept))
        self._sharers[kept] += moved
        self._last_read[kept] = max(self._last_read[kept], self._last_read[dropped])
        first_write = self._first_write.pop(dropped)
        if kept in self._first_write:
            self._first_write[kept] = min(self._first_write[kept], first_write)

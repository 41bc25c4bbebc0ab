"""Gathers connected nodes of one backend into groups, among which there is no cycle.

Every group has a level, and reads only from groups of lower levels. Groups merge only within a
level, where no path leads from one to another, so no search for cycles is needed.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from roundel.errors import OptionError
from roundel.ir import Node, Tensor
from roundel.ir.analysis import UseDef


@dataclass(eq=False)
class _Group:
    backend: str
    level: int
    nodes: list[Node] = field(default_factory=list)
    #: What it reads from outside, and the backends that those tensors come from.
    inputs: set[Tensor] = field(default_factory=set)
    sources: set[str] = field(default_factory=set)


def grouped(
    nodes: Sequence[Node],
    backends: Mapping[Node, str],
    inputs: Collection[Tensor],
    default: str,
    tied: Collection[Node] = (),
) -> list[list[Node]]:
    """Returns the groups in an order in which they can run. The `tied` nodes end up in one."""
    grouping = _Grouping(inputs, default)
    hosts = _hosts_of_constants(nodes, backends, set(inputs), tied)
    for unit in _units([node for node in nodes if node not in hosts], tied):
        first = unit[0]
        for node in unit:
            if backends[node] != backends[first]:
                raise OptionError(
                    f"{first} goes to {backends[first]} and {node} to {backends[node]}, "
                    "but they must be in one part to share the model's variables",
                    remedy="give them one backend",
                )
        grouping.add(unit, backends[first])
    groups: dict[_Group, list[Node]] = {}
    for node in nodes:
        groups.setdefault(grouping.group_of[hosts.get(node, node)], []).append(node)
    return [groups[group] for group in sorted(groups, key=lambda group: group.level)]


def _hosts_of_constants(
    nodes: Sequence[Node], backends: Mapping[Node, str], inputs: set[Tensor], tied: Collection[Node]
) -> dict[Node, Node]:
    """Maps each node that only prepares constants for one node of its backend to that node."""
    use_def = UseDef(nodes)
    hosts, prepared = dict[Node, Node](), set[Tensor]()
    for node in nodes:
        served = {consumer for tensor in node.outputs for consumer in use_def.consumers(tensor)}
        is_constant = all(t.data is not None or t in prepared for t in node.operands)
        is_free = node not in tied and inputs.isdisjoint(node.operands)
        serves_one_node = [backends[consumer] for consumer in served] == [backends[node]]
        if is_constant and is_free and serves_one_node:
            hosts[node] = served.pop()
            prepared.update(node.outputs)
    for node in reversed(hosts):
        hosts[node] = hosts.get(hosts[node], hosts[node])
    return hosts


def _units(nodes: Sequence[Node], tied: Collection[Node]) -> list[list[Node]]:
    """Returns single nodes in order, but one unit for the tied nodes and the paths between them."""
    after, reached = set(tied), set[Tensor]()
    for node in nodes:
        if node in after or not reached.isdisjoint(node.operands):
            after.add(node)
            reached.update(node.outputs)
    between, needed = set(tied), set[Tensor]()
    for node in reversed(nodes):
        if node in between or (node in after and not needed.isdisjoint(node.outputs)):
            between.add(node)
            needed.update(node.operands)
    return [
        *([node] for node in nodes if node not in after),
        *filter(None, [[node for node in nodes if node in between]]),
        *([node] for node in nodes if node in after and node not in between),
    ]


class _Grouping:
    def __init__(self, inputs: Collection[Tensor], default: str) -> None:
        self.group_of: dict[Node, _Group] = {}
        self._producers: dict[Tensor, Node] = {}
        self._inputs = set(inputs)
        #: Stands for the caller, who gives the graph's inputs and is below every level.
        self._caller = _Group(default, -1)

    def add(self, unit: Sequence[Node], backend: str) -> None:
        source_groups = {
            tensor: self.group_of[self._producers[tensor]]
            if tensor in self._producers
            else self._caller
            for node in unit
            for tensor in node.operands
            if tensor in self._producers or tensor in self._inputs
        }
        level = max((source.level for source in source_groups.values()), default=-1)
        latest = list(
            dict.fromkeys(source for source in source_groups.values() if source.level == level)
        )
        if level >= 0 and self._may_join(latest, source_groups, backend):
            group = self._merged(latest)
            source_groups = {
                tensor: source for tensor, source in source_groups.items() if source.level < level
            }
        else:
            group = _Group(backend, level + 1)
        group.inputs.update(source_groups)
        group.sources.update(source.backend for source in source_groups.values())
        self._move(unit, group)
        self._producers.update((tensor, node) for node in unit for tensor in node.outputs)

    def _may_join(
        self, latest: Sequence[_Group], source_groups: Mapping[Tensor, _Group], backend: str
    ) -> bool:
        """Whether a unit may join the groups: only if all their inputs then come from one backend.

        That way, the nodes that are in a group never come to wait for another backend as well.
        """
        if any(group.backend != backend for group in latest):
            return False
        outside = {
            t: source for t, source in source_groups.items() if source.level < latest[0].level
        }
        if len(latest) == 1 and latest[0].inputs.issuperset(outside):
            return True
        sources = {source.backend for source in outside.values()}
        return len(sources.union(*(group.sources for group in latest))) <= 1

    def _merged(self, groups: Sequence[_Group]) -> _Group:
        """Merges into the largest group (union by size), so that a node moves O(log n) times."""
        largest = max(groups, key=lambda group: len(group.nodes) + len(group.inputs))
        for group in groups:
            if group is not largest:
                largest.inputs |= group.inputs
                largest.sources |= group.sources
                self._move(group.nodes, largest)
        return largest

    def _move(self, nodes: Iterable[Node], group: _Group) -> None:
        for node in nodes:
            group.nodes.append(node)
            self.group_of[node] = group

"""Turns TensorFlow's writes to a tensor list into updates in place, whose shape is fixed.

Its converter writes `list[i] = item` as `concat(list[:i], item, list[i + 1:])`, as in each step of
a Keras recurrent layer that returns sequences. Those slices have sizes that depend on the data.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from roundel.ir import DType, Graph, Node, Tensor
from roundel.ir.analysis import remove_dead_nodes
from roundel.ops import make_node
from roundel.ops.core.checks import INDEX_CODES, has_scale


def with_list_updates(graph: Graph) -> Graph:
    """Rewrites a linked graph and its subgraphs. One without such writes is returned as it is."""
    producers = {tensor: node for node in graph.nodes for tensor in node.outputs}
    nodes: list[Node] = []
    for node in graph.nodes:
        subgraphs = tuple(map(with_list_updates, node.subgraphs))
        if subgraphs != node.subgraphs:
            nodes.append(replace(node, subgraphs=subgraphs))
        elif found := _list_write(node, _Matcher(producers)):
            nodes += (replace(new, origin=node.origin, strict=node.strict) for new in found)
        else:
            nodes.append(node)
    is_same = tuple(nodes) == graph.nodes
    return graph if is_same else remove_dead_nodes(replace(graph, nodes=tuple(nodes)))


class _Matcher:
    def __init__(self, producers: Mapping[Tensor, Node]) -> None:
        self._producers = producers

    def operands(self, tensor: Tensor | None, op: str, count: int) -> Sequence[Tensor | None]:
        """Returns the operands of the tensor's producer, or Nones if it is of another kind."""
        node = self._producers.get(tensor) if tensor else None
        is_match = node and node.op == op and len(node.operands) == count and _is_plain(node)
        return node.operands if node and is_match else [None] * count

    def first_entry(self, vector: Tensor | None, others: int) -> Tensor | None:
        """Returns the scalar i, if the vector is [i, others, others, ...]."""
        head, tail = self.operands(vector, "CONCATENATION", 2)
        scalar, _ = self.operands(head, "RESHAPE", 2)
        return scalar if scalar and scalar.shape == () and _is_all(tail, others) else None


def _is_plain(node: Node) -> bool:
    fields = node.options.fields if node.options else {}
    return not (fields.get("axis") or fields.get("fused_activation_function"))


def _is_all(tensor: Tensor | None, number: int) -> bool:
    return tensor is not None and tensor.value is not None and bool((tensor.value == number).all())


def _list_write(node: Node, match: _Matcher) -> list[Node]:
    """Returns the nodes that replace a concatenation, or none if it is no write to a list."""
    if node.op != "CONCATENATION" or len(node.operands) != 3 or not _is_plain(node):
        return []
    before, item, after = node.operands
    items, zeros, sizes = match.operands(before, "SLICE", 3)
    same, starts, rest = match.operands(after, "SLICE", 3)
    index = match.first_entry(sizes, -1)
    counter, one = match.operands(match.first_entry(starts, 0), "ADD", 2)
    if not (items and index) or same is not items or counter is not index:
        return []
    is_write = (
        _is_all(zeros, 0) and _is_all(rest, -1) and _is_all(one, 1) and item.shape[:1] == (1,)
    )
    if not is_write or index.dtype is not DType.INT32 or any(map(has_scale, (items, item))):
        return []
    return _update(items, index, item, node.outputs[0])


def _update(items: Tensor, index: Tensor, item: Tensor, result: Tensor) -> list[Node]:
    """DYNAMIC_UPDATE_SLICE would clamp an index out of range, so a GATHER fails on one first.

    That takes the zeros for the other axes from a table of one row, at `index // length`.
    """
    rank = item.rank

    def int32(name: str, *shape: int) -> Tensor:
        return Tensor(f"{result.name}/{name}", DType.INT32, shape)

    def constant(name: str, value: object) -> Tensor:
        return Tensor.constant(f"{result.name}/{name}", np.array(value, np.int32))

    shape, length, row = int32("shape", rank), int32("length"), int32("index_over_length")
    zeros, corner, starts = (int32(name, rank) for name in ("in_range", "corner", "starts"))
    return [
        make_node("SHAPE", [items], shape, out_type=INDEX_CODES[DType.INT32]),
        make_node("GATHER", [shape, constant("axis", 0)], length),
        make_node("FLOOR_DIV", [index, length], row),
        make_node("GATHER", [constant("zeros", [[0] * rank]), row], zeros),
        make_node("MUL", [index, constant("first_axis", np.arange(rank) == 0)], corner),
        make_node("ADD", [corner, zeros], starts),
        make_node("DYNAMIC_UPDATE_SLICE", [items, item, starts], result),
    ]

"""Turns TensorFlow's writes to a tensor list into updates in place, whose shape is fixed.

Its converter writes `list[i] = item` as `concat(list[:i], item, list[i + 1:])`, as in each step of
a Keras recurrent layer that returns sequences. Those slices have sizes that depend on the data.
Unlike the rule `fuse_row_update`, which matches the same nodes, the update here checks its index.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from roundel.ir import DType, Graph, Node, Tensor
from roundel.ir.analysis import UseDef, remove_dead_nodes
from roundel.ops import make_node
from roundel.ops.core.checks import INDEX_CODES
from roundel.ops.core.registry import unchecked_producer
from roundel.ops.tensor.concat import Concatenation
from roundel.passes.engine.rewrite_builder import DeclinedError
from roundel.passes.rules.loops import Producers, match_row_update


def with_list_updates(graph: Graph) -> Graph:
    """Rewrites a linked graph and its subgraphs. One without such writes is returned as it is."""
    producers = partial(unchecked_producer, UseDef.of(graph).producers)
    nodes: list[Node] = []
    for node in graph.nodes:
        subgraphs = tuple(map(with_list_updates, node.subgraphs))
        if subgraphs != node.subgraphs:
            nodes.append(replace(node, subgraphs=subgraphs))
        elif found := _list_write(node, producers):
            nodes += (replace(new, origin=node.origin, strict=node.strict) for new in found)
        else:
            nodes.append(node)
    is_same = tuple(nodes) == graph.nodes
    return graph if is_same else remove_dead_nodes(replace(graph, nodes=tuple(nodes)))


def _list_write(node: Node, producers: Producers) -> list[Node]:
    """Returns the nodes that replace a concatenation, or none if it is no write to a list."""
    op = producers(node.outputs[0]) if node.op == Concatenation.name and node.outputs else None
    if not isinstance(op, Concatenation):
        return []
    try:
        return _update(*match_row_update(op, producers), op.output)
    except DeclinedError:
        return []


def _update(items: Tensor, index: Tensor, item: Tensor, result: Tensor) -> list[Node]:
    """Returns the nodes of a DYNAMIC_UPDATE_SLICE whose index is checked.

    The operator itself would clamp an index that is out of range. So a GATHER, which fails on one,
    takes the zeros for the other axes from a table of one row, at `index // length`.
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

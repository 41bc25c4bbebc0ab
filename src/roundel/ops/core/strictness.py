"""Decides which graphs need strict float arithmetic, which gives the same bits everywhere.

Ordinary float kernels fuse multiplies with adds and sum in whatever order suits the CPU. Where such
a result is quantized, an error in its last bit can become a whole step, which later layers amplify.
So a quantized graph whose integers depend on float arithmetic is marked as strict. The operators
then mean what `reference.strict` defines, and the compiler keeps to that.
"""

from dataclasses import replace
from functools import cache

from roundel.ir import DType, Graph, Node, Tensor
from roundel.ops.core.checks import has_scale
from roundel.ops.core.registry import declaration_of

_FLOATS = (DType.FLOAT32, DType.COMPLEX64)
#: A strict sum adds its terms round-robin to this many accumulators, the widest vector's lanes.
ACCUMULATORS = 16
#: A term that is added to a much larger sum is lost, so no accumulator takes more than this many
#: before its sum is set aside.
TERMS_PER_ACCUMULATOR = 1024


def mark_if_strict(graph: Graph) -> Graph:
    """Takes a linked graph, and sets `Node.strict` throughout it and its subgraphs if need be."""
    nodes = list(_all_nodes(graph, {}))
    looked_up = _looked_up(nodes)
    is_quantized = any(
        has_scale(tensor) and tensor.data is None and tensor not in looked_up
        for node in nodes
        for tensor in (*node.operands, *node.outputs)
    )
    return with_strictness(graph, is_quantized and _integers_depend_on_rounding(nodes))


def _looked_up(nodes: list[Node]) -> set[Tensor]:
    """Returns the rows of quantized embedding tables, which are weights and not activations."""
    rows: set[Tensor] = set()
    for node in nodes:
        source = node.operands[0] if node.op in ("GATHER", "RESHAPE") and node.operands else None
        if source and (source.data is not None or source in rows):
            rows.update(node.outputs)
    return rows


def with_strictness(graph: Graph, strict: bool) -> Graph:
    if all(node.strict == strict for node in graph.nodes):
        return graph

    @cache
    def marked(graph: Graph) -> Graph:
        nodes = (
            replace(node, strict=strict, subgraphs=tuple(map(marked, node.subgraphs)))
            for node in graph.nodes
        )
        return replace(graph, nodes=tuple(nodes))

    return marked(graph)


def _all_nodes(graph: Graph, found: dict[Node, None]) -> dict[Node, None]:
    """Collects each node once, with those of a subgraph before the first node that calls it."""
    for node in graph.nodes:
        if node not in found:
            for subgraph in node.subgraphs:
                _all_nodes(subgraph, found)
            found[node] = None
    return found


def _integers_depend_on_rounding(nodes: list[Node]) -> bool:
    """Whether the result of float arithmetic can reach a tensor that is not a float."""
    # A subgraph may be given any such result.
    arguments = (tensor for node in nodes for graph in node.subgraphs for tensor in graph.inputs)
    rounded = {tensor for tensor in arguments if tensor.dtype in _FLOATS}
    for node in nodes:
        declaration = declaration_of(node)
        if declaration.reads_only_shapes:
            continue
        floats = [tensor for tensor in node.outputs if tensor.dtype in _FLOATS]
        reads_rounded = not rounded.isdisjoint(node.operands)
        if reads_rounded and len(floats) < len(node.outputs):
            return True
        if reads_rounded or not declaration.exact_in_floats:
            rounded.update(floats)
    return False

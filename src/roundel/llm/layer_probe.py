"""Reads a language model's activations, running only a few of its layers at a time.

A session packs a copy of its weights, so one for the whole model would double the memory.
"""

import gc
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import replace

import numpy as np

from roundel.ir import Array, Graph, Model, Node, Tensor
from roundel.llm.graph import LAYER_OUTPUT
from roundel.runtime.probe_session import ProbeSession

#: A stage ends with the layer that takes its weights past this many bytes.
_STAGE_BYTES = 192 << 20


def probe_layers(
    graph: Graph, inputs: Sequence[Array], wanted: Collection[Tensor]
) -> Iterator[dict[Tensor, Array]]:
    """Yields the wanted tensors' values in a run from position 0, for one stage after another."""
    given = dict(zip(graph.inputs, inputs, strict=True))
    carried = _embeddings(graph, given)
    for stage in _stages(graph):
        results = [tensor for node in stage for tensor in node.outputs if tensor in wanted]
        ends = () if stage[-1] is graph.nodes[-1] else stage[-1].outputs
        if outputs := (*results, *ends):
            # The last session has reference cycles, which would keep its weights in memory.
            gc.collect()
            values = _run(graph, given | carried, outputs)
            carried = {tensor: values[tensor] for tensor in ends}
            yield {tensor: values[tensor] for tensor in results}


def _embeddings(graph: Graph, given: dict[Tensor, Array]) -> dict[Tensor, Array]:
    """Looks up the tokens in a table of blocks, of which a session would pack every row."""
    found = {}
    for node in graph.nodes:
        if node.op == "GATHER" and node.operands[0].decoded.block_type:
            table, tokens = node.operands
            if tokens in given:
                rows = table.decoded.stored_rows[given[tokens]]
                shape = *rows.shape[:-1], table.shape[1]
                picked = Tensor(table.name, table.dtype, shape, data=rows.ravel())
                found[node.outputs[0]] = np.asarray(picked.decoded.value)
    return found


def _stages(graph: Graph) -> Iterator[Sequence[Node]]:
    start = size = 0
    for stop, node in enumerate(graph.nodes, 1):
        if node.op != "GATHER":
            size += sum(tensor.data.size for tensor in node.operands if tensor.data is not None)
        ends_layer = any(tensor.name.endswith(LAYER_OUTPUT) for tensor in node.outputs)
        if (ends_layer and size >= _STAGE_BYTES) or stop == len(graph.nodes):
            yield graph.nodes[start:stop]
            start, size = stop, 0


def _run(
    graph: Graph, known: dict[Tensor, Array], outputs: tuple[Tensor, ...]
) -> dict[Tensor, Array]:
    nodes = _nodes_between(graph, known, outputs)
    part = replace(graph, inputs=tuple(known), outputs=outputs, nodes=nodes, listed_tensors=())
    return dict(zip(outputs, ProbeSession(Model((part,))).run(*known.values()), strict=True))


def _nodes_between(
    graph: Graph, known: Container[Tensor], outputs: Sequence[Tensor]
) -> tuple[Node, ...]:
    """Returns the nodes that compute the outputs. No variable is assigned, as no run follows."""
    needed, nodes = set(outputs), []
    for node in reversed(graph.nodes):
        if any(tensor in needed and tensor not in known for tensor in node.outputs):
            needed.update(node.operands)
            nodes.append(node)
    return tuple(reversed(nodes))

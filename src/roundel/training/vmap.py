"""Vectorizes a graph over several copies of itself (vmap), whatever shapes are written into it.

Each operator is batched by the `vmap` rule of its declaration. One without a rule runs once for
each copy.
"""

from dataclasses import replace

from roundel.ir import Graph, Node
from roundel.ir.tensor import MAX_RANK
from roundel.ops import bind
from roundel.ops.core.batching import Batch
from roundel.ops.core.value import Value, concatenate


def batched(graph: Graph, copies: int) -> Graph:
    """Batches a graph that has no state, and whose shapes are all known."""
    if copies == 1:
        return graph
    batch = Batch(graph.inputs, copies)
    for node in graph.nodes:
        if batch.batched.keys().isdisjoint(node.operands):
            batch.tape.nodes.append(node)
            continue
        op = bind(node)
        batch.tape.derive_from(node)
        has_room = all(t.rank < MAX_RANK and t.size for t in (*node.operands, *node.outputs))
        results = op.vmap(batch) if has_room else None
        if not results:
            results = _once_per_copy(batch, node)
        for tensor, result in zip(node.outputs, results, strict=True):
            batch.batched[tensor] = result.reshape(batch.batched_shape(tensor))
    inputs, outputs = (
        tuple(batch.operand(tensor).tensor for tensor in side)
        for side in (graph.inputs, graph.outputs)
    )
    return Graph(inputs, outputs, tuple(batch.tape.nodes), graph.name)


def _once_per_copy(batch: Batch, node: Node) -> list[Value]:
    tape, runs = batch.tape, []
    parts = {
        t: batch.batched[t].split(batch.copies, 0) for t in node.operands if t in batch.batched
    }
    for copy in range(batch.copies):
        inputs = {t: split[copy].reshape(t.static_shape).tensor for t, split in parts.items()}
        tape.nodes.append(node.rewired(inputs | {t: replace(t) for t in node.outputs}))
        outputs = map(tape.value, tape.nodes[-1].outputs)
        runs.append([output.reshape(output.shape or [1]) for output in outputs])
    return [concatenate(results, 0) for results in zip(*runs, strict=True)]

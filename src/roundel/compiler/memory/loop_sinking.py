"""Moves into a loop the work on a whole sequence of which each iteration reads only one step.

A recurrent layer projects the inputs of all its steps at once, which is fastest, but takes RAM for
every step's gates. Here the loop slices the inputs instead, and projects one step of them.
"""

from dataclasses import replace

import numpy as np

from roundel.ir import Graph, Node, Tensor
from roundel.ir.analysis import UseDef
from roundel.ir.dims import is_static, size_hint
from roundel.ops import bind
from roundel.ops.control.control_flow import While
from roundel.ops.math.conversion import Quantize
from roundel.ops.nn.matmul import FullyConnected
from roundel.ops.tensor.gather import Gather
from roundel.ops.tensor.slicing import Slice


def with_projections_in_loops(graph: Graph) -> Graph:
    while (changed := _sink_one(graph)) is not None:
        graph = changed
    return graph


def _sink_one(graph: Graph) -> Graph | None:
    uses = UseDef.of(graph)
    for loop in (node for node in graph.nodes if node.subgraphs and isinstance(bind(node), While)):
        for number, (value, result) in enumerate(zip(loop.operands, loop.outputs, strict=True)):
            producer = uses.producers.get(value)
            is_private = uses.has_one_use(value) and not uses.consumers(result)
            if not (producer and is_private and _expands_rows(producer)) or uses.is_output(result):
                continue
            if sunk := _with_producer_inside(loop, number, producer):
                nodes = (sunk if n is loop else n for n in graph.nodes if n is not producer)
                return replace(graph, nodes=tuple(nodes))
    return None


def _row_bytes(tensor: Tensor) -> int:
    return size_hint(tensor.shape[-1]) * tensor.dtype.numpy.itemsize


def _expands_rows(node: Node) -> bool:
    """Whether the node makes each row of its input into a larger one, by constants alone."""
    if not isinstance(bind(node), FullyConnected | Quantize):
        return False
    (x, *others), (output,) = node.operands, node.outputs
    return (
        all(tensor.is_constant for tensor in others)
        and not x.is_variable
        and x.shape[:-1] == output.shape[:-1]
        and x.rank > 1
        and is_static((*x.shape[1:], *output.shape[1:]))
        and _row_bytes(x) < _row_bytes(output)
        and all(tensor.scales.size == 1 for tensor in (x, output) if tensor.is_quantized)
    )


def _reads_step(node: Node, sequence: Tensor) -> bool:
    """Whether the node copies one entry of the sequence's first axis, as it is."""
    op = bind(node)
    if not isinstance(op, Slice | Gather) or node.operands[0] is not sequence:
        return False
    is_step = op.output.shape in (sequence.shape[1:], (1, *sequence.shape[1:]))
    is_plain = op.size.is_constant if isinstance(op, Slice) else op.axis == op.batch_dims == 0
    return is_step and is_plain and not op.converts(sequence, op.output)


def _with_producer_inside(loop: Node, number: int, producer: Node) -> Node | None:
    """Returns the loop that takes the producer's input, if it only slices the output by steps."""
    condition, body = loop.subgraphs
    sequence, x = body.inputs[number], producer.operands[0]
    readers = [node for node in body.nodes if sequence in node.operands]
    is_invariant = body.outputs[number] is sequence and body.outputs.count(sequence) == 1
    is_tested = any(condition.inputs[number] in node.operands for node in condition.nodes)
    if not is_invariant or is_tested or len(readers) != 1 or not _reads_step(readers[0], sequence):
        return None
    (reader,) = readers
    (step,) = reader.outputs

    def like_x(tensor: Tensor) -> Tensor:
        shape = (*tensor.shape[:-1], x.shape[-1])
        return Tensor(tensor.name, x.dtype, shape, x.quantization)

    inputs, rows, position = like_x(sequence), like_x(step), reader.inputs[1:]
    if isinstance(op := bind(reader), Slice):
        position = op.begin, Tensor.constant("", np.array(rows.shape, op.size.dtype.numpy))
    sliced = replace(reader, inputs=(inputs, *position), outputs=(rows,))
    projected = replace(producer, inputs=(rows, *producer.inputs[1:]), outputs=(step,))
    nodes = [new for old in body.nodes for new in ([sliced, projected] if old is reader else [old])]
    tested, result = condition.inputs[number], loop.outputs[number]
    return replace(
        loop,
        inputs=(*loop.inputs[:number], x, *loop.inputs[number + 1 :]),
        outputs=tuple(like_x(tensor) if tensor is result else tensor for tensor in loop.outputs),
        subgraphs=(
            condition.rewired({tested: like_x(tested)}),
            replace(body, nodes=tuple(nodes)).rewired({sequence: inputs}),
        ),
    )

"""Lays 1-D convolutions out as images that are one pixel wide, with what lies between them.

Files have a signal as an image of one row, and reshape it to [batch, length, channel] for the
operators between layers. Kernels block for the cache and divide among threads by rows, and fuse
nothing across a reshape. So a long signal runs faster as a *column*, [batch, length, 1, channel],
which has the same bytes.
"""

from dataclasses import replace

import numpy as np

from roundel.ir import DType, Graph, Node, Shape, Tensor
from roundel.ir.analysis import remove_dead_nodes
from roundel.ir.dims import shape_hint
from roundel.ops import Operator, bind, make_node
from roundel.ops.core.checks import known_dims
from roundel.ops.core.shape_values import symbolic_tensor
from roundel.ops.nn.convolution import Convolution
from roundel.ops.nn.instance_norm import InstanceNorm
from roundel.ops.nn.transpose_conv import TransposeConv
from roundel.ops.tensor.pad import Pad
from roundel.ops.tensor.reshape import Reshaping

#: A signal of a fixed length below this fits the cache as one row.
_LONG_SIGNAL = 1024
_OTHER_AXIS = {
    "stride_h": "stride_w",
    "stride_w": "stride_h",
    "dilation_h_factor": "dilation_w_factor",
    "dilation_w_factor": "dilation_h_factor",
}


def with_signals_as_columns(graph: Graph) -> Graph:
    """Returns the graph with its float convolutions of long signals done on columns."""
    # A strict sum's order follows the layout.
    layers = (node for node in graph.nodes if node.op.endswith(("CONV_2D", "TRANSPOSE_CONV")))
    if graph.strict or not any(_convolves_a_row(bind(node)) for node in layers):
        return graph
    rewriter = _Rewriter()
    for node in graph.nodes:
        rewriter.add(node)
    return remove_dead_nodes(replace(graph, nodes=tuple(rewriter.nodes)))


def _convolves_a_row(op: Operator) -> bool:
    if not isinstance(op, Convolution | TransposeConv):
        return False
    length = op.output.shape[2]
    return (
        op.x.shape[1] == op.weights.shape[1] == op.output.shape[1] == 1
        and (not isinstance(length, int) or length >= _LONG_SIGNAL)
        and op.x.dtype is op.weights.dtype is DType.FLOAT32
        and op.weights.value is not None
    )


def _column_shape(shape: Shape) -> Shape | None:
    """Returns the shape of a row, a column or a [batch, length, channel] as a column's."""
    if len(shape) <= 3:
        batch, length, channels = (1,) * (3 - len(shape)) + shape
        return batch, length, 1, channels
    if len(shape) == 4 and 1 in shape[1:3]:
        return shape[0], shape[1] * shape[2], 1, shape[3]
    return None


def _shape_tensor(shape: Shape) -> Tensor:
    return symbolic_tensor(Tensor("", DType.INT32, (len(shape),)), np.array(shape, object))


def reshape_node(x: Tensor, output: Tensor, origin: int | None) -> Node:
    return replace(make_node("RESHAPE", (x, _shape_tensor(output.shape)), output), origin=origin)


class _Rewriter:
    """Rebuilds nodes on columns. A reshape restores each result, and dies if nothing reads it."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        #: The column for each tensor that is computed as one.
        self._computed: dict[Tensor, Tensor] = {}
        #: The column for each other tensor that is read as one.
        self._reshaped: dict[Tensor, Tensor] = {}

    def add(self, node: Node) -> None:
        if (
            node.subgraphs
            or node.touches_state
            or node.output_shape_hints
            or len(node.outputs) != 1
        ):
            self.nodes.append(node)
            return
        op, shape = bind(node), _column_shape(node.outputs[0].shape)
        if shape is None or op.output.rank < 3:
            self.nodes.append(node)
        elif self._only_reshapes_a_column(op, shape):
            column = self._computed[op.output] = self._computed[node.operands[0]]
            self._reshape(column, op.output, node.origin)
        elif rebuilt := self._on_columns(op, shape):
            column = self._computed[op.output] = replace(op.output, shape=shape)
            self.nodes.append(replace(rebuilt, outputs=(column,)))
            self._reshape(column, op.output, node.origin)
        else:
            self.nodes.append(node)

    def _only_reshapes_a_column(self, op: Operator, shape: Shape) -> bool:
        if not isinstance(op, Reshaping) or op.x not in self._computed:
            return False
        return op.keeps_bytes and self._computed[op.x].shape == shape

    def _on_columns(self, op: Operator, shape: Shape) -> Node | None:
        node = op.node
        if isinstance(op, Convolution | TransposeConv) and _convolves_a_row(op):
            assert node.options is not None
            fields = {_OTHER_AXIS.get(name, name): v for name, v in node.options.fields.items()}
            operands = {tensor: self._column(tensor) for tensor in (op.x, op.weights)}
            if isinstance(op, TransposeConv):
                batch, _, length, channels = known_dims(op.output_shape)
                operands[op.output_shape] = _shape_tensor((batch, length, 1, channels))
            return replace(node.rewired(operands), options=node.options._replace(fields=fields))
        if not any(tensor in self._computed for tensor in node.operands):
            return None
        if any(tensor.is_quantized for tensor in (*node.operands, op.output)):
            return None
        if isinstance(op, InstanceNorm) and op.x.rank == 4:
            return node.rewired({op.x: self._column(op.x)})
        if op.output.rank != 3:
            return None
        if op.is_elementwise:
            return node.rewired({t: self._column(t) for t in node.operands if t.rank > 1})
        if type(op) is Pad and op.paddings.value is not None:
            paddings = Tensor.constant("", np.insert(op.paddings.value, 2, 0, axis=0))
            return replace(node, inputs=(self._column(op.x), paddings))
        return None

    def _column(self, tensor: Tensor) -> Tensor:
        shape = _column_shape(tensor.shape)
        assert shape is not None
        if known := self._computed.get(tensor) or self._reshaped.get(tensor):
            return known
        if shape == tensor.shape:
            return tensor
        if tensor.value is not None:
            make = Tensor.constant if tensor.value.flags.c_contiguous else Tensor.strided_constant
            return make(tensor.name, tensor.value.reshape(shape_hint(shape)), tensor.quantization)
        column = self._reshaped[tensor] = Tensor(
            tensor.name, tensor.dtype, shape, tensor.quantization
        )
        self._reshape(tensor, column, None)
        return column

    def _reshape(self, x: Tensor, output: Tensor, origin: int | None) -> None:
        self.nodes.append(reshape_node(x, output, origin))

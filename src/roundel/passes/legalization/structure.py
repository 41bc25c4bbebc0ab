"""Mends faults of a whole model that LiteRT rejects, and that no single node shows."""

from dataclasses import replace

import numpy as np

from roundel.formats.flatbuffer.calls import graph_options
from roundel.ir import DType, Graph, Model, Node, Tensor
from roundel.ir.dims import is_static, size_hint
from roundel.ir.encodings import elements, pack_bits
from roundel.ops import make_node
from roundel.ops.core.checks import INDEX_CODES
from roundel.ops.core.fused_activation import Activation
from roundel.ops.core.linking import without_fused_tanh
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.decompose import with_nodes_replaced

#: Integer layers ignore their activation option, but the kernels insist on these.
_NOMINAL_ACTIVATIONS = {"SVDF": Activation.RELU, "UNIDIRECTIONAL_SEQUENCE_LSTM": Activation.TANH}
_INDEX_TYPE_OPTIONS = {
    "SHAPE": "out_type",
    "ARG_MAX": "output_type",
    "ARG_MIN": "output_type",
    "UNIQUE": "idx_out_type",
}


def with_plain_activations(model: Model) -> Model:
    """Unfuses TANH, which LiteRT ignores, and sets the activations that its kernels insist on."""
    return with_nodes_replaced(
        model, lambda node: map(_with_nominal_activation, without_fused_tanh(node))
    )


def _with_nominal_activation(node: Node) -> Node:
    wanted, options = _NOMINAL_ACTIVATIONS.get(node.op), node.options
    field = "fused_activation_function"
    if not wanted or not options or options.fields.get(field) == wanted:
        return node
    if not node.outputs or node.outputs[0].dtype is DType.FLOAT32:
        return node
    return replace(node, options=options.updated({field: wanted}))


def with_stated_index_types(model: Model) -> Model:
    """Makes each option that names an output's type agree with it. LiteRT goes by the option."""
    return with_nodes_replaced(model, lambda node: [_with_stated_index_type(node)])


def _with_stated_index_type(node: Node) -> Node:
    if node.op not in _INDEX_TYPE_OPTIONS or not node.outputs:
        return node
    field, code = _INDEX_TYPE_OPTIONS[node.op], INDEX_CODES.get(node.outputs[-1].dtype)
    options = node.options or make_node(node.op, []).options
    if code is None or options is None or (node.options and options.fields.get(field) == code):
        return node
    return replace(node, options=options.updated({field: code}))


def with_valid_channel_axes(model: Model) -> Model:
    """Sets each vector's channel axis to 0. Early converters gave a bias that of its weights."""
    mended = {
        tensor: replace(tensor, quantization=replace(tensor.quantization, axis=0))
        for tensor in model.all_tensors
        if tensor.quantization
        and tensor.quantization.axis
        and tensor.is_quantized
        and tensor.rank == 1
    }
    return model.rewired(mended) if mended else model


def with_written_outputs(model: Model) -> Model:
    """Makes each output that nothing writes a constant of zeros, as LiteRT gives it no memory."""
    zeros = {}
    for graph in model.graphs:
        written = {*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)}
        for tensor in graph.outputs:
            is_blank = tensor not in written and tensor.data is None and not tensor.is_variable
            if is_blank and tensor.size_in_bytes:
                data = np.zeros(tensor.size_in_bytes, np.uint8)
                zeros[tensor] = replace(tensor, shape=tensor.static_shape, data=data)
    return model.rewired(zeros) if zeros else model


def with_distinct_results(model: Model) -> Model:
    """Copies the results of subgraphs that LiteRT would leave unwritten, or overwrite too early.

    Those are a tensor that is returned twice, and a loop's input that is returned at another index.
    """
    graphs = list(model.graphs)
    for node in model.all_nodes:
        if node.op in ("IF", "WHILE"):
            for option, (number,) in graph_options(node).items():
                graphs[number] = _with_copies(graphs[number], is_body=option.startswith("body"))
    return model if tuple(graphs) == model.graphs else replace(model, graphs=tuple(graphs))


def _with_copies(graph: Graph, *, is_body: bool) -> Graph:
    outputs, nodes = list(graph.outputs), list[Node]()
    for place, tensor in enumerate(graph.outputs):
        is_carried = is_body and graph.inputs[place : place + 1] == (tensor,)
        is_moved = is_body and tensor in graph.inputs
        if not is_carried and (is_moved or tensor in graph.outputs[:place]):
            outputs[place] = Tensor(
                f"{tensor.name}/copy{place}", tensor.dtype, tensor.shape, tensor.quantization
            )
            name = f"{outputs[place].name}/shape"
            if tensor.data is not None and is_static(tensor.shape):
                shape = Tensor.constant(name, int32(tensor.static_shape))
            else:
                shape = Tensor(name, DType.INT32, (tensor.rank,))
                nodes.append(make_node("SHAPE", [tensor], shape, out_type=INDEX_CODES[DType.INT32]))
            nodes.append(make_node("RESHAPE", [tensor, shape], outputs[place]))
    return replace(graph, nodes=(*graph.nodes, *nodes), outputs=tuple(outputs)) if nodes else graph


def with_four_bit_blocks(model: Model) -> Model:
    """Widens blockwise codes of two bits, on which LiteRT's default delegate fails."""
    wide = {
        t: replace(
            t, dtype=DType.INT4, data=pack_bits(elements(t.data, t.dtype, size_hint(t.size)), 4)
        )
        for t in model.all_tensors
        if t.blocks and t.dtype is DType.INT2 and t.data is not None
    }
    return model.rewired(wide) if wide else model

"""Chooses the constants that keep their values in a recipe written without weights.

A backward data-flow analysis finds those that decide a shape or a loop's condition.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from roundel.formats.flatbuffer.calls import graph_options
from roundel.ir import DType, Graph, Model, Node, Tensor
from roundel.ir.dims import size_hint

#: A constant this small is a parameter, such as an exponent, for which noise would make no sense.
MAX_PARAMETER_ELEMENTS = 64
#: Weights that ONE would list one by one become random beyond this.
MAX_LISTED_ELEMENTS = 1 << 20

_ALL = slice(None)


def _by_operator(groups: Sequence[tuple[str, slice]]) -> dict[str, slice]:
    return {op: inputs for ops, inputs in groups for op in ops.split()}


#: The inputs that ONE's reverse tools make random.
_RANDOM_INPUTS = _by_operator(
    [
        ("BCQ_GATHER", slice(0, 1)),
        ("RMS_NORM TRANSPOSE_CONV", slice(1, 2)),
        ("CONV_2D INSTANCE_NORM ROPE", slice(1, 3)),
        ("SVDF", slice(1, 4)),
        ("BCQ_FULLY_CONNECTED", slice(1, 4, 2)),
        ("GRU", slice(1, 6)),
    ]
)
#: The inputs whose floats they list.
_LISTED_INPUTS = _by_operator(
    [
        ("DEPTHWISE_CONV_2D FULLY_CONNECTED PRELU", slice(1, 3)),
        ("ADD ADD_N LESS MAXIMUM MINIMUM MUL SUB WHILE", _ALL),
        ("BIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_LSTM", _ALL),
    ]
)
#: The inputs whose values decide the shape of an output.
_SHAPING_INPUTS = _by_operator(
    [
        ("CONV_3D_TRANSPOSE FILL IF SPLIT STABLEHLO_CASE TRANSPOSE_CONV", slice(0, 1)),
        ("ARG_MAX ARG_MIN BROADCAST_TO EXPAND_DIMS MULTINOMIAL ONE_HOT RESHAPE", slice(1, 2)),
        ("MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM", slice(1, 2)),
        ("MIRROR_PAD PAD PADV2 RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RFFT2D", slice(1, 2)),
        ("DILATE SEGMENT_SUM SPARSE_TO_DENSE TILE TOPK_V2 TRANSPOSE", slice(1, 2)),
        ("BATCH_TO_SPACE_ND SLICE SPACE_TO_BATCH_ND SPLIT_V STRIDED_SLICE", slice(1, None)),
        ("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 REDUCE_WINDOW", slice(2, None)),
        ("EMBEDDING_LOOKUP_SPARSE SCATTER_ND", slice(2, 3)),
        ("UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN", slice(2, 3)),
        ("UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM", slice(2, 3)),
        ("RANDOM_STANDARD_NORMAL RANDOM_UNIFORM RANGE UNIQUE WHERE", _ALL),
    ]
)
_LOOPS = ("WHILE", "STABLEHLO_WHILE")
_ALWAYS_KEPT = (DType.BOOL, DType.INT32, DType.INT64, DType.STRING)


def kept_constants(model: Model) -> set[Tensor]:
    nodes = model.all_nodes
    random, listed = _inputs(nodes, _RANDOM_INPUTS), _inputs(nodes, _LISTED_INPUTS)
    shaping = _upstream(model, nodes)

    def is_kept(tensor: Tensor) -> bool:
        count = size_hint(tensor.size)
        if tensor in shaping or tensor.dtype.bytes_for(1) is None:
            return True
        if tensor in random:
            return False
        if tensor.dtype in _ALWAYS_KEPT or count <= MAX_PARAMETER_ELEMENTS:
            return True
        if tensor.dtype.startswith(("int", "uint")):
            return not (
                tensor.is_quantized or (tensor.quantization and tensor.quantization.details)
            )
        return tensor in listed and tensor.dtype is DType.FLOAT32 and count <= MAX_LISTED_ELEMENTS

    return {t for t in model.all_tensors if t.data is not None and is_kept(t)}


def _inputs(nodes: Sequence[Node], table: Mapping[str, slice]) -> set[Tensor]:
    return {t for node in nodes if node.op in table for t in node.inputs[table[node.op]] if t}


def _upstream(model: Model, nodes: Sequence[Node]) -> set[Tensor]:
    """Returns every tensor whose values reach a shape operand or a loop's condition."""
    sources: defaultdict[Tensor | Node, list[Tensor | Node]] = defaultdict(list)
    pending: list[Tensor | Node] = list(_inputs(nodes, _SHAPING_INPUTS))
    for node in nodes:
        for result, source in _flows(model, node):
            sources[result].append(source)
        if node.op in _LOOPS:
            pending += [t for test in _callees(model, node, "cond") for t in test.outputs]
    reached = set(pending)
    while pending:
        fresh = set(sources[pending.pop()]) - reached
        reached |= fresh
        pending += fresh
    return {item for item in reached if isinstance(item, Tensor)}


def _callees(model: Model, node: Node, prefix: str = "") -> list[Graph]:
    return [
        model.graphs[number]
        for name, numbers in graph_options(node).items()
        for number in numbers
        if name.startswith(prefix) and 0 <= number < len(model.graphs)
    ]


def _flows(model: Model, node: Node) -> Iterator[tuple[Tensor | Node, Tensor | Node]]:
    """Yields the node's data-flow edges, as pairs of a result and one of its sources."""
    callees = _callees(model, node)
    if not callees and node.op not in ("RANK", "SHAPE"):
        yield from ((output, node) for output in node.outputs)
        yield from ((node, operand) for operand in node.operands)
    for graph in callees:
        # Aligned at the end, since a branch does not get the input that chooses it.
        yield from zip(reversed(graph.inputs), reversed(node.operands), strict=False)
        yield from zip(node.outputs, graph.outputs, strict=False)
        if node.op in _LOOPS:
            yield from zip(graph.inputs, node.outputs, strict=False)
            yield from zip(node.outputs, node.operands, strict=False)

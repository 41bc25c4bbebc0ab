"""Converts an ONNX document to a Model with the same inputs and outputs."""

from collections import ChainMap
from collections.abc import Collection
from dataclasses import replace

from roundel.errors import ModelError, UnsupportedError, located
from roundel.formats.onnx import schemas
from roundel.formats.onnx.builder import OnnxBuilder
from roundel.formats.onnx.document import Document, declared_dtype, dtype_of, text
from roundel.formats.onnx.float_types import as_declared, as_double
from roundel.formats.onnx.messages import protos
from roundel.formats.onnx.walker import Scope, Walker
from roundel.formats.recognition import FROM_ONNX
from roundel.ir import Dim, DType, Graph, Model, Symbol, Tensor
from roundel.ir.analysis import live_nodes
from roundel.ir.dtypes import INTERFACE_TYPES
from roundel.ops import make_node
from roundel.ops.core.checks import expect
from roundel.ops.core.value import Value


def read_onnx(
    document: Document,
    unrolled: Collection[str] = (),
    *,
    strided: bool = False,
    named_axes: bool = True,
) -> Model:
    """If `strided`, the model may have a `Tensor.strided_constant` for transposed weights.

    Without `named_axes`, each dynamic axis of an input is a dimension of its own.
    """
    proto, builder = document.model.graph, OnnxBuilder(document.size, unrolled, strided=strided)
    walker = Walker(document, builder)
    scope = Scope(ChainMap(), schemas.opsets_of(document.model.opset_import), {}, ends_model=True)
    schemas.check_opset(scope.opsets.get("", 0))
    # Early files list their weights among the inputs.
    stored = {tensor.name for tensor in proto.initializer}
    stored |= {tensor.values.name for tensor in proto.sparse_initializer}
    inputs: list[Tensor] = []
    for port in (port for port in proto.input if port.name not in stored):
        expect(port.name not in scope.values, f"two inputs have the name {port.name!r}")
        try:
            with located(f"input {port.name!r}"):
                inputs.append(_input(builder, port, len(inputs), named_axes))
            scope.values[port.name] = _as_computed(Value(builder, inputs[-1]))
        except UnsupportedError as error:
            walker.refuse(f"an input {error.problem}", repr(port.name))
            scope.values[port.name] = None
    taken = set(inputs)
    try:
        walker.walk(proto, scope)
        _refuse(walker.obstacles)
        expect(proto.output, "the graph has no outputs")
        outputs = tuple(_output(port, scope, taken) for port in proto.output)
    except (ModelError, UnsupportedError) as error:
        if unknown := ", ".join(walker.assumed_shapes):
            error.remedy = f"declaring the output shapes of the unknown {unknown} may help"
        raise
    builder.names.update({tensor: tensor.name for tensor in inputs})
    builder.names.update(
        {t: text(port.name) for t, port in zip(outputs, proto.output, strict=True)}
    )
    main = Graph(tuple(inputs), outputs, live_nodes(builder.nodes, outputs), text(proto.name))
    graphs = [_finalize(graph, builder) for graph in (_with_input_scales(main), *builder.subgraphs)]
    producer = f"{text(document.model.producer_name)} {text(document.model.producer_version)}"
    return Model(tuple(graphs), f"{FROM_ONNX} {producer}".strip())


def _input(
    builder: OnnxBuilder, port: protos.ValueInfoProto, position: int, named_axes: bool
) -> Tensor:
    kind = port.type.WhichOneof("value")
    if kind is None:
        raise ModelError("it has no type")
    if kind != "tensor_type":
        raise UnsupportedError(f"of type {kind.removesuffix('_type')}")
    dtype = declared_dtype(port.type.tensor_type.elem_type)
    if not port.type.tensor_type.HasField("shape"):
        raise UnsupportedError("of unknown rank")
    shape: list[Dim] = []
    for axis, dim in enumerate(port.type.tensor_type.shape.dim):
        is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
        given = text(dim.dim_param).strip("?") if named_axes else ""
        name = given or f"input{position}_axis{axis}"
        shape.append(dim.dim_value if is_fixed else Symbol(name).dim)
    return builder.tensor(text(port.name), dtype, shape)


def _as_computed(x: Value) -> Value:
    if x.dtype not in INTERFACE_TYPES:
        return x
    computed = x.astype(DType.FLOAT32)
    return as_double(computed) if x.dtype is DType.FLOAT64 else computed


def _refuse(obstacles: dict[str, dict[str, None]]) -> None:
    phrases = []
    for what, (first, *others) in obstacles.items():
        more = f" and {len(others)} more" if others else ""
        phrases.append(f"{what} ({first}{more})")
    if phrases:
        raise UnsupportedError(f"unsupported in ONNX: {', '.join(phrases)}")


def _output(port: protos.ValueInfoProto, scope: Scope, taken: set[Tensor]) -> Tensor:
    """Returns a tensor distinct from the inputs and other outputs, so that it can be renamed."""
    with located(f"output {port.name!r}"):
        value = scope.read(port.name)
        if not isinstance(value, Value):
            raise UnsupportedError(
                "a sequence or an empty optional is unsupported as an output",
                remedy="stack or concatenate the elements, or return each on its own",
            )
        declared = (
            port.type.optional_type.elem_type if port.type.HasField("optional_type") else port.type
        )
        if code := declared.tensor_type.elem_type:
            dtype = declared_dtype(code)
            is_suited = value.dtype in (dtype, dtype_of(code))
            expect(is_suited, f"it is declared as {dtype}, but computed as {value.dtype}")
            value = as_declared(value, dtype)
    tensor = value.tensor
    if tensor in taken:
        tensor = replace(tensor)
        if tensor.data is None:
            shape = value.builder.reshape_operand(tensor.shape).tensor
            value.builder.nodes.append(make_node("RESHAPE", [value.tensor, shape], tensor))
    taken.add(tensor)
    return tensor


def _with_input_scales(graph: Graph) -> Graph:
    """Moves a scale onto an integer input whose only consumer does nothing but attach it."""
    for port in graph.inputs:
        if port.dtype not in (DType.INT8, DType.UINT8, DType.INT16):
            continue
        consumers = [node for node in graph.nodes if port in node.inputs and node.op != "SHAPE"]
        if len(consumers) != 1 or consumers[0].op != "RESHAPE":
            continue
        (copy,) = consumers[0].outputs
        if copy.is_quantized and copy.shape == port.shape and copy not in graph.outputs:
            scaled = replace(port, quantization=copy.quantization)
            nodes = [node for node in graph.nodes if node is not consumers[0]]
            graph = replace(graph, nodes=live_nodes(nodes, graph.outputs))
            graph = graph.rewired({port: scaled, copy: scaled})
    return graph


def _finalize(graph: Graph, builder: OnnxBuilder) -> Graph:
    """Gives a graph the file's names, numbered nodes, and tensors that no other graph shares."""
    copies = {t: replace(t, name=builder.names.get(t, t.name)) for t in graph.tensors}
    nodes = tuple(replace(node, origin=position) for position, node in enumerate(graph.nodes))
    return replace(graph, nodes=nodes).rewired(copies)

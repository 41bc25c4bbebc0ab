"""Changes a model's inputs and outputs: a batch of one, or NHWC in place of NCHW."""

from collections.abc import Mapping
from dataclasses import replace

from roundel.ir import Graph, Model, Node, Tensor
from roundel.ir.dims import is_static
from roundel.ops import make_node
from roundel.ops.core.inference import infer
from roundel.ops.core.linking import Linker
from roundel.ops.core.shapes import with_minus_ones
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.registry import Effect, preparation
from roundel.passes.engine.reshape_helpers import has_channel_scales
from roundel.passes.layout.permutation import TO_NCHW, TO_NHWC, Order, reordered
from roundel.passes.surgery.edit import with_input_shapes
from roundel.passes.surgery.extraction import rewired_ports


@preparation("dynamic_batch_to_single_batch", effect=Effect.INTERFACE)
def single_batch(model: Model) -> Model:
    """The first axis of each input gets the size 1, if it is dynamic."""
    shapes = [
        None if is_static(t.shape[:1]) else [1, *with_minus_ones(t.shape[1:])]
        for t in model.main.inputs
    ]
    return with_input_shapes(model, shapes) if any(shapes) else model


def _in_nhwc(tensor: Tensor) -> Tensor:
    quantization = tensor.quantization
    if quantization and has_channel_scales(tensor):
        quantization = replace(quantization, axis=TO_NHWC.index(quantization.axis % 4))
    return Tensor(tensor.name, tensor.dtype, reordered(tensor.shape, TO_NHWC), quantization)


def _transpose_node(source: Tensor, order: Order, result: Tensor) -> Node:
    permutation = Tensor.constant(f"{result.name}/permutation", int32(order))
    return make_node("TRANSPOSE", [source, permutation], result)


def _with_nhwc_ports(model: Model, side: str) -> Model:
    """Changes the `inputs` or the `outputs` of each graph that can be called from outside."""
    graphs, signatures = list(model.graphs), list(model.signatures)
    linker = Linker(model)
    for index in sorted(model.entry_points):
        graph = graphs[index]
        # A file need not say what shape an output has.
        shaped = zip(
            getattr(graph, side), getattr(infer(linker.link(index)).graph, side), strict=True
        )
        images = {port: replace(port, shape=t.shape) for port, t in shaped if t.rank == 4}
        if not images:
            continue
        outer = {port: _in_nhwc(image) for port, image in images.items()}
        graphs[index], inner = _wrapped(graph, side, images, outer)
        for number, signature in enumerate(signatures):
            if signature.graph == index:
                swaps = {"inputs": inner, "outputs": inner, side: outer}
                signatures[number] = signature._replace(
                    inputs=rewired_ports(signature.inputs, swaps["inputs"]),
                    outputs=rewired_ports(signature.outputs, swaps["outputs"]),
                )
    if tuple(graphs) == model.graphs:
        return model
    return replace(model, graphs=tuple(graphs), signatures=tuple(signatures))


def _wrapped(
    graph: Graph, side: str, images: Mapping[Tensor, Tensor], outer: Mapping[Tensor, Tensor]
) -> tuple[Graph, dict[Tensor, Tensor]]:
    """Returns the graph with its new ports, and what the old ones have become inside it."""
    others = set(graph.outputs if side == "inputs" else graph.inputs)
    inner = {
        port: image if port in others else replace(image, name=f"{port.name}/nchw")
        for port, image in images.items()
    }
    ports = tuple(outer.get(port, port) for port in getattr(graph, side))
    graph = graph.rewired(inner)
    if side == "inputs":
        added = [_transpose_node(outer[port], TO_NCHW, inner[port]) for port in images]
        return replace(graph, inputs=ports, nodes=(*added, *graph.nodes)), inner
    added = [_transpose_node(inner[port], TO_NHWC, outer[port]) for port in images]
    return replace(graph, outputs=ports, nodes=(*graph.nodes, *added)), inner


@preparation("nchw_to_nhwc_input_shape", effect=Effect.INTERFACE)
def nhwc_inputs(model: Model) -> Model:
    """Each input of rank 4 is taken as NHWC in place of NCHW."""
    return _with_nhwc_ports(model, "inputs")


@preparation("nchw_to_nhwc_output_shape", effect=Effect.INTERFACE)
def nhwc_outputs(model: Model) -> Model:
    """Each output of rank 4 is given as NHWC in place of NCHW."""
    return _with_nhwc_ports(model, "outputs")

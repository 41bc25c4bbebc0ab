"""Runs the compiler's stages in order, and chooses between symbolic and static input shapes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from roundel.compiler.build_program import build_program
from roundel.compiler.channel_pruning import without_unread_channels
from roundel.compiler.lower import LoweredGraph, lower_graph
from roundel.compiler.program import Program
from roundel.compiler.schedule.cache_fusion import fuse_for_cache
from roundel.errors import ModelError
from roundel.ir import DType, Graph, Node, Shape, Symbol
from roundel.ir.dims import is_static, shape_hint, size_hint
from roundel.kernels.lowering import EXPRESSIONS, RULES
from roundel.kernels.view import NeedsStaticShapeError
from roundel.lang.targets import Target
from roundel.ops import OPERATORS
from roundel.ops.core.inference import raise_if_unsupported
from roundel.passes.pipeline import for_session
from roundel.passes.simplify import simplify


class Stages(NamedTuple):
    """The result of each stage of one compilation."""

    optimized: Graph
    lowered: LoweredGraph
    program: Program


def has_kernel(node: Node) -> bool:
    """Returns whether a node, its subgraphs aside, can be compiled. Else the reference runs it."""
    if any(tensor.dtype is DType.STRING for tensor in (*node.operands, *node.outputs)):
        return False
    return node.kind in RULES or node.kind in EXPRESSIONS or bool(node.subgraphs)


def without_kernels(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if node.kind in OPERATORS and not has_kernel(node):
            yield node
        for subgraph in node.subgraphs:
            yield from without_kernels(subgraph)


def compile_declared(graph: Graph, target: Target) -> Program | None:
    """Returns the program of `run_stages_as_declared`."""
    stages = run_stages_as_declared(graph, target)
    return stages.program if stages else None


def compile_graph(graph: Graph, target: Target, input_shapes: Sequence[Shape]) -> Program | None:
    """Returns the program of `run_stages`."""
    stages = run_stages(graph, target, input_shapes)
    return stages.program if stages else None


def run_stages_as_declared(graph: Graph, target: Target) -> Stages | None:
    """Compiles one program for all the shapes that the graph declares, if its kernels allow that.

    Otherwise it compiles for the example shapes in the file, and returns None if that fails too.
    """
    examples = [shape_hint(tensor.shape) for tensor in graph.inputs]
    if not all(is_static(tensor.shape) for tensor in graph.inputs):
        try:
            simplify(graph, examples)
            if stages := run_stages(
                graph, target, [_with_shared_symbols(t.shape) for t in graph.inputs]
            ):
                return stages
            return run_stages(graph, target, examples)
        except ModelError:
            return None
    return run_stages(graph, target, examples)


def _with_shared_symbols(shape: Shape) -> Shape:
    """Names symbols by axis, guessing that inputs share them as they do a batch size.

    Files do not say which dynamic dimensions are equal.
    """
    return tuple(
        dim if isinstance(dim, int) else Symbol(f"axis{axis}_{size_hint(dim)}", size_hint(dim)).dim
        for axis, dim in enumerate(shape)
    )


def run_stages(graph: Graph, target: Target, input_shapes: Sequence[Shape]) -> Stages | None:
    """Optimizes, lowers, schedules and builds the graph for the given input shapes.

    Returns None if the graph needs Python between its steps, or a kernel needs a static shape.
    """
    inference = simplify(graph, input_shapes)
    raise_if_unsupported(inference.unsupported)
    graph = inference.graph
    has_strings = any(t.dtype is DType.STRING for t in (*graph.inputs, *graph.outputs))
    if not inference.is_complete or has_strings or any(without_kernels(graph)):
        return None
    target = target.with_strict_floats(graph.strict)
    try:
        optimized = without_unread_channels(for_session(graph))
        lowered = fuse_for_cache(lower_graph(optimized, target), target)
        return Stages(optimized, lowered, build_program(*lowered, target))
    except NeedsStaticShapeError:
        return None

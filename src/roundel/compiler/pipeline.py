"""Runs the compiler's stages in order, and chooses between symbolic and static input shapes."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from roundel.compiler.build_program import build_program
from roundel.compiler.channel_pruning import without_unread_channels
from roundel.compiler.lower import LoweredGraph, lower_graph
from roundel.compiler.planar_layout import with_planar_images
from roundel.compiler.program import Manifest, Program
from roundel.compiler.schedule.cache_fusion import fuse_for_cache
from roundel.compiler.signal_layout import with_signals_as_columns
from roundel.errors import ModelError
from roundel.ir import Dim, DType, Graph, Node, Shape, Symbol
from roundel.ir.dims import as_symbol, is_static, product, size_hint
from roundel.ir.guards import MAX_TENSOR_GIB, ShapeEnv
from roundel.kernels.lowering import EXPRESSIONS, RULES
from roundel.kernels.view import NeedsStaticShapeError
from roundel.lang import I32, INDEX
from roundel.lang.syntax import Loop, Operation, walk
from roundel.lang.targets import Target
from roundel.ops import OPERATORS
from roundel.ops.core.declaration import ShapeUndecidedError
from roundel.ops.core.inference import raise_if_unsupported
from roundel.passes.pipeline import for_session
from roundel.passes.simplify import simplify_with_guards

_TYPICAL_IMAGE_SIDE = 256
_TYPICAL_LENGTH = 128
#: The size limit of a tensor where indices have 32 bits, which leaves room to step past its end.
_MAX_TENSOR_GIB_32_BIT = 1


class Stages(NamedTuple):
    """The result of each stage of one compilation."""

    optimized: Graph
    lowered: LoweredGraph
    program: Program


def has_kernel(node: Node) -> bool:
    """Returns whether a node, its subgraphs aside, can be compiled. Else the reference runs it."""
    if any(tensor.dtype is DType.STRING for tensor in (*node.operands, *node.outputs)):
        return False
    return node.kind in RULES or node.kind in EXPRESSIONS or bool(node.subgraphs or node.binds)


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
    """Compiles one program for all the shapes that the graph declares, or else returns None."""
    shapes = declared_shapes(graph)
    try:
        return run_stages(graph, target, shapes)
    except ModelError:
        if all(map(is_static, shapes)):
            raise
        # With numbers in place of the symbols, the graph may yet be valid.
        return None


def declared_shapes(graph: Graph) -> list[Shape]:
    """Returns the inputs' shapes with a plain symbol for each dynamic dimension.

    Dimensions of one name share a symbol. Files show most dynamic dimensions as 1, which is typical
    only of a batch, so the others get a hint that kernels are better tuned for.
    """
    symbols: dict[Dim, Symbol] = {}

    def symbol_for(dim: Dim, axis: int, rank: int) -> Dim:
        if dim not in symbols:
            name = re.sub(r"\W+", "_", str(dim))
            while any(symbol.name == name for symbol in symbols.values()):
                name += "_"
            is_typical = size_hint(dim) > 1 or (axis == 0 and rank > 1) or "batch" in name.lower()
            typical = _TYPICAL_IMAGE_SIDE if rank == 4 else _TYPICAL_LENGTH
            hint = max(size_hint(dim), 1) if is_typical else typical
            symbols[dim] = Symbol(name, hint, is_guessed=not is_typical)
        return symbols[dim].dim

    return [
        tuple(
            dim if isinstance(dim, int) else symbol_for(dim, axis, tensor.rank)
            for axis, dim in enumerate(tensor.shape)
        )
        for tensor in graph.inputs
    ]


def run_stages(graph: Graph, target: Target, input_shapes: Sequence[Shape]) -> Stages | None:
    """Optimizes, lowers, schedules and builds the graph for the given input shapes.

    Each of their dimensions is a number or a single symbol. Returns None if the graph needs Python
    between its steps, or a kernel needs a static shape.
    """
    symbols = [s for shape in input_shapes for s in map(as_symbol, shape) if s]
    is_32_bit = target.isa.pointer_bits == 32
    env = ShapeEnv(symbols, _MAX_TENSOR_GIB_32_BIT if is_32_bit else MAX_TENSOR_GIB)
    with env.active():
        try:
            inference = simplify_with_guards(graph, input_shapes, env)
        except ModelError:
            # What was assumed of a size from data may be at fault, and not the model.
            if env.has_sizes_from_data:
                return None
            raise
        raise_if_unsupported(inference.unsupported)
        graph = inference.graph
        has_strings = any(t.dtype is DType.STRING for t in (*graph.inputs, *graph.outputs))
        if not inference.is_complete or has_strings or any(without_kernels(graph)):
            return None
        target = target.with_strict_floats(graph.strict)
        try:
            optimized = for_session(graph, for_speed=target.has_fast_vectors)
            optimized = with_signals_as_columns(without_unread_channels(optimized))
            optimized = with_planar_images(optimized, target)
            lowered = lower_graph(optimized, target, symbols, in_slices=target.has_fast_vectors)
            lowered = fuse_for_cache(lowered, target)
            program = build_program(lowered, target, input_shapes)
        except (NeedsStaticShapeError, ShapeUndecidedError):
            return None
    manifest = program.manifest
    if is_32_bit:
        _refuse_large_buffers(manifest)
        _refuse_large_indices(program)
    if not manifest.can_restart and any(guard.is_assumption for guard in manifest.run_guards):
        # A run that breaks an assumption starts again, which one that has changed state cannot.
        return None
    return Stages(optimized, lowered, program)


def _refuse_large_buffers(manifest: Manifest) -> None:
    """Holds static sizes to the limit of a 32-bit target, as guards hold the dynamic ones."""
    ports = (*manifest.inputs, *manifest.outputs)
    buffers: list[tuple[str, Dim]] = [
        *((f"tensor {port}", product(port.shape) * port.dtype.numpy.itemsize) for port in ports),
        *(("a constant", size) for _, size in manifest.constants),
        *(("a variable", size) for _, size, *_ in manifest.variables),
        *(("an intermediate tensor", temporary.size) for temporary in manifest.temporaries),
    ]
    for name, size in buffers:
        if isinstance(size, int) and size > _MAX_TENSOR_GIB_32_BIT << 30:
            raise ModelError(
                f"{name} takes {size:,} bytes, which is over the limit of "
                f"{_MAX_TENSOR_GIB_32_BIT} GiB on a 32-bit platform",
                remedy="use smaller inputs, or compile for a 64-bit platform",
            )


def _refuse_large_indices(program: Program) -> None:
    """Refuses a number that a 32-bit index cannot hold, such as the reach of a huge stride."""
    for name, kernel in program.kernels.items():
        for statement in walk(kernel.body):
            values = statement.arguments if isinstance(statement, Operation) else ()
            for value in (statement.stop,) if isinstance(statement, Loop) else values:
                number = value.literal if value.type == INDEX else None
                if isinstance(number, int) and abs(number) > I32.limits[1]:
                    raise ModelError(
                        f"kernel {name} counts to {number:,}, which a 32-bit platform cannot",
                        remedy="use smaller strides and windows, or compile for a 64-bit platform",
                    )

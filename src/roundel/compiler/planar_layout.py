"""Pools and resizes channels-first images in place of transposing them for NHWC operators.

Such operators treat each channel alone. So between a transpose to NHWC and one back, they can take
the planes as a batch of one-channel images, and both transposes become reshapes. A lone
SPACE_TO_DEPTH or its inverse merges with the two transposes into one.
"""

from dataclasses import replace

import numpy as np

from roundel.compiler.signal_layout import reshape_node
from roundel.ir import Graph, Node, Tensor
from roundel.ir.analysis import UseDef
from roundel.ir.dims import size_hint
from roundel.lang.targets import Target
from roundel.ops import Operator, bind, make_node
from roundel.ops.nn.pooling import Pool
from roundel.ops.nn.resize import Resize
from roundel.ops.tensor.pad import Pad
from roundel.ops.tensor.reshape import Transpose
from roundel.ops.tensor.space_to_depth import DepthToSpace, SpaceToDepth
from roundel.passes.engine.reshape_helpers import (
    has_channel_scales,
    is_elementwise,
    only_moves_data,
)
from roundel.passes.layout.permutation import TO_NCHW, TO_NHWC, Order

#: Shorter rows leave vectors too empty, unless the channels would as well.
_MIN_WIDTH, _MIN_CHANNELS = 16, 8


def with_planar_images(graph: Graph, target: Target) -> Graph:
    if not target.has_fast_vectors:
        return graph
    use_def = UseDef.of(graph)
    replacements: dict[Node, Node] = {}
    for node in graph.nodes:
        if _is_transpose(node, TO_NHWC) and (chain := _chain_after(node, use_def)):
            replacements |= _on_planes([node, *chain])
        elif node.op in ("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"):
            replacements |= _as_one_transpose(node, use_def)
    if not replacements:
        return graph
    return replace(graph, nodes=tuple(replacements.get(node, node) for node in graph.nodes))


def _is_transpose(node: Node, order: Order) -> bool:
    if node.op != "TRANSPOSE" or not node.operands[1].is_constant:
        return False
    op = bind(node)
    return isinstance(op, Transpose) and tuple(op.order) == tuple(order) and only_moves_data(op)


def _chain_after(first: Node, use_def: UseDef) -> list[Node] | None:
    """Returns the nodes up to the transpose back to NCHW, if all of them can work on planes."""
    chain: list[Node] = []
    image = first.outputs[0]
    while use_def.has_one_use(image):
        is_narrow = size_hint(image.shape[2]) < _MIN_WIDTH
        if has_channel_scales(image) or (is_narrow and size_hint(image.shape[3]) >= _MIN_CHANNELS):
            return None
        (node,) = use_def.consumers(image)
        if _is_transpose(node, TO_NCHW):
            return [*chain, node]
        if node.subgraphs or len(node.outputs) != 1 or not _treats_planes_alike(bind(node), image):
            return None
        chain.append(node)
        image = node.outputs[0]
    return None


def _treats_planes_alike(op: Operator, image: Tensor) -> bool:
    if is_elementwise(op):
        others = (tensor.shape for tensor in op.node.operands if tensor is not image)
        is_uniform = all(set(shape[:-3] + shape[-1:]) <= {1} for shape in others)
        return is_uniform and op.output.shape == image.shape
    if op.node.operands[0] is not image:
        return False
    if isinstance(op, Pad):
        return op.paddings.is_constant and op.pads[0] == op.pads[3] == (0, 0)
    if isinstance(op, Resize):
        return not op.node.binds
    return isinstance(op, Pool) and not (op.node.strict and op.name != "MAX_POOL_2D")


def _on_planes(chain: list[Node]) -> dict[Node, Node]:
    """Returns a replacement for each node of a chain that starts and ends with a transpose."""
    planes = {}
    for node in chain[:-1]:
        batch, height, width, channels = (image := node.outputs[0]).shape
        planes[image] = replace(image, shape=(batch * channels, height, width, 1))
    first, *middle, last = chain
    return {
        first: reshape_node(first.operands[0], planes[first.outputs[0]], first.origin),
        **{n: replace(n.rewired(planes), outputs=(planes[n.outputs[0]],)) for n in middle},
        last: reshape_node(planes[last.operands[0]], last.outputs[0], last.origin),
    }


def _as_one_transpose(node: Node, use_def: UseDef) -> dict[Node, Node]:
    """Returns replacements for SPACE_TO_DEPTH or its inverse, and the transposes around it."""
    op = bind(node)
    assert isinstance(op, DepthToSpace | SpaceToDepth)
    if not (only_moves_data(op) and use_def.has_one_use(op.x) and use_def.has_one_use(op.output)):
        return {}
    first, last = use_def.producers.get(op.x), next(iter(use_def.consumers(op.output)), None)
    if not (first and last and _is_transpose(first, TO_NHWC) and _is_transpose(last, TO_NCHW)):
        return {}
    to_depth, side = isinstance(op, SpaceToDepth), op.block_size
    batch, height, width, _ = (op.output if to_depth else op.x).shape
    channels = (op.x if to_depth else op.output).shape[3]
    space, order = (batch, channels, height, side, width, side), [0, 3, 5, 1, 2, 4]
    shapes = space, tuple(space[axis] for axis in order)
    x, y = (replace(op.x, shape=shape) for shape in (shapes if to_depth else shapes[::-1]))
    axes = Tensor.constant("", np.array(order if to_depth else np.argsort(order), np.int32))
    return {
        first: reshape_node(first.operands[0], x, first.origin),
        node: replace(make_node("TRANSPOSE", (x, axes), y), origin=node.origin),
        last: reshape_node(y, last.outputs[0], last.origin),
    }

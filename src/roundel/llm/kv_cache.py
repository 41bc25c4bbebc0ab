"""Rewrites a language model's float32 KV caches to int8, with a scale for each key and value.

A cache becomes two variables, its codes and its scales. The codes are declared in the very layout
that the attention kernel reads (`kernels/attention/int8_rows.py`). The graph unpacks and packs them
around each update, and the compiler leaves out both (`compiler/patterns/int8_cache.py`). Rows stay
addressed by position, and each depends on its own token alone.
"""

from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from roundel.ir import DType, Graph, Model, Node, Tensor
from roundel.ir.analysis import UseDef
from roundel.kernels.attention.blocks import round_up
from roundel.kernels.attention.int8_rows import CacheLayout
from roundel.kernels.attention.microkernel import DOT_DEPTH
from roundel.ops import make_node
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.value import Value
from roundel.ops.numerics.hybrid import KEY_PANEL
from roundel.quantization.dynamic.attention import fake_quantized, row_codes
from roundel.quantization.editing import option, rebuilt


def has_int8_cache(model: Model) -> bool:
    reads = (node for node in model.main.nodes if node.op == "READ_VARIABLE")
    return any(read.outputs[0].dtype is DType.INT8 for read in reads)


class CachedAttention(NamedTuple):
    """A layer's attention to float caches."""

    #: The BATCH_MATMUL of the queries and the keys.
    scores: Node
    beta: float
    #: The DYNAMIC_UPDATE_SLICEs that write the caches.
    key_update: Node
    value_update: Node


def cached_attentions(graph: Graph) -> list[CachedAttention]:
    """Returns the layers whose caches can become int8, in order."""
    use_def, found = UseDef(graph.nodes, graph.outputs), []
    for mix in graph.nodes:
        softmax = use_def.producers.get(mix.operands[0]) if mix.op == "BATCH_MATMUL" else None
        if softmax is None or softmax.op != "SOFTMAX":
            continue
        scores = use_def.producers.get(softmax.operands[0])
        while scores and scores.op == "SELECT_V2":
            scores = use_def.producers.get(scores.operands[1])
        if scores and scores.op == "BATCH_MATMUL" and option(scores, "adjoint_rhs"):
            keys, values = (_cache_update(node.operands[1], use_def) for node in (scores, mix))
            if keys and values:
                found.append(CachedAttention(scores, option(softmax, "beta"), keys, values))
    return found


def with_int8_kv_cache(model: Model, keep_float: Container[int] = ()) -> Model:
    """Returns the model with int8 caches, except at these indices of `cached_attentions`."""
    graph = model.main
    layers = [layer for n, layer in enumerate(cached_attentions(graph)) if n not in keep_float]
    products, of_keys = {layer.scores for layer in layers}, {layer.key_update for layer in layers}
    updates = of_keys | {layer.value_update for layer in layers}
    use_def = UseDef(graph.nodes, graph.outputs)
    handles = [use_def.producers[update.operands[0]].operands[0] for update in updates]
    dropped = {n for h in handles for n in (use_def.producers[h], *use_def.consumers(h))}
    builder = GraphBuilder("")
    for node in graph.nodes:
        if node in updates:
            builder.derive_from(node, "/int8")
            _update_int8_cache(builder, node, are_keys=node in of_keys)
        elif node in products:
            builder.derive_from(node, "/int8")
            queries = fake_quantized(builder.value(node.operands[0]), -1)
            builder.add_unchecked(replace(node, inputs=(queries.tensor, node.operands[1])))
        elif node not in dropped:
            builder.nodes.append(node)
    return rebuilt(model, [replace(graph, nodes=tuple(builder.nodes)), *model.graphs[1:]], {})


def _cache_update(operand: Tensor, use_def: UseDef) -> Node | None:
    """Returns the DYNAMIC_UPDATE_SLICE of a KV cache that a product reads through a RESHAPE."""
    chain, tensor = [], operand
    for op in ("RESHAPE", "DYNAMIC_UPDATE_SLICE", "READ_VARIABLE", "VAR_HANDLE"):
        node = use_def.producers.get(tensor)
        if node is None or node.op != op:
            return None
        chain.append(node)
        tensor = next(iter(node.operands), tensor)
    _, update, read, _ = chain
    cache, handle = read.outputs[0], read.operands[0]
    is_private = use_def.has_one_use(cache) and len(use_def.consumers(handle)) == 2
    fits = cache.dtype is DType.FLOAT32 and cache.rank == 4 and cache.shape[-1] % DOT_DEPTH == 0
    return update if is_private and fits else None


def _update_int8_cache(builder: GraphBuilder, update: Node, *, are_keys: bool) -> None:
    """Adds nodes that store the update's new rows, and give the whole cache as its output."""
    _, rows, start = update.operands
    (output,) = update.outputs
    _, heads, context, depth = output.static_shape
    room = round_up(context, KEY_PANEL)
    layout = CacheLayout(heads, room, depth, are_keys=are_keys)
    codes = _Variable(builder, f"{output.name}_codes", DType.INT8, layout.stored_shape)
    scales = _Variable(builder, f"{output.name}_scales", DType.FLOAT32, (1, heads, room))

    def unpacked() -> Value:
        return codes.read().transpose(layout.order).reshape([1, heads, room, depth])

    new_codes, new_scales = row_codes(builder.value(rows))
    all_codes = unpacked().apply(
        "DYNAMIC_UPDATE_SLICE", new_codes.astype(DType.INT8), builder.value(start)
    )
    codes.assign(all_codes.reshape(layout.split_shape).transpose(layout.order))
    old_scales = scales.read().reshape([1, heads, room, 1])
    all_scales = old_scales.apply("DYNAMIC_UPDATE_SLICE", new_scales, builder.value(start))
    scales.assign(all_scales.reshape([1, heads, room]))
    whole = unpacked().astype(DType.FLOAT32) * scales.read().reshape([1, heads, room, 1])
    if room > context:
        whole = whole.narrow(2, 0, context)
    builder.nodes[-1] = replace(builder.nodes[-1], outputs=(output,))


class _Variable:
    def __init__(
        self, builder: GraphBuilder, name: str, dtype: DType, shape: tuple[int, ...]
    ) -> None:
        self.builder, self.dtype, self.shape = builder, dtype, shape
        self.handle = Tensor(name, DType.RESOURCE, ())
        builder.add_unchecked(make_node("VAR_HANDLE", [], self.handle, shared_name=name))

    def read(self) -> Value:
        value = Tensor(self.builder.fresh_name("read"), self.dtype, self.shape)
        self.builder.add_unchecked(make_node("READ_VARIABLE", [self.handle], value))
        return self.builder.value(value)

    def assign(self, value: Value) -> None:
        self.builder.add_unchecked(make_node("ASSIGN_VARIABLE", [self.handle, value.tensor]))

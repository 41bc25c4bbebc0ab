"""Builds a Llama-family decoder, with its KV caches, from ordinary Circle operators.

One graph serves both prefill and decoding. It takes any number of tokens with their consecutive
positions, writes their keys and values into the KV caches (`_Decoder.update_kv_cache`), and attends
over the whole caches under a causal mask. `docs/language-models.md` shows the form.
"""

from collections.abc import Sequence

import numpy as np

from roundel.ir import Array, DType, Graph, Symbol, Tensor
from roundel.llm.architecture import Architecture
from roundel.llm.checkpoint import Checkpoint
from roundel.ops import make_node
from roundel.ops.core.builder import GraphBuilder


def build_graph(architecture: Architecture, checkpoint: Checkpoint) -> Graph:
    graph = _Decoder(architecture, checkpoint).graph()
    checkpoint.expect_all_taken()
    return graph


class _Decoder:
    def __init__(self, architecture: Architecture, checkpoint: Checkpoint) -> None:
        self.sizes, self.checkpoint = architecture, checkpoint
        self.builder = GraphBuilder()
        self.add = self.builder.add
        self.int32_constants: dict[tuple[int, ...], Tensor] = {}
        # The limit on one tensor also bounds the context, before anything that long is made.
        self.cache_tensor("a layer's cache").check_limits()

        length, count = Symbol("seq").dim, Symbol("count").dim
        self.tokens = self.builder.input(DType.INT32, [1, length], name="tokens")
        raw_positions = self.builder.input(DType.INT32, [1, length], name="positions")
        #: The indices of the tokens whose logits are wanted. Generation needs only the last one's.
        self.wanted = self.builder.input(DType.INT32, [count], name="wanted")
        rows = Tensor.constant("cache_rows", np.arange(architecture.context, dtype=np.int32))
        # Changes nothing, but faults on a position past the context.
        positions = self.add("GATHER", rows, raw_positions, name="checked_positions")
        self.sines, self.cosines = self.rope_tables(positions)
        self.write_offset = self.cache_write_offset(positions)
        column = self.reshape(positions, [-1, 1], "position_column")
        #: [tokens, context]: a token may attend to the cache rows up to its own position.
        self.causal_mask = self.add("LESS_EQUAL", rows, column, dtype=DType.BOOL, name="allowed")
        #: For each sliding window that can hide a row, the rows that are recent enough.
        self.window_masks = {
            window: self.window_mask(rows, column, window)
            for window in dict.fromkeys(architecture.windows)
            if window and window < architecture.context
        }
        self.mask_value = Tensor.constant("barred", np.array(-np.inf, np.float32))

    def graph(self) -> Graph:
        sizes = self.sizes
        table = self.weight("model.embed_tokens.weight", sizes.vocabulary, sizes.hidden_size)
        x = self.add("GATHER", table, self.tokens, name="embedded")
        for number, window in enumerate(sizes.windows):
            x = self.layer(x, f"model.layers.{number}", window)
        x = self.norm(self.add("GATHER", x, self.wanted, axis=1, name="wanted_rows"), "model.norm")
        head = self.head(table)
        return self.builder.graph(
            self.add("FULLY_CONNECTED", x, head, None, keep_num_dims=True, name="logits")
        )

    def head(self, table: Tensor) -> Tensor:
        """Returns the output head's weights, which are the embedding table if they are tied."""
        name, tied = "lm_head.weight", self.sizes.ties_embeddings
        if tied and not self.checkpoint.has_weight(name):
            return table
        own = self.checkpoint.weight(name, table.static_shape)
        repeats = tied and np.array_equal(own, np.asarray(table.value))
        return table if repeats else Tensor.constant(name, own)

    def rope_tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the sines and cosines of the rotary position embedding (RoPE)."""
        real = self.add("CAST", positions, dtype=DType.FLOAT32, name="real_positions")
        frequencies = Tensor.constant("frequencies", np.tile(self.sizes.frequencies, 2))
        position_axis = self.reshape(real, [1, -1, 1, 1], "steps")
        angles = self.add("MUL", position_axis, frequencies, name="angles")
        return self.add("SIN", angles, name="sines"), self.add("COS", angles, name="cosines")

    def cache_write_offset(self, positions: Tensor) -> Tensor:
        """Returns [0, 0, first position, 0], the index at which new rows enter each KV cache."""
        listed = self.reshape(positions, [-1], "position_list")
        first = self.add("GATHER", listed, self.int32s([0]), name="first_position")
        pieces = self.int32s([0, 0]), first, self.int32s([0])
        return self.add("CONCATENATION", *pieces, axis=0, name="cache_start")

    def window_mask(self, rows: Tensor, positions: Tensor, window: int) -> Tensor:
        oldest = self.add("SUB", positions, self.int32s([window - 1]), name=f"oldest_of_{window}")
        return self.add("GREATER_EQUAL", rows, oldest, dtype=DType.BOOL, name=f"within_{window}")

    def layer(self, x: Tensor, name: str, window: int | None) -> Tensor:
        normalized = self.norm(x, f"{name}.input_layernorm")
        attended = self.attention(normalized, f"{name}.self_attn", window)
        x = self.add("ADD", x, attended, name=f"{name}.attended")
        mlp_output = self.feed_forward(
            self.norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp"
        )
        return self.add("ADD", x, mlp_output, name=f"{name}.output")

    def feed_forward(self, x: Tensor, name: str) -> Tensor:
        """Adds the SwiGLU feed-forward block."""
        gate = self.project(x, f"{name}.gate_proj", self.sizes.intermediate_size)
        sigmoid = self.add("LOGISTIC", gate, name=f"{name}.sigmoid")
        silu = self.add("MUL", gate, sigmoid, name=f"{name}.silu")
        up = self.project(x, f"{name}.up_proj", self.sizes.intermediate_size)
        gated = self.add("MUL", silu, up, name=f"{name}.gated")
        return self.project(gated, f"{name}.down_proj", self.sizes.hidden_size)

    def attention(self, x: Tensor, name: str, window: int | None) -> Tensor:
        """Adds causal grouped-query attention over the layer's KV caches."""
        heads, kv_heads, size = self.sizes.heads, self.sizes.kv_heads, self.sizes.head_size
        queries = self.apply_rope(self.project_heads(x, f"{name}.q", heads), f"{name}.q")
        keys = self.apply_rope(self.project_heads(x, f"{name}.k", kv_heads), f"{name}.k")
        values = self.project_heads(x, f"{name}.v", kv_heads)
        keys, values = (
            self.update_kv_cache(keys, f"{name}.k"),
            self.update_kv_cache(values, f"{name}.v"),
        )
        queries = self.swap_tokens_and_heads(queries, f"{name}.q_by_head")
        grouped = [1, kv_heads, heads // kv_heads, -1, size]
        queries = self.reshape(queries, grouped, f"{name}.q_grouped")
        scores = self.add("BATCH_MATMUL", queries, keys, adjoint_rhs=True, name=f"{name}.scores")
        choices = self.causal_mask, scores, self.mask_value
        masked = self.add("SELECT_V2", *choices, dtype=DType.FLOAT32, name=f"{name}.masked")
        if window in self.window_masks:
            choices = self.window_masks[window], masked, self.mask_value
            masked = self.add("SELECT_V2", *choices, dtype=DType.FLOAT32, name=f"{name}.windowed")
        probabilities = self.add("SOFTMAX", masked, beta=size**-0.5, name=f"{name}.shares")
        weighted = self.add("BATCH_MATMUL", probabilities, values, name=f"{name}.mixed")
        weighted = self.reshape(weighted, [1, heads, -1, size], f"{name}.mixed_by_head")
        weighted = self.swap_tokens_and_heads(weighted, f"{name}.mixed_by_token")
        joined = self.reshape(weighted, [1, -1, heads * size], f"{name}.joined")
        return self.project(joined, f"{name}.o_proj", self.sizes.hidden_size)

    def project_heads(self, x: Tensor, stem: str, heads: int) -> Tensor:
        projected = self.project(x, f"{stem}_proj", heads * self.sizes.head_size)
        return self.reshape(projected, [1, -1, heads, self.sizes.head_size], f"{stem}_heads")

    def apply_rope(self, x: Tensor, stem: str) -> Tensor:
        if self.sizes.normalizes_heads:
            x = self.norm(x, f"{stem}_norm")
        return self.add("ROPE", x, self.sines, self.cosines, name=f"{stem}_rotated")

    def cache_tensor(self, name: str) -> Tensor:
        sizes = self.sizes
        return Tensor(name, DType.FLOAT32, (1, sizes.kv_heads, sizes.context, sizes.head_size))

    def update_kv_cache(self, new_rows: Tensor, stem: str) -> Tensor:
        """Adds the KV cache update for a layer's new keys or values, and returns the whole cache.

        The cache is a resource variable of [1, kv_heads, context, head_size], so it lasts from run
        to run. It is read, the rows at the new tokens' positions are overwritten, and it is
        assigned back; the compiler turns those three nodes into one write in place. Later rows may
        be stale, but the causal mask hides them, so a new text needs no reset. The result has an
        extra axis of 1, which broadcasts over the query heads that share a KV head.
        """
        handle, old_cache = (
            Tensor(f"{stem}_cache", DType.RESOURCE, ()),
            self.cache_tensor(f"{stem}_before"),
        )
        new_rows = self.swap_tokens_and_heads(new_rows, f"{stem}_by_head")
        self.builder.add_unchecked(make_node("VAR_HANDLE", [], handle, shared_name=handle.name))
        self.builder.add_unchecked(make_node("READ_VARIABLE", [handle], old_cache))
        updated = self.add(
            "DYNAMIC_UPDATE_SLICE", old_cache, new_rows, self.write_offset, name=f"{stem}_updated"
        )
        self.builder.add_unchecked(make_node("ASSIGN_VARIABLE", [handle, updated]))
        _, kv_heads, context, size = updated.static_shape
        return self.reshape(updated, [1, kv_heads, 1, context, size], f"{stem}_shared")

    def project(self, x: Tensor, name: str, units: int) -> Tensor:
        weights = self.weight(f"{name}.weight", units, x.static_shape[-1])
        biased = name.rpartition(".")[2] in self.sizes.biased
        bias = self.weight(f"{name}.bias", units) if biased else None
        return self.add("FULLY_CONNECTED", x, weights, bias, keep_num_dims=True, name=name)

    def norm(self, x: Tensor, name: str) -> Tensor:
        gamma = self.weight(f"{name}.weight", x.static_shape[-1])
        return self.add("RMS_NORM", x, gamma, epsilon=self.sizes.epsilon, name=name)

    def swap_tokens_and_heads(self, x: Tensor, name: str) -> Tensor:
        return self.add("TRANSPOSE", x, self.int32s([0, 2, 1, 3]), name=name)

    def reshape(self, x: Tensor, shape: Sequence[int], name: str) -> Tensor:
        return self.add("RESHAPE", x, self.int32s(shape), name=name)

    def int32s(self, values: Sequence[int]) -> Tensor:
        array: Array = np.array(values, np.int32)
        return self.int32_constants.setdefault(
            tuple(values), Tensor.constant(str(list(values)), array)
        )

    def weight(self, name: str, *shape: int) -> Tensor:
        Tensor(name, DType.FLOAT32, shape).check_limits()
        return Tensor.constant(name, self.checkpoint.weight(name, shape))

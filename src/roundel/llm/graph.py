"""Builds a decoder of any family, with its KV caches, from ordinary Circle operators.

One graph serves both prefill and decoding. It takes any number of tokens with their consecutive
positions, writes their keys and values into the KV caches (`_Decoder.update_kv_cache`), and attends
over the whole caches under a causal mask. `docs/language-models.md` shows the form.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from roundel.ir import Array, DType, Graph, Symbol, Tensor
from roundel.llm.architecture import Architecture, AttentionLayer
from roundel.llm.models.family import HEAD
from roundel.llm.models.rope import Rope
from roundel.llm.weights import WeightReader
from roundel.ops import make_node
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.shapes import Padding

#: Ends the name of each layer's result, which is all that later layers need of it.
LAYER_OUTPUT = ".output"


class DecoderGraph(NamedTuple):
    graph: Graph
    #: The names of the variables that, unlike a KV cache, are not addressed by position.
    recurrent_state: tuple[str, ...]


def build_graph(architecture: Architecture, weights: WeightReader) -> DecoderGraph:
    decoder = _Decoder(architecture, weights)
    graph = decoder.graph()
    weights.expect_all_used()
    return DecoderGraph(graph, tuple(decoder.recurrent_state))


class _Decoder:
    """In its methods, `layer` is the name of a layer, and a `role` is a field of `TensorNames`."""

    def __init__(self, architecture: Architecture, weights: WeightReader) -> None:
        self.sizes, self.weights = architecture, weights
        self.family, self.names = architecture.family, architecture.family.names
        self.builder = GraphBuilder()
        self.add = self.builder.add
        self.int32_constants: dict[tuple[int, ...], Tensor] = {}
        self.recurrent_state: list[str] = []
        # The limit on one tensor also bounds the context, before anything that long is made.
        self.cache_tensor("a layer's cache").check_limits()

        length, count = Symbol("seq").dim, Symbol("count").dim
        self.tokens = self.builder.input(DType.INT32, [1, length], name="tokens")
        raw_positions = self.builder.input(DType.INT32, [1, length], name="positions")
        #: The indices of the tokens whose logits are wanted. Generation needs only the last one's.
        self.wanted = self.builder.input(DType.INT32, [count], name="wanted")
        rows = Tensor.constant("cache_rows", np.arange(architecture.context, dtype=np.int32))
        # Changes nothing, but faults on a position past the context.
        self.positions = self.add("GATHER", rows, raw_positions, name="checked_positions")
        attentions = [layer for layer in architecture.layers if isinstance(layer, AttentionLayer)]
        ropes = dict.fromkeys(layer.rope for layer in attentions if layer.rope)
        self.rope_tables = {rope: self.sines_and_cosines(rope, n) for n, rope in enumerate(ropes)}
        self.position_list = self.reshape(self.positions, [-1], "position_list")
        self.first_position = self.add(
            "GATHER", self.position_list, self.int32s([0]), name="first_position"
        )
        pieces = self.int32s([0, 0]), self.first_position, self.int32s([0])
        #: The index at which new rows enter each KV cache.
        self.write_offset = self.add("CONCATENATION", *pieces, axis=0, name="cache_start")
        column = self.reshape(self.positions, [-1, 1], "position_column")
        #: [tokens, context]: a token may attend to the cache rows up to its own position.
        self.causal_mask = self.add("LESS_EQUAL", rows, column, dtype=DType.BOOL, name="allowed")
        #: For each sliding window that can hide a row, the rows that are recent enough.
        self.window_masks = {
            window: self.window_mask(rows, column, window)
            for window in dict.fromkeys(layer.window for layer in attentions)
            if window and window < architecture.context
        }
        self.mask_value = Tensor.constant("barred", np.array(-np.inf, np.float32))

    def graph(self) -> Graph:
        names, (table, head) = self.names, self.table_and_head()
        x = self.embed(table)
        for number, kind in enumerate(self.sizes.layers):
            layer = f"{names.prefix}{names.layers}.{number}"
            normalized = self.optional_norm(x, layer, "input_norm")
            if isinstance(kind, AttentionLayer):
                mixed = self.attention(normalized, layer, kind)
            else:
                mixed = self.short_convolution(normalized, layer, kind.taps)
            x = self.add("ADD", x, mixed, name=f"{layer}.attended")
            x = self.add("ADD", x, self.feed_forward(x, layer), name=layer + LAYER_OUTPUT)
        x = self.add("GATHER", x, self.wanted, axis=1, name="wanted_rows")
        return self.builder.graph(self.logits(self.norm(x, names.prefix + names.final_norm), head))

    def table_and_head(self) -> tuple[Tensor, Tensor]:
        """Returns the embedding table and the output head, which are one tensor if tied."""
        weights, shape = self.weights, (self.sizes.vocabulary, self.sizes.hidden_size)
        table = f"{self.names.prefix}{self.names.embedding}.weight"
        # Tied weights may be stored under either name, or under both.
        stored = [name for name in (table, HEAD) if weights.has(name)] or [table]
        if self.sizes.ties_embeddings and (len(stored) == 1 or weights.repeats(HEAD, table, shape)):
            shared = weights.matrix(stored[0], shape, is_head=True)
            return shared, shared
        return weights.matrix(table, shape), weights.matrix(HEAD, shape, is_head=True)

    def embed(self, table: Tensor) -> Tensor:
        sizes = self.sizes
        x = self.add("GATHER", table, self.tokens, dtype=DType.FLOAT32, name="embedded")
        if self.family.scales_embeddings:
            x = self.times(x, sizes.hidden_size**0.5, "embedded_scaled")
        if self.names.positions:
            name = f"{self.names.prefix}{self.names.positions}.weight"
            shape = sizes.declared_context, sizes.hidden_size
            # With three axes it is no matrix to the quantizer. It is small, and sensitive to noise.
            rows = Tensor.constant(
                name, self.weights.array(name, shape, range(sizes.context))[None]
            )
            learned = self.add(
                "GATHER", rows, self.position_list, axis=1, name="embedded_positions"
            )
            x = self.add("ADD", x, learned, name="embedded_with_positions")
        return x

    def logits(self, x: Tensor, head: Tensor) -> Tensor:
        cap = self.sizes.logit_cap
        name = "uncapped_logits" if cap else "logits"
        x = self.add("FULLY_CONNECTED", x, head, None, keep_num_dims=True, name=name)
        if cap:
            x = self.add("TANH", self.times(x, 1 / cap, "logits_over_cap"), name="squashed_logits")
            x = self.times(x, cap, "logits")
        return x

    def sines_and_cosines(self, rope: Rope, number: int) -> list[Tensor]:
        """Returns the tables of a rotary position embedding (RoPE), for the run's positions."""
        real = self.add("CAST", self.positions, dtype=DType.FLOAT32, name=f"rope{number}.positions")
        steps = self.reshape(real, [1, -1, 1, 1], f"rope{number}.steps")
        frequencies = np.array(rope.frequencies * 2, np.float32)
        angles = self.add("MUL", steps, frequencies, name=f"rope{number}.angles")
        tables = [self.add(op, angles, name=f"rope{number}.{op.lower()}") for op in ("SIN", "COS")]
        if rope.scale == 1:
            return tables
        return [self.times(table, rope.scale, f"{table.name}_scaled") for table in tables]

    def window_mask(self, rows: Tensor, positions: Tensor, window: int) -> Tensor:
        oldest = self.add("SUB", positions, self.int32s([window - 1]), name=f"oldest_of_{window}")
        return self.add("GREATER_EQUAL", rows, oldest, dtype=DType.BOOL, name=f"within_{window}")

    def feed_forward(self, x: Tensor, layer: str) -> Tensor:
        """Adds the MLP with its norms. A gated one, such as SwiGLU, activates only its gate."""
        x, size = self.optional_norm(x, layer, "mlp_norm"), self.sizes.mlp_size
        roles = ["gate", "up"] if self.names.gate else ["up"]
        projections = self.projections(x, layer, [(role, size) for role in roles])
        x = self.activate(next(projections), f"{layer}.mlp")
        if self.names.gate:
            x = self.add("MUL", x, next(projections), name=f"{layer}.mlp.gated")
        return self.optional_norm(self.project_back(x, layer, "down"), layer, "mlp_output_norm")

    def activate(self, x: Tensor, stem: str) -> Tensor:
        activation = self.sizes.activation
        name = f"{stem}.{activation}"
        if activation == "silu":
            return self.add("MUL", x, self.add("LOGISTIC", x, name=f"{stem}.sigmoid"), name=name)
        if activation == "relu":
            return self.add("RELU", x, name=name)
        return self.add("GELU", x, approximate=activation == "gelu_tanh", name=name)

    def attention(self, x: Tensor, layer: str, kind: AttentionLayer) -> Tensor:
        """Adds causal grouped-query attention over the layer's KV caches."""
        heads, kv_heads, size = self.sizes.heads, self.sizes.kv_heads, self.sizes.head_size
        name = f"{layer}.self_attn"
        parts = [("query", heads * size), ("key", kv_heads * size), ("value", kv_heads * size)]
        projections = self.projections(x, layer, parts)

        def next_heads(letter: str, count: int) -> Tensor:
            return self.reshape(next(projections), [1, -1, count, size], f"{name}.{letter}_heads")

        queries = self.optional_norm(next_heads("q", heads), layer, "query_norm")
        queries = self.apply_rope(queries, kind.rope, f"{name}.q")
        keys = self.optional_norm(next_heads("k", kv_heads), layer, "key_norm")
        keys = self.apply_rope(keys, kind.rope, f"{name}.k")
        values = next_heads("v", kv_heads)
        keys = self.update_kv_cache(keys, f"{name}.k")
        values = self.update_kv_cache(values, f"{name}.v")
        queries = self.swap_tokens_and_heads(queries, f"{name}.q_by_head")
        grouped = [1, kv_heads, heads // kv_heads, -1, size]
        queries = self.reshape(queries, grouped, f"{name}.q_grouped")
        scores = self.add("BATCH_MATMUL", queries, keys, adjoint_rhs=True, name=f"{name}.scores")
        choices = self.causal_mask, scores, self.mask_value
        masked = self.add("SELECT_V2", *choices, dtype=DType.FLOAT32, name=f"{name}.masked")
        if kind.window in self.window_masks:
            choices = self.window_masks[kind.window], masked, self.mask_value
            masked = self.add("SELECT_V2", *choices, dtype=DType.FLOAT32, name=f"{name}.windowed")
        probabilities = self.add("SOFTMAX", masked, beta=kind.scale, name=f"{name}.probabilities")
        weighted = self.add("BATCH_MATMUL", probabilities, values, name=f"{name}.mixed")
        weighted = self.reshape(weighted, [1, heads, -1, size], f"{name}.mixed_by_head")
        weighted = self.swap_tokens_and_heads(weighted, f"{name}.mixed_by_token")
        joined = self.reshape(weighted, [1, -1, heads * size], f"{name}.joined")
        output = self.project_back(joined, layer, "attention_output")
        return self.optional_norm(output, layer, "attention_output_norm")

    def apply_rope(self, x: Tensor, rope: Rope | None, stem: str) -> Tensor:
        if rope is None:
            return x
        tables, name = self.rope_tables[rope], f"{stem}_rotated"
        if (size := 2 * len(rope.frequencies)) == self.sizes.head_size:
            return self.add("ROPE", x, *tables, name=name)
        front = self.channels(x, 0, size, f"{stem}_front")
        rotated = self.add("ROPE", front, *tables, name=f"{stem}_front_rotated")
        back = self.channels(x, size, self.sizes.head_size, f"{stem}_back")
        return self.add("CONCATENATION", rotated, back, axis=3, name=name)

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
        new_rows = self.swap_tokens_and_heads(new_rows, f"{stem}_by_head")
        old_cache = self.cache_tensor(f"{stem}_before")
        handle = self.read_variable(f"{stem}_cache", old_cache)
        updated = self.add(
            "DYNAMIC_UPDATE_SLICE", old_cache, new_rows, self.write_offset, name=f"{stem}_updated"
        )
        self.builder.add_unchecked(make_node("ASSIGN_VARIABLE", [handle, updated]))
        _, kv_heads, context, size = updated.static_shape
        return self.reshape(updated, [1, kv_heads, 1, context, size], f"{stem}_shared")

    def read_variable(self, name: str, value: Tensor) -> Tensor:
        """Adds the nodes that read a resource variable into `value`, and returns its handle."""
        handle = Tensor(name, DType.RESOURCE, ())
        self.builder.add_unchecked(make_node("VAR_HANDLE", [], handle, shared_name=name))
        self.builder.add_unchecked(make_node("READ_VARIABLE", [handle], value))
        return handle

    def short_convolution(self, x: Tensor, layer: str, taps: int) -> Tensor:
        """Adds a causal depthwise convolution along the tokens, between two gates."""
        size, name = self.sizes.hidden_size, f"{layer}.{self.names.convolution}"
        input_gate, output_gate, x = self.projections(x, layer, [("convolution_input", size)] * 3)
        x = self.add("MUL", input_gate, x, name=f"{name}.gated_input")
        x = self.reshape(x, [1, 1, -1, size], f"{name}.image")
        if taps > 1:
            x = self.with_earlier_tokens(x, taps - 1, name)
        stored = self.weights.array(f"{name}.weight", (size, 1, taps))
        filters = Tensor.constant(f"{name}.weight", stored.T.reshape(1, 1, taps, size))
        bias = self.vector(f"{name}.bias", size) if "convolution" in self.sizes.biased else None
        x = self.add("DEPTHWISE_CONV_2D", x, filters, bias, padding=Padding.VALID, name=name)
        x = self.reshape(x, [1, -1, size], f"{name}.by_token")
        x = self.add("MUL", output_gate, x, name=f"{name}.gated_output")
        return self.project_back(x, layer, "convolution_output")

    def with_earlier_tokens(self, x: Tensor, count: int, stem: str) -> Tensor:
        """Puts the rows of the `count` tokens before this run in front of its own.

        They are recurrent state, which each run replaces. A run from position 0 reads zeros.
        """
        state = Tensor(f"{stem}.before", DType.FLOAT32, (1, 1, count, self.sizes.hidden_size))
        handle = self.read_variable(f"{stem}.state", state)
        self.recurrent_state.append(handle.name)
        choices = self.starts_text, np.zeros((), np.float32), state
        earlier = self.add("SELECT_V2", *choices, dtype=DType.FLOAT32, name=f"{stem}.earlier")
        joined = self.add("CONCATENATION", earlier, x, axis=2, name=f"{stem}.joined")
        indices = self.add("ADD", self.token_count, self.int32s(range(count)), name=f"{stem}.last")
        latest = self.add("GATHER", joined, indices, axis=2, name=f"{stem}.after")
        self.builder.add_unchecked(make_node("ASSIGN_VARIABLE", [handle, latest]))
        return joined

    @cached_property
    def starts_text(self) -> Tensor:
        operands = self.first_position, self.int32s([0])
        return self.add("EQUAL", *operands, dtype=DType.BOOL, name="starts_text")

    @cached_property
    def token_count(self) -> Tensor:
        return self.builder.dim_value(self.tokens.shape[1]).tensor

    def projections(
        self, x: Tensor, layer: str, parts: Sequence[tuple[str, int]]
    ) -> Iterator[Tensor]:
        """Yields a projection of x for each role and number of units, adding it when it is needed.

        Those that are stored as one matrix each get their own rows of it, so nothing is split at
        run time and every family has the form that the compiler fuses.
        """
        modules = [(f"{layer}.{getattr(self.names, role)}", units) for role, units in parts]
        for number, (module, units) in enumerate(modules):
            start = sum(size for other, size in modules[:number] if other == module)
            total = sum(size for other, size in modules if other == module)
            rows, bias = range(start, start + units), None
            name = module if units == total else f"{module}.{number}"
            matrix = self.weights.matrix(f"{module}.weight", (total, x.static_shape[-1]), rows)
            if parts[number][0] in self.sizes.biased:
                values = self.weights.array(f"{module}.bias", (total,), rows)
                bias = Tensor.constant(f"{name}.bias", values)
            yield self.add("FULLY_CONNECTED", x, matrix, bias, keep_num_dims=True, name=name)

    def project_back(self, x: Tensor, layer: str, role: str) -> Tensor:
        """Projects x to the size of the residual stream."""
        return next(self.projections(x, layer, [(role, self.sizes.hidden_size)]))

    def optional_norm(self, x: Tensor, layer: str, role: str) -> Tensor:
        """Adds one of a layer's norms, if the family has it."""
        module = getattr(self.names, role)
        return self.norm(x, f"{layer}.{module}") if module else x

    def norm(self, x: Tensor, name: str) -> Tensor:
        size, epsilon = x.static_shape[-1], self.sizes.epsilon
        gamma = self.vector(f"{name}.weight", size)
        if not self.family.has_layer_norms:
            return self.add("RMS_NORM", x, gamma, epsilon=epsilon, name=name)
        mean = self.add("MEAN", x, self.int32s([x.rank - 1]), keep_dims=True, name=f"{name}.mean")
        x = self.add("SUB", x, mean, name=f"{name}.centered")
        x = self.add("RMS_NORM", x, gamma, epsilon=epsilon, name=f"{name}.scaled")
        return self.add("ADD", x, self.vector(f"{name}.bias", size), name=name)

    def swap_tokens_and_heads(self, x: Tensor, name: str) -> Tensor:
        return self.add("TRANSPOSE", x, self.int32s([0, 2, 1, 3]), name=name)

    def reshape(self, x: Tensor, shape: Sequence[int], name: str) -> Tensor:
        return self.add("RESHAPE", x, self.int32s(shape), name=name)

    def channels(self, x: Tensor, start: int, stop: int, name: str) -> Tensor:
        """Slices the last axis of [1, tokens, heads, head_size]."""
        starts, sizes = self.int32s([0, 0, 0, start]), self.int32s([-1, -1, -1, stop - start])
        return self.add("SLICE", x, starts, sizes, name=name)

    def times(self, x: Tensor, factor: float, name: str) -> Tensor:
        return self.add("MUL", x, np.array(factor, np.float32), name=name)

    def int32s(self, values: Sequence[int]) -> Tensor:
        array: Array = np.array(values, np.int32)
        return self.int32_constants.setdefault(
            tuple(values), Tensor.constant(str(list(values)), array)
        )

    def vector(self, name: str, size: int) -> Tensor:
        return Tensor.constant(name, self.weights.array(name, (size,)))

"""Finds the layers whose attention an int8 KV cache would harm.

Some checkpoints have queries and keys with a few huge channels, often from a bias. One scale for a
whole row then leaves too few levels for the channels that tell the keys apart.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from roundel.ir import Array, Graph, Model
from roundel.llm.calibration import TextCalibration
from roundel.llm.kv_cache import cached_attentions
from roundel.llm.layer_probe import probe_layers
from roundel.llm.scoring import log_softmax
from roundel.ops.numerics.hybrid import INT8_PEAK, MIN_ROW_PEAK

#: The most that rounding may change a layer's probabilities, as a mean KL divergence in nats.
MAX_DIVERGENCE = 0.002


def sensitive_layers(model: Model) -> set[int]:
    """Returns indices of `cached_attentions`, judged on one window of random tokens."""
    if not cached_attentions(model.main):
        return set()
    graph, inputs = _random_window(model)
    layers = cached_attentions(graph)
    pairs = [(layer.scores.operands[0], layer.key_update.operands[1]) for layer in layers]
    return {
        number
        for values in probe_layers(graph, inputs, set(chain(*pairs)))
        for number, (queries, keys) in enumerate(pairs)
        if queries in values
        and _divergence(values[queries], values[keys], layers[number].beta) > MAX_DIVERGENCE
    }


def _random_window(model: Model) -> tuple[Graph, Sequence[Array]]:
    """Returns a graph with short caches and its inputs, but not the tokenizer, which is large."""
    text = TextCalibration(model)
    return text.model.main, next(iter(text.synthetic_samples())).arrays


def _divergence(queries: Array, keys: Array, beta: float) -> float:
    """Queries are [1, head, group, token, depth], and keys lack the axis of the group."""
    keys = keys[:, :, np.newaxis]
    is_visible = np.tri(keys.shape[-2], dtype=bool)
    exact, rounded = (
        log_softmax(np.where(is_visible, q @ k.mT * beta, -1e30))
        for q, k in ((queries, keys), (_rounded(queries), _rounded(keys)))
    )
    return float((np.exp(exact) * (exact - rounded)).sum(axis=-1).mean())


def _rounded(rows: Array) -> Array:
    scales = np.maximum(np.abs(rows).max(axis=-1, keepdims=True), MIN_ROW_PEAK) / INT8_PEAK
    return np.asarray(np.rint(rows / scales) * scales)

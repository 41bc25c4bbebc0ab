"""Builds a small float transformer whose activations have outlier channels, as real ones do."""

import numpy as np

import roundel
from roundel.ir import DType
from roundel.ops.core.builder import GraphBuilder

WIDTH, HEADS, VOCABULARY = 64, 2, 1100


def transformer(length=40, outlier=60.0):
    rng, builder = np.random.default_rng(0), GraphBuilder()
    gains = np.ones(WIDTH, np.float32)
    gains[[3, 41]] = outlier

    def dense(x, units, name, scales=1):
        depth = x.shape[-1]
        weights = np.float32(rng.normal(size=(units, depth)) / depth**0.5 / scales)
        bias = np.float32(rng.normal(size=units) / 10)
        return x.apply("FULLY_CONNECTED", weights, bias, keep_num_dims=True, name=name)

    def normalized(x):
        return x * ((x * x).mean(-1, keepdims=True) + 1e-6).apply("RSQRT") * gains

    def heads(x):
        return x.reshape([1, length, HEADS, WIDTH // HEADS]).transpose([0, 2, 1, 3])

    tokens = builder.value(builder.input(DType.INT32, [1, length], name="tokens"))
    x = builder.value(np.float32(rng.normal(size=(VOCABULARY, WIDTH)))).take(tokens)
    y = normalized(x)
    q, k, v = (heads(dense(y, WIDTH, name, gains)) for name in "qkv")
    scores = q.matmul(k, transpose_b=True) * (WIDTH // HEADS) ** -0.5
    mixed = scores.apply("SOFTMAX", beta=1.0, name="attention").matmul(v).transpose([0, 2, 1, 3])
    x = x + dense(mixed.reshape([1, length, WIDTH]), WIDTH, "o")
    hidden = dense(normalized(x), 4 * WIDTH, "up", gains).apply("GELU")
    return roundel.Model(builder.model((x + dense(hidden, WIDTH, "down")).tensor))


def tokens(count, length=40, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, (count, length), np.int32)

"""The encoders of GGML blocks and binary codes, on bare matrices."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel.ir import DType, Tensor
from roundel.quantization.gptq import BlockDiagonalGptq
from roundel.quantization.weight_only.bcq import clusters_of, encode_planes, group_borders
from roundel.quantization.weight_only.bcq_levels import Codebook, fit_scales
from roundel.quantization.weight_only.bit_allocation import allocate_bits
from roundel.quantization.weight_only.ggml import encode_blocks
from tests.support.quantizing import normal

Q4, Q8 = DType.GGML_Q4_0, DType.GGML_Q8_0
SEEDS = st.integers(0, 2**16)


def through_blocks(weights, dtype, gptq=None):
    data = encode_blocks(weights, dtype, gptq).reshape(-1)
    assert data.size == dtype.bytes_for(weights.size)
    return Tensor("w", dtype, weights.shape, data=data).decoded.value


def through_planes(weights, bits, group=None, gptq=None):
    """Decodes by the documented formula, and not by the operator."""
    bits = np.broadcast_to(bits, len(weights))
    borders = group_borders(weights.shape[1], group or weights.shape[1])
    groups = []
    for (scales, words), width in zip(
        encode_planes(weights, bits, borders, gptq), np.diff(borders), strict=True
    ):
        columns = np.arange(width)
        planes = scales[:, None] * ((words[:, columns // 32] >> columns % 32 & 1) * 2.0 - 1)
        groups.append(np.add.reduceat(planes, np.cumsum(bits) - bits))
    return np.hstack(groups)


def lost(decoded, weights):
    return np.square(decoded - weights).sum() / np.square(weights, dtype=float).sum()


@st.composite
def matrices(draw, widths):
    rng = np.random.default_rng(draw(SEEDS))
    shape = draw(st.integers(1, 9)), draw(widths)
    values = draw(
        st.sampled_from(
            [rng.normal(size=shape), rng.standard_t(2, shape), rng.integers(-1, 3, shape)]
        )
    )
    kept = rng.random((shape[0], 1)) < 0.8
    return np.float32(values * kept * 10.0 ** draw(st.integers(-2, 2)))


@settings(max_examples=40)
@given(matrices(st.sampled_from([32, 96])))
def test_blocks_are_never_worse_than_by_ggmls_rule(weights):
    blocks = weights.reshape(-1, 32)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1)
    steps = np.where(peaks, peaks / -8, 1)
    plain = np.minimum(np.floor(blocks / steps + 0.5), 7) * np.float16(steps)
    ours = through_blocks(weights, Q4).reshape(-1, 32)
    # Either rounds its scale to float16.
    slack = np.square(blocks).sum(axis=1) * 2.0**-20
    assert (
        np.square(ours - blocks).sum(1) <= np.square(plain - blocks).sum(1) * 1.001 + slack
    ).all()
    error = np.abs(through_blocks(weights, Q8).reshape(-1, 32) - blocks)
    assert (error <= np.abs(peaks) / 127 * 0.51).all()


@pytest.mark.parametrize("dtype", [Q4, Q8])
def test_encoding_blocks_again_loses_little_more(dtype):
    once = through_blocks(normal(16, 64), dtype)
    assert lost(through_blocks(once, dtype), once) < lost(once, normal(16, 64)) / 20


@settings(max_examples=40)
@given(matrices(st.integers(1, 100)), st.sampled_from([None, 32, 64]), SEEDS)
def test_binary_codes_are_never_worse_than_greedy_ones(weights, group, seed):
    bits = np.random.default_rng(seed).integers(1, 9, len(weights))
    errors = through_planes(weights, bits, group) - weights
    borders = group_borders(weights.shape[1], group or weights.shape[1])
    for row, error, count in zip(weights, errors, bits, strict=True):
        greedy = 0
        for left in np.split(np.float64(row), borders[1:-1]):
            for _ in range(count):
                left = left - np.abs(left).mean() * np.where(left < 0, -1, 1)
            greedy += left @ left
        assert error @ error <= greedy + 1e-6 * row @ row


@pytest.mark.parametrize(
    ("bits", "even"), [(1, 0.3634), (2, 0.1188), (3, 0.03744), (4, 0.01154), (6, 0.00104)]
)
def test_normal_rows_do_as_well_as_on_the_best_even_grid(bits, even):
    weights = normal(64, 512)
    assert even / 2 < lost(through_planes(weights, bits), weights) < even * 1.01


@pytest.mark.parametrize("size", [1e-38, 1e-20, 1e20, 1e37])
def test_binary_codes_keep_any_magnitude(size):
    weights = normal(4, 64) * np.float32(size)
    assert lost(through_planes(weights, 3), weights) < 0.04


@given(SEEDS)
def test_a_codebook_finds_the_nearest_level(seed):
    rng = np.random.default_rng(seed)
    scales = [np.float32(rng.random((2, bits))) for bits in (8, 5, 2, 1)]
    values, book = np.float32(rng.normal(size=(20, 8)) * 2), Codebook(scales)
    rows = [row for each in scales for row in each]
    for own, wanted, found, codes in zip(
        rows, values.T, book.nearest(values).T, book.codes(values).T, strict=True
    ):
        levels = np.array(list(product([-1, 1], repeat=len(own)))) @ own
        best = np.abs(wanted[:, None] - levels).min(axis=1)
        np.testing.assert_allclose(np.abs(found - wanted), best, atol=1e-5)
        signs = (codes[:, None] >> np.arange(len(own)) & 1) * 2 - 1
        np.testing.assert_allclose(signs @ own, found, atol=1e-5)


def test_scales_serve_the_columns_that_cost_most():
    weights, costs = normal(8, 64), np.float32([1e6] + [1] * 63)
    np.testing.assert_allclose(fit_scales(weights, 1, costs), np.abs(weights[:, :1]), atol=1e-3)


@pytest.mark.parametrize("cuts", [[], [40]])
@pytest.mark.parametrize(
    "encode",
    [
        lambda weights, gptq: through_blocks(weights, Q4, gptq),
        lambda weights, gptq: through_planes(weights, 3, None, gptq),
        lambda weights, gptq: through_planes(weights, np.arange(24) % 3 + 2, 32, gptq),
    ],
)
def test_compensation_cancels_errors_on_unseen_inputs(encode, cuts):
    mixing = normal(8, 96, seed=2)
    seen, unseen = (normal(500, 8, seed=n) @ mixing + normal(500, 96, seed=n) / 4 for n in (3, 4))
    gptq = BlockDiagonalGptq([part.T @ part for part in np.hsplit(seen, cuts)], 0.01, 0.01)
    weights = normal(24, 96)
    plain, careful = (lost(unseen @ encode(weights, c).T, unseen @ weights.T) for c in (None, gptq))
    assert careful < plain / 2


@given(st.integers(1, 5000), st.integers(1, 40))
def test_groups_are_whole_words_and_no_wider_than_asked(columns, words):
    borders = group_borders(columns, 32 * words)
    assert (borders[0], borders[-1]) == (0, columns)
    assert not np.mod(borders[:-1], 32).any()
    assert 0 < np.diff(borders).min() <= np.diff(borders).max() <= 32 * words


@settings(max_examples=40)
@given(st.floats(1, 8), SEEDS)
def test_a_budget_is_spent_on_the_most_important_rows(mean, seed):
    rng, widths = np.random.default_rng(seed), [32, 100]
    row_importance = [np.exp(rng.normal(size=rows) * 3) for rows in (30, 7)]
    bits = allocate_bits(row_importance, widths, mean)
    spent = sum(own.sum() * width for own, width in zip(bits, widths, strict=True))
    assert -100.5 <= spent - mean * (30 * 32 + 7 * 100) <= 0.5
    for own, stake in zip(bits, row_importance, strict=True):
        assert 1 <= own.min() <= own.max() <= 8
        assert (np.diff(own[np.argsort(stake)]) >= 0).all()
        assert np.repeat(*clusters_of(own).T).tolist() == own.tolist()

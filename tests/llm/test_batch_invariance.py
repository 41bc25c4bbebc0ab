"""A token's logits have the same bits in any batch. Speculation and prefix reuse rely on it."""

from itertools import accumulate, pairwise

import numpy as np
import pytest

import roundel
from tests.support.models.llama import inputs_for, tiny_llama


@pytest.mark.parametrize(("to", "threads"), [(None, 3), ("q4_0", 1), ("w8", 1), ("bcq3", 1)])
def test_logits_do_not_depend_on_how_a_text_is_cut_into_runs(tmp_path, rng, to, threads):
    model = roundel.convert(tiny_llama(tmp_path, num_hidden_layers=1, head_dim=32).folder)
    session = roundel.Session(roundel.quantize(model, to=to) if to else model, threads=threads)
    tokens = rng.integers(0, 256, 160).tolist()

    def logits(cuts):
        runs = (session.run(*inputs_for(tokens[a:b], a)) for a, b in pairwise(cuts))
        return np.concatenate([result[0] for (result,) in runs])

    one_by_one = logits(range(161))
    np.testing.assert_array_equal(logits([0, 128, 160]), one_by_one)
    np.testing.assert_array_equal(logits([*accumulate(range(18)), 160]), one_by_one)

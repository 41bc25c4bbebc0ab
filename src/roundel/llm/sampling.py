"""Picks the next token: greedily, or by temperature and nucleus (top-p) sampling.

Top-p is done by rejection sampling, in a few passes over the logits and with no sort.
"""

from math import isfinite

import numpy as np

from roundel.errors import ModelError
from roundel.ir import Array
from roundel.ir.dims import ceil_div
from roundel.options import real_number, whole_number

#: For a user who asks for sampling, by a seed or a top-p, and gives no temperature.
IMPLIED_TEMPERATURE = 0.8
MAX_TEMPERATURE = 100
_GREEDY_BELOW = 1e-6
_BLOCK = 256
# Far below anything that a draw can resolve, and above where floats turn slow.
_LEAST_EXPONENT = np.float32(-60)


class Sampler:
    def __init__(self, temperature: float | None, top_p: float | None, seed: int | None) -> None:
        if temperature is None:
            temperature = 0 if top_p is None and seed is None else IMPLIED_TEMPERATURE
        self._temperature = real_number("temperature", temperature, 0, MAX_TEMPERATURE)
        self._top_p = 1.0 if top_p is None else real_number("top_p", top_p, 0, 1)
        self._random = np.random.default_rng(
            seed if seed is None else whole_number("seed", seed, 0)
        )
        #: Whole blocks, with zeros past the vocabulary.
        self._weights = np.zeros(0, np.float32)

    def pick(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not isfinite(logits[best]):
            raise ModelError(f"the model gave the logit {logits[best]}, so its weights are faulty")
        if self._temperature < _GREEDY_BELOW or self._top_p == 0:
            return best
        weights = self._unnormalized_probabilities(logits, best)
        token, total = self._draw(weights)
        # A token is in the nucleus if the likelier ones fall short of top-p. If it is not, the
        # nucleus lies among those, so the next draw is from them alone.
        while self._top_p < 1 and weights[token] < weights[best]:
            weights *= weights > weights[token]
            another, likelier = self._draw(weights)
            if likelier < self._top_p * total:
                break
            token = another
        return token

    def _unnormalized_probabilities(self, logits: Array, best: int) -> Array:
        if len(self._weights) < len(logits):
            self._weights = np.zeros(ceil_div(len(logits), _BLOCK) * _BLOCK, np.float32)
        used = self._weights[: len(logits)]
        np.subtract(logits, logits[best], out=used)
        used.clip(_LEAST_EXPONENT * self._temperature, 0, out=used)
        used *= 1 / self._temperature
        np.exp(used, out=used)
        return self._weights

    def _draw(self, weights: Array) -> tuple[int, float]:
        """Draws a block and then a token in it. Also returns the sum of the weights."""
        blocks = weights.reshape(-1, _BLOCK)
        block, total = self._choose(np.einsum("ij->i", blocks))
        return block * _BLOCK + self._choose(blocks[block])[0], total

    def _choose(self, weights: Array) -> tuple[int, float]:
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted((1 - self._random.random()) * sums[-1])), float(sums[-1])

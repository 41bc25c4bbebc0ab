"""Picks the next token: greedily, or by sampling with a temperature, top-k, top-p and min-p.

Those apply in that order and after the repetition penalty, as in `transformers`. Top-p is done by
rejection sampling, in a few passes over the logits and with no sort.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from math import isfinite
from typing import Any

import numpy as np

from roundel.errors import ModelError
from roundel.ir import Array
from roundel.ir.dims import ceil_div
from roundel.options import real_number, whole_number

#: For a user who asks for sampling, by a seed or a cut-off, and gives no temperature.
IMPLIED_TEMPERATURE = 0.8
_BOUNDS = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}
_GREEDY_BELOW = 1e-6
_BLOCK = 256
# Far below anything that a draw can resolve, and above where floats turn slow.
_LEAST_EXPONENT = np.float32(-60)


@dataclass(frozen=True)
class SamplingSettings:
    """A caller's or a checkpoint's settings. None stands for one that is not given."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    def __post_init__(self) -> None:
        for name, value in self.given.items():
            if name == "top_k":
                whole_number(name, value, 0)
            else:
                real_number(name, value, *_BOUNDS[name])

    @property
    def given(self) -> dict[str, float]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def with_defaults(self, defaults: "SamplingSettings") -> "SamplingSettings":
        """Fills in what is not given, unless a temperature of 0 asks for plain greedy decoding."""
        given: dict[str, Any] = self.given
        return self if self.temperature == 0 else replace(defaults, **given)


class Sampler:
    """Picks the tokens of one reply."""

    def __init__(self, settings: SamplingSettings, seed: int | None) -> None:
        temperature = settings.temperature
        if temperature is None:
            requests = settings.top_k, settings.top_p, settings.min_p, seed
            temperature = IMPLIED_TEMPERATURE if any(r is not None for r in requests) else 0
        self._temperature = float(temperature)
        self._top_k = int(settings.top_k or 0)
        self._top_p = 1.0 if settings.top_p is None else float(settings.top_p)
        self._min_p = float(settings.min_p or 0)
        self._penalty = float(settings.repetition_penalty or 1)
        self._random = np.random.default_rng(
            seed if seed is None else whole_number("seed", seed, 0)
        )
        #: The tokens so far, as an array for the penalty to index with.
        self._history = np.zeros(0, np.intp)

    def pick(self, logits: Array, history: Sequence[int] = ()) -> int:
        """Returns the token to follow `history`, which only grows. May overwrite the logits."""
        if self._penalty != 1:
            self._penalize(logits, history)
        best = int(logits.argmax())
        if not isfinite(logits[best]):
            raise ModelError(f"the model gave the logit {logits[best]}, so its weights are faulty")
        if self._temperature < _GREEDY_BELOW or self._top_p == 0:
            return best
        if not 0 < self._top_k < len(logits):
            return self._sample(logits, best)
        kept = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
        return int(kept[self._sample(logits[kept], int(kept.searchsorted(best)))])

    def _penalize(self, logits: Array, history: Sequence[int]) -> None:
        new = np.array(history[len(self._history) :], np.intp)
        self._history = np.concatenate([self._history, new])
        seen = logits[self._history]
        logits[self._history] = np.where(seen < 0, seen * self._penalty, seen / self._penalty)

    def _sample(self, logits: Array, best: int) -> int:
        weights = self._unnormalized_probabilities(logits, best)
        token, total = self._draw(weights)
        # The likeliest token's weight is 1. Top-p goes by the total before min-p's cut.
        if weights[token] < self._min_p:
            weights *= weights >= self._min_p
            token, _ = self._draw(weights)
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
        """Returns whole blocks of weights, with zeros past the logits."""
        weights = np.zeros(ceil_div(len(logits), _BLOCK) * _BLOCK, np.float32)
        used = weights[: len(logits)]
        np.subtract(logits, logits[best], out=used)
        used.clip(_LEAST_EXPONENT * self._temperature, 0, out=used)
        used *= 1 / self._temperature
        np.exp(used, out=used)
        return weights

    def _draw(self, weights: Array) -> tuple[int, float]:
        """Draws a block and then a token in it. Also returns the sum of the weights."""
        blocks = weights.reshape(-1, _BLOCK)
        block, total = self._choose(np.einsum("ij->i", blocks))
        return block * _BLOCK + self._choose(blocks[block])[0], total

    def _choose(self, weights: Array) -> tuple[int, float]:
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted((1 - self._random.random()) * sums[-1])), float(sums[-1])

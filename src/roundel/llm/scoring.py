"""How well a model predicts a text, and how far a second model's predictions are from its."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from roundel.analysis.json_numbers import finite
from roundel.errors import InputError, ModelError, OptionError
from roundel.files import PathLike
from roundel.ir import Array
from roundel.llm.predictor import Predictor
from roundel.llm.text import WINDOW, Window, text_windows
from roundel.options import whole_number
from roundel.progress import Progress


@dataclass(frozen=True)
class TextComparison:
    #: How many tokens were predicted.
    tokens: int
    window: int
    #: Of the first model and of the second.
    perplexity: tuple[float, float]
    #: The mean of KL(first || second), in nats.
    kl_divergence: float
    #: The share of places where both find the same token likeliest.
    top1_match: float

    def to_json(self) -> dict[str, Any]:
        return {
            "tokens": self.tokens,
            "window": self.window,
            "perplexity": finite(self.perplexity),
            "kl_divergence": finite(self.kl_divergence),
            "top1_match": self.top1_match,
        }


def perplexity(
    predictor: Predictor,
    path: PathLike,
    *,
    window: int | None = None,
    limit: int | None = None,
    progress: Progress | None = None,
) -> float:
    windows = _windows(predictor, path, _length(window, predictor.language.context), limit)
    total = 0.0
    with np.errstate(all="ignore"):
        for stretch in _reported(windows, progress):
            for logits, targets in predictor.predictions(stretch):
                total += _surprise(_log_shares(logits), targets)
        return float(np.exp(total / sum(len(stretch.targets) for stretch in windows)))


def compare_text(
    first: Predictor,
    second: Predictor,
    path: PathLike,
    *,
    window: int | None = None,
    limit: int | None = None,
    progress: Progress | None = None,
) -> TextComparison:
    length = _length(window, min(first.language.context, second.language.context))
    windows = _windows(first, path, length, limit)
    vocabularies = {predictor.session.outputs[0].shape[-1] for predictor in (first, second)}
    if len(vocabularies) > 1 or (
        first.language.packed_tokenizer != second.language.packed_tokenizer
        and windows != _windows(second, path, length, limit)
    ):
        raise InputError("the two models have different tokens, so they cannot be compared")
    totals = np.zeros(4)
    with np.errstate(all="ignore"):
        for stretch in _reported(windows, progress):
            both = zip(first.predictions(stretch), second.predictions(stretch), strict=True)
            for (ours, targets), (theirs, _) in both:
                totals += _measures(_log_shares(ours), _log_shares(theirs), targets)
        count = sum(len(stretch.targets) for stretch in windows)
        before, after = np.exp(totals[:2] / count).tolist()
    divergence, matches = (totals[2:] / count).tolist()
    # Rounding can leave a divergence of nothing just below zero.
    return TextComparison(count, length, (before, after), max(divergence, 0.0), matches)


def _length(window: int | None, context: int) -> int:
    if window is None:
        return min(WINDOW, context)
    if whole_number("window", window, 1) > context:
        raise OptionError(f"the window is {window}, but the context holds {context} tokens")
    return int(window)


def _windows(predictor: Predictor, path: PathLike, length: int, limit: int | None) -> list[Window]:
    count = None if limit is None else whole_number("limit", limit, 1)
    return text_windows(predictor.tokenizer, path, length)[:count]


def _reported(windows: list[Window], progress: Progress | None) -> Iterator[Window]:
    for done, window in enumerate(windows, 1):
        yield window
        if progress:
            progress(done / len(windows))


def _log_shares(logits: Array) -> Array:
    """In place."""
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits


def _surprise(log_shares: Array, targets: Array) -> float:
    if targets.max(initial=0) >= log_shares.shape[1]:
        raise ModelError(f"the text has token {targets.max()}, for which the model has no logit")
    return -float(log_shares[np.arange(len(targets)), targets].sum(dtype=np.float64))


def _measures(first: Array, second: Array, targets: Array) -> tuple[float, ...]:
    divergence = (np.exp(first) * (first - second)).sum(axis=1).sum(dtype=np.float64)
    matches = np.count_nonzero(first.argmax(axis=1) == second.argmax(axis=1))
    return _surprise(first, targets), _surprise(second, targets), float(divergence), float(matches)

"""Scores a model on a text by perplexity, and compares two by KL divergence and top-1 match."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from roundel.analysis.json_numbers import finite
from roundel.errors import InputError, ModelError, OptionError
from roundel.files import PathLike
from roundel.ir import Array
from roundel.llm.predictor import Predictor
from roundel.llm.text import WINDOW, TextWindow, text_windows
from roundel.options import whole_number
from roundel.progress import Progress


@dataclass(frozen=True)
class TextComparison:
    #: How many tokens were predicted.
    tokens: int
    window: int
    #: The first model's perplexity, and the second's.
    perplexity: tuple[float, float]
    #: The mean of KL(first || second), in nats.
    kl_divergence: float
    #: The fraction of positions where both find the same token likeliest.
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
    windows = _windows(predictor, path, _window_length(window, predictor.language.context), limit)
    total = 0.0
    with np.errstate(all="ignore"):
        for text_window in _with_progress(windows, progress):
            for logits, targets in predictor.predictions(text_window):
                total += _negative_log_likelihood(log_softmax(logits), targets)
        return float(np.exp(total / sum(len(text_window.targets) for text_window in windows)))


def compare_text(
    first: Predictor,
    second: Predictor,
    path: PathLike,
    *,
    window: int | None = None,
    limit: int | None = None,
    progress: Progress | None = None,
) -> TextComparison:
    length = _window_length(window, min(first.language.context, second.language.context))
    windows = _windows(first, path, length, limit)
    vocabularies = {predictor.session.outputs[0].shape[-1] for predictor in (first, second)}
    if len(vocabularies) > 1 or (
        first.language.packed_tokenizer != second.language.packed_tokenizer
        and windows != _windows(second, path, length, limit)
    ):
        raise InputError("the two models have different tokens, so they cannot be compared")
    totals = np.zeros(4)
    with np.errstate(all="ignore"):
        for text_window in _with_progress(windows, progress):
            both = zip(first.predictions(text_window), second.predictions(text_window), strict=True)
            for (first_logits, targets), (second_logits, _) in both:
                totals += _comparison_sums(
                    log_softmax(first_logits), log_softmax(second_logits), targets
                )
        count = sum(len(text_window.targets) for text_window in windows)
        before, after = np.exp(totals[:2] / count).tolist()
    divergence, matches = (totals[2:] / count).tolist()
    # Rounding can leave a divergence of zero just below zero.
    return TextComparison(count, length, (before, after), max(divergence, 0.0), matches)


def _window_length(window: int | None, context: int) -> int:
    if window is None:
        return min(WINDOW, context)
    if whole_number("window", window, 1) > context:
        raise OptionError(f"the window is {window}, but the context holds {context} tokens")
    return int(window)


def _windows(
    predictor: Predictor, path: PathLike, length: int, limit: int | None
) -> list[TextWindow]:
    count = None if limit is None else whole_number("limit", limit, 1)
    return text_windows(predictor.tokenizer, path, length)[:count]


def _with_progress(windows: list[TextWindow], progress: Progress | None) -> Iterator[TextWindow]:
    for done, window in enumerate(windows, 1):
        yield window
        if progress:
            progress(done / len(windows))


def log_softmax(logits: Array) -> Array:
    """Overwrites the logits, since they are large."""
    logits -= logits.max(axis=-1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    return logits


def _negative_log_likelihood(log_probabilities: Array, targets: Array) -> float:
    if targets.max(initial=0) >= log_probabilities.shape[1]:
        raise ModelError(f"the text has token {targets.max()}, for which the model has no logit")
    return -float(log_probabilities[np.arange(len(targets)), targets].sum(dtype=np.float64))


def _comparison_sums(first: Array, second: Array, targets: Array) -> tuple[float, ...]:
    divergence = (np.exp(first) * (first - second)).sum(axis=1).sum(dtype=np.float64)
    matches = np.count_nonzero(first.argmax(axis=1) == second.argmax(axis=1))
    return (
        _negative_log_likelihood(first, targets),
        _negative_log_likelihood(second, targets),
        float(divergence),
        float(matches),
    )

"""Counts a classifier's correct predictions, in counts that merge across chunks of samples."""

import operator
from typing import NamedTuple

import numpy as np

from roundel.ir import Array

#: A single score this far from 0.5 is a logit. A regression on 0 and 1 overshoots by less.
_BEYOND_PROBABILITIES = 1.5


class AccuracyCounts(NamedTuple):
    labels: int = 0
    #: How many labels are not among the model's classes.
    unknown_labels: int = 0
    #: Whether a single score is a logit may show only in a later sample, so both are counted.
    right_as_scores: int = 0
    right_as_logits: int = 0
    sure_logits: int = 0

    def merged(self, other: "AccuracyCounts") -> "AccuracyCounts":
        return AccuracyCounts(*map(operator.add, self, other))

    @property
    def right(self) -> int:
        return self.right_as_logits if self.sure_logits else self.right_as_scores

    @property
    def accuracy(self) -> float | None:
        """The accuracy, or None unless there are labels and the model has a class for each."""
        return self.right / self.labels if self.labels and not self.unknown_labels else None


def count_correct(scores: Array, labels: tuple[int, ...]) -> AccuracyCounts:
    """Scores one sample's predictions. No label counts unless each has a row of scores."""
    rows = len(labels)
    if not rows or not scores.size or scores.size / rows not in (1, *scores.shape):
        return AccuracyCounts()
    table = scores.reshape(rows, -1)
    classes: float = table.shape[1]
    sure_logits = 0
    if classes > 1:
        choices = [table.argmax(axis=1)] * 2
    elif table.dtype.kind == "f":
        choices, classes = [table[:, 0] > middle for middle in (0.5, 0)], 2
        sure_logits = int(np.sum(np.abs(table - 0.5) > _BEYOND_PROBABILITIES))
    else:
        choices, classes = [table[:, 0]] * 2, np.inf
    unknown_labels = sum(not 0 <= label < classes for label in labels)
    as_scores, as_logits = (int(np.sum(choice == labels)) for choice in choices)
    return AccuracyCounts(rows, unknown_labels, as_scores, as_logits, sure_logits)

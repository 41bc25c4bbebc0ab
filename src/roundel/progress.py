"""Defines the callbacks by which long work reports its progress."""

from collections.abc import Callable
from typing import TypeAlias

#: Receives the fraction of the work that is done, whenever that is known.
Progress: TypeAlias = Callable[[float], None]
#: Returns the callback for a stage that spans two fractions of the whole work.
Stages: TypeAlias = Callable[[float, float], Progress]


def stages_of(progress: Progress | None) -> Stages:
    """Splits a progress callback into stages. The total never falls, even if a stage repeats."""
    reached = 0.0

    def stage(start: float, end: float) -> Progress:
        def report(fraction: float) -> None:
            nonlocal reached
            reached = max(reached, start + fraction * (end - start))
            if progress:
                progress(reached)

        return report

    return stage

"""How long work tells its caller how far it has come."""

from collections.abc import Callable
from typing import TypeAlias

#: Is told what share of the work is done, if that is known.
Progress: TypeAlias = Callable[[float], None]
#: Gives the progress of the stage that lies between two shares of the whole.
Stages: TypeAlias = Callable[[float, float], Progress]


def stages_of(progress: Progress | None) -> Stages:
    """Work may go through a stage again, but the bar never moves back."""
    reached = 0.0

    def stage(start: float, end: float) -> Progress:
        def report(share: float) -> None:
            nonlocal reached
            reached = max(reached, start + share * (end - start))
            if progress:
                progress(reached)

        return report

    return stage

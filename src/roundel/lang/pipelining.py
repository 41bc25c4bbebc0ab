"""Applies software pipelining to straight-line code, for in-order cores.

Such a core stalls at the first use of a load that has not arrived. LLVM's scheduler cannot be left
to prevent that where registers are scarce: it loads either too late, or so early that they spill.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from roundel.lang.values import Value

_Stage = TypeVar("_Stage")


def software_pipeline(
    stages: Sequence[_Stage],
    load: Callable[[_Stage], Sequence[Value]],
    compute: Callable[[_Stage, Sequence[Value]], Sequence[Value]],
) -> None:
    """Loads each stage's vectors just before the previous stage computes, and fixes that order.

    `compute` takes the vectors and returns its results. Two stages' vectors are live at a time.
    """
    vectors = load(stages[0])
    builder = vectors[0].builder
    for number, stage in enumerate(stages, 1):
        ahead = load(stages[number]) if number < len(stages) else []
        builder.schedule_barrier(*compute(stage, list(map(builder.after_loads, vectors))))
        vectors = ahead

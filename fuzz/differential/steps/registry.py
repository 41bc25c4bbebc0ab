"""Registers the steps, and applies a weighted random sequence of them."""

from collections.abc import Callable, Mapping
from enum import Enum, auto

import numpy as np

from fuzz.differential.generator import GraphGenerator, require
from roundel.ir import Tensor

Step = Callable[[GraphGenerator, Tensor], Tensor]
_TRIES_FOR_A_STEP = 8
#: Tensors of fewer elements show little, as do those whose elements are all alike.
_FEW = 8


class StepKind(Enum):
    LAYER = auto()
    ELEMENTWISE = auto()
    CONVERSION = auto()
    MOVEMENT = auto()
    PATTERN = auto()
    CONTROL = auto()
    DYNAMIC = auto()
    BORROWED = auto()


STEPS: dict[Step, tuple[StepKind, float]] = {}
#: Multipliers for the probability of a step, or of every step of a kind.
StepWeights = Mapping[StepKind | Step, float]


def step(kind: StepKind, weight: float = 1) -> Callable[[Step], Step]:
    def register(function: Step) -> Step:
        STEPS[function] = kind, weight
        return function

    return register


def grow(
    g: GraphGenerator, x: Tensor, steps: int, step_weights: StepWeights, branching: float = 0.15
) -> Tensor:
    """Applies steps, each to the last result or, with probability `branching`, to any tensor."""
    functions = list(STEPS)
    weights = np.array(
        [
            weight * step_weights.get(f, step_weights.get(kind, 1))
            for f, (kind, weight) in STEPS.items()
        ]
    )
    for _ in range(steps * _TRIES_FOR_A_STEP):
        if not steps:
            break
        function = functions[g.rng.choice(len(functions), p=weights / weights.sum())]
        with g.attempt():
            is_branch = g.chance(branching if g.value(x).size >= _FEW else 0.6)
            result = function(g, g.pick(*g.known) if is_branch else x)
            value = g.value(result)
            require(value.size < _FEW or (value != value.flat[0]).any() or g.chance(0.1))
            x, steps = result, steps - 1
    return x

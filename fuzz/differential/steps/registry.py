"""The list of steps, and the walk that takes them."""

from collections.abc import Callable, Mapping
from enum import Enum, auto

import numpy as np

from fuzz.differential.growing import Grower, need
from roundel.ir import Tensor

Step = Callable[[Grower, Tensor], Tensor]
_TRIES_FOR_A_STEP = 8
#: Tensors of fewer elements show little, as do those whose elements are all alike.
_FEW = 8


class Kind(Enum):
    LAYER = auto()
    ELEMENTWISE = auto()
    CONVERSION = auto()
    MOVEMENT = auto()
    IDIOM = auto()
    CONTROL = auto()
    BORROWED = auto()


STEPS: dict[Step, tuple[Kind, float]] = {}
#: How much more often than usual a step is taken, or those of a kind.
Taste = Mapping[Kind | Step, float]


def step(kind: Kind, weight: float = 1) -> Callable[[Step], Step]:
    def register(function: Step) -> Step:
        STEPS[function] = kind, weight
        return function

    return register


def grow(g: Grower, x: Tensor, steps: int, taste: Taste, straying: float = 0.15) -> Tensor:
    """Each step reads the last one's result or, by the chance of `straying`, any tensor."""
    functions = list(STEPS)
    weights = np.array(
        [weight * taste.get(f, taste.get(kind, 1)) for f, (kind, weight) in STEPS.items()]
    )
    for _ in range(steps * _TRIES_FOR_A_STEP):
        if not steps:
            break
        function = functions[g.rng.choice(len(functions), p=weights / weights.sum())]
        with g.attempt():
            strays = g.chance(straying if g.value(x).size >= _FEW else 0.6)
            result = function(g, g.pick(*g.known) if strays else x)
            value = g.value(result)
            need(value.size < _FEW or (value != value.flat[0]).any() or g.chance(0.1))
            x, steps = result, steps - 1
    return x

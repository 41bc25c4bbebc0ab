"""The ways in which a graph grows. Each adds a few nodes that read a tensor, and gives a result."""

from fuzz.differential.steps import (  # noqa: F401 (they register themselves)
    borrowed,
    control,
    elementwise,
    idioms,
    layers,
    movement,
)

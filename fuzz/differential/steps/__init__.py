"""Holds the generator's steps. Each adds a few nodes that read a tensor, and returns a result."""

from fuzz.differential.steps import (  # noqa: F401 (they register themselves)
    borrowed,
    control,
    dynamic,
    elementwise,
    layers,
    movement,
    patterns,
)

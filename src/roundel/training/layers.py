"""Layers, their trainable parameters, and the places in a model that read those."""

from dataclasses import dataclass, field
from typing import NamedTuple

from roundel.ir import Array, Tensor


class Site(NamedTuple):
    """An input of a node."""

    graph: int
    node: int
    slot: int


@dataclass(eq=False)
class Parameter:
    name: str
    #: As the model has it, whose name need not be unique.
    tensor: Tensor
    sites: list[Site] = field(default_factory=list)
    #: Whether it is trained without being named. A table of positions or a mask is not.
    is_usual: bool = False
    #: The same weights in other graphs.
    copies: list["Parameter"] = field(default_factory=list)

    @property
    def value(self) -> Array:
        assert self.tensor.value is not None
        return self.tensor.value


@dataclass(eq=False)
class Layer:
    """An operator that has weights, with any scale and shift of its result."""

    name: str
    #: Of its nodes in the main graph, or of those that call them.
    positions: list[int]
    parameters: list[Parameter] = field(default_factory=list)

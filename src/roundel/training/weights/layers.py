"""Defines layers, their trainable parameters, and the node inputs that use those."""

from dataclasses import dataclass, field
from typing import NamedTuple

from roundel.ir import Array, Tensor


class ParameterUse(NamedTuple):
    """The position of one input of a node."""

    graph: int
    node: int
    slot: int


@dataclass(eq=False)
class Parameter:
    name: str
    #: The model's own tensor, whose name need not be unique.
    tensor: Tensor
    uses: list[ParameterUse] = field(default_factory=list)
    #: Whether it is trained without being named. A table of positions or a mask is not.
    trained_by_default: bool = False
    #: The same weights in other graphs.
    copies: list["Parameter"] = field(default_factory=list)

    @property
    def value(self) -> Array:
        assert self.tensor.value is not None
        return self.tensor.value


@dataclass(eq=False)
class TrainableLayer:
    """An operator that has weights, with any scale and shift of its result."""

    name: str
    #: The positions in the main graph of its nodes, or of the nodes that call them.
    positions: list[int]
    parameters: list[Parameter] = field(default_factory=list)

"""Defines the actions of a program that deal with dimensions that depend on data.

Dimensions that follow from the inputs' shapes need none of these: `prepare` handles them.
"""

from dataclasses import dataclass

from roundel.ir import Dim, Symbol
from roundel.ir.guards import Guard
from roundel.kernels.view import View


@dataclass(frozen=True)
class ShapeAction:
    """An action that the entry function carries out itself, with no kernel."""


@dataclass(frozen=True)
class Check(ShapeAction):
    """Ends the run unless the guard holds."""

    guard: Guard


@dataclass(frozen=True)
class Bind(ShapeAction):
    """Gives symbols their values, all at once, so each value may use the others' old ones."""

    values: tuple[tuple[Symbol, Dim], ...]


@dataclass(frozen=True)
class Load(ShapeAction):
    """Gives a symbol the value of an integer in memory."""

    symbol: Symbol
    source: View


@dataclass(frozen=True)
class Reserve(ShapeAction):
    """Makes room for a buffer whose size was not known before the run. Its contents are lost."""

    buffer: View
    size: Dim

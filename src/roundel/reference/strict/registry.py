"""Maps an operator's class to its strict meaning."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from roundel.ir import DType
from roundel.ops import Operator

_Meaning = TypeVar("_Meaning", bound=Callable[..., Any])
_MEANINGS: dict[type[Operator], Callable[..., Any]] = {}


def defines(*operators: type[Operator]) -> Callable[[_Meaning], _Meaning]:
    """Registers a function that takes the operator, then what its `evaluate` takes."""

    def register(meaning: _Meaning) -> _Meaning:
        _MEANINGS.update(dict.fromkeys(operators, meaning))
        return meaning

    return register


def strict_meaning(op: Operator) -> Callable[..., Any] | None:
    """Returns what replaces `evaluate`, if the node is strict and computes floats."""
    computes_floats = any(t.dtype in (DType.FLOAT32, DType.COMPLEX64) for t in op.outputs)
    if not (op.node.strict and computes_floats):
        return None
    if op.defines("evaluate_strict"):
        return op.evaluate_strict
    meaning = next((_MEANINGS[kind] for kind in type(op).__mro__ if kind in _MEANINGS), None)
    return partial(meaning, op) if meaning else None


def has_fixed_order(op: Operator) -> bool:
    """Checks whether the result depends on the order of a sum, which a new layout could alter."""
    return strict_meaning(op) is not None and not op.is_elementwise

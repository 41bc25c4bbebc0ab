"""How an operator is tied to its kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

from roundel.ir import Tensor
from roundel.kernels.control import Action
from roundel.kernels.copy import dense_copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import Expression
from roundel.kernels.layout import Layout
from roundel.kernels.view import Border, View
from roundel.lang.targets import Target
from roundel.ops import Operator


class Layouts(IntEnum):
    """The layouts that a rule's kernels can read and write. Each includes those before it."""

    DENSE = 0
    FLIPPED = 1
    BORDERED = 2


@dataclass
class LoweringContext:
    """What the compiler has settled about an operator's surroundings."""

    target: Target
    view: Callable[[Tensor], View]
    #: Completes the operator's own expression with any operators fused after it.
    finish: Callable[[Expression], Epilogue]
    #: The margins of a PAD that was fused before the operator.
    padding: Border

    def state(self, tensor: Tensor) -> tuple[View, list[Action]]:
        """A view to update for one of `state_inputs`, and what must be done first."""
        if tensor.is_variable:
            return self.view(tensor), []
        copy, actions = dense_copy(self.view(tensor))
        return copy, [*actions]


def always(_: Operator) -> bool:
    return True


def never(_: Operator) -> bool:
    return False


@dataclass(frozen=True)
class Rule:
    """A rule is not asked about a node whose outputs are all empty, unless it has state."""

    lower: Callable[[Any, LoweringContext], Sequence[Action]]
    layouts: Layouts = Layouts.DENSE
    #: Whether elementwise operators can be fused after this one, by `LoweringContext.finish`.
    fuses: Callable[[Any], bool] = never
    #: The exceptions to that on some target.
    stands_alone: Callable[[Any, Target], bool] = lambda *_: False
    #: Whether a PAD of the input's rows and columns can be fused, as `LoweringContext.padding`.
    pads: Callable[[Any], bool] = never
    #: The layout in which the kernels read the first input fastest, given any fused padding.
    prefers: Callable[[Any, Target, Border], Layout] = lambda *_: Layout()
    #: Whether the rule needs only the outputs' shapes, and not the values of `shape_inputs`.
    #: If those come at run time, one program then serves them all.
    any_sizes: bool = False
    #: The exceptions to that: inputs whose values the rule does need.
    needs_values: tuple[str, ...] = ()


class Elementwise(NamedTuple):
    #: Takes the operator and an expression for each input.
    express: Callable[..., Expression]
    #: Where this is false, the operator's Rule is used.
    applies: Callable[[Any], bool]


RULES: dict[str, Rule] = {}
EXPRESSIONS: dict[str, Elementwise] = {}
_TUNED: dict[str, Callable[..., Expression | None]] = {}

_Function = TypeVar("_Function", bound=Callable[..., Any])


def lowers(*operators: type[Operator], **traits: Any) -> Callable[[_Function], _Function]:
    """Registers a function from an operator and its site to kernels. See Rule for the traits."""

    def register(lower: _Function) -> _Function:
        RULES.update({operator.name: Rule(lower, **traits) for operator in operators})
        return lower

    return register


def expresses(
    *operators: type[Operator], when: Callable[[Any], bool] = always
) -> Callable[[_Function], _Function]:
    """Registers the expression of an elementwise operator, which can then be fused."""

    def register(express: _Function) -> _Function:
        EXPRESSIONS.update({operator.name: Elementwise(express, when) for operator in operators})
        return express

    return register


def tunes(operator: type[Operator]) -> Callable[[_Function], _Function]:
    """Registers a cheaper expression, which takes the target too and may give None."""

    def register(tune: _Function) -> _Function:
        _TUNED[operator.name] = tune
        return tune

    return register


def expression_of(op: Operator, target: Target, *operands: Expression) -> Expression:
    tuned = _TUNED[op.name](op, target, *operands) if op.name in _TUNED else None
    return EXPRESSIONS[op.name].express(op, *operands) if tuned is None else tuned

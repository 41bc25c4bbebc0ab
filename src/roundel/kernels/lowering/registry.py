"""Registers how each operator is lowered to kernels, and chooses among the candidates.

An operator has a default `LoweringRule` (`@lowers`) for every target, or an elementwise
expression (`@expresses`). Faster lowerings for some layers or instruction sets are candidates
(`@lowering_candidate`, `@expression_candidate`). They are tried by priority before the default,
and each may decline.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

from roundel.ir import Tensor
from roundel.ir.dims import is_static
from roundel.kernels.candidates import Candidates, IsaFilter, any_isa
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
    #: int8 may be stored with its sign bit flipped, as uint8.
    UNSIGNED = 1
    #: An image may lie inside a border of padding.
    BORDERED = 2


@dataclass
class LoweringContext:
    """What the compiler has decided for an operator: its target, buffers and fusions."""

    target: Target
    view: Callable[[Tensor], View]
    #: Completes the operator's own expression with any operators fused after it.
    epilogue: Callable[[Expression], Epilogue]
    #: The padding of a PAD that was fused before the operator.
    padding: Border
    #: In the body of a loop, an int32 that is 0 and 1 in alternate iterations.
    parity: View | None = None

    def state(self, tensor: Tensor) -> tuple[View, list[Action]]:
        """Returns a view to update for one of `state_inputs`, and the actions that set it up."""
        if tensor.is_variable:
            return self.view(tensor), []
        copy, actions = dense_copy(self.view(tensor))
        return copy, [*actions]


def always(_: Operator) -> bool:
    return True


def never(_: Operator) -> bool:
    return False


@dataclass(frozen=True)
class LoweringRule:
    """An operator's default lowering, and what the compiler must know of its kernels.

    A node whose outputs are all empty is not lowered, unless it has state.
    """

    lower: Callable[[Any, LoweringContext], Sequence[Action]]
    layouts: Layouts = Layouts.DENSE
    #: Whether elementwise operators can be fused after this one, by `LoweringContext.epilogue`.
    fuses_epilogue: Callable[[Any], bool] = never
    #: Whether, failing that, a function from one byte to another can be, on a CPU with SIMD.
    fuses_lookup: bool = False
    #: Whether a PAD of the input's rows and columns can be fused, as `LoweringContext.padding`.
    fuses_padding: Callable[[Any], bool] = never
    #: Whether the kernels take any strides, with a contiguous last axis, in the outputs and the
    #: first input, or in all the inputs that they copy. Those may then be slices of larger buffers.
    takes_slices: Callable[[Any], bool] = never
    #: The layout in which the kernels read the first input fastest, given any fused padding.
    input_layout: Callable[[Any, Target, Border], Layout] = lambda *_: Layout()
    #: Whether the rule needs only the outputs' shapes, and not the values of `shape_inputs`.
    #: If those come at run time, one program then serves them all.
    shape_generic: bool = False
    #: The inputs whose values a `shape_generic` rule does need.
    needs_values: tuple[str, ...] = ()


@dataclass(frozen=True)
class LoweringCandidate:
    """An alternative to an operator's `LoweringRule`.

    Its kernels must accept the layouts and the fused padding that the rule allows.
    """

    #: Returns None to decline, which passes the operator on to the next candidate.
    lower: Callable[[Any, LoweringContext], Sequence[Action] | None]
    #: A test of the operator alone, which the compiler can make before it plans buffers.
    when: Callable[[Any], bool] = always
    #: If false, no elementwise operator is fused after an operator that passes `when`.
    fuses_epilogue: bool = True
    #: Overrides the rule's preferred layout for the first input, unless it returns None.
    input_layout: Callable[[Any, Target, Border], Layout | None] = lambda *_: None
    #: On a microcontroller, only a candidate with this is tried for symbolic shapes.
    for_dynamic_firmware: bool = False


class ElementwiseRule(NamedTuple):
    #: Takes the operator and an expression for each input.
    express: Callable[..., Expression]
    #: Where this is false, the operator's `LoweringRule` is used.
    applies: Callable[[Any], bool]


RULES: dict[str, LoweringRule] = {}
EXPRESSIONS: dict[str, ElementwiseRule] = {}
_LOWERING_CANDIDATES: dict[str, Candidates[LoweringCandidate]] = defaultdict(Candidates)
_EXPRESSION_CANDIDATES: dict[str, Candidates[Callable[..., Expression | None]]] = defaultdict(
    Candidates
)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def lowers(*operators: type[Operator], **traits: Any) -> Callable[[_Function], _Function]:
    """Registers the default lowering of operators. `LoweringRule` has the traits."""

    def register(lower: _Function) -> _Function:
        RULES.update({operator.name: LoweringRule(lower, **traits) for operator in operators})
        return lower

    return register


def expresses(
    *operators: type[Operator], when: Callable[[Any], bool] = always
) -> Callable[[_Function], _Function]:
    """Registers the expression of an elementwise operator, which can then be fused."""

    def register(express: _Function) -> _Function:
        EXPRESSIONS.update(
            {operator.name: ElementwiseRule(express, when) for operator in operators}
        )
        return express

    return register


def lowering_candidate(
    *operators: type[Operator], priority: int, isa: IsaFilter = any_isa, **traits: Any
) -> Callable[[_Function], _Function]:
    """Registers a lowering that is tried before the default. `LoweringCandidate` has the traits."""

    def register(lower: _Function) -> _Function:
        candidate = LoweringCandidate(lower, **traits)
        for operator in operators:
            _LOWERING_CANDIDATES[operator.name].register(priority=priority, isa=isa)(candidate)
        return lower

    return register


def expression_candidate(
    operator: type[Operator], *, priority: int, isa: IsaFilter = any_isa
) -> Callable[[Callable[..., Expression | None]], Callable[..., Expression | None]]:
    """Registers a cheaper expression, which takes the target too and may decline with None."""
    return _EXPRESSION_CANDIDATES[operator.name].register(priority=priority, isa=isa)


def _candidates_for(op: Operator, target: Target) -> list[LoweringCandidate]:
    registered = _LOWERING_CANDIDATES[op.name].for_isa(target.isa)
    if target.options.minimize_ram and not all(is_static(t.shape) for t in op.node.operands):
        registered = [candidate for candidate in registered if candidate.for_dynamic_firmware]
    return [candidate for candidate in registered if candidate.when(op)]


def has_expression(op: Operator) -> bool:
    """Returns whether `op` is lowered as an elementwise expression, which can be fused."""
    return op.name in EXPRESSIONS and EXPRESSIONS[op.name].applies(op)


def can_fuse_epilogue(op: Operator, target: Target) -> bool:
    """Returns whether elementwise operators may be fused after `op`, whichever lowering wins."""
    if op.name not in RULES or not RULES[op.name].fuses_epilogue(op):
        return False
    return all(candidate.fuses_epilogue for candidate in _candidates_for(op, target))


def preferred_input_layout(op: Operator, target: Target, fused_padding: Border) -> Layout:
    """Returns the layout in which the kernels of `op` read its first input fastest."""
    for candidate in _candidates_for(op, target):
        if (layout := candidate.input_layout(op, target, fused_padding)) is not None:
            return layout
    return RULES[op.name].input_layout(op, target, fused_padding)


def lower_operator(op: Operator, context: LoweringContext) -> Sequence[Action]:
    """Returns the kernels of the first candidate that accepts `op`, or else of its rule."""
    for candidate in _candidates_for(op, context.target):
        if (actions := candidate.lower(op, context)) is not None:
            return actions
    return RULES[op.name].lower(op, context)


def expression_of(op: Operator, target: Target, *operands: Expression) -> Expression:
    """Returns the expression of the first candidate that accepts `op`, or else its default."""
    for candidate in _EXPRESSION_CANDIDATES[op.name].for_isa(target.isa):
        if (expression := candidate(op, target, *operands)) is not None:
            return expression
    return EXPRESSIONS[op.name].express(op, *operands)

"""Passes ranges between the tensors that must share a scale, and turns them into grids."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from roundel.ir import DType, Node, Tensor
from roundel.ops import Operator, declaration_of
from roundel.ops.core.traits import ScaleRule
from roundel.ops.numerics.fixed_point import round_half_away
from roundel.ops.recurrent.lstm import SequenceLstm
from roundel.quantization.editing import option
from roundel.quantization.floats import floats_in, is_constant, value_of
from roundel.quantization.mixed_precision.precisions import FLOAT
from roundel.quantization.ptq.conventions import TFLITE, Convention, convention_for
from roundel.quantization.ptq.plan import Plan, pads_with_the_least
from roundel.quantization.ptq.qparams import QParams, extremes

#: A float tensor as it is stored in one type. Nodes of different types read different slots.
Slot: TypeAlias = tuple[Tensor, DType]


class Span(NamedTuple):
    low: float
    high: float
    #: The operator that made the values, if that has a say in their scale.
    maker: type[Operator] | None = None
    #: The grid that the model was trained for, if it was.
    given: QParams | None = None

    @property
    def is_settled(self) -> bool:
        return bool(self.maker or self.given)


class Spans:
    def __init__(self, plan: Plan, homes: Mapping[Tensor, DType], outputs: list[Slot]) -> None:
        """`homes` has the type that each tensor is written in."""
        self._plan = plan
        self._spans: dict[Slot, Span] = {}
        nodes = [
            (node, precision.dtype, convention_for(precision.dtype, plan.scheme))
            for node, precision in plan.precisions.items()
            if precision != FLOAT and floats_in(node.outputs)
        ]
        self._uses = Counter(outputs)
        for node, precision in plan.precisions.items():
            self._uses.update((tensor, precision.dtype) for tensor in set(node.operands))
        self._uses.update(
            [(t, homes[t]) for t, dtype in self._uses if homes.get(t, dtype) != dtype]
        )
        for step in nodes:
            if step[2].joins_share_scale:
                self._pass_forward(*step)
                self._cover_inputs(*step)
        for step in reversed(nodes):
            self._pass_backward(*step)
        for step in nodes:
            self._pass_forward(*step)

    def __getitem__(self, slot: Slot) -> Span:
        if slot not in self._spans:
            self._spans[slot] = self._own(*slot)
        return self._spans[slot]

    def qparams(self, tensor: Tensor, dtype: DType) -> QParams:
        convention = convention_for(dtype, self._plan.scheme)
        low, high, maker, given = self[tensor, dtype]
        if maker and (fixed := convention.fixed_scale(maker, dtype)):
            return QParams.of(dtype, *fixed)
        if given:
            return given
        if convention is TFLITE and low == high == 0:
            # Any scale holds zeros, and a tiny one would ask its neighbours for huge factors.
            high = 1.0
        qparams = convention.qparams(dtype, low, high)
        if _has_whole_scale(maker, convention):
            return QParams.of(
                dtype, round_half_away(qparams.scales).clip(min=1), qparams.zero_points
            )
        return qparams

    def _own(self, tensor: Tensor, dtype: DType) -> Span:
        given = self._plan.trained_qparams.get(tensor)
        given = given if given and given.dtype is dtype else None
        if is_constant(tensor):
            least, greatest = extremes(value_of(tensor))
            return Span(least.item(), greatest.item(), None, given)
        convention = convention_for(dtype, self._plan.scheme)
        producer = self._plan.use_def.producers.get(tensor)
        maker = declaration_of(producer) if producer else Operator
        is_fixed = maker is SequenceLstm or convention.fixed_scale(maker, dtype)
        has_a_say = is_fixed or _has_whole_scale(maker, convention)
        low, high = self._plan.ranges[tensor]
        return Span(float(low), float(high), maker if has_a_say else None, given)

    def _pass_forward(self, node: Node, dtype: DType, convention: Convention) -> None:
        rule = convention.scale_rule(declaration_of(node))
        if rule in (ScaleRule.FROM_INPUT, ScaleRule.SHARED) or pads_with_the_least(node):
            source = self[floats_in(node.operands)[0], dtype]
            self._spans.update(((output, dtype), source) for output in floats_in(node.outputs))

    def _cover_inputs(self, node: Node, dtype: DType, convention: Convention) -> None:
        rule = convention.scale_rule(declaration_of(node))
        if rule is not ScaleRule.FROM_OUTPUT or pads_with_the_least(node):
            return
        if self[node.outputs[0], dtype].given:
            return
        operands = floats_in(node.operands)
        inputs = {self[tensor, dtype] for tensor in operands if not is_constant(tensor)}
        lows, highs, *_ = zip(self[node.outputs[0], dtype], *inputs, strict=True)
        makers = {self[tensor, dtype].maker for tensor in operands}
        maker = makers.pop() if len(makers) == 1 else None
        self._spans[node.outputs[0], dtype] = Span(min(lows), max(highs), maker)

    def _pass_backward(self, node: Node, dtype: DType, convention: Convention) -> None:
        is_shared = convention.scale_rule(declaration_of(node)) is ScaleRule.SHARED
        if len(node.outputs) > 1 or not (is_shared or shares_its_scale(node, convention)):
            return
        for tensor in floats_in(node.operands):
            slot = tensor, dtype
            if is_constant(tensor) or self._uses[slot] > 1:
                continue
            own, wanted = self[slot], self[node.outputs[0], dtype]
            if _has_whole_scale(own.maker, convention) and not own.given:
                self._spans[slot] = Span(wanted.low, wanted.high, own.maker)
            elif not own.is_settled:
                self._spans[slot] = wanted


def shares_its_scale(node: Node, convention: Convention) -> bool:
    """Whether the node's inputs are to be stored as its output is."""
    clamps = bool(option(node, "fused_activation_function"))
    rule = convention.scale_rule(declaration_of(node))
    return rule is ScaleRule.FROM_OUTPUT and (convention.joins_share_scale or not clamps)


def _has_whole_scale(maker: type[Operator] | None, convention: Convention) -> bool:
    return maker is not None and convention.scale_rule(maker) is ScaleRule.WHOLE

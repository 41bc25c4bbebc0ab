"""Propagates ranges between tensors that must share a scale, and turns them into qparams."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from roundel.ir import DType, Node, Tensor
from roundel.ops import Operator, declaration_of
from roundel.ops.core.traits import ScaleRule
from roundel.ops.numerics.fixed_point import round_half_away
from roundel.ops.recurrent.lstm import SequenceLstm
from roundel.quantization.calibration.ranges import constant_range
from roundel.quantization.editing import option
from roundel.quantization.floats import floats_in, is_constant
from roundel.quantization.mixed_precision.precisions import FLOAT
from roundel.quantization.ptq.conventions import TFLITE, Convention, convention_for
from roundel.quantization.ptq.plan import PrecisionPlan, pads_with_lowest
from roundel.quantization.ptq.qparams import QParams

#: A float tensor as it is stored in one type. It has a range for each type that reads it.
TypedTensor: TypeAlias = tuple[Tensor, DType]
#: Up to this factor, a wider range costs less than a second rounding does.
_SLIGHTLY_WIDER = 1.5


class TensorRange(NamedTuple):
    low: float
    high: float
    #: The operator that produced the values, if it constrains their scale.
    producer_op: type[Operator] | None = None
    #: The qparams from quantization-aware training, if there are any.
    trained: QParams | None = None

    @property
    def is_pinned(self) -> bool:
        return bool(self.producer_op or self.trained)


class ScalePropagation:
    def __init__(
        self, plan: PrecisionPlan, storage_types: Mapping[Tensor, DType], outputs: list[TypedTensor]
    ) -> None:
        """`storage_types` has the type that each tensor is written in."""
        self._plan = plan
        self._ranges: dict[TypedTensor, TensorRange] = {}
        nodes = [
            (node, precision.dtype, convention_for(precision.dtype, plan.scheme))
            for node, precision in plan.precisions.items()
            if precision != FLOAT and floats_in(node.outputs)
        ]
        self._uses = Counter(outputs)
        for node, precision in plan.precisions.items():
            self._uses.update((tensor, precision.dtype) for tensor in set(node.operands))
        self._uses.update(
            [
                (t, storage_types[t])
                for t, dtype in self._uses
                if storage_types.get(t, dtype) != dtype
            ]
        )
        for step in nodes:
            if step[2].joins_share_scale:
                self._pass_forward(*step)
                self._cover_inputs(*step)
        for step in reversed(nodes):
            self._pass_backward(*step)
        for step in nodes:
            self._pass_forward(*step)

    def __getitem__(self, slot: TypedTensor) -> TensorRange:
        if slot not in self._ranges:
            self._ranges[slot] = self._initial_range(*slot)
        return self._ranges[slot]

    def qparams(self, tensor: Tensor, dtype: DType) -> QParams:
        convention = convention_for(dtype, self._plan.scheme)
        low, high, producer_op, trained = self[tensor, dtype]
        if producer_op and (fixed := convention.fixed_scale(producer_op, dtype)):
            return QParams.of(dtype, *fixed)
        if trained:
            return trained
        if convention is TFLITE and low == high == 0:
            # Any scale holds zeros, and a tiny one would ask its neighbours for huge factors.
            high = 1.0
        qparams = convention.qparams(dtype, low, high)
        if _has_integer_scale(producer_op, convention):
            return QParams.of(
                dtype, round_half_away(qparams.scales).clip(min=1), qparams.zero_points
            )
        return qparams

    def _initial_range(self, tensor: Tensor, dtype: DType) -> TensorRange:
        trained = self._plan.trained_qparams.get(tensor)
        trained = trained if trained and trained.dtype is dtype else None
        if is_constant(tensor):
            return TensorRange(*constant_range(tensor), None, trained)
        convention = convention_for(dtype, self._plan.scheme)
        producer = self._plan.use_def.producers.get(tensor)
        producer_op = declaration_of(producer) if producer else Operator
        is_fixed = producer_op is SequenceLstm or convention.fixed_scale(producer_op, dtype)
        constrains_scale = is_fixed or _has_integer_scale(producer_op, convention)
        low, high = self._plan.ranges[tensor]
        return TensorRange(
            float(low), float(high), producer_op if constrains_scale else None, trained
        )

    def _pass_forward(self, node: Node, dtype: DType, convention: Convention) -> None:
        rule = convention.scale_rule(declaration_of(node))
        if rule in (ScaleRule.FROM_INPUT, ScaleRule.SHARED) or pads_with_lowest(node):
            source = self[floats_in(node.operands)[0], dtype]
            self._ranges.update(((output, dtype), source) for output in floats_in(node.outputs))

    def _cover_inputs(self, node: Node, dtype: DType, convention: Convention) -> None:
        rule = convention.scale_rule(declaration_of(node))
        if rule is not ScaleRule.FROM_OUTPUT or pads_with_lowest(node):
            return
        if self[node.outputs[0], dtype].trained:
            return
        operands = floats_in(node.operands)
        inputs = {self[tensor, dtype] for tensor in operands if not is_constant(tensor)}
        lows, highs, *_ = zip(self[node.outputs[0], dtype], *inputs, strict=True)
        producer_ops = {self[tensor, dtype].producer_op for tensor in operands}
        producer_op = producer_ops.pop() if len(producer_ops) == 1 else None
        self._ranges[node.outputs[0], dtype] = TensorRange(min(lows), max(highs), producer_op)

    def _pass_backward(self, node: Node, dtype: DType, convention: Convention) -> None:
        is_shared = convention.scale_rule(declaration_of(node)) is ScaleRule.SHARED
        if len(node.outputs) > 1 or not (is_shared or shares_its_scale(node, convention)):
            return
        for tensor in floats_in(node.operands):
            slot = tensor, dtype
            if is_constant(tensor):
                continue
            own, output_range = self[slot], self[node.outputs[0], dtype]
            if self._uses[slot] > 1 and not (
                convention.joins_share_scale and _is_slightly_wider(output_range, own)
            ):
                continue
            if _has_integer_scale(own.producer_op, convention) and not own.trained:
                self._ranges[slot] = TensorRange(
                    output_range.low, output_range.high, own.producer_op
                )
            elif not own.is_pinned:
                self._ranges[slot] = output_range


def _is_slightly_wider(wide: TensorRange, own: TensorRange) -> bool:
    """Whether a tensor that has other readers too is better stored in the wider range at once.

    Requantizing by a factor near 1 leaves small stored values as they are, so it stretches them
    all in one direction, and such errors do not cancel in the next layer's sums.
    """
    covers = wide.low <= own.low and own.high <= wide.high and not wide.is_pinned
    return covers and wide.high - wide.low <= _SLIGHTLY_WIDER * (own.high - own.low)


def shares_its_scale(node: Node, convention: Convention) -> bool:
    """Whether the node's inputs are to be stored as its output is."""
    clamps = bool(option(node, "fused_activation_function"))
    rule = convention.scale_rule(declaration_of(node))
    return rule is ScaleRule.FROM_OUTPUT and (convention.joins_share_scale or not clamps)


def _has_integer_scale(producer_op: type[Operator] | None, convention: Convention) -> bool:
    return producer_op is not None and convention.scale_rule(producer_op) is ScaleRule.WHOLE

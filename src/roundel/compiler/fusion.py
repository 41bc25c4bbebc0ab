"""Fuses operators into groups, each of which becomes one step of the program.

Elementwise operators join the epilogue of the kernel that produces their input, and a PAD joins the
convolution or pool that consumes it.
"""

from dataclasses import dataclass, field
from math import inf

from roundel.compiler.map_fusion import merge_maps
from roundel.compiler.patterns import with_fused_patterns
from roundel.compiler.patterns.lookup_table import is_byte_lookup
from roundel.ir import Array, DType, Graph, Tensor
from roundel.ir.analysis import UseDef
from roundel.kernels.lowering import RULES, Layouts
from roundel.kernels.lowering.registry import LoweringRule, can_fuse_epilogue, has_expression
from roundel.kernels.view import Border
from roundel.lang.targets import TARGETS, Target
from roundel.lang.targets.microcontroller import Microcontroller
from roundel.ops import Operator
from roundel.ops.core.shapes import Padding
from roundel.ops.nn.pooling import MaxPool2D
from roundel.ops.tensor.base import zero_of
from roundel.ops.tensor.pad import Pad, PadV2

#: More would crowd a tile's accumulators out of the registers.
_MAX_EPILOGUE_OPERATORS = 6
#: An epilogue is repeated for each accumulator, so these would fill a microcontroller's flash.
_LONG_FUNCTIONS = {"COS", "ELU", "ERF", "EXP", "GELU", "LOG", "LOGISTIC", "POW", "SIN", "TANH"}


@dataclass(eq=False)
class Group:
    """An operator with a PAD before it and elementwise ones after it. Any part may be missing."""

    main: Operator | None = None
    pad: Pad | None = None
    tail: list[Operator] = field(default_factory=list)

    @property
    def operators(self) -> list[Operator]:
        return [op for op in (self.pad, self.main, *self.tail) if op is not None]

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.operators[-1].node.outputs

    @property
    def inputs(self) -> list[Tensor]:
        """The operands that are produced outside the group."""
        inner = {tensor for op in self.operators for tensor in op.outputs}
        return [t for op in self.operators for t in op.node.operands if t not in inner]

    @property
    def rule(self) -> LoweringRule | None:
        """The main operator's lowering rule. Control flow and elementwise groups have none."""
        return RULES.get(self.main.name) if self.main else None

    @property
    def layouts(self) -> Layouts:
        if self.rule:
            return self.rule.layouts
        return Layouts.DENSE if self.main else Layouts.BORDERED

    @property
    def padding(self) -> Border:
        if self.pad is None:
            return Border()
        _, rows, columns, _ = self.pad.pads
        return Border(*rows, *columns)


def fuse(graph: Graph, target: Target = TARGETS["portable"]) -> list[Group]:
    """Returns the groups in execution order. Each runs where its last node stood."""
    operators = with_fused_patterns(graph, target)
    use_def = UseDef((op.node for op in operators), graph.outputs)
    producing: dict[Tensor, Group] = {}
    # The keys are the groups, and the values their positions.
    order: dict[Group, int] = {}
    for position, op in enumerate(operators):
        node = op.node
        sole_producers = [
            producing[t] for t in node.operands if t in producing and use_def.has_one_use(t)
        ]
        if has_expression(op):
            # Joining the latest candidate delays a group the least.
            candidates = [group for group in sole_producers if _can_join(group, op, target)]
            group = max(candidates, key=order.__getitem__, default=Group())
            group.tail.append(op)
            order.pop(group, None)
        else:
            group = Group(op)
            for producer in sole_producers:
                if not group.pad and (pad := _foldable_pad(group, producer, target)):
                    group.pad = pad
                    del order[producer]
        order[group] = position
        producing.update(dict.fromkeys(node.outputs, group))
    if target.has_fast_vectors:
        merge_maps([group.tail for group in order if not group.main], use_def)
    return [group for group in order if group.operators]


def _can_join(group: Group, op: Operator, target: Target) -> bool:
    """Returns whether an elementwise operator can join the group's epilogue."""
    if group.main and not can_fuse_epilogue(group.main, target):
        fuses_lookup = group.rule is not None and group.rule.fuses_lookup
        return fuses_lookup and target.has_fast_vectors and is_byte_lookup(op)
    is_long = op.name in _LONG_FUNCTIONS and op.output.dtype is DType.FLOAT32
    if group.main and is_long and isinstance(target.isa, Microcontroller):
        return False
    shape = op.output.shape
    # A matrix product flattens its leading axes, which must not split a broadcast in two.
    flattens = group.layouts < Layouts.BORDERED
    broadcasts_by_rows = all(t.shape == shape or set(t.shape[:-1]) <= {1} for t in op.node.operands)
    return (
        group.outputs[0].shape == shape
        and len(group.tail) < _MAX_EPILOGUE_OPERATORS
        and (broadcasts_by_rows or not flattens)
    )


def _foldable_pad(group: Group, producer: Group, target: Target) -> Pad | None:
    """Returns the PAD that `producer` consists of, if the group can do that padding itself."""
    pad, op = producer.main, group.operators[0]
    if not isinstance(pad, Pad) or producer.tail or pad.unknown_shape_inputs:
        return None
    if isinstance(op, MaxPool2D) and target.has_fast_vectors:
        if not _preserves_maxima(pad, op):
            return None
    elif type(pad) is not Pad or not (group.rule and group.rule.fuses_padding(op)):
        return None
    image, *others = op.inputs
    if pad.output is not image or image in others:
        return None
    batch, _, _, channels = pad.pads
    same_encoding = pad.x.zero_point == image.zero_point and pad.x.dtype is image.dtype
    if pad.x.is_quantized and image.is_quantized:
        same_encoding = same_encoding and pad.x.scale == image.scale
    return pad if same_encoding and batch == channels == (0, 0) and 0 not in pad.x.shape else None


def _preserves_maxima(pad: Pad, pool: MaxPool2D) -> bool:
    """Whether the padding is the least value and fills no window, so the pool can skip it."""
    if pool.padding is not Padding.VALID or pad.output is not pool.x:
        return False
    dtype = pad.output.dtype
    value: Array | None = zero_of(pad.output)
    if isinstance(pad, PadV2) and pad.value:
        value = None if pad.converts(pad.value, pad.output) else pad.value.value
    least = -inf if dtype is DType.FLOAT32 else dtype.limits[0]
    sides = zip(pad.pads[1:3], pool.window_axes, strict=True)
    meets_image = all(max(ends) < axis.taps for ends, axis in sides)
    return value is not None and bool((value == least).all()) and meets_image

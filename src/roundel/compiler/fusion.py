"""Gathers nodes into the groups that will each become one step of the program."""

from dataclasses import dataclass, field

from roundel.compiler.patterns import with_fused_patterns
from roundel.ir import Graph, Tensor
from roundel.ir.analysis import UseDef
from roundel.kernels.lowering import EXPRESSIONS, RULES, Layouts
from roundel.kernels.lowering.registry import Rule, can_fuse_epilogue
from roundel.kernels.view import Border
from roundel.lang.targets import TARGETS, Target
from roundel.ops import Operator
from roundel.ops.tensor.reshape_pad import Pad

#: More would crowd a tile's sums out of the registers.
_MAX_FUSED_AFTER = 6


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
        """The tensors that come from outside the group."""
        inner = {tensor for op in self.operators for tensor in op.outputs}
        return [t for op in self.operators for t in op.node.operands if t not in inner]

    @property
    def rule(self) -> Rule | None:
        """None for control flow, and for elementwise operators alone."""
        return RULES.get(self.main.name) if self.main else None

    @property
    def layouts(self) -> Layouts:
        return self.rule.layouts if self.rule else Layouts.DENSE if self.main else Layouts.BORDERED

    @property
    def padding(self) -> Border:
        if self.pad is None:
            return Border()
        _, rows, columns, _ = self.pad.margins
        return Border(*rows, *columns)


def fuse(graph: Graph, target: Target = TARGETS["portable"]) -> list[Group]:
    """The groups in execution order. Each runs where its last node stood."""
    operators = with_fused_patterns(graph)
    use_def = UseDef((op.node for op in operators), graph.outputs)
    producing: dict[Tensor, Group] = {}
    # The keys are the groups, and the values where each stands.
    order: dict[Group, int] = {}
    for position, op in enumerate(operators):
        node = op.node
        private = [producing[t] for t in node.operands if t in producing and use_def.has_one_use(t)]
        if op.name in EXPRESSIONS and EXPRESSIONS[op.name].applies(op):
            # The latest candidate, so that the group is put off as little as can be.
            hosts = [group for group in private if _takes(group, op, target)]
            group = max(hosts, key=order.__getitem__, default=Group())
            group.tail.append(op)
            order.pop(group, None)
        else:
            group = Group(op)
            for before in private:
                if not group.pad and (pad := _absorbed(group, before)):
                    group.pad = pad
                    del order[before]
        order[group] = position
        producing.update(dict.fromkeys(node.outputs, group))
    return list(order)


def _takes(group: Group, op: Operator, target: Target) -> bool:
    """Whether an elementwise operator can be computed as the group's results come."""
    if group.main and not can_fuse_epilogue(group.main, target):
        return False
    shape = op.output.shape
    # A matrix product flattens its leading axes, which must not part a broadcast in two.
    flattens = group.layouts < Layouts.BORDERED
    simple = all(t.shape == shape or set(t.shape[:-1]) <= {1} for t in op.node.operands)
    return (
        group.outputs[0].shape == shape
        and len(group.tail) < _MAX_FUSED_AFTER
        and (simple or not flattens)
    )


def _absorbed(group: Group, before: Group) -> Pad | None:
    """The PAD of rows and columns that `before` is, if the group can do that padding itself."""
    pad, op = before.main, group.operators[0]
    if type(pad) is not Pad or not (group.rule and group.rule.pads(op)) or before.tail:
        return None
    image, *others = op.inputs
    if pad.output is not image or image in others:
        return None
    batch, _, _, channels = pad.margins
    same = pad.x.zero_point == image.zero_point and pad.x.dtype is image.dtype
    if pad.x.is_quantized and image.is_quantized:
        same = same and pad.x.scale == image.scale
    return pad if same and batch == channels == (0, 0) and 0 not in pad.x.shape else None

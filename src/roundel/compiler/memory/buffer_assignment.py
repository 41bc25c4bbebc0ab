"""Decides which tensors share a buffer, and how each buffer is laid out."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from roundel.compiler.fusion import Group
from roundel.ir import Dim, Graph, Tensor
from roundel.kernels.layout import Layout
from roundel.kernels.lowering import Layouts
from roundel.kernels.lowering.registry import preferred_input_layout
from roundel.kernels.view import Border, View
from roundel.lang.targets import Target
from roundel.ops.control.variables import AssignVariable, ReadVariable
from roundel.ops.nn.matmul import MatrixProduct
from roundel.ops.tensor.reshape_pad import Reshaping


@dataclass
class Placement:
    #: For a reshaped tensor, the one whose buffer it is another name for.
    homes: dict[Tensor, Tensor] = field(default_factory=dict)
    layouts: dict[Tensor, Layout] = field(default_factory=dict)

    def home(self, tensor: Tensor) -> Tensor:
        return self.homes.get(tensor, tensor)

    def view(self, tensor: Tensor) -> View:
        home = self.home(tensor)
        return replace(self.layouts.get(home, Layout()).view(tensor), buffer=home)

    def size_in_bytes(self, tensor: Tensor) -> Dim:
        return self.layouts.get(tensor, Layout()).size_in_bytes(tensor)


def assign_buffers(
    graph: Graph,
    groups: Sequence[Group],
    target: Target,
    caller: Placement | None,
    arguments: Mapping[Tensor, Tensor],
) -> Placement:
    """Gives a tensor the layout that its readers prefer, if all who touch it can use that.

    A subgraph adds to its caller's layouts, and finds its inputs in the buffers of `arguments`.
    """
    reshaped = _share_reshapes(graph, groups)
    arguments = {**arguments, **_read_in_place(graph, groups, reshaped)}
    arguments |= _written_in_place(graph, groups, reshaped, arguments)
    homes = {tensor: arguments.get(home, home) for tensor, home in reshaped.items()}
    placement = Placement(homes | dict(arguments), caller.layouts if caller else {})
    allowed: dict[Tensor, Layouts] = defaultdict(lambda: Layouts.BORDERED)
    wishes: dict[Tensor, Layout] = {}
    for group in groups:
        for tensor in map(placement.home, (*group.inputs, *group.outputs)):
            allowed[tensor] = min(allowed[tensor], group.layouts)
        if group.main and group.rule and group.inputs and not target.options.minimize_ram:
            wish = preferred_input_layout(group.main, target, group.padding)
            first = placement.home(group.inputs[0])
            wishes[first] = _merged(wishes.get(first, Layout()), wish)
    fixed = set(map(placement.home, (*graph.inputs, *graph.outputs)))
    for tensor, wish in wishes.items():
        if tensor not in fixed and tensor.data is None and 0 not in tensor.shape:
            flipped = wish.stored_unsigned and allowed[tensor] >= Layouts.FLIPPED
            border = wish.border if allowed[tensor] >= Layouts.BORDERED else Border()
            placement.layouts[tensor] = Layout(flipped, border)
    return placement


def _merged(first: Layout, second: Layout) -> Layout:
    border = second.border if first.border.is_empty else first.border
    if second.border.fill == border.fill:
        top, bottom, left, right = map(max, border[:4], second.border[:4])
        border = Border(top, bottom, left, right, border.fill)
    return Layout(first.stored_unsigned or second.stored_unsigned, border)


def _share_reshapes(graph: Graph, groups: Sequence[Group]) -> dict[Tensor, Tensor]:
    """A reshape costs nothing, unless both its ends already have a buffer of their own."""
    interface = {*graph.inputs, *graph.outputs}
    origins: dict[Tensor, Tensor] = {}
    hosts: dict[Tensor, Tensor] = {}
    for group in groups:
        if isinstance(group.main, Reshaping) and group.main.keeps_bytes:
            origin = origins.get(group.main.x, group.main.x)
            (output,) = group.outputs
            if output in interface:
                if origin in interface or origin in hosts or origin.data is not None:
                    continue
                hosts[origin] = output
            origins[output] = origin
    return hosts | {tensor: hosts.get(origin, origin) for tensor, origin in origins.items()}


def _read_in_place(
    graph: Graph, groups: Sequence[Group], reshaped: Mapping[Tensor, Tensor]
) -> dict[Tensor, Tensor]:
    """A variable's value is not copied, if nothing can change it before its last use."""
    last_uses = {reshaped.get(t, t): n for n, group in enumerate(groups) for t in group.inputs}
    outputs = {reshaped.get(tensor, tensor) for tensor in graph.outputs}
    changes: dict[Tensor, int] = {}
    next_call, homes = len(groups), {}
    for assign_buffers, group in reversed(list(enumerate(groups))):
        if isinstance(group.main, ReadVariable):
            variable, value = group.main.variable, group.main.output
            unchanged = last_uses.get(value, 0) < min(changes.get(variable, next_call), next_call)
            if unchanged and reshaped.get(value, value) not in outputs:
                homes[value] = variable
        elif group.main and group.main.node.subgraphs and group.main.node.touches_state:
            next_call = assign_buffers
        else:
            changes.update(
                (tensor, assign_buffers) for tensor in group.inputs if tensor.is_variable
            )
    return homes


def _written_in_place(
    graph: Graph,
    groups: Sequence[Group],
    reshaped: Mapping[Tensor, Tensor],
    homes: Mapping[Tensor, Tensor],
) -> dict[Tensor, Tensor]:
    """A value that is made just before its one assignment is made in the variable.

    Each element may depend on the variable's old one in the same place, as an update's does.
    """
    touches = Counter(t for group in groups for t in group.inputs if t.is_variable)
    reads = Counter(g.main.variable for g in groups if isinstance(g.main, ReadVariable))
    if any(g.main and g.main.node.subgraphs and g.main.node.touches_state for g in groups):
        return {}
    taken, found = {*graph.outputs, *reshaped, *reshaped.values()}, {}
    for maker, group in pairwise(groups):
        if not isinstance(assign := group.main, AssignVariable) or not maker.tail:
            continue
        variable, value = assign.variable, assign.value
        old = {t for t in maker.inputs if homes.get(reshaped.get(t, t)) is variable}
        multiplies = isinstance(maker.main, MatrixProduct) and old.isdisjoint(maker.main.inputs)
        if (
            maker.outputs == (value,)
            and value not in taken
            and touches[variable] == reads[variable] + 1
            and (maker.main is None or multiplies)
            and all(tensor.shape == value.shape == variable.shape for tensor in old)
        ):
            found[value] = variable
    return found

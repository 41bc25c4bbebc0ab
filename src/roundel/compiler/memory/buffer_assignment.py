"""Assigns tensors to buffers: which ones alias each other, and how each buffer is laid out.

Reshapes alias their inputs, and variables are read and written in place where that is safe. A
tensor may be a slice of another's buffer. Every buffer is NHWC. One that convolutions read may also
have a border that holds the zero point, and may store int8 as unsigned bytes.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from roundel.compiler.fusion import Group
from roundel.compiler.memory.in_place import coalesce_buffers
from roundel.compiler.memory.slices import Placed, is_channel_range, plan_slices, resolve_slices
from roundel.ir import Dim, Graph, Tensor
from roundel.ir.dims import is_static
from roundel.kernels.layout import Layout
from roundel.kernels.lowering import Layouts
from roundel.kernels.lowering.registry import preferred_input_layout
from roundel.kernels.view import Border, View
from roundel.lang.targets import Target
from roundel.ops.control.variables import AssignVariable, ReadVariable
from roundel.ops.nn.matmul import MatrixProduct
from roundel.ops.tensor.reshape import Reshaping


@dataclass
class Placement:
    """The buffer and the layout of each tensor."""

    #: For each tensor without a buffer of its own, the tensor whose buffer it shares.
    aliases: dict[Tensor, Tensor] = field(default_factory=dict)
    layouts: dict[Tensor, Layout] = field(default_factory=dict)
    #: The results that are computed in the buffer of one of their operands.
    overwriting: set[Tensor] = field(default_factory=set)
    #: The tensors that are stored as a part of another's buffer.
    slices: dict[Tensor, View] = field(default_factory=dict)
    #: For each buffer that holds slices, the first of its tensors to be computed.
    first_written: dict[Tensor, Tensor] = field(default_factory=dict)
    #: Gives the most that a symbolic size can be, where buffers are sized once for all runs.
    largest: Callable[[Dim], int] | None = None

    def storage_of(self, tensor: Tensor) -> Tensor:
        """Returns the tensor that owns the buffer in which this one is stored."""
        return self.aliases.get(tensor, tensor)

    def buffer_of(self, tensor: Tensor) -> Tensor:
        """Returns the tensor that owns the buffer, looking through slices as well as aliases."""
        buffer = self.slices[tensor].buffer if tensor in self.slices else self.storage_of(tensor)
        assert isinstance(buffer, Tensor)
        return buffer

    def is_written_in_parts(self, tensor: Tensor) -> bool:
        """Whether other steps than the tensor's own write to its buffer."""
        first = self.first_written.get(self.buffer_of(tensor), tensor)
        return tensor in self.slices or first is not tensor

    def bordered_images(self, outputs: Sequence[Tensor]) -> list[View]:
        """Returns the images whose borders the step that computes these tensors has to fill."""
        images = []
        for tensor in outputs:
            buffer = self.buffer_of(tensor)
            if self.first_written.get(buffer, tensor) is tensor:
                images.append(self.view(buffer if tensor in self.slices else tensor))
        return [image for image in images if not image.border.is_empty]

    def view(self, tensor: Tensor) -> View:
        if tensor in self.slices:
            return self.slices[tensor]
        storage = self.storage_of(tensor)
        return replace(self.layouts.get(storage, Layout()).view(tensor), buffer=storage)

    def size_in_bytes(self, tensor: Tensor) -> Dim:
        size = self.layouts.get(tensor, Layout()).size_in_bytes(tensor)
        return self.largest(size) if self.largest else size


def assign_buffers(
    graph: Graph,
    groups: Sequence[Group],
    target: Target,
    caller: Placement | None,
    arguments: Mapping[Tensor, Tensor],
    *,
    is_loop_body: bool = False,
    in_slices: bool = False,
) -> Placement:
    """Finds the aliases, then gives each buffer the layout that its consumers prefer.

    A layout is used only if every kernel that touches the buffer supports it. A subgraph adds to
    its caller's layouts, and finds its inputs in the buffers of `arguments`. With `in_slices`,
    tensors may also be stored as parts of others.
    """
    reshaped = _alias_reshapes(graph, groups)
    arguments = {**arguments, **_alias_variable_reads(graph, groups, reshaped)}
    arguments |= _alias_variable_writes(graph, groups, reshaped, arguments)
    aliases = {tensor: arguments.get(storage, storage) for tensor, storage in reshaped.items()}
    placement = Placement(aliases | dict(arguments), caller.layouts if caller else {})
    placement.overwriting = coalesce_buffers(
        graph, groups, placement.aliases, is_loop_body=is_loop_body
    )
    fixed = set(map(placement.storage_of, (*graph.inputs, *graph.outputs)))
    placed: dict[Tensor, Placed] = {}
    if in_slices and _has_only_input_symbols(graph):
        # Buffers that are shared for any other reason than a reshape may be overwritten.
        pinned = {s for t, s in placement.aliases.items() if reshaped.get(t) is not s}
        placed = plan_slices(groups, target, placement.aliases, fixed, pinned)
    placement.slices = resolve_slices(placed, placement.view)
    _choose_layouts(placement, groups, target, fixed)
    if placed:
        placement.slices = resolve_slices(placed, placement.view)
        holders = set(map(placement.buffer_of, placed))
        for tensor in (tensor for group in groups for tensor in group.outputs):
            if (buffer := placement.buffer_of(tensor)) in holders:
                placement.first_written.setdefault(buffer, tensor)
    return placement


def _has_only_input_symbols(graph: Graph) -> bool:
    """Whether all sizes are known before the run, so that a buffer can be written early."""
    return not any(node.binds for node in graph.nodes)


def _choose_layouts(
    placement: Placement, groups: Sequence[Group], target: Target, fixed: Collection[Tensor]
) -> None:
    allowed: dict[Tensor, Layouts] = defaultdict(lambda: Layouts.BORDERED)
    preferred: dict[Tensor, Layout] = {}
    needs_float32: set[Tensor] = set()
    for group in groups:
        touched = list(map(placement.buffer_of, (*group.inputs, *group.outputs)))
        for tensor in touched:
            allowed[tensor] = min(allowed[tensor], group.layouts)
        layout = Layout()
        if group.main and group.rule and group.inputs and not target.options.minimize_ram:
            layout = preferred_input_layout(group.main, target, group.padding)
            first = placement.buffer_of(group.inputs[0])
            part = placement.slices.get(group.inputs[0])
            if part and not (
                is_channel_range(part, View.dense(first)) and is_static(first.shape[3:])
            ):
                layout = layout._replace(border=Border())
            preferred[first] = _merge_layouts(preferred.get(first, Layout()), layout)
        # A layer that prefers float16 for its input takes it for its other tensors too.
        if not layout.stored_half:
            needs_float32.update(touched)
    for tensor, layout in preferred.items():
        if tensor not in fixed and tensor.data is None and 0 not in tensor.shape:
            unsigned = layout.stored_unsigned and allowed[tensor] >= Layouts.UNSIGNED
            border = layout.border if allowed[tensor] >= Layouts.BORDERED else Border()
            placement.layouts[tensor] = Layout(unsigned, border, tensor not in needs_float32)


def _merge_layouts(first: Layout, second: Layout) -> Layout:
    border = second.border if first.border.is_empty else first.border
    if second.border.fill == border.fill:
        top, bottom, left, right = map(max, border[:4], second.border[:4])
        border = Border(top, bottom, left, right, border.fill)
    return Layout(first.stored_unsigned or second.stored_unsigned, border)


def _alias_reshapes(graph: Graph, groups: Sequence[Group]) -> dict[Tensor, Tensor]:
    """Aliases the input and output of each reshape, unless both need a buffer of their own."""
    interface = {*graph.inputs, *graph.outputs}
    origins: dict[Tensor, Tensor] = {}
    graph_outputs: dict[Tensor, Tensor] = {}
    for group in groups:
        if isinstance(group.main, Reshaping) and group.main.keeps_bytes:
            origin = origins.get(group.main.x, group.main.x)
            (output,) = group.outputs
            if output in interface:
                is_computed = origin.data is None and origin.symbolic_value is None
                # The output's size may be in terms of a symbol that gets its value only later.
                is_movable = is_computed and origin.size == output.size
                if origin in interface or origin in graph_outputs or not is_movable:
                    continue
                graph_outputs[origin] = output
            origins[output] = origin
    return graph_outputs | {
        tensor: graph_outputs.get(origin, origin) for tensor, origin in origins.items()
    }


def _is_stateful_call(group: Group) -> bool:
    """Whether the group runs a subgraph that may read or write any variable."""
    return bool(group.main and group.main.node.subgraphs and group.main.node.touches_state)


def _alias_variable_reads(
    graph: Graph, groups: Sequence[Group], reshaped: Mapping[Tensor, Tensor]
) -> dict[Tensor, Tensor]:
    """Aliases a value to the variable that it is read from, if no write precedes its last use."""
    last_uses = {reshaped.get(t, t): n for n, group in enumerate(groups) for t in group.inputs}
    outputs = {reshaped.get(tensor, tensor) for tensor in graph.outputs}
    next_write: dict[Tensor, int] = {}
    next_call, aliases = len(groups), {}
    for position, group in reversed(list(enumerate(groups))):
        if isinstance(group.main, ReadVariable):
            variable, value = group.main.variable, group.main.output
            next_change = min(next_write.get(variable, next_call), next_call)
            unchanged = last_uses.get(value, 0) < next_change
            if unchanged and reshaped.get(value, value) not in outputs:
                aliases[value] = variable
        elif _is_stateful_call(group):
            next_call = position
        else:
            next_write.update((tensor, position) for tensor in group.inputs if tensor.is_variable)
    return aliases


def _alias_variable_writes(
    graph: Graph,
    groups: Sequence[Group],
    reshaped: Mapping[Tensor, Tensor],
    aliases: Mapping[Tensor, Tensor],
) -> dict[Tensor, Tensor]:
    """Aliases a value to its variable, if it is computed just before the only assignment.

    Each element may depend on the variable's old one in the same place, as in a weight update.
    """
    touches = Counter(t for group in groups for t in group.inputs if t.is_variable)
    reads = Counter(g.main.variable for g in groups if isinstance(g.main, ReadVariable))
    if any(map(_is_stateful_call, groups)):
        return {}
    taken, found = {*graph.outputs, *reshaped, *reshaped.values()}, {}
    for producer, group in pairwise(groups):
        if not isinstance(assign := group.main, AssignVariable) or not producer.tail:
            continue
        variable, value = assign.variable, assign.value
        old = {t for t in producer.inputs if aliases.get(reshaped.get(t, t)) is variable}
        main = producer.main
        reads_old_elementwise = main is None or (
            isinstance(main, MatrixProduct) and old.isdisjoint(main.inputs)
        )
        if (
            producer.outputs == (value,)
            and value not in taken
            and touches[variable] == reads[variable] + 1
            and reads_old_elementwise
            and all(tensor.shape == value.shape == variable.shape for tensor in old)
        ):
            found[value] = variable
    return found

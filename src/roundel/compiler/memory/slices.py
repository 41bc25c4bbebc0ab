"""Stores tensors as slices of larger buffers, so that concatenating and slicing copy nothing.

The inputs of a concatenation are computed straight into their places in its output. The results of
slices, splits and transposes are read where they lie in the input. A tensor is placed so only if
all the kernels that touch it take strides, and its contiguous runs still fill their vectors.

This trades memory for time, since a buffer is live as long as any of its slices. Firmware instead
overlaps a concatenation's output with its inputs: see `kernels/concatenate.py`.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from roundel.compiler.fusion import Group
from roundel.compiler.patterns.channel_shuffle import ChannelShuffle
from roundel.compiler.selections import Selection
from roundel.ir import Dim, Tensor
from roundel.ir.dims import is_static, size_hint
from roundel.kernels.lowering import Layouts
from roundel.kernels.lowering.tensor.copies import is_same_memory
from roundel.kernels.view import NeedsStaticShapeError, View, merge_axes
from roundel.lang.targets import Target
from roundel.ops.tensor.base import DataMovement
from roundel.ops.tensor.concat import Concatenation, Pack
from roundel.ops.tensor.reshape import Reshaping, Transpose

#: Shorter runs are copied faster by shuffles than they are loaded or stored one by one.
_MIN_RUN_BYTES = 16
#: Floats that span more than this many times the L1 cache have to be prefetched, which works well
#: only on runs of several cache lines.
_LARGE_SPAN, _MIN_PREFETCHED_RUN_BYTES = 32, 128


class Placed(NamedTuple):
    """A tensor that is stored within another's buffer."""

    parent: Tensor
    #: Gives the tensor's view from the parent's.
    locate: Callable[[View], View]


def plan_slices(
    groups: Sequence[Group],
    target: Target,
    aliases: Mapping[Tensor, Tensor],
    interface: Collection[Tensor],
    pinned: Collection[Tensor],
) -> dict[Tensor, Placed]:
    """Returns the tensors that get no buffer of their own, each after its parent.

    `aliases` maps reshapes to the owners of their buffers. Owners in `interface` keep their buffers
    but may hold slices, and those in `pinned` take no part.
    """
    planner = _Planner(groups, target, aliases, interface, pinned)
    # In these orders a parent's view is final before anything is placed in it.
    for group in reversed(groups):
        if isinstance(group.main, Concatenation | Pack):
            planner.place_inputs(group.main)
    for group in groups:
        planner.place_outputs(group)
    return planner.placed


def resolve_slices(
    placed: Mapping[Tensor, Placed], view_of: Callable[[Tensor], View]
) -> dict[Tensor, View]:
    """Returns the slices' views, given those of the buffers. A range of channels keeps a border."""
    views: dict[Tensor, View] = {}
    for tensor, (parent, locate) in placed.items():
        outer = views.get(parent) or view_of(parent)
        view = locate(outer)
        views[tensor] = (
            replace(view, border=outer.border) if is_channel_range(view, outer) else view
        )
    return views


def is_channel_range(view: View, image: View) -> bool:
    """Whether a slice has all the pixels of an image, in their order."""
    return view.rank == 4 and (view.shape[:3], view.strides) == (image.shape[:3], image.strides)


class _Input(NamedTuple):
    """A tensor that a CONCATENATION or a PACK puts at `start` along an axis."""

    tensor: Tensor
    axis: int
    start: Dim

    @property
    def end(self) -> Dim:
        return self.start + self.tensor.shape[self.axis]

    def within(self, whole: View) -> View:
        if self.tensor.rank < whole.rank:
            return whole.at(self.start, self.axis)
        return whole.sliced(self.axis, self.start, self.tensor.shape[self.axis])


class _Planner:
    def __init__(
        self,
        groups: Sequence[Group],
        target: Target,
        aliases: Mapping[Tensor, Tensor],
        interface: Collection[Tensor],
        pinned: Collection[Tensor],
    ) -> None:
        self._target, self._aliases = target, aliases
        self._interface, self._pinned = interface, pinned
        self.placed: dict[Tensor, Placed] = {}
        #: The views of the placed tensors, if no buffer has a border.
        self._views: dict[Tensor, View] = {}
        self._producers = {tensor: group for group in groups for tensor in group.outputs}
        #: For each buffer, its tensors, each with the groups whose kernels touch it.
        self._users: dict[Tensor, dict[Tensor, list[Group]]] = defaultdict(dict)
        for group in groups:
            tensors = *group.inputs, *group.outputs
            is_alias = isinstance(group.main, Reshaping) and (
                self._owner(group.main.x) is self._owner(group.outputs[0])
            )
            for tensor in tensors:
                users = self._users[self._owner(tensor)].setdefault(tensor, [])
                if not is_alias:
                    users.append(group)

    def place_inputs(self, op: Concatenation | Pack) -> None:
        """Places what a concatenation joins in its output."""
        is_activated = isinstance(op, Concatenation) and op.is_activated
        if is_activated or not op.values[0].rank:
            return
        axis, is_pack = op.concat_axis, op.values[0].rank < op.output.rank
        lengths = [1 if is_pack else value.shape[axis] for value in op.values]
        inputs = [
            _Input(value, axis, start)
            for value, start in zip(op.values, accumulate(lengths, initial=0), strict=False)
            if not op.converts(value, op.output)
        ]
        if not is_pack and len(inputs) == len(op.values):
            self._place_prefix(op.output, inputs)
        remaining = deque(inputs)
        while remaining:
            rejoined = 0 if is_pack else self._place_split_source(op.output, remaining)
            if not rejoined:
                self._place(remaining[0].tensor, op.output, remaining[0].within)
            for _ in range(max(rejoined, 1)):
                remaining.popleft()

    def _place_prefix(self, output: Tensor, inputs: Sequence[_Input]) -> None:
        """Places an output on its inputs, if a later concatenation has put them side by side.

        Densely connected layers join the same tensors again and again, with one more each time.
        """
        first = inputs[0]
        if first.tensor not in self.placed:
            return
        extended = first._replace(tensor=output).within
        whole = extended(self._view(first.tensor))
        if all(is_same_memory(self._view(one.tensor), one.within(whole)) for one in inputs):
            self._place(output, first.tensor, extended)

    def _place_split_source(self, output: Tensor, inputs: Iterable[_Input]) -> int:
        """Places a tensor whose slices the first inputs join again, and returns their number."""
        whole, joined = self._view(output), None
        for count, one in enumerate(inputs, 1):
            group = self._producers.get(one.tensor)
            selection = Selection.of(group.main, one.tensor) if group else None
            if selection is None or selection.x.rank != whole.rank:
                break
            joined = joined or one._replace(tensor=selection.x)
            if selection.x is not joined.tensor or joined.within(whole).shape != selection.x.shape:
                break
            if not is_same_memory(selection.within(joined.within(whole)), one.within(whole)):
                break
            if one.end == joined.end:
                return count if self._place(joined.tensor, output, joined.within) else 0
        return 0

    def place_outputs(self, group: Group) -> None:
        """Places the results of a slice, split or transpose in its input."""
        op = group.main
        if isinstance(op, Transpose) and op.permutation.is_constant:
            self._place(op.output, op.x, partial(View.transposed, order=op.order))
        for output in group.outputs:
            if selection := Selection.of(op, output):
                self._place(output, selection.x, selection.within)

    def _owner(self, tensor: Tensor) -> Tensor:
        return self._aliases.get(tensor, tensor)

    def _view(self, tensor: Tensor) -> View:
        return self._views.get(tensor) or replace(View.dense(tensor), buffer=self._owner(tensor))

    def _can_hold_slices(self, tensor: Tensor) -> bool:
        owner = self._owner(tensor)
        is_computed = owner.data is None and owner.symbolic_value is None and not owner.is_variable
        return is_computed and owner not in self._pinned and 0 not in tensor.shape

    def _place(self, tensor: Tensor, parent: Tensor, locate: Callable[[View], View]) -> bool:
        """Places a tensor and its reshapes, unless a kernel could not take them there."""
        owner = self._owner(tensor)
        if tensor in self.placed or owner in self._interface:
            return False
        if not (self._can_hold_slices(tensor) and self._can_hold_slices(parent)):
            return False
        users = self._users[owner]
        try:
            view = locate(self._view(parent))
            views = {t: view if t is tensor else view.reshaped(t.shape) for t in users}
        except NeedsStaticShapeError:
            return False
        if view.shape != tensor.shape or not self._has_long_runs(view):
            return False
        uses = ((group, t) for t, groups in users.items() for group in groups)
        if not all(_supports_view(group, t, views[t]) for group, t in uses):
            return False
        self.placed[tensor] = Placed(parent, locate)
        for other in users:
            self.placed.setdefault(other, Placed(tensor, partial(View.reshaped, shape=other.shape)))
        self._views.update(views)
        return True

    def _has_long_runs(self, view: View) -> bool:
        """Whether the view's contiguous runs are long enough to be read and written quickly."""
        (merged,) = merge_axes([view])
        least = max(self._target.isa.lanes, _MIN_RUN_BYTES // view.element.bytes)
        span = size_hint(merged.shape[0] * merged.strides[0]) if merged.rank else 0
        span_bytes = span * view.element.bytes
        if view.element.is_float and span_bytes > _LARGE_SPAN * self._target.options.cache_bytes:
            least = _MIN_PREFETCHED_RUN_BYTES // view.element.bytes
        is_forward = all(size_hint(stride) > 0 for stride in merged.strides)
        return is_forward and merged.strides[-1:] == (1,) and size_hint(merged.shape[-1]) >= least


def _supports_view(group: Group, tensor: Tensor, view: View) -> bool:
    """Whether the group's kernels can read or write the tensor through a strided view."""
    op, rule = group.main, group.rule
    if op is None:
        return True
    if rule is None or rule.layouts < Layouts.BORDERED:
        return False
    if isinstance(op, ChannelShuffle):
        return True
    if isinstance(op, DataMovement):
        return rule.takes_slices(op) and tensor in (*op.sources, *op.outputs)
    # Register tiles have their pixels at fixed distances.
    if view.strides[-1] != 1 or not is_static(view.strides[-2:]):
        return False
    first, *others = op.node.operands
    if tensor in others:
        return False
    if tensor is (group.pad.x if group.pad else first):
        return rule.takes_slices(op)
    # An epilogue takes any strides, in its operands and in its output.
    return rule.takes_slices(op) or rule.fuses_epilogue(op)

"""Finds each buffer's live range (liveness analysis), and the inputs that may be overwritten.

A buffer is live from the first kernel that touches it to the last. The arena planners let buffers
share memory when their live ranges do not overlap.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from roundel.compiler.lower import LoweredStep, Nested
from roundel.ir import Tensor
from roundel.kernels.control import Branch, Part, Repeat, While
from roundel.kernels.kernel import Kernel, views_in
from roundel.kernels.view import View


class Liveness:
    """The live ranges of all buffers, on a clock that ticks as each step starts and as it ends."""

    def __init__(self, steps: Sequence[LoweredStep], inputs: Collection[Tensor] = ()) -> None:
        """`inputs` hold their values before the first step."""
        self._inputs = inputs
        #: The first and last time for each buffer, in the order of first use.
        self.ranges: dict[Tensor, tuple[int, int]] = {}
        #: For the output of a step, the inputs whose buffers it could take over.
        self.overwritable: dict[Tensor, list[Tensor]] = {}
        #: The time at which each step starts.
        self.starts: list[int] = []
        #: How many kernels touch each buffer.
        self.users: Counter[Tensor | int] = Counter()
        #: The clock, which stops at the end of the last step.
        self.time = 0
        self._touched: list[Tensor] = []
        for step in steps:
            self.starts.append(self.time + 1)
            self._visit([step])

    def _visit(self, actions: Sequence[Nested]) -> None:
        for action in actions:
            if isinstance(action, LoweredStep):
                self.time += 1
                self._visit(action.actions)
                self.time += 1
                if action.written:
                    self.overwritable[action.written] = _overwritable_inputs(action)
            elif isinstance(action, Repeat):
                self._visit(action.body)
            elif isinstance(action, Branch):
                self._visit([action.condition, *action.then, *action.otherwise])
            elif isinstance(action, While):
                self._visit_loop([*action.test, action.condition, *action.body])
            else:
                storage = action.aliases if isinstance(action, Part) else {}
                views = views_in(action)
                self.users.update({view.buffer for view in views})
                for view in views:
                    assert isinstance(view.buffer, Tensor)
                    buffer, _ = storage.get(view.buffer, (view.buffer, 0))
                    self._touch(buffer)

    def _touch(self, tensor: Tensor) -> None:
        first, _ = self.ranges.get(tensor, (self.time, self.time))
        self.ranges[tensor] = first, self.time
        self._touched.append(tensor)

    def _visit_loop(self, actions: Sequence[Nested]) -> None:
        """Keeps each buffer that is live on entry to a loop live through all its iterations."""
        self.time += 1
        began, touched_before = self.time, len(self._touched)
        self._visit(actions)
        self.time += 1
        for tensor in self._touched[touched_before:]:
            if (first := self.ranges[tensor][0]) < began or tensor in self._inputs:
                self.ranges[tensor] = first, self.time


def _overwritable_inputs(step: LoweredStep) -> list[Tensor]:
    """Returns the inputs that the step could overwrite as it writes its output (in place)."""
    kernels = tuple(action for action in step.actions if isinstance(action, Kernel))
    touched = views_in(kernels)
    written = next((view for view in touched if view.buffer is step.written), None)
    writers = [k for k in kernels if any(view.buffer is step.written for view in views_in(k))]
    if written is None or len(kernels) < len(step.actions):
        return []

    def matches_output(view: View) -> bool:
        """Returns whether each element lies just where the result computed from it will."""
        mine, theirs = ((v.element.bytes, v.shape, v.strides, v.offset) for v in (view, written))
        return mine == theirs

    safe = [view.buffer for view in writers[0].overwritable if matches_output(view)]
    uses = [view.buffer for view in touched]
    return [t for t in safe if isinstance(t, Tensor) and safe.count(t) == uses.count(t)]

"""When each buffer is in use, and which inputs a step's output could take the place of."""

from collections import Counter
from collections.abc import Sequence

from roundel.compiler.lower import LoweredStep, Nested
from roundel.ir import Tensor
from roundel.kernels.control import Branch, Part, Repeat, While
from roundel.kernels.kernel import Kernel, views_in
from roundel.kernels.view import View


class Liveness:
    """Goes through the steps in order, with a clock that ticks at each end of each."""

    def __init__(self, steps: Sequence[LoweredStep]) -> None:
        #: The first and last time for each buffer, in the order of first use.
        self.of: dict[Tensor, tuple[int, int]] = {}
        self.overwritable: dict[Tensor, list[Tensor]] = {}
        #: The time at which each step starts.
        self.starts: list[int] = []
        #: How many kernels touch each buffer.
        self.users: Counter[Tensor | int] = Counter()
        self.time = 0
        self._touched: list[Tensor] = []
        for step in steps:
            self.starts.append(self.time + 1)
            self._pass([step])

    def _pass(self, actions: Sequence[Nested]) -> None:
        for action in actions:
            if isinstance(action, LoweredStep):
                self.time += 1
                self._pass(action.actions)
                self.time += 1
                if action.written:
                    self.overwritable[action.written] = _replaceable(action)
            elif isinstance(action, Repeat):
                self._pass(action.body)
            elif isinstance(action, Branch):
                self._pass([action.condition, *action.then, *action.otherwise])
            elif isinstance(action, While):
                self._loop([*action.test, action.condition, *action.body])
            else:
                homes = action.homes if isinstance(action, Part) else {}
                views = views_in(action)
                self.users.update({view.buffer for view in views})
                for view in views:
                    assert isinstance(view.buffer, Tensor)
                    self._touch(homes.get(view.buffer, (view.buffer,))[0])

    def _touch(self, tensor: Tensor) -> None:
        self.of[tensor] = self.of.get(tensor, (self.time,))[0], self.time
        self._touched.append(tensor)

    def _loop(self, actions: Sequence[Nested]) -> None:
        """Whatever the loop finds in place must last through all its turns."""
        self.time += 1
        began, touched_before = self.time, len(self._touched)
        self._pass(actions)
        self.time += 1
        for tensor in self._touched[touched_before:]:
            if (first := self.of[tensor][0]) < began:
                self.of[tensor] = first, self.time


def _replaceable(step: LoweredStep) -> list[Tensor]:
    """The inputs that the step could overwrite as it writes its output."""
    kernels = tuple(action for action in step.actions if isinstance(action, Kernel))
    touched = views_in(kernels)
    written = next((view for view in touched if view.buffer is step.written), None)
    writers = [k for k in kernels if any(view.buffer is step.written for view in views_in(k))]
    if written is None or len(kernels) < len(step.actions):
        return []

    def in_step(view: View) -> bool:
        """Whether each element lies just where the output that it goes into will."""
        mine, theirs = ((v.element.bytes, v.shape, v.strides, v.offset) for v in (view, written))
        return mine == theirs

    safe = [view.buffer for view in writers[0].overwritable if in_step(view)]
    uses = [view.buffer for view in touched]
    return [t for t in safe if isinstance(t, Tensor) and safe.count(t) == uses.count(t)]

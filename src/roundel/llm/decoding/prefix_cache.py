"""Tracks the tokens that a model has read, so that a text with the same prefix can skip them.

A KV cache rewinds for free, since attention ignores the rows past a token's position. Recurrent
state cannot, so it is restored from the latest snapshot within the prefix.
"""

from collections.abc import Sequence

from roundel.errors import ModelError
from roundel.ir.state import Saved, State, variable_key

MAX_SNAPSHOTS = 32
#: Whole slices compare much faster than their elements one by one.
_SLICE = 128


def common_prefix_length(first: list[int], second: list[int]) -> int:
    most, length = min(len(first), len(second)), 0
    while length < most and first[length : length + _SLICE] == second[length : length + _SLICE]:
        length += _SLICE
    while length < most and first[length] == second[length]:
        length += 1
    return min(length, most)


class PrefixCache:
    """Stays truthful if a run is interrupted: tokens are dropped before it, and added after it."""

    def __init__(self, state: State, recurrent_variables: Sequence[str]) -> None:
        self._state = state
        self._recurrent_keys = [variable_key(name) for name in recurrent_variables]
        if missing := [name for name in recurrent_variables if variable_key(name) not in state]:
            raise ModelError(f"the metadata names a variable {missing[0]!r:.80} that is not there")
        self._tokens: list[int] = []
        #: How many tokens the recurrent state has read, or None if that is not known.
        self._position: int | None = None
        #: By position, in rising order.
        self._snapshots: dict[int, Saved] = {}

    @property
    def is_recurrent(self) -> bool:
        return bool(self._recurrent_keys)

    def reusable(self, tokens: list[int]) -> int:
        """Returns how many of the first tokens need not be run again."""
        length = common_prefix_length(self._tokens, tokens)
        if not self.is_recurrent or length == self._position:
            return length
        return max((at for at in list(self._snapshots) if at <= length), default=0)

    def rewind(self, length: int) -> None:
        """Prepares a run that follows the first `length` tokens, which must be `reusable`."""
        position, self._position = self._position, None
        del self._tokens[length:]
        self._snapshots = {at: saved for at, saved in self._snapshots.items() if at <= length}
        # At position 0 the graph itself ignores its state.
        if self.is_recurrent and length not in (0, position):
            self._state.restore(self._snapshots[length])

    def extend(self, tokens: list[int]) -> None:
        """Records a finished run."""
        self._tokens += tokens
        self._position = len(self._tokens)

    def snapshot(self) -> None:
        if self.is_recurrent:
            self._snapshots[len(self._tokens)] = self._state.saved(self._recurrent_keys)
            if len(self._snapshots) > MAX_SNAPSHOTS:
                del self._snapshots[min(self._snapshots)]

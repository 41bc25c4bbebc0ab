"""Speculates on the next tokens by prompt lookup: an n-gram that recurs may go on as before.

The guessed tokens are run in one batch with the last real one, which costs little more than that
one alone. Each token is still picked from its own logits, and the kernels give a token the same
bits in any batch, so the reply is exactly that of decoding one by one, even when it is sampled.
"""

import sys

from roundel.ir import Array
from roundel.llm.predictor import Predictor

#: The length of a matching n-gram, and how many tokens to guess from it. With the real token, the
#: guesses fill whole register tiles.
_DRAFTS = ((12, 7), (6, 3), (3, 3))
#: After so many drafts in a row that fail at once, the shortest n-gram is no longer trusted.
_PATIENCE = 2


class Speculator:
    """Gives the logits for each step of one reply, from an earlier batch where it can."""

    def __init__(self, predictor: Predictor, max_length: int, *, enabled: bool) -> None:
        self._predictor, self._max_length = predictor, max_length
        self._enabled = enabled and predictor.can_speculate
        #: How many steps needed no run of their own.
        self.accepted = 0
        #: The sequence with a character for each token, since searching a string is fast.
        self._text = ""
        #: The guesses that remain, each with the logits that follow it.
        self._ahead: list[tuple[int, Array]] = []
        self._failures = 0

    def next_logits(self, sequence: list[int]) -> Array:
        """`sequence` is the prompt in the first call, and one token longer in each later call."""
        if self._ahead and self._ahead[0][0] == sequence[-1]:
            self.accepted, self._failures = self.accepted + 1, 0
            return self._ahead.pop(0)[1]
        draft = self._draft(sequence) if self._enabled else []
        logits, *later = self._predictor.last_logits(sequence + draft, len(draft) + 1)
        self._ahead = list(zip(draft, later, strict=True))
        # It counts as a failure until a guess is accepted.
        self._failures += bool(draft)
        return logits  # type: ignore[no-any-return]

    def _draft(self, sequence: list[int]) -> list[int]:
        is_prompt = not self._text
        new = sequence[len(self._text) :]
        self._text += "".join(chr(token % sys.maxunicode) for token in new)
        if is_prompt:
            return []
        # The last token of all is never run, as nothing follows it.
        room = self._max_length - len(sequence) - 1
        for length, count in _DRAFTS[: -1 if self._failures >= _PATIENCE else None]:
            found = self._text.rfind(self._text[-length:], 0, -1)
            if found >= 0:
                followers = sequence[found + length : found + length + count]
                # Fewer follow only if the match is near the end, where the text is periodic.
                return (followers * count)[: min(count, room)]
        return []

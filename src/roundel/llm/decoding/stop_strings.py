"""Ends a stream of text at the first stop string, and holds back what may be the start of one."""

from collections.abc import Sequence

from roundel.errors import OptionError


class StopStrings:
    def __init__(self, stop: str | Sequence[str] | None) -> None:
        strings = () if stop is None else (stop,) if isinstance(stop, str) else stop
        if not isinstance(strings, Sequence) or not all(isinstance(s, str) and s for s in strings):
            raise OptionError(f"stop is {stop!r:.60}, but must be one or more texts, none empty")
        self.strings = tuple(strings)
        self.found = False
        #: The text that is held back.
        self.held = ""

    def release(self, piece: str) -> str:
        """Takes the next piece, and returns the text that is now sure to precede any stop."""
        text = self.held + piece
        if starts := [text.index(string) for string in self.strings if string in text]:
            self.found, self.held = True, ""
            return text[: min(starts)]
        end = next(
            (n for n in range(len(text)) if any(s.startswith(text[n:]) for s in self.strings)),
            len(text),
        )
        self.held = text[end:]
        return text[:end]

"""Generates a reply autoregressively, and streams its text token by token."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any, Self

from roundel.errors import InputError, OptionError
from roundel.llm.decoding.json_schema import SchemaConstraint
from roundel.llm.decoding.sampling import Sampler
from roundel.llm.decoding.speculation import Speculator
from roundel.llm.decoding.stop_strings import StopStrings
from roundel.llm.decoding.tool_calls import assistant_message
from roundel.llm.predictor import Predictor
from roundel.options import boolean, whole_number

_CUT_SHORT = {
    "max_tokens": ("the limit on its tokens", "raise --max-tokens, or bound the schema"),
    "context": ("the end of the context", "shorten the prompt, or bound the schema"),
    "stop": ("a stop string", "leave that out"),
}


class Generation:
    """A reply. Iterating over it runs the model, and gives the text piece by piece.

    Its attributes cover what has been written so far. `text`, `message`, `tool_calls` and `parsed`
    are of the whole, so they run the rest.
    """

    prompt_tokens: tuple[int, ...]
    #: The reply's tokens, without a stop token.
    tokens: list[int]
    #: "end", "stop", "max_tokens" or "context", once it is complete.
    stop_reason: str | None
    #: How many of the prompt's tokens the cache held already.
    reused_tokens: int

    def __init__(
        self,
        predictor: Predictor,
        prompt: list[int],
        sampler: Sampler,
        *,
        max_tokens: int | None,
        stop: StopStrings,
        constraint: SchemaConstraint | None,
        tool_names: Collection[str],
        speculate: bool,
    ) -> None:
        self.prompt_tokens = tuple(prompt)
        self.tokens = []
        self.stop_reason = None
        self.reused_tokens = 0
        self._predictor, self._sampler, self._stop = predictor, sampler, stop
        self._constraint, self._tool_names = constraint, tool_names
        self._prompt_seconds = self._step_seconds = 0.0
        self._steps = 0
        self._written: list[str] = []
        self._limit = None if max_tokens is None else whole_number("max_tokens", max_tokens, 0)
        longest = predictor.language.context
        if self._limit is not None:
            longest = min(longest, len(prompt) + self._limit)
        self._speculator = Speculator(predictor, longest, enabled=boolean("speculate", speculate))
        self._pieces = (piece for piece in self._generate() if piece)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        self._written.append(next(self._pieces))
        return self._written[-1]

    def __str__(self) -> str:
        return self.text

    def close(self) -> None:
        """Ends the reply where it is."""
        self._pieces.close()

    @property
    def text(self) -> str:
        self._written += self._pieces
        return "".join(self._written)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message, to append to the conversation."""
        return assistant_message(self.text, self._tool_names)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """The `name` and `arguments` of each call of a tool."""
        return [call["function"] for call in self.message.get("tool_calls", ())]

    @property
    def parsed(self) -> Any:
        """The value of the JSON that fits the schema. Raises an error if that was cut short."""
        if self._constraint is None:
            raise OptionError("only a reply with a schema can be parsed")
        text = self.text
        if self.stop_reason == "end":
            with suppress(ValueError, RecursionError):
                return json.loads(text)
        cause, remedy = _CUT_SHORT.get(self.stop_reason or "", ("an interruption", ""))
        raise InputError(f"the reply's JSON was cut short by {cause}", remedy=remedy)

    @property
    def speculated_tokens(self) -> int:
        """How many tokens were guessed from the text before them, and so cost no run."""
        return self._speculator.accepted

    @property
    def prompt_tokens_per_second(self) -> float | None:
        """The prefill's speed, on the tokens that were not reused."""
        count = len(self.prompt_tokens) - self.reused_tokens
        return count / self._prompt_seconds if self._prompt_seconds else None

    @property
    def tokens_per_second(self) -> float | None:
        """The decoding speed, without the prefill's token or the caller's time."""
        return self._steps / self._step_seconds if self._step_seconds else None

    def to_json(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "tool_calls": self.tool_calls,
            "tokens": self.tokens,
            "stop_reason": self.stop_reason,
            "prompt_tokens": list(self.prompt_tokens),
            "reused_tokens": self.reused_tokens,
            "speculated_tokens": self.speculated_tokens,
            "prompt_tokens_per_second": self.prompt_tokens_per_second,
            "tokens_per_second": self.tokens_per_second,
        }

    def _generate(self) -> Iterator[str]:
        predictor, stop, sequence = self._predictor, self._stop, list(self.prompt_tokens)
        # A special token leaves no text, so a stop string that spells one is matched as a token.
        ends = {predictor.tokenizer.special_token(string): "stop" for string in stop.strings}
        ends |= dict.fromkeys(predictor.stop_tokens, "end")
        decoder = predictor.tokenizer.stream(sequence)
        self.reused_tokens = predictor.reusable(sequence)
        while not (reason := self._reason_to_stop(len(sequence))):
            began = perf_counter()
            token = self._pick(sequence)
            reason = ends.get(token)
            piece = "" if reason else stop.release(decoder.step(token))
            self._record(perf_counter() - began)
            if reason:
                break
            sequence.append(token)
            self.tokens.append(token)
            yield piece
        rest = "" if stop.found else stop.release(decoder.rest()) + stop.held
        self.stop_reason = "stop" if stop.found else reason
        yield rest

    def _reason_to_stop(self, length: int) -> str | None:
        if self._stop.found:
            return "stop"
        if self._constraint and self._constraint.is_complete:
            return "end"
        if len(self.tokens) == self._limit:
            return "max_tokens"
        return "context" if length == self._predictor.language.context else None

    def _pick(self, sequence: list[int]) -> int:
        logits = self._speculator.next_logits(sequence)
        if self._constraint is None:
            return self._sampler.pick(logits, sequence)
        token = self._sampler.pick(self._constraint.mask(logits), sequence)
        self._constraint.advance(token)
        return token

    def _record(self, seconds: float) -> None:
        if self.tokens:
            self._steps, self._step_seconds = self._steps + 1, self._step_seconds + seconds
        else:
            self._prompt_seconds = seconds

"""Generates a reply autoregressively, and streams its text token by token."""

from collections.abc import Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, Self

from roundel.errors import InputError, OptionError
from roundel.llm.chat import Messages, render_chat
from roundel.llm.predictor import Predictor
from roundel.llm.sampling import Sampler
from roundel.options import whole_number

MAX_PROMPT_CHARACTERS = 4 << 20


def prompt_tokens(
    predictor: Predictor, prompt: str | Messages, system: str | None, raw: bool
) -> list[int]:
    language = predictor.language
    messages = _messages(prompt, system)
    if sum(len(message["content"]) for message in messages) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"the prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters")
    if language.chat_template and not raw:
        # The template writes the special tokens itself.
        tokens = predictor.tokenizer.encode(
            render_chat(language, messages), add_special_tokens=False
        )
    elif isinstance(prompt, str) and system is None:
        tokens = predictor.tokenizer.encode_start(prompt)
    else:
        cause = "the prompt is raw" if raw else "the model has none"
        raise OptionError(f"messages with roles need a chat template, but {cause}")
    if not tokens:
        raise InputError("the prompt is empty")
    if len(tokens) >= language.context:
        raise InputError(
            f"the prompt has {len(tokens):,} tokens, which leaves no room for a reply in the "
            f"model's context of {language.context:,}",
            remedy="shorten it, or convert the model with a longer --context",
        )
    return tokens


def _messages(prompt: object, system: object) -> Messages:
    def is_message(item: object) -> bool:
        keys = "role", "content"
        return isinstance(item, Mapping) and all(isinstance(item.get(key), str) for key in keys)

    listed = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(listed, Sequence) or not listed or not all(map(is_message, listed)):
        raise OptionError(
            f"the prompt is {prompt!r:.60}, but must be text, "
            "or a list of messages that each have text for a role and a content"
        )
    if system is not None and not isinstance(system, str):
        raise OptionError(f"system is {system!r:.60}, but must be text")
    if system is None:
        return list(listed)
    return [{"role": "system", "content": system}, *listed]


class Generation:
    """A reply. Iterating over it runs the model, and gives the text piece by piece.

    Its attributes cover what has been written so far. `text` is the whole, so it runs the rest.
    """

    prompt_tokens: tuple[int, ...]
    #: The reply's tokens, without the token that stopped it.
    tokens: list[int]
    #: "end", "max_tokens" or "context", once it is complete.
    stop_reason: str | None

    def __init__(
        self, predictor: Predictor, prompt: list[int], sampler: Sampler, max_tokens: int | None
    ) -> None:
        self.prompt_tokens = tuple(prompt)
        self.tokens = []
        self.stop_reason = None
        self._prompt_seconds = self._step_seconds = 0.0
        self._steps = 0
        self._written: list[str] = []
        token_limit = None if max_tokens is None else whole_number("max_tokens", max_tokens, 0)
        self._pieces = self._generate(predictor, sampler, token_limit)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        self._written.append(next(self._pieces))
        return self._written[-1]

    def __str__(self) -> str:
        return self.text

    @property
    def text(self) -> str:
        self._written += self._pieces
        return "".join(self._written)

    @property
    def prompt_tokens_per_second(self) -> float | None:
        return len(self.prompt_tokens) / self._prompt_seconds if self._prompt_seconds else None

    @property
    def tokens_per_second(self) -> float | None:
        """The decoding speed, without the prefill's token or the caller's time."""
        return self._steps / self._step_seconds if self._step_seconds else None

    def to_json(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "tokens": self.tokens,
            "stop_reason": self.stop_reason,
            "prompt_tokens": list(self.prompt_tokens),
            "prompt_tokens_per_second": self.prompt_tokens_per_second,
            "tokens_per_second": self.tokens_per_second,
        }

    def _generate(
        self, predictor: Predictor, sampler: Sampler, token_limit: int | None
    ) -> Iterator[str]:
        language, sequence = predictor.language, list(self.prompt_tokens)
        stop_tokens = {*language.stop_tokens, predictor.end_of_turn}
        decoder = predictor.tokenizer.stream(sequence)
        while True:
            if len(self.tokens) == token_limit or len(sequence) == language.context:
                self.stop_reason = "max_tokens" if len(self.tokens) == token_limit else "context"
                break
            began = perf_counter()
            token = sampler.pick(predictor.next_logits(sequence))
            ends = token in stop_tokens
            piece = "" if ends else decoder.step(token)
            self._record(perf_counter() - began)
            if ends:
                self.stop_reason = "end"
                break
            sequence.append(token)
            self.tokens.append(token)
            if piece:
                yield piece
        if rest := decoder.rest():
            yield rest

    def _record(self, seconds: float) -> None:
        if self.tokens:
            self._steps, self._step_seconds = self._steps + 1, self._step_seconds + seconds
        else:
            self._prompt_seconds = seconds

"""Runs a language model's prefill and decoding steps, and tracks what its KV caches hold.

The graph updates the caches itself (see `graph.py`). Generation and scoring both go through
`Predictor`, which runs only the tokens that the caches lack.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from roundel.errors import ModelError, located
from roundel.formats.source import ModelFile
from roundel.ir import Array, DType, Model
from roundel.ir.locks import COMPILE_WAIT_SECONDS, ForkSafeLock
from roundel.ir.state import State
from roundel.llm.chat import text_after_reply
from roundel.llm.decoding.json_schema import token_trie
from roundel.llm.decoding.prefix_cache import PrefixCache
from roundel.llm.metadata import LanguageMetadata
from roundel.llm.text import TextWindow, model_inputs
from roundel.llm.tokenizer import Tokenizer
from roundel.runtime.session import Session

if TYPE_CHECKING:
    from llguidance import LLTokenizer

#: The most tokens in one run of a chunked prefill, which bounds the scratch memory.
CHUNK = 128
_PORTS = [(DType.INT32, 2), (DType.INT32, 2), (DType.INT32, 1), (DType.FLOAT32, 3)]


class Predictor:
    def __init__(
        self,
        source: Model | ModelFile,
        *,
        threads: int = 1,
        engine: str = "native",
        target: str | None = None,
    ) -> None:
        entries = source.metadata
        with located(source.name) if isinstance(source, ModelFile) else nullcontext():
            self.language = LanguageMetadata.read(entries)
            self.tokenizer = Tokenizer(self.language.tokenizer_json())
        # One chunk's run is sure to end, however long it takes.
        state = State(fork_wait_seconds=COMPILE_WAIT_SECONDS)
        self.session = Session(source, threads=threads, engine=engine, target=target, state=state)
        ports = (*self.session.inputs, *self.session.outputs)
        if [(port.dtype, len(port.shape)) for port in ports] != _PORTS:
            raise ModelError(
                "a language model takes int32 tokens, positions and wanted rows, and gives float32 "
                f"logits, but this one has {', '.join(map(str, ports))}"
            )
        # The first run of several tokens prepares the checks for all lengths, which is no part
        # of a prompt's time.
        (logits,) = self.session.run(*model_inputs([0] * min(2, self.language.context), 0, [0]))
        self._logit_count: int = logits.shape[-1]
        # A fork need not wait: the record of the cached tokens is right at every moment.
        self._lock = ForkSafeLock(wait_seconds=0)
        self._one_token = model_inputs([0], 0, [0])
        self._cache = PrefixCache(state, self.language.recurrent_state)
        #: Whether a batch has the same bits as its tokens one by one, and can be taken back.
        self.can_speculate = engine == "native" and not self._cache.is_recurrent

    @cached_property
    def end_of_turn(self) -> int | None:
        """The token that ends a reply in the chat template. Many checkpoints do not list it."""
        return self.tokenizer.leading_added_token(text_after_reply(self.language))

    @property
    def stop_tokens(self) -> set[int]:
        ends = *self.language.stop_tokens, self.end_of_turn
        return {token for token in ends if token is not None}

    @cached_property
    def token_trie(self) -> "LLTokenizer":
        size = max(self._logit_count, self.tokenizer.size)
        return token_trie(self.language.tokenizer_json(), size, self.stop_tokens)

    def reusable(self, tokens: list[int]) -> int:
        """Returns how many of the tokens `next_logits` would not run again."""
        return self._cache.reusable(tokens[:-1])

    def clear(self) -> None:
        """Forgets the cached tokens, so that the next text is run whole."""
        with self._lock.held():
            self._cache.rewind(0)

    def next_logits(self, tokens: list[int]) -> Array:
        """Returns the logits of the token that follows `tokens`."""
        return self.last_logits(tokens, 1)[0]  # type: ignore[no-any-return]

    def last_logits(self, tokens: list[int], count: int) -> Array:
        """Returns the logits that follow each of the last `count` tokens.

        Whatever prefix the tokens share with those of the last call is not run again.
        """
        cache, first_wanted = self._cache, len(tokens) - count
        with self._lock.held():
            start = cache.reusable(tokens[:first_wanted])
            cuts = {min(cut, first_wanted) for cut in range(start + CHUNK, len(tokens), CHUNK)}
            if cache.is_recurrent and start < first_wanted:
                # The snapshot at this cut serves the next turn, and the same prompt again.
                cuts.add(first_wanted)
            for cut in sorted(cuts):
                self._run(tokens[start:cut], start, 1)
                cache.snapshot()
                start = cut
            return self._run(tokens[start:], start, count)

    def _run(self, tokens: list[int], start: int, count: int) -> Array:
        if len(tokens) == 1:
            token, position, _ = inputs = self._one_token
            token[0, 0], position[0, 0] = tokens[0], start
        else:
            inputs = model_inputs(tokens, start, range(len(tokens) - count, len(tokens)))
        self._cache.rewind(start)
        (logits,) = self.session.run(*inputs)
        self._cache.extend(tokens)
        return logits[0]  # type: ignore[no-any-return]

    def predictions(self, window: TextWindow) -> Iterator[tuple[Array, Array]]:
        """Yields a window's logits chunk by chunk, with the tokens that they should predict."""
        unscored = len(window.tokens) - len(window.targets)
        targets = np.pad(np.array(window.targets, int), (unscored, 0))
        with self._lock.held():
            self._cache.rewind(0)
            for start in range(0, len(window.tokens), CHUNK):
                chunk: Sequence[int] = window.tokens[start : start + CHUNK]
                (logits,) = self.session.run(*model_inputs(chunk, start, range(len(chunk))))
                scored = slice(max(unscored - start, 0), len(chunk))
                yield logits[0, scored], targets[start:][scored]

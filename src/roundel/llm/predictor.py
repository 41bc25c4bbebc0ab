"""Runs a language model's prefill and decoding steps, and tracks what its KV caches hold.

The graph updates the caches itself (see `graph.py`). Generation and scoring both go through
`Predictor`, which runs only the tokens that the caches lack.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property

import numpy as np

from roundel.errors import ModelError, located
from roundel.formats.source import ModelFile
from roundel.ir import Array, DType, Model
from roundel.ir.locks import COMPILE_WAIT_SECONDS, ForkSafeLock
from roundel.ir.state import State
from roundel.llm.chat import text_after_reply
from roundel.llm.metadata import LanguageMetadata
from roundel.llm.text import TextWindow, model_inputs
from roundel.llm.tokenizer import Tokenizer
from roundel.runtime.session import Session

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
        self.session.run(*model_inputs([0] * min(2, self.language.context), 0, [0]))
        # A fork need not wait: the caches count as empty for as long as this is held.
        self._lock = ForkSafeLock(wait_seconds=0)
        self._one_token = model_inputs([0], 0, [0])
        #: The caller's list whose first `_cached_count` tokens are in the KV caches.
        self._cached_tokens: list[int] | None = None
        self._cached_count = 0

    @cached_property
    def end_of_turn(self) -> int | None:
        """The token that ends a reply in the chat template. Many checkpoints do not list it."""
        return self.tokenizer.leading_added_token(text_after_reply(self.language))

    def next_logits(self, tokens: list[int]) -> Array:
        """Returns the logits of the token that follows `tokens`.

        If the last call had this very list, the KV caches are reused and only the tokens appended
        since are run. Any other list is run from its start, so interleaved generations stay right.
        """
        with self._lock.held():
            reused = (
                min(self._cached_count, len(tokens) - 1) if tokens is self._cached_tokens else 0
            )
            self._cached_tokens = None
            if reused == len(tokens) - 1:
                token, position, wanted = self._one_token
                token[0, 0], position[0, 0] = tokens[-1], reused
                (logits,) = self.session.run(token, position, wanted)
            else:
                for start in range(reused, len(tokens), CHUNK):
                    chunk = tokens[start : start + CHUNK]
                    (logits,) = self.session.run(*model_inputs(chunk, start, [len(chunk) - 1]))
            self._cached_count, self._cached_tokens = len(tokens), tokens
        return logits[0, 0]  # type: ignore[no-any-return]

    def predictions(self, window: TextWindow) -> Iterator[tuple[Array, Array]]:
        """Yields a window's logits chunk by chunk, with the tokens that they should predict."""
        unscored = len(window.tokens) - len(window.targets)
        targets = np.pad(np.array(window.targets, int), (unscored, 0))
        with self._lock.held():
            self._cached_tokens = None
            for start in range(0, len(window.tokens), CHUNK):
                chunk: Sequence[int] = window.tokens[start : start + CHUNK]
                (logits,) = self.session.run(*model_inputs(chunk, start, range(len(chunk))))
                scored = slice(max(unscored - start, 0), len(chunk))
                yield logits[0, scored], targets[start:][scored]

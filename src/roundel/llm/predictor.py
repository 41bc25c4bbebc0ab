"""A language model made ready to run: its session, its tokenizer and what its caches hold."""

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
from roundel.llm.metadata import Language
from roundel.llm.text import Window, model_inputs
from roundel.llm.tokenizer import Tokenizer
from roundel.runtime.session import Session

#: The most tokens in one run, which bounds the scratch memory.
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
            self.language = Language.read(entries)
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
        #: The list of tokens that the caches hold, and how many of them.
        self._held: list[int] | None = None
        self._length = 0

    @cached_property
    def end_of_turn(self) -> int | None:
        """The token that ends a reply in the chat template. Many checkpoints do not list it."""
        return self.tokenizer.leading_added_token(text_after_reply(self.language))

    def next_logits(self, tokens: list[int]) -> Array:
        """For the token after these. If the last call had this very list, only what has since
        been appended is run; so texts that take turns stay right, at the cost of a replay.
        """
        with self._lock.held():
            done = min(self._length, len(tokens) - 1) if tokens is self._held else 0
            self._held = None
            if done == len(tokens) - 1:
                token, position, wanted = self._one_token
                token[0, 0], position[0, 0] = tokens[-1], done
                (logits,) = self.session.run(token, position, wanted)
            else:
                for start in range(done, len(tokens), CHUNK):
                    chunk = tokens[start : start + CHUNK]
                    (logits,) = self.session.run(*model_inputs(chunk, start, [len(chunk) - 1]))
            self._length, self._held = len(tokens), tokens
        return logits[0, 0]  # type: ignore[no-any-return]

    def predictions(self, window: Window) -> Iterator[tuple[Array, Array]]:
        """Some rows of logits at a time, with the tokens that they should predict."""
        unscored = len(window.tokens) - len(window.targets)
        targets = np.array([0] * unscored + window.targets)
        with self._lock.held():
            self._held = None
            for start in range(0, len(window.tokens), CHUNK):
                chunk: Sequence[int] = window.tokens[start : start + CHUNK]
                (logits,) = self.session.run(*model_inputs(chunk, start, range(len(chunk))))
                scored = slice(max(unscored - start, 0), len(chunk))
                yield logits[0, scored], targets[start:][scored]

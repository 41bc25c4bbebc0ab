"""Text to tokens and back."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from roundel.errors import InputError, ModelError
from roundel.llm.extras import expect_installed


class Tokenizer:
    """Hides the change of interface at `tokenizers` 1.0, since `transformers` needs the older."""

    def __init__(self, definition: str) -> None:
        expect_installed("tokenizers")
        import tokenizers

        try:
            loaded: Any = tokenizers.Tokenizer.from_str(definition)
            self._is_compiled = hasattr(loaded, "compile")
            if self._is_compiled:
                loaded.padding = loaded.truncation = None
                loaded = loaded.compile()
            else:
                loaded.no_padding()
                loaded.no_truncation()
        # The library raises the base class itself.
        except Exception as error:
            raise ModelError(f"the tokenizer cannot be read: {error!s:.200}") from error
        self._loaded = loaded

    def token(self, piece: str) -> int | None:
        number: int | None = self._loaded.token_to_id(piece)
        return number

    def encode(self, text: str, *, marked: bool = True) -> list[int]:
        """`marked` adds what the model expects around a text, such as a token for its start."""
        try:
            text.encode()
            return list(self._loaded.encode(text, add_special_tokens=marked).ids)
        except Exception as error:
            raise InputError(f"the text cannot be tokenized: {error!s:.200}") from error

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._loaded.decode(list(tokens), skip_special_tokens=True))

    def stream(self) -> Callable[[int], str | None]:
        """Takes tokens one by one, and gives the new text, or None in the middle of a character."""
        from tokenizers import decoders

        older: Any = decoders
        step: Callable[[int], str | None] = (
            self._loaded.decode_stream(skip_special_tokens=True).step
            if self._is_compiled
            else partial(older.DecodeStream(skip_special_tokens=True).step, self._loaded)
        )
        return step

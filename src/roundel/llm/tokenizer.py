"""Turns text into tokens and back, with the `tokenizers` library."""

import json
from collections.abc import Sequence
from typing import Any

from roundel.errors import InputError, ModelError
from roundel.extras import require

MAX_TOKENS = 1 << 24
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
#: The longest UTF-8 character in bytes, and so in tokens.
_LONGEST_CHARACTER = 4


def vocabulary_size(definition: dict[str, Any]) -> int:
    """Returns one more than the highest token of a `tokenizer.json`, and checks its limit."""
    vocabulary = definition["model"]["vocab"]
    tokens = [token["id"] for token in definition.get("added_tokens") or ()]
    tokens += vocabulary.values() if isinstance(vocabulary, dict) else [len(vocabulary) - 1]
    # The library makes room for every token up to the highest.
    if (highest := int(max(tokens, default=-1))) >= MAX_TOKENS:
        raise ValueError(f"a token's number passes the limit of {MAX_TOKENS:,}")
    return highest + 1


class Tokenizer:
    """Hides the change of interface at `tokenizers` 1.0, since `transformers` needs the older."""

    def __init__(self, definition: str) -> None:
        require("a language model", "tokenizers")
        import tokenizers

        try:
            entries = json.loads(definition)
            #: One more than the highest token.
            self.size = vocabulary_size(entries)
            self._added = [str(token["content"]) for token in entries.get("added_tokens") or ()]
            # A large vocabulary takes hundreds of megabytes in each of its two forms.
            del entries
            loaded: Any = tokenizers.Tokenizer.from_str(definition)
            if hasattr(loaded, "compile"):
                loaded.padding = loaded.truncation = None
                loaded = loaded.compile()
            else:
                loaded.no_padding()
                loaded.no_truncation()
        except KeyboardInterrupt:
            raise
        # The library raises Exception itself, and a panic in its Rust code is not even that.
        except BaseException as error:
            raise ModelError(f"the tokenizer cannot be read: {error!s:.200}") from error
        self._loaded = loaded

    def token(self, piece: str) -> int | None:
        number: int | None = self._loaded.token_to_id(piece)
        return number

    def special_token(self, piece: str) -> int | None:
        """The token that is spelled so, if decoding leaves it out."""
        token = self.token(piece) if piece in self._added else None
        return None if token is None or self.decode([token]) else token

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Returns a text's tokens.

        The special ones are those, such as BOS, that surround a text.
        """
        try:
            text.encode()
            return list(self._loaded.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:
            raise InputError(f"the text cannot be tokenized: {error!s:.200}") from error

    def encode_start(self, text: str) -> list[int]:
        """Encodes a text to continue, with any start token once and no end token."""
        start_tokens, tokens = self.start_tokens, self.encode(text, add_special_tokens=False)
        return tokens if tokens[: len(start_tokens)] == start_tokens else start_tokens + tokens

    def leading_added_token(self, text: str) -> int | None:
        """The added token, such as `<|im_end|>`, with which the text starts."""
        pieces = [piece for piece in self._added if piece.strip() and text.startswith(piece)]
        return self.token(max(pieces, key=len)) if pieces else None

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._loaded.decode(list(tokens), skip_special_tokens=True))

    @property
    def start_tokens(self) -> list[int]:
        """The special tokens, such as BOS, that the model expects before a text."""
        special, plain = self.encode("a"), self.encode("a", add_special_tokens=False)
        return special[: special.index(plain[0])] if plain else []

    def stream(self, before: Sequence[int]) -> "StreamingDetokenizer":
        return StreamingDetokenizer(self, before)


class StreamingDetokenizer:
    """Gives text as its tokens come. A token may end in the middle of a character."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        #: Tokens whose text has been emitted. Some decoders drop a space at the very start, so the
        #: next tokens are decoded behind these.
        self._emitted = list(before[-1:])
        for token in reversed(before[-_LONGEST_CHARACTER:-1]):
            if self._decode(self._emitted).startswith(_UNFINISHED):
                self._emitted.insert(0, token)
        self._pending: list[int] = []

    def step(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith(_UNFINISHED):
            return ""
        self._emitted, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        shown, whole = self._decode(self._emitted), self._decode(self._emitted + self._pending)
        return whole[len(shown) :] if whole.startswith(shown) else self._decode(self._pending)

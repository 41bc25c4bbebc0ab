"""Cuts a text file into windows of tokens, on which a language model is calibrated or scored."""

import io
from collections.abc import Iterable, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from roundel.errors import FileError, InputError, OptionError, located
from roundel.files import PathLike, reading
from roundel.ir import Array
from roundel.llm.tokenizer import Tokenizer

MAX_TEXT_BYTES = 32 << 20
WINDOW = 512


class TextWindow(NamedTuple):
    """A stretch of text that the model reads from position 0."""

    tokens: list[int]
    #: The token that follows each of the last tokens. Only a start token has no target.
    targets: list[int]


def model_inputs(tokens: Sequence[int], start: int, wanted: Iterable[int]) -> list[Array]:
    positions = np.arange(start, start + len(tokens), dtype=np.int32)
    return [np.array([tokens], np.int32), positions[None], np.fromiter(wanted, np.int32)]


def read_text(path: PathLike) -> str:
    with reading(path) as file:
        return text_in(file, path)


def text_in(file: BinaryIO, path: object) -> str:
    """Reads UTF-8 text. `path` names it in errors."""
    content = file.read(MAX_TEXT_BYTES + 1)
    if len(content) > MAX_TEXT_BYTES:
        raise FileError(
            f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB", remedy="give a part of it"
        )
    not_text = FileError(f"{path} is not UTF-8 text", remedy="save it as UTF-8")
    # UTF-16 without a byte order mark is valid UTF-8, but full of zeros.
    if b"\0" in content:
        raise not_text
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise not_text from error


def text_windows(tokenizer: Tokenizer, path: PathLike, length: int) -> list[TextWindow]:
    """Returns windows of at most `length` tokens.

    Together they predict all but the text's first token.
    """
    text, start_tokens = read_text(path), tokenizer.start_tokens
    step = length - len(start_tokens)
    if step < 1:
        raise OptionError(f"a window of {length} has no room for text after its start token")
    with located(path):
        tokens = tokenizer.encode(text, add_special_tokens=False)
        # Each window gets the start token, so the text's own would make two.
        if tokens[: len(start_tokens)] == start_tokens:
            del tokens[: len(start_tokens)]
        if len(tokens) < 2 or text.isspace():
            raise InputError("it has too little text", remedy="give at least a few sentences")
    stretches = (tokens[start : start + step + 1] for start in range(0, len(tokens) - 1, step))
    return [TextWindow(start_tokens + stretch[:-1], stretch[1:]) for stretch in stretches]

"""A text file as inputs for a language model, to calibrate or to judge it."""

import io
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from roundel.errors import FileError, InputError, OptionError, located
from roundel.files import PathLike, reading
from roundel.ir import Array
from roundel.llm.tokenizer import Tokenizer

MAX_TEXT_BYTES = 32 << 20
WINDOW = 512


class Window(NamedTuple):
    """A stretch of text that the model reads from position 0."""

    tokens: list[int]
    #: What follows each of the last tokens. Only a mark for the start is left without one.
    targets: list[int]


def model_inputs(tokens: Sequence[int], start: int, wanted: Iterable[int]) -> list[Array]:
    positions = np.arange(start, start + len(tokens), dtype=np.int32)
    return [np.array([tokens], np.int32), positions[None], np.fromiter(wanted, np.int32)]


def read_text(path: PathLike) -> str:
    with reading(path) as file:
        content = file.read(MAX_TEXT_BYTES + 1)
    if len(content) > MAX_TEXT_BYTES:
        raise FileError(
            f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB", remedy="give a part of it"
        )
    not_text = FileError(f"{path} is not UTF-8 text", remedy="save it as UTF-8")
    # UTF-16 without its mark is valid UTF-8, but full of zeros.
    if b"\0" in content:
        raise not_text
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise not_text from error


def text_windows(tokenizer: Tokenizer, path: PathLike, length: int) -> list[Window]:
    """Windows of at most `length` tokens, which between them predict all but the text's first."""
    text, opening = read_text(path), tokenizer.opening
    step = length - len(opening)
    if step < 1:
        raise OptionError(f"a window of {length} has no room for text after the mark of its start")
    with located(path):
        tokens = tokenizer.encode(text, marked=False)
        # Each window gets the start token, so the text's own would make two.
        if tokens[: len(opening)] == opening:
            del tokens[: len(opening)]
        if len(tokens) < 2 or text.isspace():
            raise InputError("it has too little text", remedy="give at least a few sentences")
    stretches = (tokens[start : start + step + 1] for start in range(0, len(tokens) - 1, step))
    return [Window(opening + stretch[:-1], stretch[1:]) for stretch in stretches]

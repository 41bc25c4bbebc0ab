"""Reads text files in the encodings that editors, shells and spreadsheets save them in."""

import re
from collections.abc import Iterator
from math import inf

from roundel.errors import FileError
from roundel.files import PathLike, reading

MAX_TEXT_BYTES = 1 << 30
#: The encodings to try, in order of preference.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|$)")


def read_text(path: PathLike) -> str | None:
    """Returns the file's text, or None if it is binary."""
    from charset_normalizer import from_bytes

    with reading(path) as file:
        if file.seek(0, 2) > MAX_TEXT_BYTES:
            raise FileError(
                f"{path} is over the limit of {MAX_TEXT_BYTES >> 30} GiB for a table or a list",
                remedy="split it, or save its numbers with numpy.save",
            )
        file.seek(0)
        # Tables of numbers look like noise to the library, so its own ranking is not used.
        matches = from_bytes(file.read(), cp_isolation=_ENCODINGS, threshold=inf)
    match = min(matches, key=lambda found: _ENCODINGS.index(found.encoding), default=None)
    return None if match is None or "\0" in str(match) else str(match)


def lines_of(text: str) -> Iterator[str]:
    """Yields each line with its ending, without copying the whole text."""
    return (line[0] for line in _LINE.finditer(text))

"""Splits a CSV or TSV file into rows of cells, sniffing its delimiter and its header."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from roundel.data.text import lines_of, read_text
from roundel.errors import FileError

#: A row's line number, and its cells.
Row = tuple[int, list[str]]

#: In order of precedence, since a file with semicolons or tabs may have decimal commas.
_DELIMITERS = "\t;|, "
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "inf", "-inf", "?", "-")
_ROWS_EXAMINED = 50


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def is_word(cell: str) -> bool:
    return not is_number(cell) and cell.lower() not in _MISSING


class TableText:
    """A table's text. `known_names` are column names that always mark a row as the header."""

    def __init__(self, path: Path, known_names: Collection[str]) -> None:
        if (text := read_text(path)) is None:
            raise FileError("it is not a text file", remedy="save the table as CSV")
        self._text = text
        self.delimiter = next(filter(self._splits, _DELIMITERS), ",")
        start = list(islice(self._rows(self.delimiter), _ROWS_EXAMINED))
        if not start:
            raise FileError("it has no rows")
        # Titles and comments above a table have no numbers, and fewer cells than it has.
        filled = max(sum(map(bool, cells)) for _, cells in start)
        while len(start) > 1 and _is_title(start[0][1], start[1][1], filled):
            del start[0]
        self._first_line, first = start[0]
        self.width = len(first)
        self.header: list[str] | None = None
        if _is_header(first, start[-1][1], known_names, is_alone=len(start) == 1):
            self.header = [first[0].lstrip("# "), *first[1:]]
            self._first_line += 1
        elif len(start) > 1 and len(first) > 2 and first == list(map(str, range(len(first)))):
            raise FileError(
                f"line {self._first_line} counts from 0, so it may be a header or a sample",
                remedy="put names in the header, or add a header of names above the sample",
            )

    def rows(self) -> Iterator[Row]:
        """Yields the rows below the header, each with a cell for each column."""
        for line, cells in self._rows(self.delimiter):
            if line < self._first_line or (len(cells) == 1 and cells[0].startswith("#")):
                continue
            if len(cells) > self.width:
                raise FileError(
                    f"line {line} has {len(cells)} cells, but the first row has {self.width}"
                )
            yield line, cells + [""] * (self.width - len(cells))

    def _rows(self, delimiter: str) -> Iterator[Row]:
        """Yields the rows that are not blank, without their trailing blank cells."""
        reader = csv.reader(lines_of(self._text), delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                cells = list(map(str.strip, row))
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield reader.line_num, cells
        except csv.Error as error:
            raise FileError(f"line {reader.line_num} is not CSV: {error}") from error

    def _splits(self, delimiter: str) -> bool:
        """Whether the delimiter separates a number in most of the first rows that have digits."""
        if delimiter not in self._text:
            return False
        try:
            rows = [cells for _, cells in islice(self._rows(delimiter), _ROWS_EXAMINED)]
        except FileError:
            return False
        rows = [cells for cells in rows if any(map(str.isdecimal, chain(*cells)))]
        return 2 * sum(len(c) > 1 and any(map(is_number, c)) for c in rows) >= max(len(rows), 1)


def _is_title(cells: Sequence[str], following: Sequence[str], filled: int) -> bool:
    if any(map(is_number, cells)):
        return False
    is_remark = len(cells) == 1 or cells[0].startswith("#")
    return sum(map(bool, cells)) < filled - 1 or (is_remark and not any(map(is_number, following)))


def _is_header(
    first: Sequence[str], later: Sequence[str], known_names: Collection[str], *, is_alone: bool
) -> bool:
    if not any(map(is_number, first)):
        return any(map(is_word, first))
    # pandas numbers the columns that have no names, and leaves the name of its index blank.
    numbers = [cell for cell in first if is_number(cell)]
    is_counting = numbers == list(map(str, range(len(numbers))))
    is_named = any(cell.lower() in known_names and cell not in later for cell in first)
    return not is_alone and (is_named or (is_counting and not first[0]))

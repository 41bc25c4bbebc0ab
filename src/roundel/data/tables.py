"""Reads the samples and labels in a CSV or TSV file."""

import re
from array import array
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path

import numpy as np

from roundel.compiler.program import Port
from roundel.data.names import InputNames
from roundel.data.request import DataContext
from roundel.data.sample_splitting import SampleRecord
from roundel.data.table_text import TableText, is_number
from roundel.errors import FileError, InputError, OptionError, located, nearest_hint
from roundel.ir import Array
from roundel.ir.dims import is_static, shape_hint

_LABEL_NAMES = ("label", "labels", "class", "target")
#: What pandas calls its index when it writes one, and when it has read that back.
_INDEX_NAMES = ("", "unnamed: 0")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


class CsvTable:
    """A CSV file with a sample in each row or, if the rows are time steps, one in all."""

    def __init__(
        self, path: Path, inputs: InputNames, label_column: str | None, context: DataContext
    ) -> None:
        self._path, self._inputs = path, inputs
        with located(path):
            known = (*_LABEL_NAMES, "y", (label_column or "y").lower())
            text = TableText(path, [name for name in known if not name.isdecimal()])
            self._header = text.header
            columns = list(range(text.width))
            if text.header:
                columns = [c for c in columns if text.header[c].lower() not in _INDEX_NAMES]
            label = self._label_column(columns, label_column)
            columns = [column for column in columns if column != label]
            columns = self._in_earlier_order(columns, context)
            groups = self._columns_of_inputs(columns)
            values, self._labels = self._read(text, columns, label)
            self._stacks = [
                _shaped(values[:, group], port)
                for group, port in zip(groups, inputs.ports, strict=True)
            ]
            if self._labels and len(self._stacks[0]) != len(self._labels):
                if len(set(self._labels)) > 1:
                    raise InputError("its rows make one sample, but they have different labels")
                del self._labels[1:]
            if 0 < sum(map(is_number, set(self._labels))) < len(set(self._labels)):
                word = next(cell for cell in self._labels if not is_number(cell))
                raise FileError(f"some of its labels are numbers, but one is {word!r:.60}")
        #: The labels that there are, if they are names and not numbers.
        self.class_names = set(self._labels) if not all(map(is_number, self._labels)) else set()

    def record(self, numbers: Mapping[str, int]) -> SampleRecord:
        """Returns the record. `numbers` maps every class name, or is empty to ignore them."""
        labels = None
        if self.class_names:
            labels = np.array([numbers[name] for name in self._labels]) if numbers else None
        elif self._labels:
            labels = np.array([_number(cell, decimal_comma=True) for cell in self._labels])
        return SampleRecord(str(self._path), self._stacks, labels)

    def _label_column(self, columns: list[int], requested: str | None) -> int | None:
        names = {self._header[c].lower(): c for c in columns} if self._header else {}
        if requested is not None:
            ends = {"first": columns[0], "last": columns[-1]} if columns else {}
            found = (ends | {str(c + 1): c for c in columns} | names).get(requested.lower())
            if found is None:
                raise OptionError(
                    f"it has no column {requested!r}",
                    remedy=nearest_hint(requested, self._header or ())
                    or "give a name from the header, a position from 1, first or last",
                )
            return found
        # A column `y` may be a coordinate, so it holds labels only if the inputs have no room.
        ports = self._inputs.ports
        has_spare = len(columns) - 1 in (sum(map(_row_size, ports)), *ports[0].shape[-1:])
        candidates = (*_LABEL_NAMES, "y") if has_spare else _LABEL_NAMES
        for name in candidates:
            if name in names and self._inputs.named(name) is None:
                return names[name]
        return None

    def _in_earlier_order(self, columns: list[int], context: DataContext) -> list[int]:
        """Reorders the columns as in the first table, if they have the same names."""
        named = {self._header[column]: column for column in columns} if self._header else {}
        earlier = context.training_findings.columns or context.findings.columns
        if len(named) == len(columns) and named.keys() == set(earlier):
            return [named[name] for name in earlier]
        context.findings.columns = context.findings.columns or list(named)
        return columns

    def _columns_of_inputs(self, columns: list[int]) -> list[list[int]]:
        """Returns, for each input, the positions of its columns among the given ones."""
        inputs = self._inputs
        if len(inputs.ports) == 1:
            return [list(range(len(columns)))]
        names = [self._header[column] for column in columns] if self._header else []
        owners = [
            inputs.mentioned(name) if (number := inputs.named(name)) is None else number
            for name in names
        ]
        if set(owners) != set(range(len(inputs.ports))):
            wanted = ", ".join(repr(port.name) for port in inputs.ports)
            raise InputError(
                "its header does not say which input each column is for",
                remedy=f"start the names of the columns with {wanted}, or give a file for each",
            )
        return [[c for c, o in enumerate(owners) if o == n] for n in range(len(inputs.ports))]

    def _read(
        self, text: TableText, columns: list[int], label: int | None
    ) -> tuple[Array, list[str]]:
        values, labels, count = array("d"), [], 0
        decimal_comma: bool | None = None
        for line, cells in text.rows():
            count += 1
            try:
                values.extend([float(cells[column]) for column in columns])
            except ValueError:
                if decimal_comma is None:
                    decimal_comma = _has_decimal_commas(text, columns)
                values.extend([self._cell(line, cells, c, decimal_comma) for c in columns])
            if label is not None:
                if not cells[label] or is_number(cells[label]):
                    self._cell(line, cells, label, decimal_comma=True)
                labels.append(cells[label])
        if not count or not columns:
            raise FileError("it has no rows of numbers")
        return np.frombuffer(values).reshape(count, len(columns)), labels

    def _cell(self, line: int, cells: Sequence[str], column: int, decimal_comma: bool) -> float:
        cell = cells[column]
        try:
            return _number(cell, decimal_comma=decimal_comma)
        except ValueError:
            place = (
                f"line {line}, column {repr(self._header[column]) if self._header else column + 1}"
            )
        if not cell:
            raise FileError(f"{place} is empty", remedy="fill it in, or leave the row out")
        remedy = "if the column has the labels, name it with --label-column; or else remove it"
        if any(map(str.isdecimal, cell)):
            remedy = "write numbers with a decimal point, and no units or thousands separators"
        raise FileError(f"{place} holds {cell!r:.60}, which is not a plain number", remedy=remedy)


def _number(cell: str, *, decimal_comma: bool) -> float:
    plain = cell.replace("\N{MINUS SIGN}", "-")
    return float(plain.replace(",", ".") if decimal_comma else plain)


def _has_decimal_commas(text: TableText, columns: list[int]) -> bool:
    """Whether no number has a point, and some comma cannot be a thousands separator."""
    is_certain = text.delimiter == ";"
    for _, cells in text.rows():
        for cell in (cells[column] for column in columns):
            if "." in cell:
                return False
            is_certain = is_certain or ("," in cell and not _THOUSANDS.fullmatch(cell))
    return is_certain


def _sample_shape(port: Port) -> tuple[int, ...]:
    shape = shape_hint(port.shape)
    return shape[1:] if len(shape) > 1 else shape


def _row_size(port: Port) -> int:
    return prod(_sample_shape(port))


def _shaped(values: Array, port: Port) -> Array:
    """Returns a stack of samples, as integers if they could be pixels or quantized values."""
    rows, columns = values.shape
    if (port.scale is not None or len(port.shape) == 4) and (abs(values) < 2**53).all():
        values = values.astype(np.int64) if (values == np.rint(values)).all() else values
    sample = port.shape[1:] if len(port.shape) > 1 else port.shape
    axes = [dim for dim in sample if dim != 1]
    if is_static(sample) and columns == _row_size(port):
        return values.reshape(rows, *_sample_shape(port))
    layouts = [[columns], [rows, columns], *([[rows]] if columns == 1 else [])]
    for layout in layouts[::-1] if columns == 1 else layouts:
        pairs = zip(axes, layout, strict=False)
        if len(axes) == len(layout) and all(a == n or not isinstance(a, int) for a, n in pairs):
            dims = iter(layout)
            return values.reshape(-1, *(1 if n == 1 else next(dims) for n in sample))
    raise InputError(
        f"it has {rows:,} rows of {columns:,} numbers, but input {port} takes "
        f"{_row_size(port):,} for each sample",
        remedy="if a column has the labels, name it with --label-column, as in first or last"
        if columns == _row_size(port) + 1
        else "give a row for each sample, or a file for each with a row for each step of time",
    )

"""Detects the format of a file or a folder of data, and reads its records."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from roundel.data import hdf5
from roundel.data.audio import is_recording, read_recording
from roundel.data.classes import MissingClassesError, nested_classes_error, number_classes
from roundel.data.decoding import decode_image, is_image
from roundel.data.folders import FolderTree
from roundel.data.images import fit_image
from roundel.data.listing import listed_files
from roundel.data.names import InputNames, Name
from roundel.data.raw import read_raw
from roundel.data.records import RecordSource, named_record
from roundel.data.request import Data, context_of
from roundel.data.sample_splitting import SampleRecord
from roundel.data.tables import CsvTable, is_table
from roundel.errors import FileError, InputError, OptionError, located
from roundel.files import reading
from roundel.formats import arrays


def _holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in arrays.SUFFIXES


_KINDS: dict[str, Callable[[Path], bool]] = {
    "arrays": _holds_arrays,
    "wav": is_recording,
    "csv": is_table,
    "images": is_image,
}


class PathReader:
    def __init__(self, data: Data, inputs: InputNames) -> None:
        self.data, self.inputs, self.ports = data, inputs, inputs.ports
        self._context = context_of(data)
        #: The class names of all the paths, which are numbered together.
        self._names: set[str] = set()
        self._empty_folders: set[str] = set()
        self._numbers: dict[str, int] = {}
        self._notes: list[str] = []
        self._has_tables = False

    def parts(self, paths: list[Path]) -> list[RecordSource | SampleRecord]:
        """Returns what each path holds. A bare Record has arrays that may be stacks of samples."""
        self._context.findings.sample_rate, self._context.findings.columns = None, []
        found: list[RecordSource | SampleRecord | CsvTable]
        if self._is_one_for_each_input(paths):
            found = [self._record(", ".join(map(str, paths)), paths)]
        else:
            found = list(map(self._path, paths))
        self._number_classes()
        return [
            item.record(self._numbers) if isinstance(item, CsvTable) else item for item in found
        ]

    def _is_one_for_each_input(self, paths: list[Path]) -> bool:
        if len(paths) != len(self.ports) or len(paths) == 1:
            return False
        if all(map(is_table, paths)):
            # They may as well be tables with the columns of all the inputs.
            return bool(self.inputs.matches(paths))
        single = (p.suffix.lower() == ".npy" or _kind(p) in ("images", "wav", "csv") for p in paths)
        return all(single)

    def _path(self, path: Path) -> RecordSource | SampleRecord | CsvTable:
        is_folder = os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises if it may not be read)
        form = self.data.format or (None if is_folder else _detect_format(path))
        if form == "hdf5":
            return RecordSource(
                partial(hdf5.read_records, path, self.inputs), hdf5.count_records(path)
            )
        if form == "list":
            lines = list(listed_files(path))
            if not lines:
                raise FileError(f"{path} lists no files")
            self._has_tables |= any(is_table(file) for _, files in lines for file in files)
            return RecordSource(lambda: (self._record(*line) for line in lines), len(lines))
        if is_folder or form == "directory":
            return self._folder(path, form)
        if form == "csv":
            self._has_tables = True
            table = CsvTable(path, self.inputs, self.data.label_column, self._context)
            self._names |= table.class_names
            return table
        if form == "arrays":
            return self._file(path, form)
        return RecordSource(lambda: [self._file(path, form)], 1)

    def _folder(self, folder: Path, form: str | None) -> RecordSource | SampleRecord:
        all_files = FolderTree.of(folder)
        files = all_files.loose
        wanted = [form] if form in _KINDS else ["arrays"] if form else list(_KINDS)
        trees = {kind: all_files.only(_KINDS[kind]) for kind in wanted}
        if "arrays" in trees:
            # Arrays carry their own labels, and only those of the folder itself are read.
            trees["arrays"] = FolderTree(trees["arrays"].loose, {})
        kinds = [kind for kind, tree in trees.items() if tree.count]
        # A stray file beside class folders, or a table beside other files, is not a sample.
        strays = [k for k in kinds if not trees[k].classes and trees[k].count == 1]
        if any(len(trees[kind].classes) > 1 for kind in kinds):
            kinds = [kind for kind in kinds if kind not in strays]
        if len(kinds) > 1 and "csv" in kinds:
            kinds.remove("csv")
        if len(kinds) > 1:
            raise FileError(
                f"the folder {folder} has both {kinds[0]} and {kinds[1]}",
                remedy=f"choose with --data-format {kinds[0]} or {kinds[1]}",
            )
        # Nor does one table make a folder of raw files a folder of tables.
        if not kinds or (not form and kinds == ["csv"] and 2 * trees["csv"].count < len(files)):
            if not files or form in _KINDS:
                raise FileError(
                    f"the folder {folder} has no {form if form in _KINDS else 'files of data'}"
                )
            return RecordSource(lambda: (self._file(path, None) for path in files), len(files))
        kind, tree = kinds[0], trees[kinds[0]]
        self._has_tables |= kind == "csv"
        is_one_sample = not tree.classes and self._is_one_for_each_input(tree.loose)
        if is_one_sample and len(self.inputs.matches(tree.loose)) == len(self.ports):
            return self._record(str(folder), tree.loose)
        return self._files_by_class(folder, tree, kind)

    def _files_by_class(self, folder: Path, tree: FolderTree, kind: str) -> RecordSource:
        files, is_labelled = tree.files(), self._has_class_folders(folder, tree)
        if is_labelled:
            self._names |= tree.classes.keys()
            self._empty_folders.update(tree.empty)
        if is_labelled and tree.loose:
            is_left_out = self._context.label_use == "trained"
            files = files[len(tree.loose) :] + ([] if is_left_out else files[: len(tree.loose)])
            more = f" and {len(tree.loose) - 1:,} more" if tree.loose[1:] else ""
            fate = "left out" if is_left_out else "without a label"
            self._notes.append(f"In no class folder, and so {fate}: {tree.loose[0]}{more}.")

        def record(path: Path, name: str | None) -> SampleRecord:
            found = self._file(path, kind)
            if not is_labelled or name not in self._numbers or found.labels is not None:
                return found
            rows = found.stacks[0].shape[:1] if kind == "csv" else ()
            return found._replace(labels=np.full(rows, self._numbers[name]))

        return RecordSource(lambda: (record(*file) for file in files), len(files))

    def _has_class_folders(self, folder: Path, tree: FolderTree) -> bool:
        data = self.data
        if not tree.classes or not self._wants_labels:
            return False
        if data.classes or self._context.training_findings.classes:
            return True
        if tree.is_mostly_loose:
            self._notes.append(f"Most files of {folder} lie in no sub-folder, so it has no labels.")
            return False
        if inner := tree.shared_inner_folders():
            raise nested_classes_error(folder, inner)
        return True

    @property
    def _wants_labels(self) -> bool:
        return self._context.label_use != "unused" and self.data.classes != "none"

    def _number_classes(self) -> None:
        data, given = self.data, self.data.classes
        if data.label_column and not self._has_tables:
            raise OptionError("a label column is given, but the data has no CSV file")
        if not isinstance(given, dict):
            given = self._context.training_findings.classes or given
        if self._wants_labels and len(self._names) > (0 if given else 1):
            try:
                self._numbers = number_classes(
                    self._names, self._empty_folders, given, self._context.model
                )
            except MissingClassesError as error:
                if self._context.label_use != "incidental":
                    raise
                self._notes.append(
                    f"There is no accuracy: {error.problem}. Give them with --classes."
                )
        self._context.findings.classes = dict(
            sorted(self._numbers.items(), key=lambda pair: pair[1])
        )
        self._context.findings.notes = self._notes if self._numbers or not data.classes else []

    def _file(self, path: Path, kind: str | None, number: int | None = None) -> SampleRecord:
        """Reads a file's record, for input `number` or else for all the inputs."""
        inputs = self.inputs if number is None else InputNames([self.ports[number]])
        port = inputs.ports[0]
        if kind == "arrays":
            return named_record(str(path), arrays.find_arrays(path), inputs)
        if kind == "csv":
            table = CsvTable(
                path, inputs, None if number else self.data.label_column, self._context
            )
            if self._wants_labels and not table.class_names <= self._numbers.keys():
                return table.record(self._listed_classes(path, table))
            return table.record(self._numbers)
        if kind == "wav":
            return SampleRecord(str(path), [read_recording(path, port, self.data, number or 0)])
        if kind == "images":
            decoded = decode_image(path)
            with located(path):
                pixels = fit_image(decoded, port, self.data.resize)
            return SampleRecord(str(path), [pixels], image_types=[decoded.pixels.dtype.name])
        with located(path):
            return SampleRecord(str(path), read_raw(path, inputs.ports))

    def _listed_classes(self, path: Path, table: CsvTable) -> dict[str, int]:
        """Numbers the classes of a table that is one of many, and so may lack some of them."""
        given = self.data.classes or self._context.training_findings.classes
        with located(path):
            if not isinstance(given, dict) or not given:
                raise InputError(
                    "its labels are names, and other files may have other ones",
                    remedy="list them all with --classes, or give --classes none",
                )
            self._context.findings.classes = given
            return number_classes(table.class_names, (), given, self._context.model)

    def _record(self, place: str, files: list[Path]) -> SampleRecord:
        """Reads a record from one file for each input, or from one file with them all."""
        with located(place):
            if len(files) == 1:
                record = self._file(files[0], _kind(files[0]))
                return record._replace(name=f"{place}: {record.name}")
            if len(files) != len(self.ports):
                raise InputError(
                    f"it names {len(files)} files, but the model takes {len(self.ports)} inputs"
                )
            ordered = [files[position] for position in self.inputs.order(list(map(_name, files)))]
            records = [self._file(path, _kind(path), n) for n, path in enumerate(ordered)]
        self._has_tables |= any(map(is_table, files))
        return SampleRecord(
            place,
            [record.stacks[0] for record in records],
            next((record.labels for record in records if record.labels is not None), None),
            image_types=[next(iter(record.image_types), None) for record in records],
        )


def _kind(path: Path) -> str | None:
    return next((kind for kind, is_of_kind in _KINDS.items() if is_of_kind(path)), None)


def _name(path: Path) -> Name:
    """Returns the name to match a file by: its path, or the key of a `.npz` file's only array."""
    keys = list(arrays.find_arrays(path)) if path.suffix.lower() == ".npz" else []
    return keys[0] if len(keys) == 1 and keys != ["arr_0"] else path


def _detect_format(path: Path) -> str:
    with reading(path) as file:
        start = file.read(len(hdf5.MAGIC))
    if start.startswith(arrays.MAGIC):
        return "arrays"
    if start == hdf5.MAGIC or path.suffix.lower() in (".h5", ".hdf5"):
        return "hdf5"
    return _kind(path) or "list"

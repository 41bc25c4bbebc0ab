"""Reads the array files given to -i, which unlike --data are passed on without conversion."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from roundel.compiler.program import Port
from roundel.data.audio import is_recording
from roundel.data.decoding import is_image
from roundel.data.description import Description
from roundel.data.listing import folder_entries
from roundel.data.names import InputNames, Name
from roundel.data.tables import is_table
from roundel.errors import FileError, OptionError, located
from roundel.formats.arrays import SUFFIXES, read_arrays
from roundel.ir import Array

_USE_DATA = "roundel run takes images, CSV, WAV and raw files with --data"


class InputFiles(NamedTuple):
    """The files that hold the inputs of one run. It has a name if it is one of a folder's."""

    name: str
    files: Sequence[Path]

    def __str__(self) -> str:
        return ", ".join(map(str, self.files)) or "no input file was given"

    def read(self, ports: Sequence[Port], model: Description | None = None) -> list[Array]:
        """Returns an array for each input, matching by name first and then by position."""
        contents = [(path, read_arrays(path)) for path in self.files]
        names: list[Name] = [
            path if len(own) == 1 and key in ("", "arr_0") else key
            for path, own in contents
            for key in own
        ]
        arrays = [array for _, own in contents for array in own.values()]
        inputs = InputNames(ports, model)
        with located(self):
            if len(arrays) == len(ports):
                return [arrays[position] for position in inputs.order(names)]
            # One `.npz` file may hold more than the inputs, such as labels.
            named = {inputs.named(name): n for n, name in enumerate(names)}
            named |= {n: names.index(p.name) for n, p in enumerate(ports) if p.name in names}
        if len(contents) == 1 and named.keys() >= set(range(len(ports))):
            return [arrays[named[number]] for number in range(len(ports))]
        return arrays


def find_samples(paths: Sequence[Path]) -> list[InputFiles]:
    """Returns one sample of the given files, or one for each array file in the given folder."""
    kinds = {"an image": is_image, "a recording": is_recording, "a table": is_table}
    for kind, is_of_kind in kinds.items():
        for path in filter(is_of_kind, paths):
            raise FileError(f"{path} is {kind}, but -i takes arrays", remedy=_USE_DATA)
    if not any(path.is_dir() for path in paths):
        return [InputFiles("", paths)]
    if len(paths) > 1:
        raise OptionError(
            "a folder must be the only input",
            remedy="for a model with several inputs, fill it with one .npz file for each run",
        )
    files = [path for path in folder_entries(paths[0]) if path.suffix.lower() in SUFFIXES]
    if not files:
        raise FileError(f"the folder {paths[0]} has no .npy or .npz files", remedy=_USE_DATA)
    distinct = len({path.stem for path in files}) == len(files)
    return [InputFiles(path.stem if distinct else path.name, [path]) for path in files]

"""The files given to -i, whose arrays reach a run just as they are. `data` adapts its own."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from roundel.compiler.program import Port
from roundel.data.images import is_image
from roundel.data.listing import folder_entries
from roundel.errors import FileError, OptionError
from roundel.formats.arrays import SUFFIXES, read_arrays
from roundel.ir import Array

_USE_DATA = "roundel run takes images and raw files with --data"


class InputFiles(NamedTuple):
    """The files that hold the inputs of one run. It has a name if it is one of a folder's."""

    name: str
    files: Sequence[Path]

    def __str__(self) -> str:
        return ", ".join(map(str, self.files)) or "no input file was given"

    def read(self, ports: Sequence[Port]) -> list[Array]:
        """By name if a `.npz` file names all the inputs; otherwise in the order that they come."""
        contents = [read_arrays(path) for path in self.files]
        names = [port.name for port in ports]
        if (
            len(contents) == 1
            and len(set(names)) == len(names)
            and set(names) <= contents[0].keys()
        ):
            return [contents[0][name] for name in names]
        return [array for arrays in contents for array in arrays.values()]


def find_samples(paths: Sequence[Path]) -> list[InputFiles]:
    """One sample of the given files, or one for each array file in the given folder."""
    for path in filter(is_image, paths):
        raise FileError(f"{path} is an image, but -i takes arrays", remedy=_USE_DATA)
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

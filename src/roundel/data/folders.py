"""Finds the images, recordings or tables in a folder, and the class folders that they lie in."""

import os
from collections.abc import Callable, Iterator
from itertools import zip_longest
from pathlib import Path

from roundel.data.listing import folder_entries


class FolderTree:
    """All the files under a folder, by the sub-folder that they lie in at any depth."""

    def __init__(self, loose: list[Path], folders: dict[Path, list[Path]]) -> None:
        self.loose, self._folders = loose, folders
        self.classes = dict(sorted((f.name, files) for f, files in folders.items() if files))
        self.empty = [folder.name for folder, files in folders.items() if not files]
        self.count = len(loose) + sum(map(len, folders.values()))

    @classmethod
    def of(cls, folder: Path) -> "FolderTree":
        entries = folder_entries(folder)
        inner = {path: list(_walk(path, folder)) for path in filter(os.path.isdir, entries)}
        return cls(list(filter(os.path.isfile, entries)), inner)

    def only(self, wanted: Callable[[Path], bool]) -> "FolderTree":
        folders = {folder: list(filter(wanted, files)) for folder, files in self._folders.items()}
        return FolderTree(list(filter(wanted, self.loose)), folders)

    @property
    def is_mostly_loose(self) -> bool:
        return 2 * len(self.loose) > self.count

    def files(self) -> list[tuple[Path, str | None]]:
        """Returns each file with its sub-folder's name, interleaved so that classes alternate."""
        columns = [[(path, name) for path in files] for name, files in self.classes.items()]
        interleaved = [entry for row in zip_longest(*columns) for entry in row if entry]
        return [*((path, None) for path in self.loose), *interleaved]

    def shared_inner_folders(self) -> set[str]:
        """Returns the folders that every sub-folder has, as `train/` and `val/` share classes."""
        inner = [
            {path.relative_to(folder).parts[0] for path in files if path.parent != folder}
            for folder, files in self._folders.items()
        ]
        nested = list(filter(None, inner))
        shared = set.intersection(*nested) if len(nested) > 1 else set()
        return shared if len(shared) > 1 else set()


def _walk(folder: Path, root: Path) -> Iterator[Path]:
    """Yields the files depth first. Links are followed, but no folder is entered twice."""
    entered = {os.path.realpath(root)}
    pending = [folder]
    while pending:
        path = pending.pop()
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises if it may not be read)
            yield path
        elif (real := os.path.realpath(path)) not in entered:
            entered.add(real)
            pending += reversed(folder_entries(path))

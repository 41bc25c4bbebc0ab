"""Implements `one-pack` and `one-partition`."""
# ruff: noqa: RUF009 (`key` makes a field)

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from roundel.api.model import load
from roundel.api.package import pack, partition
from roundel.compat.onecc.keys import key
from roundel.compat.onecc.tool import Conversion, Tool
from roundel.progress import Progress


@dataclass(frozen=True, kw_only=True)
class Pack(Conversion):
    """Make an nnpackage that is named for the model, inside the output folder."""

    name = "one-pack"
    example = "-i kws.circle -o packages"

    def run(self, progress: Progress) -> Iterator[str]:
        model, package = load(self.input_path), self.output_path / self.input_path.stem
        pack(model, package)
        yield f"Wrote {package}"


@dataclass(frozen=True, kw_only=True)
class Partition(Tool):
    """Split a model into parts for several backends."""

    name = "one-partition"
    example = "--input_file kws.circle --part_file kws.part"

    input_file: Path = key("The model, in the work folder.")
    part_file: Path = key("The .part file, in the work folder.")
    work_path: Path = key("The work folder, where the parts are written.", Path())
    backends: str | None = key("Overrides the .part file's backends; comma-separated.", None)
    default: str | None = key("Overrides the .part file's default backend.", None)

    @property
    def logged_file(self) -> Path:
        return Path(self.part_file.name)

    def run(self, progress: Progress) -> Iterator[str]:
        connections = partition(
            self.work_path / self.input_file,
            self.work_path / self.part_file,
            self.work_path,
            backends=self.backends,
            default=self.default,
        )
        yield f"Wrote {connections}, {connections.with_suffix('.ini')} and the parts that they list"

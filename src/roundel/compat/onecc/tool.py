"""What ONE's tools have in common: keys, a log, and mostly a model in and a model out."""
# ruff: noqa: RUF009 (`key` makes a field)

import shlex
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from roundel.compat.onecc.keys import Entries, Key, folded, key, keys_of, unknown
from roundel.errors import FileError, OptionError, RoundelError
from roundel.files import replacing
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.writer import file_pieces
from roundel.ir import Model
from roundel.progress import Progress


@dataclass(frozen=True, kw_only=True)
class Tool:
    """A tool with its keys set. The first line of the docstring is its help."""

    name: ClassVar[str]
    example: ClassVar[str]
    #: Keys that mean something only to a like tool. ONE's own files carry them along.
    idle_keys: ClassVar[Collection[str]] = ()

    verbose: bool = key("Show the log as well as writing it.", False, short="V")

    @classmethod
    def known_keys(cls) -> dict[str, Key]:
        return keys_of(cls)

    @classmethod
    def of(cls, entries: Entries) -> Self:
        return cls(**cls._values(entries))

    @classmethod
    def _values(cls, entries: Entries) -> dict[str, Any]:
        """A key with no value is as good as absent, unless it is a flag."""
        keys, values = cls.known_keys(), dict[str, Any]()
        for spelling, text in entries.items():
            name = folded(spelling)
            if name in keys and (text or keys[name].kind is bool):
                value = keys[name].value(text)
                if values.setdefault(name, value) != value:
                    raise OptionError(f"it gives {spelling!r:.80} twice")
            elif name in cls.idle_keys and name not in keys:
                warn(f"{spelling} has no effect on {cls.name}")
            elif name not in keys:
                raise unknown("key", spelling, [known.name for known in keys.values()])
        if missing := [k.name for name, k in keys.items() if k.required and name not in values]:
            raise OptionError(f"it needs {' and '.join(missing)}")
        return values

    @property
    def logged_file(self) -> Path | None:
        """The log has this name, with `.log` added."""
        return None

    def run(self, progress: Progress) -> Iterator[str]:
        """Does the work, and yields what there is to say of it."""
        raise NotImplementedError

    def perform(self, progress: Progress) -> list[str]:
        """Runs, and writes the log whether or not that succeeds. Returns the lines to show."""
        log = [self._command_line()]
        try:
            for line in self.run(progress):
                log.append(line)
        except RoundelError as error:
            with suppress(FileError):
                self._write_log([*log, f"error: {error}"])
            raise
        try:
            self._write_log(log)
        except FileError as error:
            warn(str(error))
        return log if self.verbose else log[1:]

    def _command_line(self) -> str:
        words = [self.name]
        for name, known in self.known_keys().items():
            given = self._given(name)
            for value in given if known.repeats else [given]:
                if value is True:
                    words.append(f"--{known.name}")
                elif value is not False and value not in (None, ""):
                    words += [f"--{known.name}", str(value)]
        return shlex.join(words)

    def _given(self, name: str) -> Any:
        return getattr(self, name)

    def _write_log(self, lines: list[str]) -> None:
        if self.logged_file is not None:
            with replacing(f"{self.logged_file.absolute()}.log") as file:
                file.writelines(f"{line}\n".encode(errors="backslashreplace") for line in lines)


@dataclass(frozen=True, kw_only=True)
class Conversion(Tool):
    input_path: Path = key("The model to read.", short="i")
    output_path: Path = key("Where to write.", short="o")

    @property
    def logged_file(self) -> Path:
        return self.output_path

    def intermediate(self, named_for: Path, suffix: str) -> Path:
        return self.output_path.parent / (named_for.stem + suffix)


def write_circle(model: Model, path: Path, *, external_buffers: bool = False) -> str:
    """ONE writes Circle whatever the name. Returns the line that reports it."""
    with replacing(path) as file:
        file.writelines(file_pieces(model, Dialect.CIRCLE, external_buffers=external_buffers))
        size = file.tell()
    return f"Wrote {path} ({size:,} bytes)"


def warn(text: str) -> None:
    warnings.warn(text, stacklevel=1)

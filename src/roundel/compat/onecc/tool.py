"""Defines the base classes of ONE's tools, which parse their keys and write a log."""
# ruff: noqa: RUF009 (`key` makes a field)

import shlex
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from roundel.compat.onecc.keys import Entries, Key, key, keys_of, normalize_key, unknown
from roundel.errors import FileError, OptionError, RoundelError
from roundel.files import replacing
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.writer import file_pieces
from roundel.ir import Model
from roundel.progress import Progress


@dataclass(frozen=True, kw_only=True)
class Tool:
    """A tool with its keys set. A subclass's docstring is its `--help` text."""

    name: ClassVar[str]
    example: ClassVar[str]
    #: Keys of a related tool that ONE's own files include. They are ignored with a warning.
    ignored_keys: ClassVar[Collection[str]] = ()

    verbose: bool = key("Show the log as well as writing it.", False, short="V")

    @classmethod
    def known_keys(cls) -> dict[str, Key]:
        return keys_of(cls)

    @classmethod
    def of(cls, entries: Entries) -> Self:
        return cls(**cls._values(entries))

    @classmethod
    def _values(cls, entries: Entries) -> dict[str, Any]:
        """Parses the entries. An empty value counts as absent, unless the key is a flag."""
        keys, values = cls.known_keys(), dict[str, Any]()
        for spelling, text in entries.items():
            name = normalize_key(spelling)
            if name in keys and (text or keys[name].kind is bool):
                value = keys[name].value(text)
                if values.setdefault(name, value) != value:
                    raise OptionError(f"it gives {spelling!r:.80} twice")
            elif name in cls.ignored_keys and name not in keys:
                warn(f"{spelling} has no effect on {cls.name}")
            elif name not in keys:
                raise unknown("key", spelling, [known.name for known in keys.values()])
        if missing := [k.name for name, k in keys.items() if k.required and name not in values]:
            raise OptionError(f"it needs {' and '.join(missing)}")
        return values

    @property
    def logged_file(self) -> Path | None:
        """The path that the log is named after, with `.log` added."""
        return None

    def run(self, progress: Progress) -> Iterator[str]:
        """Does the work, and yields the lines of the log."""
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
        arguments = [self.name]
        for name, known in self.known_keys().items():
            setting = self._value_of(name)
            for value in setting if known.repeats else [setting]:
                if value is True:
                    arguments.append(f"--{known.name}")
                elif value is not False and value not in (None, ""):
                    arguments += [f"--{known.name}", str(value)]
        return shlex.join(arguments)

    def _value_of(self, name: str) -> Any:
        return getattr(self, name)

    def _write_log(self, lines: list[str]) -> None:
        if self.logged_file is not None:
            with replacing(f"{self.logged_file.absolute()}.log") as file:
                file.writelines(f"{line}\n".encode(errors="backslashreplace") for line in lines)


@dataclass(frozen=True, kw_only=True)
class Conversion(Tool):
    """A tool that reads one model and writes one result."""

    input_path: Path = key("The model to read.", short="i")
    output_path: Path = key("Where to write.", short="o")

    @property
    def logged_file(self) -> Path:
        return self.output_path

    def intermediate(self, named_for: Path, suffix: str) -> Path:
        return self.output_path.parent / (named_for.stem + suffix)


def write_circle(model: Model, path: Path, *, external_buffers: bool = False) -> str:
    """Writes Circle whatever the suffix, as ONE does, and returns the line for the log."""
    with replacing(path) as file:
        file.writelines(file_pieces(model, Dialect.CIRCLE, external_buffers=external_buffers))
        size = file.tell()
    return f"Wrote {path} ({size:,} bytes)"


def warn(text: str) -> None:
    warnings.warn(text, stacklevel=1)

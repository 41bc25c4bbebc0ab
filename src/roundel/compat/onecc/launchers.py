"""Implements the tools that only start a vendor's program, which they do without a shell."""

import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from roundel.compat.onecc.keys import Entries, Key, key, normalize_key, split_list, unknown
from roundel.compat.onecc.tool import Tool
from roundel.errors import OptionError, RoundelError, UnsupportedError, nearest_hint
from roundel.progress import Progress


def _launch(program: str, arguments: Sequence[str]) -> None:
    path = shutil.which(program)
    if path is None:
        raise OptionError(
            f"the program {program!r:.200} is not installed", remedy="put its folder on the PATH"
        )
    sys.stdout.flush()
    try:
        status = subprocess.run([path, *arguments], check=False).returncode
    except OSError as error:
        raise RoundelError(f"cannot start {path}: {error.strerror}") from error
    if status:
        ending = f"failed with status {status}" if status > 0 else f"was ended by signal {-status}"
        raise RoundelError(f"{program} {ending}")


@dataclass(frozen=True, kw_only=True)
class Launcher(Tool):
    command: str = key("The program's arguments, split at white space.", "")
    #: The program's arguments from the command line.
    arguments: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Backend(Launcher):
    """Runs one `backend` with its `command`, or several `backends`, each with its own key."""

    program_suffix: ClassVar[str]

    backend: str = key("The backend to run.", "", short="b")
    backends: str = key("Comma-separated backends. Each name is also a key for its command.", "")
    target: str = key("Passed to the backend as --target NAME.", "", short="T")
    #: The command's arguments for each backend that is to run.
    commands: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, entries: Entries) -> Self:
        normalized = {normalize_key(name): text for name, text in entries.items()}
        if normalized.get("backend") and normalized.get("backends"):
            raise OptionError("it has both backend and backends", remedy="keep one of them")
        if normalized.get("target") and not (
            normalized.get("backend") or normalized.get("backends")
        ):
            raise UnsupportedError(
                f"the target {normalized['target']!r:.80} would need ONE's target files and "
                "command schemas, which Roundel does not read",
                remedy="name the backend and its command",
            )
        listed = split_list(str(Key("backends", str).value(normalized.get("backends", ""))))
        commands = {
            name: str(Key(name, str).value(normalized.get(normalize_key(name), "")))
            for name in listed
        }
        own = {
            k: v for k, v in entries.items() if not listed or normalize_key(k) in cls.known_keys()
        }
        # Any other key may be the command of a backend that is off the list for now.
        missing = [
            name for name in (*cls.known_keys(), *listed) if normalize_key(name) not in normalized
        ]
        for name in (name for name in entries if name not in own):
            if normalize_key(name) not in map(normalize_key, listed) and nearest_hint(
                name, missing
            ):
                raise unknown("key", name, missing)
        tool = super().of(own)
        if tool.backend:
            commands = {tool.backend: tool.command}
        return replace(tool, commands={name: text.split() for name, text in commands.items()})

    def with_overrides(self, backend: str | None, arguments: Sequence[str] = ()) -> Self:
        """Applies the backend and the arguments that the command line gives, if any."""
        if backend and self.commands and backend not in self.commands:
            raise OptionError(
                f"it has no command for the backend {backend!r:.80}",
                remedy=f"choose from {', '.join(self.commands):.200}",
            )
        names = [backend] if backend else list(self.commands)
        if not names:
            raise OptionError("it needs backend or backends")
        if arguments and len(names) > 1:
            raise OptionError(
                "it has several backends", remedy="choose one for the command with -b"
            )
        commands = {name: list(arguments) or self.commands.get(name, []) for name in names}
        for name in (name for name in names if not commands[name]):
            raise OptionError(f"it has no command for the backend {name!r:.80}")
        return replace(self, commands=commands)

    def run(self, progress: Progress) -> Iterator[str]:
        target = ["--target", self.target] if self.target else []
        for name, arguments in self.commands.items():
            _launch(name + self.program_suffix, [*target, *arguments])
        yield from ()


@dataclass(frozen=True, kw_only=True)
class Codegen(Backend):
    """Run a vendor's compiler, which is the program BACKEND-compile."""

    name = "one-codegen"
    example = "-b npu -- -o kws.bin kws.circle"
    program_suffix = "-compile"


@dataclass(frozen=True, kw_only=True)
class Profile(Backend):
    """Run a vendor's profiler, which is the program BACKEND-profile."""

    name = "one-profile"
    example = "-b npu -- kws.bin"
    program_suffix = "-profile"


@dataclass(frozen=True, kw_only=True)
class Infer(Launcher):
    """Run a vendor's inference driver, and then a Python script if one is named."""

    name = "one-infer"
    example = "-d npu-infer -- kws.bin"

    driver: str = key("The program to run.", short="d")
    post_process: str = key(
        "A Python script to run afterwards, with its arguments.", "", spelling="post-process"
    )

    def run(self, progress: Progress) -> Iterator[str]:
        _launch(self.driver, [*self.arguments, *self.command.split()])
        if self.post_process:
            _launch(sys.executable, self.post_process.split())
        yield from ()

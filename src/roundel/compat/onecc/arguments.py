"""Parses `onecc` subcommands, whose options are the tools' keys as ONE spells them."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from roundel import __version__
from roundel.compat.onecc.configuration import Configuration
from roundel.compat.onecc.keys import Key, unknown
from roundel.compat.onecc.launchers import Launcher
from roundel.compat.onecc.optimize import Optimize
from roundel.compat.onecc.plan import TOOLS, Overrides, ToolStep, build_tool, entries_for, overlay
from roundel.compat.onecc.quantize import CreateQuantDataset
from roundel.compat.onecc.tool import Tool
from roundel.errors import OptionError, located

_COMMANDS = {name.removeprefix("one-").replace("-", " "): tool for name, tool in TOOLS.items()}
_COMMANDS["create-quant-dataset"] = CreateQuantDataset
#: On a command line, everything that a launcher does not know belongs to its program.
_ONLY_IN_FILES = ("command", "backends")
_FILE_FLAGS = {".cfg": "-C", ".json": "-W"}


class UsageError(OptionError):
    """A command line has the wrong form."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message, remedy=f"see {self.prog} --help")


def plan_command(words: Sequence[str], overrides: Overrides) -> ToolStep:
    """Returns the step for a command line, whose first words name the command."""
    length = 2 if words[0] == "import" else 1
    command, words = " ".join(words[:length]), list(words[length:])
    if flag := _FILE_FLAGS.get(Path(command).suffix.lower()):
        raise UsageError(f"{command} is not a command", remedy=f"put {flag} before it")
    if command not in _COMMANDS:
        raise _as_usage(unknown("command", command, _COMMANDS))
    tool_type = _COMMANDS[command]
    end = words.index("--") if "--" in words else len(words)
    options, others = _parser(command, tool_type).parse_known_args(words[:end])
    others += words[end + 1 :]
    if others and not issubclass(tool_type, Launcher):
        raise _as_usage(
            unknown("option", others[0], [f"--{k.name}" for k in tool_type.known_keys().values()])
        )
    entries = vars(options)
    path, section = entries.pop("config", None), entries.pop("section", None)
    if section and not path:
        raise UsageError("-S names a section, but no -C names the file")
    overrides = Overrides(
        entries.pop("preset", overrides.preset),
        entries.pop("backend", overrides.backend),
        entries.pop("target", overrides.target),
        overrides.verbose,
    )
    location = tool_type.name
    if path:
        configuration, section = Configuration(Path(path)), section or tool_type.name
        with located(path):
            entries = dict(overlay(entries_for(tool_type, configuration, section), entries))
        location = f"{path}: [{section}]"
    try:
        with located(location):
            return ToolStep(build_tool(tool_type, entries, overrides, others), location)
    except OptionError as error:
        raise error if path else _as_usage(error) from None


def _as_usage(error: OptionError) -> UsageError:
    return UsageError(str(error))


def _parser(command: str, tool_type: type[Tool]) -> _Parser:
    program = f"roundel onecc {command}"
    trailing = " [--] [ARGUMENTS]" if issubclass(tool_type, Launcher) else ""
    parser = _Parser(
        program,
        usage=f"{program} [OPTIONS]{trailing}",
        description=tool_type.__doc__,
        epilog=f"Example: {program} {tool_type.example}",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("-v", "--version", action="version", version=f"roundel {__version__}")
    parser.add_argument(
        "-C", "--config", metavar="FILE", help="Read more options from a .cfg file."
    )
    parser.add_argument(
        "-S", "--section", metavar="NAME", help=f"The section to read. Default: [{tool_type.name}]."
    )
    if tool_type is Optimize:
        parser.add_argument(
            "-O", dest="preset", type="O{}".format, metavar="NAME", help="A preset, as in -O1."
        )
    for name, key in tool_type.known_keys().items():
        if not (issubclass(tool_type, Launcher) and name in _ONLY_IN_FILES):
            _add_option(parser, name, key)
    return parser


def _add_option(parser: _Parser, name: str, key: Key) -> None:
    short = [f"-{key.short}"] if key.short else []
    flags = dict.fromkeys([*short, f"--{key.name}", f"--{name}"])
    settings: dict[str, Any] = {
        "action": "append" if key.repeats else "store",
        "metavar": "|".join(key.choices) or "VALUE",
    }
    if key.kind is bool:
        settings = {"action": "store_const", "const": "True"}
    parser.add_argument(*flags, dest=name, help=key.about.replace("%", "%%"), **settings)
    for choice in key.choices if key.bare_choices else ():
        about = f"Short for --{name} {choice}."
        parser.add_argument(
            f"--{choice}", dest=name, action="store_const", const=choice, help=about
        )

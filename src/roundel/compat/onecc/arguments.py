"""The subcommand forms, whose options are the tools' keys as ONE spells them."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from roundel import __version__
from roundel.compat.onecc.configuration import Configuration
from roundel.compat.onecc.keys import Key, unknown
from roundel.compat.onecc.launching import Launcher
from roundel.compat.onecc.optimizing import Optimize
from roundel.compat.onecc.plan import TOOLS, Choices, Step, configured, entries_for, overlaid
from roundel.compat.onecc.quantizing import CreateQuantDataset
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


def plan_command(words: Sequence[str], choices: Choices) -> Step:
    """`words` start with the name of the command."""
    length = 2 if words[0] == "import" else 1
    command, words = " ".join(words[:length]), list(words[length:])
    if flag := _FILE_FLAGS.get(Path(command).suffix.lower()):
        raise UsageError(f"{command} is no command", remedy=f"put {flag} before it")
    if command not in _COMMANDS:
        raise _as_usage(unknown("command", command, _COMMANDS))
    kind = _COMMANDS[command]
    end = words.index("--") if "--" in words else len(words)
    options, others = _parser(command, kind).parse_known_args(words[:end])
    others += words[end + 1 :]
    if others and not issubclass(kind, Launcher):
        raise _as_usage(
            unknown("option", others[0], [f"--{k.name}" for k in kind.known_keys().values()])
        )
    given = vars(options)
    path, section = given.pop("config", None), given.pop("section", None)
    if section and not path:
        raise UsageError("-S names a section, but no -C names the file")
    choices = Choices(
        given.pop("preset", choices.preset),
        given.pop("backend", choices.backend),
        given.pop("target", choices.target),
        choices.verbose,
    )
    place = kind.name
    if path:
        configuration, section = Configuration(Path(path)), section or kind.name
        with located(path):
            given = dict(overlaid(entries_for(kind, configuration, section), given))
        place = f"{path}: [{section}]"
    try:
        with located(place):
            return Step(configured(kind, given, choices, others), place)
    except OptionError as error:
        raise error if path else _as_usage(error) from None


def _as_usage(error: OptionError) -> UsageError:
    return UsageError(str(error))


def _parser(command: str, kind: type[Tool]) -> _Parser:
    program = f"roundel onecc {command}"
    parser = _Parser(
        program,
        usage=f"{program} [OPTIONS]" + " [--] [ARGUMENTS]" * issubclass(kind, Launcher),
        description=kind.__doc__,
        epilog=f"Example: {program} {kind.example}",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("-v", "--version", action="version", version=f"roundel {__version__}")
    parser.add_argument("-C", "--config", metavar="FILE", help="Take more keys from a .cfg file.")
    parser.add_argument("-S", "--section", metavar="NAME", help=f"In place of [{kind.name}].")
    if kind is Optimize:
        parser.add_argument(
            "-O", dest="preset", type="O{}".format, metavar="NAME", help="A preset, as in -O1."
        )
    for name, key in kind.known_keys().items():
        if not (issubclass(kind, Launcher) and name in _ONLY_IN_FILES):
            _add_option(parser, name, key)
    return parser


def _add_option(parser: _Parser, name: str, key: Key) -> None:
    flags = dict.fromkeys([f"-{key.short}"] * bool(key.short) + [f"--{key.name}", f"--{name}"])
    manner: dict[str, Any] = {
        "action": "append" if key.repeats else "store",
        "metavar": "|".join(key.choices) or "VALUE",
    }
    if key.kind is bool:
        manner = {"action": "store_const", "const": "True"}
    parser.add_argument(*flags, dest=name, help=key.about.replace("%", "%%"), **manner)
    for choice in key.choices if key.bare_choices else ():
        about = f"Short for --{name} {choice}."
        parser.add_argument(
            f"--{choice}", dest=name, action="store_const", const=choice, help=about
        )

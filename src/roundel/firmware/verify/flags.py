"""Parses the user's compiler flags, and selects those that each part of a build takes."""

import os
import shlex
from collections.abc import Sequence

from roundel.errors import OptionError

#: Flags that change the instruction set or the calling convention, on which all objects must agree.
_ABI_PREFIXES = "-m", "-ffixed-", "-fshort-", "-fno-short-", "--target="
_POSITION_INDEPENDENT = "-fpic", "-fpie", "-fno-pic", "-fno-pie"
#: Instrumentation, and flags whose value is the next word.
_NOT_ABI = "-mllvm", "-meabi", "-mfentry", "-mrecord-mcount", "-mnop-mcount"
_LINKER_PREFIXES = "-Wl,", "-l", "-L"
_RESERVING_R9 = "-ffixed-r9", "-ffixed-sb", "-ffixed-v6", "-frwpi"


def split_command(command: str, what: str) -> list[str]:
    """Splits words as a shell does. On Windows a backslash is part of a path, and no escape."""
    try:
        return shlex.split(command.replace("\\", "/") if os.name == "nt" else command)
    except ValueError as error:
        raise OptionError(f"cannot read {what} {command!r}: {error}") from error


def parse_flags(cflags: object) -> tuple[str, ...]:
    """Parses flags from text as it would be typed, or from a list with one word in each item."""
    words = split_command(cflags, "the compiler's flags") if isinstance(cflags, str) else cflags
    if words is None:
        return ()
    if not isinstance(words, list | tuple) or not all(
        isinstance(word, str) and "\0" not in word for word in words
    ):
        raise OptionError(
            f"cflags is {cflags!r:.60}, but must be text or a list of flags",
            remedy='write "-Os -ffixed-r9"',
        )
    return tuple(words)


def for_compiler(flags: Sequence[str]) -> list[str]:
    """Leaves out the linker's flags, which Clang warns of when it only compiles."""
    return [flag for flag in flags if not flag.startswith(_LINKER_PREFIXES)]


def for_harness(flags: Sequence[str]) -> tuple[str, ...]:
    """Keeps the ABI's flags. The harness is not instrumented, so that it measures the model."""
    kept = [
        flag
        for flag in flags
        if (flag.startswith(_ABI_PREFIXES) and flag not in _NOT_ABI)
        or flag.lower() in _POSITION_INDEPENDENT
    ]
    # The harness has variables, but sets up no static base for them.
    return (*kept, "-ffixed-r9") if "-frwpi" in flags else tuple(kept)


def not_overridden(defaults: Sequence[str], flags: Sequence[str]) -> list[str]:
    """Drops the defaults that the flags set anew. Given both, GCC links the wrong libraries."""
    given = {flag.partition("=")[0] for flag in flags if "=" in flag}
    return [default for default in defaults if default.partition("=")[0] not in given]


def reserves_r9(flags: Sequence[str]) -> bool:
    """Whether Arm code built with these flags must never write r9."""
    base = last_value(flags, "-mpic-register=") or "r9"
    is_pic_base = "-msingle-pic-base" in flags and base in ("r9", "sb")
    return is_pic_base or any(flag in _RESERVING_R9 for flag in flags)


def last_value(flags: Sequence[str], prefix: str) -> str | None:
    """Returns the value of the last flag with that prefix, which is the one that counts."""
    return next((f.removeprefix(prefix) for f in reversed(flags) if f.startswith(prefix)), None)

"""Parses INI files as ONE's tools do, without interpolation and mostly ignoring indentation."""

import configparser
import re
from collections.abc import Iterable, Iterator

from roundel.errors import FileError
from roundel.formats.content import Content
from roundel.formats.documents import without_repeats

# An indented line that starts neither a section nor an entry.
_CONTINUATION = re.compile(r"\s++(?!\[|\w[\w-]*+\s*+[=:])")
_QUOTED = re.compile(r"""\A(["'])([^"']*)\1\Z""")


class _Parser(configparser.ConfigParser):
    """A linear-time ConfigParser. The library's is quadratic in blanks and in malformed lines."""

    def __init__(self, delimiters: str, comment_marks: str) -> None:
        # Any line matches, and a wrong one has no key.
        key = rf"[^{delimiters}]++(?=[{delimiters}])|"
        self.OPTCRE = re.compile(rf"(?P<option>{key})(?P<vi>.?)(?P<value>.*)")  # type: ignore[misc]
        self._current_line = 0, ""
        super().__init__(
            inline_comment_prefixes=list(comment_marks), interpolation=None, default_section=""
        )

    def tracking_lines(self, lines: Iterable[str]) -> Iterator[str]:
        for number, line in enumerate(lines, 1):
            self._current_line = number, line
            yield line

    def optionxform(self, optionstr: str) -> str:
        if not optionstr:
            number, line = self._current_line
            raise FileError(f"line {number} is not KEY=VALUE: {line!r:.80}")
        return optionstr


def parse_ini(
    content: Content, *, by_hand: bool = False, as_python: bool = False
) -> dict[str, dict[str, str]]:
    """Returns the sections by their names in lower case. Keys keep their case.

    In a file that is written `by_hand`, a value may be in quotes or have a comment after it.
    Only `=` assigns, unless `as_python`: then so does `:`, and a value may go on in indented lines.
    """
    try:
        lines = [
            line if as_python and _CONTINUATION.match(line) else line.strip()
            for line in str(content, "utf-8-sig").splitlines()
        ]
        parser = _Parser("=:" if as_python else "=", "#;" if by_hand else "")
        parser.read_file(parser.tracking_lines(lines))
    except UnicodeDecodeError as error:
        raise FileError("it is not text in UTF-8") from error
    except configparser.MissingSectionHeaderError as error:
        raise FileError(f"line {error.lineno} comes before any [section]") from error
    except configparser.DuplicateOptionError as error:
        raise FileError(f"line {error.lineno} gives {error.option!r:.80} again") from error
    except configparser.DuplicateSectionError as error:
        raise FileError(f"line {error.lineno} starts [{error.section:.80}] again") from error
    sections: dict[str, dict[str, str]] = {}
    for name in parser.sections():
        entries = dict(parser.items(name, raw=True))
        if by_hand:
            entries = {key: _QUOTED.sub(r"\2", value) for key, value in entries.items()}
        if sections.setdefault(name.strip().lower(), entries) is not entries:
            raise FileError(f"it has the section [{name:.80}] twice")
    return sections


def in_lower_case(section: dict[str, str]) -> dict[str, str]:
    """Lowers the case of a section's keys, for sections whose keys are keywords."""
    return without_repeats(section.items(), str.lower)

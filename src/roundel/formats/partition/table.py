"""Parses a `.part` file, which assigns each node to a backend."""

import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from roundel.errors import FileError, OptionError, located, nearest_hint
from roundel.files import PathLike
from roundel.formats.documents import read_document
from roundel.formats.flatbuffer import schema
from roundel.formats.ini import in_lower_case, parse_ini
from roundel.ir import Node

_SETTINGS = ("backends", "default", "comply")
_SECTIONS = ("opcode", "opname")


class PartitionTable(NamedTuple):
    default: str
    #: Whether the keys of `rules` are names of nodes. If not, they are operators in lower case.
    by_name: bool
    rules: Mapping[str, str]

    def backends_of(self, nodes: Sequence[Node]) -> dict[Node, str]:
        """Returns each node's backend. A rule that looks misspelled only warns, since one table may
        serve many models.
        """
        keys = {node: self._keys(node) for node in nodes}
        known = {key for found in keys.values() for key in found}
        if not self.by_name:
            known.update(map(str.lower, schema.enum_codes("BuiltinOperator")))
        self._warn_of_unknown(known)
        return {
            node: next((self.rules[key] for key in found if key in self.rules), self.default)
            for node, found in keys.items()
        }

    def _keys(self, node: Node) -> list[str]:
        if self.by_name:
            return [tensor.name for tensor in node.outputs]
        return [code.lower() for code in (node.custom_code, node.op) if code]

    def _warn_of_unknown(self, known: Collection[str]) -> None:
        spell = str if self.by_name else str.upper
        if unknown := [spell(key) for key in self.rules if key not in known]:
            what = "node" if self.by_name else "operator"
            problem = f"no {what} is named {unknown[0]!r:.200}, so its rule does nothing"
            others = f" (nor do {len(unknown) - 1} more)" if len(unknown) > 1 else ""
            hint = nearest_hint(unknown[0], map(spell, known))
            warnings.warn(problem + others + (f"; {hint}" if hint else ""), stacklevel=1)


def read_table(
    path: PathLike, backends: Iterable[str] | None = None, default: str | None = None
) -> PartitionTable:
    """Reads a `.part` file. `backends` and `default` override the file's."""
    content = read_document(path)
    with located(path):
        sections = parse_ini(content, by_hand=True)
        settings = _settings(sections)
        comply = _comply(settings, sections)
        rules = sections.get(comply, {})
        rules = rules if comply == "opname" else in_lower_case(rules)
        choices = _Backends([settings.get("backends", "")] if backends is None else backends)
        overriding = rules.pop("_", None)
        default = default or overriding or settings.get("default")
        if not default:
            raise FileError("it names no default backend", remedy="add default= to [partition]")
        return PartitionTable(
            choices.named(default, "the default"),
            comply == "opname",
            {key: choices.named(name, f"that of {key!r:.200}") for key, name in rules.items()},
        )


def _settings(sections: Mapping[str, dict[str, str]]) -> dict[str, str]:
    if "partition" not in sections:
        raise FileError("it has no section [partition]")
    settings = in_lower_case(sections["partition"])
    for what, names, known in (
        ("section", sections, ("partition", *_SECTIONS)),
        ("setting", settings, _SETTINGS),
    ):
        for name in names:
            if name not in known:
                remedy = f"choose from {', '.join(known)}"
                raise FileError(f"it has the unknown {what} {name!r:.80}", remedy=remedy)
    return settings


def _comply(settings: Mapping[str, str], sections: Mapping[str, dict[str, str]]) -> str:
    """Returns the name of the section with the rules, which is implied if only one has any."""
    filled = [name for name in _SECTIONS if sections.get(name)]
    implied: str = "" if len(filled) > 1 else next(iter(filled), "opcode")
    comply = settings.get("comply", implied).lower()
    if comply not in _SECTIONS:
        raise FileError(f"`comply` is {comply!r:.80}, but must be opcode or opname")
    if filled and comply not in sections:
        raise FileError(f"`comply` is {comply}, but the rules are in [{filled[0].upper()}]")
    return comply


class _Backends:
    def __init__(self, lists: Iterable[str]) -> None:
        names = [name for listed in lists for name in re.findall(r"[^,;\s]+", listed)]
        if not names:
            raise OptionError("no backends are listed", remedy="add backends= to [partition]")
        for name in names:
            # It becomes part of a file's name.
            if not re.fullmatch(r"[\w.+-]{1,64}", name):
                raise OptionError(
                    f"{name!r:.80} cannot name a backend",
                    remedy="use up to 64 letters, digits and signs among _.+-",
                )
        self._spellings: dict[str, str] = {name.lower(): name for name in names}

    def named(self, name: str, role: str) -> str:
        if name.strip().lower() not in self._spellings:
            raise OptionError(
                f"the backend {name!r:.80}, {role}, is not listed",
                remedy=f"choose from {', '.join(self._spellings.values()):.200}",
            )
        return self._spellings[name.strip().lower()]

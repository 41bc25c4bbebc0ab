"""Matches named arrays and files to a model's inputs, so that none is fed to another's input."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from roundel.compiler.program import Port
from roundel.data.description import Description
from roundel.errors import InputError

#: A key among named arrays, or a file.
Name = str | Path


def _words(name: str) -> str:
    """Lower-case words between spaces, without what TensorFlow's converter adds to a name."""
    plain = name.removeprefix("serving_default_").removesuffix(":0")
    return " ".join(re.findall(r"[^\W\d_]+|\d+", plain.casefold()))


class InputNames:
    def __init__(self, ports: Sequence[Port], description: Description | None = None) -> None:
        self.ports, self._description = ports, description or Description()

    @cached_property
    def _spellings(self) -> list[set[str]]:
        return [
            set(map(_words, [port.name, *self._description.aliases(number)])) - {""}
            for number, port in enumerate(self.ports)
        ]

    def named(self, name: Name) -> int | None:
        """The one input that has this name, exactly or else but for case and punctuation."""
        text = name.stem if isinstance(name, Path) else str(name)
        found = [n for n, port in enumerate(self.ports) if port.name == text]
        found = found or [n for n, own in enumerate(self._spellings) if _words(text) in own]
        return found[0] if len(found) == 1 else None

    def mentioned(self, name: Name) -> int | None:
        """The one input whose name is a part of this one, or is the name of the file's folder."""
        words = f" {_words(name.stem if isinstance(name, Path) else str(name))} "
        found = {
            spelling: number
            for number, own in enumerate(self._spellings)
            for spelling in own
            if f" {spelling} " in words and not spelling.isdecimal()
        }
        # The name `attention_mask_0` mentions `attention_mask`, and not `mask` as well.
        longest = {n for s, n in found.items() if not any(s != t and s in t for t in found)}
        if not longest and isinstance(name, Path):
            return self.named(name.parent.name)
        return longest.pop() if len(longest) == 1 else None

    def claims(self, names: Sequence[Name]) -> dict[int, int]:
        """For each input that one of the names stands for, the position of that name."""
        claims: dict[int, int] = {}
        for position, name in enumerate(names):
            if (number := self.named(name)) is None:
                continue
            if number in claims:
                raise InputError(
                    f"both {names[claims[number]]} and {name} bear the name of input "
                    f"{self.ports[number]}",
                    remedy=self._remedy,
                )
            claims[number] = position
        rest = [position for position in range(len(names)) if position not in claims.values()]
        mentions = [self.mentioned(names[position]) for position in rest]
        for position, number in zip(rest, mentions, strict=True):
            if number is not None and mentions.count(number) == 1:
                claims.setdefault(number, position)
        return claims

    def order(self, names: Sequence[Name]) -> list[int]:
        """For each input, the position of its array. There must be a name for each input.

        Arrays that bear no input's name keep their places, or one takes the only input left.
        """
        if len(self.ports) < 2 or list(names) == [port.name for port in self.ports]:
            return list(range(len(names)))
        claims = self.claims(names)
        if all(number == position for number, position in claims.items()):
            return list(range(len(names)))
        rest = [position for position in range(len(names)) if position not in claims.values()]
        if len(rest) > 1 or (rest and self._counts_otherwise(names[rest[0]], claims)):
            number, position = next(claim for claim in claims.items() if claim[0] != claim[1])
            raise InputError(
                f"{names[position]} bears the name of input {self.ports[number]} but is not in its "
                f"place, and it is not clear which input {names[rest[0]]} is for",
                remedy=self._remedy,
            )
        return [claims[n] if n in claims else rest[0] for n in range(len(names))]

    def _counts_otherwise(self, name: Name, claims: dict[int, int]) -> bool:
        """Whether the names may be positions, as `input_0` and `input_1` for inputs 1 and 2."""
        words = _words(name.stem if isinstance(name, Path) else str(name))
        stem = words.rstrip("0123456789")
        taken = (spelling for number in claims for spelling in self._spellings[number])
        return stem != words and any(other.rstrip("0123456789") == stem for other in taken)

    @property
    def _remedy(self) -> str:
        return f"name each after its input: {', '.join(repr(port.name) for port in self.ports)}"

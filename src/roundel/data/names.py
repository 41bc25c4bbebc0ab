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


def _normalize(name: str) -> str:
    """Normalizes a name to lower-case words, without what TensorFlow's converter adds to it."""
    plain = name.removeprefix("serving_default_").removesuffix(":0")
    return " ".join(re.findall(r"[^\W\d_]+|\d+", plain.casefold()))


class InputNames:
    """Matches names to inputs, exactly or by normalized tensor and signature names."""

    def __init__(self, ports: Sequence[Port], description: Description | None = None) -> None:
        self.ports, self._description = ports, description or Description()

    @cached_property
    def _normalized_names(self) -> list[set[str]]:
        return [
            set(map(_normalize, [port.name, *self._description.aliases(number)])) - {""}
            for number, port in enumerate(self.ports)
        ]

    def named(self, name: Name) -> int | None:
        """Returns the one input with this name, exactly or else ignoring case and punctuation."""
        text = name.stem if isinstance(name, Path) else str(name)
        found = [n for n, port in enumerate(self.ports) if port.name == text]
        found = found or [
            n for n, own in enumerate(self._normalized_names) if _normalize(text) in own
        ]
        return found[0] if len(found) == 1 else None

    def mentioned(self, name: Name) -> int | None:
        """Returns the one input whose name is part of this one, or names the file's folder."""
        words = f" {_normalize(name.stem if isinstance(name, Path) else str(name))} "
        found = {
            alias: number
            for number, own in enumerate(self._normalized_names)
            for alias in own
            if f" {alias} " in words and not alias.isdecimal()
        }
        # The name `attention_mask_0` mentions `attention_mask`, and not `mask` as well.
        longest = {n for s, n in found.items() if not any(s != t and s in t for t in found)}
        if not longest and isinstance(name, Path):
            return self.named(name.parent.name)
        return longest.pop() if len(longest) == 1 else None

    def matches(self, names: Sequence[Name]) -> dict[int, int]:
        """Maps each input that one of the names refers to, to the position of that name."""
        matches: dict[int, int] = {}
        for position, name in enumerate(names):
            if (number := self.named(name)) is None:
                continue
            if number in matches:
                raise InputError(
                    f"both {names[matches[number]]} and {name} bear the name of input "
                    f"{self.ports[number]}",
                    remedy=self._remedy,
                )
            matches[number] = position
        rest = [position for position in range(len(names)) if position not in matches.values()]
        mentions = [self.mentioned(names[position]) for position in rest]
        for position, number in zip(rest, mentions, strict=True):
            if number is not None and mentions.count(number) == 1:
                matches.setdefault(number, position)
        return matches

    def order(self, names: Sequence[Name]) -> list[int]:
        """Returns, for each input, the position of its array. There must be one name per input.

        Arrays that have no input's name keep their positions, or one takes the only input left.
        """
        if len(self.ports) < 2 or list(names) == [port.name for port in self.ports]:
            return list(range(len(names)))
        matches = self.matches(names)
        if all(number == position for number, position in matches.items()):
            return list(range(len(names)))
        rest = [position for position in range(len(names)) if position not in matches.values()]
        if len(rest) > 1 or (rest and self._may_be_positional(names[rest[0]], matches)):
            number, position = next(match for match in matches.items() if match[0] != match[1])
            raise InputError(
                f"{names[position]} bears the name of input {self.ports[number]} but is not in its "
                f"place, and it is not clear which input {names[rest[0]]} is for",
                remedy=self._remedy,
            )
        return [matches[n] if n in matches else rest[0] for n in range(len(names))]

    def _may_be_positional(self, name: Name, matches: dict[int, int]) -> bool:
        """Whether the names may be positions, as `input_0` and `input_1` for inputs 1 and 2."""
        words = _normalize(name.stem if isinstance(name, Path) else str(name))
        stem = words.rstrip("0123456789")
        taken = (alias for number in matches for alias in self._normalized_names[number])
        return stem != words and any(other.rstrip("0123456789") == stem for other in taken)

    @property
    def _remedy(self) -> str:
        return f"name each after its input: {', '.join(repr(port.name) for port in self.ports)}"

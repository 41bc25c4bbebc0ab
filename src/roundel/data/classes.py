"""Maps class names to indices, and refuses to guess where the usual conventions disagree."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias
from unicodedata import normalize

from roundel.data.description import Description
from roundel.data.listing import natural_sort_key
from roundel.data.text import read_text
from roundel.errors import FileError, InputError, OptionError, nearest_hint
from roundel.options import whole_number

#: One of the `CONVENTIONS`, or each name's number.
Classes: TypeAlias = str | dict[str, int]
CONVENTIONS = ("sorted", "numbers", "none")
#: What a job does with labels. It trains on them, exists to score by them, reports an accuracy
#: on the side, or ignores them.
LabelUse: TypeAlias = Literal["trained", "scored", "incidental", "unused"]

_MOST_SHOWN = 12
_CHOICES = (
    "give --classes sorted for the order of torchvision and Keras, --classes with all the names "
    "in the model's order (a,b,c or a file with one on each line), or --classes none for no labels"
)


@dataclass
class DataFindings:
    """Facts learned while opening the data, for reports and for data that must agree with it."""

    classes: dict[str, int] = field(default_factory=dict)
    #: Sentences on the samples that have no label.
    notes: list[str] = field(default_factory=list)
    sample_rate: int | None = None
    #: The header of the first table, without its column of labels.
    columns: list[str] = field(default_factory=list)


def parse_classes(classes: object) -> Classes:
    if isinstance(classes, str) and classes.strip().lower() in CONVENTIONS:
        return classes.strip().lower()
    if isinstance(classes, str | os.PathLike):
        classes = _parse_class_list(os.fsdecode(classes))
    if isinstance(classes, Mapping):
        return {
            str(k): whole_number(f"the number of class {k!r}", n, 0) for k, n in classes.items()
        }
    if not isinstance(classes, Iterable) or isinstance(classes, set | frozenset):
        raise OptionError(f"classes is {classes!r:.60}, but must be a list of names or a mapping")
    names = list(map(str, classes))
    # ImageNet's list has two cranes, so a repeated name is an error only if the data has it.
    counts = Counter(names)
    return {name: n for n, name in enumerate(names) if name and counts[name] == 1}


def _parse_class_list(text: str) -> list[str] | dict[str, int]:
    """Parses `a,b,c`, `a=0,c=2`, or the name of a file that has such an entry on each line."""
    if os.path.isfile(text):  # noqa: PTH113 (Path.is_file raises for a long list of names)
        if (content := read_text(text)) is None:
            raise FileError(f"{text} is not a text file of class names")
        if not (entries := content.strip().splitlines()):
            raise FileError(f"{text} has no class names", remedy="list one on each line")
    elif "," in text or "=" in text:
        entries = text.split(",")
    else:
        raise OptionError(f"there is no file of class names {text!r:.200}", remedy=_CHOICES)
    pairs = [entry.rpartition("=") for entry in entries if entry.strip()]
    if all(sign and number.strip().isdecimal() for _, sign, number in pairs):
        return {name.strip(): int(number) for name, _, number in pairs}
    return [entry.strip() for entry in entries]


def format_classes(numbers: Mapping[str, int], most: int = _MOST_SHOWN) -> str:
    pairs = [f"{name}={n}" for name, n in sorted(numbers.items(), key=lambda pair: pair[1])]
    return ", ".join(pairs[:most]) + (f" and {len(pairs) - most:,} more" if pairs[most:] else "")


class MissingClassesError(InputError):
    """The data has more or fewer classes than the model, so their order gives no indices."""


def number_classes(
    names: Collection[str], empty: Collection[str], requested: Classes | None, model: Description
) -> dict[str, int]:
    """Returns each class's index. `names` have samples, and `empty` are folders without any."""
    all_names = sorted({*names, *empty})
    by_sorting = _positions(all_names)
    is_numeric = all(name.isdecimal() and len(name) < 10 for name in names)
    if requested == "sorted":
        return by_sorting
    if requested == "numbers":
        if not is_numeric:
            raise OptionError("--classes numbers is given, but not every class's name is a number")
        return {name: int(name) for name in names}
    if isinstance(requested, dict):
        for name in sorted(set(names) - requested.keys()):
            raise InputError(
                f"the class {name!r} has no number of its own among {format_classes(requested)}",
                remedy=nearest_hint(name, requested) or "list every class once in --classes",
            )
        return requested
    labels = model.metadata.labels
    if all(labels.count(name) == 1 for name in names):
        return {name: labels.index(name) for name in names}

    _expect_distinct(names)
    others = {"without the empty folders": _positions(sorted(names))}
    if is_numeric:
        others["by their own numbers (--classes numbers)"] = {name: int(name) for name in names}
    else:
        counts = model.class_counts
        if counts and len(all_names) not in counts and len(names) not in counts:
            raise MissingClassesError(
                f"the data has {len(names)} classes but the model has {counts[0]}, "
                "so the order of their names does not give their numbers",
                remedy=_CHOICES,
            )
        naturally = sorted(all_names, key=lambda name: natural_sort_key(name.casefold()))
        others["as a file manager lists them"] = _positions(naturally)
    for convention, numbers in others.items():
        if differing := [name for name in names if numbers[name] != by_sorting[name]]:
            first, second = (
                format_classes({name: numbering[name] for name in sorted(differing)[:4]})
                for numbering in (by_sorting, numbers)
            )
            raise InputError(
                f"how are the classes numbered? torchvision's ImageFolder has {first}, "
                f"but {convention} they are {second}",
                remedy=_CHOICES,
            )
    return by_sorting


def _expect_distinct(names: Collection[str]) -> None:
    """Refuses near-duplicates such as `Dog` and `dog`, which would shift every later index."""
    seen: dict[str, str] = {}
    for name in sorted(names):
        plain = normalize("NFKC", name).casefold().strip(" .")
        if (other := seen.setdefault(plain, name)) != name:
            raise InputError(
                f"are {other!r} and {name!r} one class? Their names are almost the same",
                remedy=f"if they are one, spell them alike; if not, {_CHOICES}",
            )


def nested_classes_error(folder: object, inner: Collection[str]) -> InputError:
    shown = ", ".join(sorted(inner)[:3])
    return InputError(
        f"which folders of {folder} are the classes? Its folders all hold the same ones ({shown}), "
        "as the splits of a data set do",
        remedy=f"give one split as the data or, if the outer folders are the classes, {_CHOICES}",
    )


def _positions(names: Iterable[str]) -> dict[str, int]:
    return {name: position for position, name in enumerate(names)}

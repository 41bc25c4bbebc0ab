"""Reports the class names and label notes of the data, for the commands that take --data."""

from typing import TYPE_CHECKING

from roundel.cli.console import say

if TYPE_CHECKING:
    from roundel.data import Data


def classes_json(data: "Data | None") -> dict[str, object]:
    """Returns the JSON entries for the data's classes and notes, if it has either."""
    from roundel.data.request import context_of

    if data is None or not (context_of(data).findings.classes or context_of(data).findings.notes):
        return {}
    return {"classes": data.class_numbers, "data_notes": context_of(data).findings.notes}


def show_classes(data: "Data | None") -> None:
    from roundel.data.classes import format_classes
    from roundel.data.request import context_of

    if data is None:
        return
    if data.class_numbers:
        say(f"Classes: {format_classes(data.class_numbers, most=40)}")
    for note in context_of(data).findings.notes:
        say(note)

"""Prints the error of each part of the outputs that have several."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from roundel.cli.console import say, show_table

if TYPE_CHECKING:
    from roundel.api.diff import Difference


def show_parts(outputs: Iterable["Difference"]) -> None:
    rows = [
        [
            f"{output.name} {part.name}",
            part.kind,
            "{:.3g} to {:.3g}".format(*part.first_range),
            f"{part.error:.2%}",
            f"{part.max_error:.3g}",
        ]
        for output in outputs
        if len(output.parts) > 1
        for part in output.parts
    ]
    if rows:
        say()
        show_table(["Part", "Holds", "Range", ">Error", ">Largest error"], rows)

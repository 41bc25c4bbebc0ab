"""Verifies exports, and prints the Markdown tables of the firmware benchmarks."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import roundel


def verified(model: Path | roundel.Model, target: str, **options: Any) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        return roundel.export(model, folder, target, verify=True, **options)


def print_row(*cells: str) -> None:
    print("|" + "|".join(f" {cell} " if cell else " " for cell in cells) + "|", flush=True)


def print_header(labels: list[str], figures: list[str]) -> None:
    print_row(*labels, *figures)
    print("|" + "---|" * len(labels) + "--:|" * len(figures))

"""Parses the benchmarks' common arguments, prints their tables, and reports missed goals."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

MISSED = "**Goals missed:**"


def corpus_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("corpus", type=Path, help="the folder that holds models/*.tflite")
    return parser


def add_folder_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--folder", type=Path, default=Path("build/benchmarks"), help="keeps models between runs"
    )


def models_in(corpus: Path) -> Path:
    if not (models := corpus / "models").is_dir():
        sys.exit(f"there is no folder {models}; name the corpus, or set ROUNDEL_CORPUS for make")
    return models


def print_row(*cells: object) -> None:
    print("|" + "|".join(" " if cell == "" else f" {cell} " for cell in cells) + "|", flush=True)


def print_header(labels: Sequence[str], figures: Sequence[str]) -> None:
    """Starts a Markdown table, whose columns of figures are aligned to the right."""
    print_row(*labels, *figures)
    print("|" + "---|" * len(labels) + "--:|" * len(figures))


def unmet(goals: Mapping[str, object]) -> list[str]:
    return [goal for goal, is_met in goals.items() if not is_met]


def finish(missed: Sequence[str]) -> None:
    """Prints the missed goals, if any, and then exits with status 1."""
    if missed:
        print(f"\n{MISSED} {'; '.join(missed)}.")
        sys.exit(1)

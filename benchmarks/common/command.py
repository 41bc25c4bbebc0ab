"""Parses the benchmarks' common arguments, and reports missed goals."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

MISSED = "**Goals missed:**"


def corpus_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("corpus", type=Path, help="the folder that holds models/*.tflite")
    return parser


def models_in(corpus: Path) -> Path:
    if not (models := corpus / "models").is_dir():
        sys.exit(f"there is no folder {models}; name the corpus, or set ROUNDEL_CORPUS for make")
    return models


def finish(missed: Sequence[str]) -> None:
    """Prints the missed goals, if any, and then exits with status 1."""
    if missed:
        print(f"\n{MISSED} {'; '.join(missed)}.")
        sys.exit(1)

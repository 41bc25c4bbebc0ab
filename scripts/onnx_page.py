"""Prints docs/onnx.md with its list of operators made afresh, or with --write, updates it."""

import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path

import onnx

from roundel.formats.onnx.contrib import CONTRIB
from roundel.formats.onnx.converters import CONVERTERS
from roundel.formats.onnx.definitions import has_body

PAGE = Path(__file__).parents[1] / "docs" / "onnx.md"
HEADING = "## Operators\n"


def paragraph(title: str, names: Iterable[str]) -> str:
    return textwrap.fill(f"**{title}:** {', '.join(sorted(names))}.", 100)


def operator_list() -> str:
    schemas = [schema for schema in onnx.defs.get_all_schemas() if not schema.domain]
    others = [schema for schema in schemas if schema.name not in CONVERTERS]
    paragraphs = [
        "Generated from the converters by `make docs`.",
        paragraph("Converted", CONVERTERS),
        paragraph("From onnxruntime's tools", (op for _, op in CONTRIB)),
        paragraph(
            "Expanded by ONNX's own definition, if all that it uses is supported",
            (schema.name for schema in others if has_body(schema)),
        ),
        "Any other operator [loads as a custom one](#unknown-operators).",
    ]
    return "\n\n".join(paragraphs)


def main() -> None:
    page = f"{PAGE.read_text('utf-8').partition(HEADING)[0]}{HEADING}\n{operator_list()}\n"
    if "--write" in sys.argv:
        PAGE.write_text(page, "utf-8")
    else:
        sys.stdout.buffer.write(page.encode())


if __name__ == "__main__":
    main()

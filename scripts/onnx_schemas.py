"""Writes the importer's table of operator signatures afresh, from the installed `onnx`."""

from collections import defaultdict
from pathlib import Path

import onnx

from roundel.formats.onnx import standard_operators
from roundel.formats.onnx.definitions import summarize
from roundel.formats.onnx.schema_table import to_row

TEMPLATE = '''"""Lists each version of ONNX's standard operators, as rows for `schema_table`.

Generated from the schemas of the `onnx` package by `make docs`. Do not edit.
"""

# ruff: noqa: E501
from typing import Any

OPSET = {opset}

# fmt: off
OPERATORS: dict[str, Any] = {{
{lines}
}}
'''


def main() -> None:
    versions = defaultdict(list)
    schemas = (summarize(s) for s in onnx.defs.get_all_schemas_with_history() if not s.domain)
    for schema in sorted(schemas, key=lambda schema: (schema.name, schema.since_version)):
        versions[schema.name].append(to_row(schema))
    lines = "\n".join(f"    {op!r}: {rows!r}," for op, rows in versions.items())
    source = TEMPLATE.format(opset=onnx.defs.onnx_opset_version(), lines=lines)
    Path(standard_operators.__file__).write_bytes(source.encode())


if __name__ == "__main__":
    main()

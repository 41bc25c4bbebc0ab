"""Detects a model's format from the magic bytes at the start of its file, whatever its name."""

import re
from typing import Literal, TypeAlias, cast

from roundel.errors import FileError
from roundel.formats.flatbuffer.dialect import Dialect

Format: TypeAlias = Literal[
    "circle", "tflite", "onnx", "pt2", "recipe", "nnpackage", "connections", "gguf"
]

HEADER_BYTES = 64 << 10
#: How the file of machine code in a compiled package begins.
COMPILED_MAGIC = b"\x89RNDLPKG"
GGUF_MAGIC = b"GGUF"
#: How the description of a model that was imported from ONNX begins.
FROM_ONNX = "Imported from ONNX"
# Blanks and comments, then the first field. They may also fill the header.
_RECIPE_START = re.compile(
    rb"(\xef\xbb\xbf)?(\s|#[^\r\n]*+)*+([A-Za-z_]\w*+(\s|#[^\r\n]*+)*+[:{<]|(?<=[\s\S]{%d}))"
    % HEADER_BYTES
)
# A JSON object or an INI section, and somewhere a key or section that only a connection file has.
_CONNECTIONS_START = re.compile(
    rb'(\xef\xbb\xbf)?(\s|[#;].*+)*+(?=[{[])[\s\S]*?(\[ *(source|models) *]|"(source|parts)"\s*:)',
    re.IGNORECASE,
)
# The IR version, then the tag of another of a model's fields.
_ONNX_START = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42\x72]")
# The name in a zip archive's first header, as torch.export.save writes it now and did before 2.8.
_PT2_START = re.compile(
    rb"PK\x03\x04.{26}([^/\0]*/(data/(weights|constants|aotinductor)/|archive_format)|serialized_)",
    re.DOTALL,
)


def is_pt2(name: str, header: bytes | memoryview) -> bool:
    """An archive that was zipped again may have any entry first, so its suffix counts too."""
    is_named = name.lower().endswith(".pt2") and header[:2] == b"PK"
    return is_named or bool(_PT2_START.match(header))


def recognize(name: str, header: bytes) -> Format:
    """Returns the format of the file called `name`, whose first HEADER_BYTES are `header`."""
    if dialect := Dialect.of(header):
        return cast(Format, dialect.name.lower())
    if is_pt2(name, header):
        return "pt2"
    if header.startswith(b"PK\x03\x04"):
        return "nnpackage"
    if header.startswith(COMPILED_MAGIC):
        raise FileError(
            f"{name} holds compiled code, and not a model",
            remedy="give the model that it was compiled from or, to run it, the package's folder",
        )
    if header.startswith(GGUF_MAGIC):
        raise FileError(
            f"{name} is a GGUF model, which cannot be read here",
            remedy="give the path of its file to roundel convert first",
        )
    if _ONNX_START.match(header):
        return "onnx"
    if _RECIPE_START.match(header):
        return "recipe"
    if _CONNECTIONS_START.match(header):
        return "connections"
    found = f"it starts with {header[:8]!r}" if header else "it is empty"
    raise FileError(
        f"{name} is not a TFLite or Circle model: {found}",
        remedy="Roundel also reads ONNX, .pt2 files, nnpackages, and recipes in UTF-8",
    )

"""Sanitizes a model's names for use in C identifiers and comments, and checksums files."""

import re
import zlib
from textwrap import wrap

from roundel.errors import OptionError
from roundel.ir import DType

#: A model's source and header have this in their first lines, and only such a file is replaced.
MARK = "Written by roundel export, which replaces this file."
_SEAL = "From roundel export, which leaves this file alone once it is edited. Checksum:"
_LONGEST_NAME = 48
#: A header of such a name would hide the C library's, and main.c is the example.
_TAKEN = frozenset(
    """main assert complex ctype endian errno features fenv float immintrin inttypes limits locale
    malloc math memory alloca signal stdarg stdbool stddef stdint stdio stdlib string strings time
    unistd wchar arm_acle arm_mve arm_neon""".split()  # noqa: SIM905
)
#: Names such as step3 begin those of the arrays, and roundel_image is the loader's.
#: Windows takes the others for devices, whatever
#: their suffix, so it could not even check out a project that had them.
_RESERVED = re.compile(r"step\d+|roundel_image|con|prn|aux|nul|com\d|lpt\d")
_C_TYPES = {
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
    DType.BOOL: "uint8_t",
    DType.FLOAT16: "uint16_t",
    DType.BFLOAT16: "uint16_t",
    DType.COMPLEX64: "float",
}


def name_from(text: str) -> str:
    """Makes a valid prefix for C identifiers from any text."""
    name = "_".join(re.findall(r"[a-z0-9]+", text.lower()))[:_LONGEST_NAME].rstrip("_")
    if name in _TAKEN or _RESERVED.fullmatch(name):
        return f"{name}_model"
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def checked_name(name: object) -> str:
    if not isinstance(name, str) or name.lower() != name_from(name):
        raise OptionError(
            f"{name!r:.60} cannot name the C files and functions",
            remedy=f"use letters, digits and single underscores, as in {name_from(str(name))!r}",
        )
    return name


def sealed(text: str, comment_form: str) -> str:
    """Appends a checksum line, from which `is_sealed` tells whether the text has been edited."""
    return f"{text}\n{comment_form.format(_seal(text))}\n"


def is_sealed(text: str) -> bool:
    rest, _, last = text.rstrip().rpartition("\n")
    return _seal(rest) in last


def _seal(text: str) -> str:
    # An editor or Git may change the ends of lines, or add a byte order mark.
    words = re.findall(r"[^\s\ufeff]+", text)
    return f"{_SEAL} {zlib.crc32(' '.join(words).encode()):08x}"


def c_type(dtype: DType) -> str:
    """Returns the C type of an element or, for a complex number, of each part."""
    return _C_TYPES.get(dtype, f"{dtype}_t")


def escape_comment(text: str) -> str:
    """Escapes text to one line of ASCII that cannot end or start a comment, or form a trigraph."""
    shown = "".join(c if " " <= c <= "~" else ascii(c)[1:-1] for c in text)
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", shown)


def comment(*paragraphs: str, indent: str = "") -> str:
    lines: list[str] = []
    for paragraph in paragraphs:
        lines += [*wrap(escape_comment(paragraph), 93 - len(indent), break_on_hyphens=False), ""]
    # A backslash at the end of a line would join it to the next.
    lines = [f"{line} ." if line.endswith("\\") else line for line in lines[:-1]]
    rest = (f"{indent}   {line}".rstrip() for line in lines[1:])
    return "\n".join([f"{indent}/* {lines[0]}", *rest]) + " */"


def byte_rows(content: bytes) -> str:
    """Returns the lines of an array's initializer."""
    rows = (content[first : first + 19] for first in range(0, len(content), 19))
    return ",\n".join(f"    {', '.join(map(str, row))}" for row in rows)

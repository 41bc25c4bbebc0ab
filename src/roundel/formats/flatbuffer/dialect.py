"""Identifies the two dialects of the FlatBuffers schema, Circle and TFLite."""

from enum import Enum

from roundel.formats.content import Content


class Dialect(Enum):
    """A schema dialect, whose value is the file identifier in bytes 4 to 7."""

    CIRCLE = b"CIR0"
    TFLITE = b"TFL3"

    @classmethod
    def of(cls, content: Content) -> "Dialect | None":
        return next((dialect for dialect in cls if content[4:8] == dialect.value), None)

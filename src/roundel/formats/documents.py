"""Reads small hand-written files and strict JSON, with size limits and clear syntax errors."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from roundel.errors import FileError
from roundel.files import PathLike, reading
from roundel.formats.content import Content

MAX_DOCUMENT_BYTES = 16 << 20


def read_document(path: PathLike) -> bytes:
    with reading(path) as file:
        content = file.read(MAX_DOCUMENT_BYTES + 1)
    if len(content) > MAX_DOCUMENT_BYTES:
        raise FileError(f"{path} passes the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
    return content


def parse_json(content: Content, normalize_key: Callable[[str], str] = str) -> Any:
    """Parses JSON, applying `normalize_key` to every key and refusing conflicting duplicates."""
    hook = partial(without_repeats, normalize_key=normalize_key)
    try:
        document = json.loads(bytes(content), object_pairs_hook=hook)
        # An escape can give half of a surrogate pair, which no path or name can hold.
        json.dumps(document, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        is_extra = error.doc.startswith(("/", "#", "}", "]"), error.pos)
        remedy = "JSON has no comments, and no comma after a last item" if is_extra else ""
        rest = error.doc[error.pos : error.pos + 20].strip()
        found = f"at {rest!r}" if rest else "where it ends" if error.pos else "as it is empty"
        raise FileError(f"it is not valid JSON: {error}, {found}", remedy=remedy) from error
    except UnicodeEncodeError as error:
        raise FileError(f"it has {error.object[error.start]!a}, which is no character") from error
    except (ValueError, RecursionError) as error:
        raise FileError(f"it is not valid JSON: {error}") from error
    return document


def without_repeats(
    pairs: Iterable[tuple[str, Any]], normalize_key: Callable[[str], str] = str
) -> dict[str, Any]:
    """Builds a dict from the pairs. A key may repeat only with the same value."""
    entries: dict[str, Any] = {}
    for key, value in pairs:
        # NaN differs even from itself.
        if (first := entries.setdefault(normalize_key(key), value)) is not value and first != value:
            raise FileError(f"it gives {key!r:.80} twice")
    return entries


def parse_fields(content: Content) -> Any:
    """Parses JSON, with its keys normalized to lower case and to hyphens for underscores."""
    return parse_json(content, lambda key: key.strip().lower().replace("_", "-"))


def list_in(owner: Any, key: str, *, required: bool = False) -> list[Any]:
    if not isinstance(owner, dict):
        raise FileError(f"it should have an object with `{key}` in place of {owner!r:.60}")
    value = owner.get(key)
    if value is None and not required:
        return []
    if not isinstance(value, list):
        raise FileError(f"`{key}` should be a list, but is {value!r:.60}")
    return value

"""Writes a self-contained HTML page of a model's graph, with its errors if it was compared."""

import json
from base64 import b64encode
from collections.abc import Mapping
from hashlib import sha256
from html import escape
from importlib.resources import files
from string import Template

from roundel.files import PathLike, replacing

#: These are concatenated into one script, in this order.
_SCRIPTS = ("text", "measures", "graph", "table", "profile", "details", "summary", "main")


def write_page(path: PathLike, content: Mapping[str, object]) -> None:
    """Writes the page. A model's text enters only as JSON, and is never treated as HTML."""

    def asset(name: str) -> str:
        return files(__name__).joinpath(name).read_text("utf-8")

    script = "\n".join(asset(f"{name}.js") for name in _SCRIPTS)
    page = Template(asset("page.html")).substitute(
        title=escape(str(content["name"])),
        style=asset("page.css"),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        content=json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c"),
    )
    with replacing(path) as file:
        file.write(page.encode(errors="replace"))

"""Prints to the terminal. Names from a model are shown as text, never as markup or escapes.

Rich is imported as it is used, since it would double the time that `--help` takes.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_WIDTH_WHEN_PIPED = 200
_LONGEST_NAME = 56


def _console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _WIDTH_WHEN_PIPED
    return console


def short_name(name: str) -> str:
    """Keeps the end of the first name. TensorFlow joins fused layers' names, the last first."""
    if ";" in name:
        name = name.partition(";")[0] + ";..."
    return name if len(name) <= _LONGEST_NAME else "..." + name[3 - _LONGEST_NAME :]


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(text: object = "", style: str = "") -> None:
    _console().print(printable(text), style=style, soft_wrap=True)


def show_error(text: object, label: str = "error", colour: str = "red") -> None:
    from rich.text import Text

    line = Text.assemble((f"{label}: ", f"bold {colour}"), printable(text))
    _console(stderr=True).print(line, soft_wrap=True)


def warn(text: object) -> None:
    show_error(text, "warning", "yellow")


def show_json(report: object) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def show_table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Prints a table. A header that starts with ">" aligns its column to the right."""
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for header in headers:
        name = header.removeprefix(">")
        table.add_column(name, justify="left" if name == header else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    _console().print(table)


@contextmanager
def progress(description: str) -> Iterator[Callable[[float], None]]:
    """Shows a progress bar on a terminal, which pulses until it is given a fraction done."""
    from rich.progress import Progress

    console = _console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done: bar.update(task, total=1, completed=done)


def show_written(path: Path, as_json: bool) -> None:
    size = path.stat().st_size
    if as_json:
        show_json({"output": str(path), "bytes": size})
    else:
        say(f"Wrote {path} ({size:,} bytes)")


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(microseconds: float) -> str:
    return f"{microseconds / 1000:.2f} ms" if microseconds >= 1000 else f"{microseconds:.1f} µs"

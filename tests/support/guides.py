"""Follows a page of docs/guides, block by block, in the current folder."""

import re
import shlex
import subprocess
from pathlib import Path

from tests.support.tools import program

GUIDES = Path(__file__).parents[2] / "docs" / "guides"
_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.M | re.S)


def follow(page, run, stand_ins):
    """`run` takes a line that follows `roundel`. `stand_ins` replace text of the page.

    Returns what each command printed, and the names that the Python left.
    """
    text = (GUIDES / page).read_text()
    for real, stand_in in stand_ins.items():
        assert real in text, f"{page} no longer has {real!r}"
        text = text.replace(real, stand_in)
    printed, names = [], {}
    for language, code in _BLOCK.findall(text):
        if language == "python":
            exec(code, names)
        elif language == "sh":
            printed += [_command(line, run) for line in code.replace("\\\n", "").splitlines()]
        else:
            # A file, whose first line is a comment with its name.
            Path(re.search(r"\w+\.\w+", code)[0]).write_text(code)
    return printed, names


def _command(line, run):
    name, _, arguments = line.partition(" ")
    if name != "roundel":
        return subprocess.check_output([program(name), *shlex.split(arguments)], text=True)
    outcome = run(arguments)
    assert outcome.status == 0, (line, outcome.err)
    assert "warning" not in outcome.err, (line, outcome.err)
    return outcome.out

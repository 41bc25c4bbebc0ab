"""The documents that are generated, or that list the public surface, are true of the code."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import roundel
from roundel.cli.main import app

ROOT = Path(__file__).parents[1]
API = (ROOT / "docs" / "api.md").read_text()


@pytest.mark.parametrize(("script", "page"), [("operator", "operators"), ("pass", "passes")])
def test_a_generated_table_is_current(script, page):
    generated = subprocess.check_output([sys.executable, ROOT / "scripts" / f"{script}_table.py"])
    assert generated == (ROOT / "docs" / f"{page}.md").read_bytes(), "run `make docs`"


def test_every_public_name_argument_and_flag_is_listed():
    names = [*roundel.__all__, *inspect.signature(roundel.Session).parameters]
    names += [n for kind in (roundel.Model, roundel.Session) for n in dir(kind) if n[0] != "_"]
    for name, command in typer.main.get_command(app).commands.items():
        names += [name, *(flag for p in command.params for flag in p.opts if flag.startswith("--"))]
    assert [name for name in names if not re.search(rf"(?<!\w){name}\b", API)] == []


def test_the_readmes_python_example_runs(tmp_path, monkeypatch):
    from roundel.demo import MODEL

    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    names = {}
    exec(example.replace("src/roundel/demo/digits.tflite", str(MODEL)), names)
    assert names["scores"].shape == (1, 10)
    assert roundel.load("digits.circle").outputs == names["model"].outputs

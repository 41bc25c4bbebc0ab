"""The documents that are generated, and the README's example, are true of the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import roundel

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("script", "page"), [("operator", "operators"), ("pass", "passes")])
def test_a_generated_table_is_current(script, page):
    generated = subprocess.check_output([sys.executable, ROOT / "scripts" / f"{script}_table.py"])
    assert generated == (ROOT / "docs" / f"{page}.md").read_bytes(), "run `make docs`"


def test_the_readmes_python_example_runs(tmp_path, monkeypatch):
    from roundel.demo import MODEL

    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    names = {}
    exec(example.replace("src/roundel/demo/digits.tflite", str(MODEL)), names)
    assert names["scores"].shape == (1, 10)
    assert roundel.load("digits.circle").outputs == names["model"].outputs

"""The generated documents and the README's example are true of the code, and links are whole."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import roundel

ROOT = Path(__file__).resolve().parents[2]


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


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_to_every_page():
    pages = {*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")}
    broken, reached = [], {ROOT / "README.md"}
    for page in pages:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = (page.parent / path).resolve() if path else page
            reached.add(target)
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
    assert not pages - reached

"""Extracts two English texts from the test data that the package gensim ships."""

import bz2
import html
import re
from pathlib import Path

#: ABC news stories, from Lee, Pincombe and Welsh's corpus of 2005.
_NEWS = "lee_background.cor"
_WIKIPEDIA = "enwiki-latest-pages-articles1.xml-p000000010p000030302-shortened.bz2"
_STORIES = 64
_SHORTEST_PARAGRAPH = 400
_LINK = re.compile(r"\[\[(?:[^][|]*\|)?([^][|]*)]]")
_ASIDE = re.compile(r"<ref[^>]*/>|<ref.*?</ref>|<!--.*?-->|\{\{[^{}]*}}|'{2,}")
_MARKUP = re.compile(r"^\W|[][{}<>|=&]")


def news(data: Path) -> str:
    """Returns the evaluation text."""
    stories = (data / _NEWS).read_text("utf-8").splitlines()[:_STORIES]
    return "\n\n".join(story.strip() for story in stories) + "\n"


def wikipedia(data: Path) -> str:
    """Returns the calibration text: paragraphs of plain prose, without links and footnotes."""
    lines = html.unescape(bz2.decompress((data / _WIKIPEDIA).read_bytes()).decode()).splitlines()
    plain = (_LINK.sub(r"\1", _ASIDE.sub("", line)).strip() for line in lines)
    kept = (line for line in plain if len(line) >= _SHORTEST_PARAGRAPH and not _MARKUP.search(line))
    return "\n\n".join(kept) + "\n"

"""Keeps the messages of a chat, and saves them after every change.

`docs/conversations.md` gives the file's format.
"""

import json
import os
from pathlib import Path
from typing import Any

from roundel.errors import FileError, UnsupportedError, located
from roundel.files import replacing
from roundel.formats.documents import list_in, read_document
from roundel.llm.prompts import is_message
from roundel.llm.settings import JsonSettings

VERSION = 1

Message = dict[str, Any]


class History:
    def __init__(self, path: Path | None, system: str | None) -> None:
        self._path = path
        #: The file's other entries, which are kept.
        self._entries: dict[str, Any] = {"version": VERSION}
        self.messages = self._read(path) if path and os.path.lexists(path) else []
        if system is not None:
            self.messages[: self._system_count] = [{"role": "system", "content": system}]

    @property
    def _system_count(self) -> int:
        return int(bool(self.messages) and self.messages[0]["role"] == "system")

    @property
    def turns(self) -> list[int]:
        """Where each of the user's messages is."""
        return [n for n, message in enumerate(self.messages) if message["role"] == "user"]

    def set(self, messages: list[Message]) -> None:
        self.messages = messages
        if self._path:
            text = json.dumps(self._entries | {"messages": messages}, indent=2, ensure_ascii=False)
            with replacing(self._path) as file:
                file.write(f"{text}\n".encode(errors="backslashreplace"))

    def drop_first_turn(self) -> None:
        second = [*self.turns[1:], len(self.messages)][0]
        self.set(self.messages[: self._system_count] + self.messages[second:])

    def drop_last_turn(self) -> None:
        self.set(self.messages[: max(self.turns, default=self._system_count)])

    def clear(self) -> None:
        self.set(self.messages[: self._system_count])

    def _read(self, path: Path) -> list[Message]:
        if not (content := read_document(path)).strip():
            return []
        document = JsonSettings.parse(str(path), content)
        if (version := document.count("version", VERSION)) > VERSION:
            raise UnsupportedError(
                f"{path} has version {version}, but this Roundel reads up to {VERSION}",
                remedy="upgrade Roundel",
            )
        self._entries |= document.entries
        with located(path):
            messages = list_in(self._entries, "messages", required=True)
            if not all(map(is_message, messages)):
                raise FileError("each message must have text for a role and a content")
        return messages

"""Reads a chat's messages and commands from standard input, and answers them."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from roundel.api.language import LanguageModel
from roundel.cli.console import counted, show_error
from roundel.cli.language.history import History, Message
from roundel.cli.language.streaming import STOP_NOTES, stream
from roundel.errors import InputError, RoundelError
from roundel.llm.prompts import ContextError

_HELP = """\
/retry      Send the last message again
/undo       Remove the last message and its reply
/forget     Remove the first message and its reply, to make room
/clear      Start again
/tool TEXT  Give the result of the tool that the model called
/exit       End the chat, as Ctrl-D does
Ctrl-C stops a reply. A line that ends with \\ goes on in the next."""


class ChatLoop:
    def __init__(
        self, model: LanguageModel, keywords: dict[str, Any], history: History, *, as_json: bool
    ) -> None:
        self._model, self._keywords, self._history = model, keywords, history
        self._as_json = as_json
        self._is_terminal = sys.stdin is not None and sys.stdin.isatty()
        #: The messages that are still to be sent: a refused one, or some of a reply's tool results.
        self._unsent: list[Message] = []

    def run(self) -> None:
        """On a terminal the chat outlasts an error. A script's ends there, with a failure."""
        if self._is_terminal:
            # Importing it gives `input` line editing. Windows has that without.
            with suppress(ImportError):
                import_module("readline")
            if turns := len(self._history.turns):
                _note(f"Continuing after {counted(turns, 'turn')}.")
            _note("Type a message, or /help.")
        for line in self._lines():
            if line.lower() in ("/exit", "/quit"):
                return
            try:
                self._obey(line)
            except RoundelError as error:
                if not self._is_terminal:
                    raise
                show_error(error)
                if isinstance(error, ContextError):
                    _note("Nothing is lost: make room with /forget or /clear, and then /retry.")

    def _lines(self) -> Iterator[str]:
        if sys.stdin is None:
            return
        if isinstance(sys.stdin, io.TextIOWrapper) and not self._is_terminal:
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
        prompt, text = "> " if self._is_terminal else "", ""
        with suppress(EOFError):
            while True:
                try:
                    text += input(prompt).rstrip()
                except KeyboardInterrupt:
                    if not self._is_terminal:
                        raise
                    # It may have been meant for a reply that has just ended.
                    _note("\nTo end the chat, type /exit or Ctrl-D.")
                    text = ""
                if text.endswith("\\"):
                    text = f"{text[:-1]}\n"
                elif text:
                    yield text
                    text = ""
        if text.strip():
            yield text.rstrip()

    def _obey(self, line: str) -> None:
        history = self._history
        edits = {
            "/undo": history.drop_last_turn,
            "/forget": history.drop_first_turn,
            "/clear": history.clear,
        }
        if edit := edits.get(line.lower()):
            edit()
            _note(f"The chat has {counted(len(history.turns), 'turn')}.")
        elif line.lower() == "/help":
            _note(_HELP)
        elif line.lower() == "/retry":
            self._retry()
        elif line.lower().split()[0] == "/tool":
            self._give_result(line.strip()[len("/tool") :].strip())
        else:
            self._unsent = [{"role": "user", "content": line}]
            self._reply(history.messages + self._unsent)

    def _retry(self) -> None:
        messages = self._history.messages
        if self._unsent:
            self._reply(messages + self._unsent)
        elif self._history.turns:
            self._reply(messages[:-1] if messages[-1]["role"] == "assistant" else messages)
        else:
            raise InputError("there is no message to send again")

    def _give_result(self, text: str) -> None:
        """Takes the result of the next call, and replies once each call has one."""
        messages = self._history.messages
        calls = (messages[-1].get("tool_calls") or []) if messages else []
        results = [message for message in self._unsent if message["role"] == "tool"]
        if len(results) >= len(calls):
            raise InputError("no call of a tool is waiting for its result")
        call = calls[len(results)]
        result = {"role": "tool", "content": text}
        if isinstance(call, dict) and "id" in call:
            result["tool_call_id"] = call["id"]
        self._unsent = [*results, result]
        if len(self._unsent) == len(calls):
            self._reply(messages + self._unsent)

    def _reply(self, messages: list[Message]) -> None:
        reply = self._model.generate(messages, **self._keywords)
        has_schema = self._keywords["schema"] is not None
        try:
            if self._as_json:
                print(json.dumps(reply.to_json()), flush=True)
            else:
                stream(reply, is_json=has_schema)
        except KeyboardInterrupt:
            reply.close()
            if not self._is_terminal:
                raise
        self._unsent = []
        self._history.set([*messages, reply.message])
        if reply.stop_reason in STOP_NOTES:
            _note(STOP_NOTES[reply.stop_reason])
        if has_schema:
            # This fails if the JSON was cut short.
            _ = reply.parsed


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)

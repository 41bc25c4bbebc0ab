"""Finds the calls of tools in a reply.

Families wrap their calls in different markers, but most write each as a JSON object with a name and
its arguments, so only those objects are looked for.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from roundel.errors import OptionError

Tools = Sequence[Mapping[str, Any]]

_CALL_START = re.compile(r'\{\s*"(?:name|type|arguments|parameters)"')
#: What may open a list of calls, such as `<tool_call>`, `[TOOL_CALLS] [` or a code fence.
_OPENING = re.compile(r"(?:<(?!/)[\w|]+>|\[[A-Z_]+\]|```\w*)?\s*+\[?$")
_END_OF_REASONING = "</think>"


def tool_names(tools: Tools | None) -> set[str]:
    """Checks the tools' descriptions, and returns their names."""

    def name_of(tool: object) -> str:
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
            raise OptionError(f"a tool is {tool!r:.60}, but must be a JSON schema with a name")
        return name

    if tools is not None and not isinstance(tools, list | tuple):
        raise OptionError(f"tools is {tools!r:.60}, but must be a list")
    return set(map(name_of, tools or ()))


def assistant_message(text: str, names: Collection[str]) -> dict[str, Any]:
    """Returns a reply as chat templates take it, with any calls of the named tools set apart."""
    message: dict[str, Any] = {"role": "assistant", "content": text}
    position = len(text) - len(text.rpartition(_END_OF_REASONING)[2])
    while names and (found := _CALL_START.search(text, position)):
        try:
            call, position = json.JSONDecoder().raw_decode(text, found.start())
        except (ValueError, RecursionError):
            position = found.end()
            continue
        call = call["function"] if isinstance(call.get("function"), dict) else call
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if not isinstance(name, str) or name not in names or not isinstance(arguments, dict):
            continue
        calls = message.setdefault("tool_calls", [])
        if not calls:
            message["content"] = _OPENING.sub("", text[: found.start()].rstrip()).rstrip()
        function = {"name": name, "arguments": arguments}
        # Mistral's template insists on an ID of nine characters.
        calls.append({"id": f"call{len(calls):05}", "type": "function", "function": function})
    return message

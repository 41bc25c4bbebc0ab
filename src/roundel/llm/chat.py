"""Renders a conversation as a prompt, by the model's Jinja chat template in a sandbox."""

import json
import re
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

from roundel.errors import InputError, ModelError, OptionError, RoundelError, nearest_hint
from roundel.extras import require
from roundel.llm.metadata import LanguageMetadata

if TYPE_CHECKING:
    from jinja2 import Template

Messages = Sequence[Mapping[str, Any]]

#: The most Python steps in one rendering. A template is a program from an untrusted file.
MAX_STEPS = 5_000_000


def render_chat(
    language: LanguageMetadata,
    messages: Messages,
    variables: Mapping[str, object] | None = None,
    *,
    opens_reply: bool = True,
) -> str:
    """Returns the text up to where the reply begins.

    Templates get the settings that `transformers` gives them. `variables` are the caller's, such as
    `tools`. One that the template never reads is refused, since it would silently do nothing.
    """
    variables = variables or {}
    source = language.tool_template if "tools" in variables else ""
    fixed = {"messages": messages, "add_generation_prompt": opens_reply}
    defaults = {"tools": None, "documents": None, **language.special_tokens}
    try:
        template, names = _compiled(source or language.chat_template)
        _expect_read(variables, names - fixed.keys())
        with _limited_steps():
            return template.render({**defaults, **variables, **fixed})
    except RoundelError:
        raise
    # A template can raise whatever Python's operators can.
    except Exception as error:
        raise _faulty(f"fails: {error!s:.200}") from error


@lru_cache(maxsize=8)
def _compiled(source: str) -> tuple["Template", frozenset[str]]:
    """Returns a template, and the variables that it reads."""
    require("a chat template", "jinja2")
    from jinja2.meta import find_undeclared_variables
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
    environment.filters["tojson"] = _to_json
    parsed = environment.parse(_without_training_marks(source))
    return environment.from_string(parsed), frozenset(find_undeclared_variables(parsed))


def _expect_read(variables: Iterable[str], read: Collection[str]) -> None:
    for name in variables:
        if name in ("tools", "documents") and name not in read:
            raise OptionError(f"the model's chat template has no place for {name}")
        if name not in read:
            raise OptionError(
                f"{name!r:.60} is neither an option nor a variable of the model's chat template",
                remedy=nearest_hint(name, read)
                or f"its variables are: {', '.join(sorted(read)) or 'none':.200}",
            )


def text_after_reply(language: LanguageMetadata) -> str:
    """Returns what the template writes after an assistant's message, or "" if it cannot."""
    if not language.chat_template:
        return ""
    reply = "RoundelReply"
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": reply}]
    try:
        text = render_chat(language, messages, opens_reply=False)
    except (InputError, ModelError):
        return ""
    return text.partition(reply)[2].lstrip()


def _without_training_marks(template: str) -> str:
    """`transformers` has a block, `generation`, that only tells training where the replies are."""
    return re.sub(r"(?<={%)([-+]?\s*(?:end)?)generation(?=\s*[-+]?%})", r"\1with", template)


def _faulty(problem: str) -> ModelError:
    return ModelError(f"the model's chat template {problem}", remedy="give a raw prompt instead")


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the model's chat template refuses the messages: {reason!s:.200}")


def _to_json(value: object, **options: Any) -> str:
    """Replaces Jinja's own filter, which escapes for HTML."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


@contextmanager
def _limited_steps() -> Iterator[None]:
    steps_left = MAX_STEPS

    def count(*_: object) -> Any:
        nonlocal steps_left
        steps_left -= 1
        if steps_left < 0:
            raise _faulty(f"takes more than the limit of {MAX_STEPS:,} steps")
        return count

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(previous)

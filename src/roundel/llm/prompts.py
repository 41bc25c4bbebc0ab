"""Checks a prompt or a conversation, and turns it into tokens."""

from collections.abc import Mapping, Sequence

from roundel.errors import InputError, OptionError
from roundel.llm.chat import Messages, render_chat
from roundel.llm.predictor import Predictor

MAX_PROMPT_CHARACTERS = 4 << 20


class ContextError(InputError):
    """A prompt leaves no room for a reply."""


def prompt_tokens(
    predictor: Predictor,
    prompt: str | Messages,
    system: str | None,
    raw: bool,
    variables: Mapping[str, object],
) -> list[int]:
    """`variables` are for the chat template."""
    language, tokenizer = predictor.language, predictor.tokenizer
    messages = _messages(prompt, system)
    _expect_short(sum(len(message.get("content") or "") for message in messages))
    if language.chat_template and not raw:
        text = render_chat(language, messages, variables)
        _expect_short(len(text))
        # The template writes the special tokens itself, and the prompt may repeat its BOS.
        tokens = tokenizer.encode(text, add_special_tokens=False)
        start = language.special_tokens.get("bos_token")
        if start and tokens[:2] == [tokenizer.token(start)] * 2:
            del tokens[0]
    elif isinstance(prompt, str) and system is None and not variables:
        tokens = tokenizer.encode_start(prompt)
    else:
        cause = "the prompt is raw" if raw else "the model has none"
        if variables:
            name = next(iter(variables))
            raise OptionError(f"{name!r:.60} could only be for a chat template, but {cause}")
        raise OptionError(f"messages with roles need a chat template, but {cause}")
    if not tokens:
        raise InputError("the prompt is empty")
    if len(tokens) >= language.context:
        what = "prompt" if isinstance(prompt, str) else "conversation"
        raise ContextError(
            f"the {what} has {len(tokens):,} tokens, which leaves no room for a reply in the "
            f"model's context of {language.context:,}",
            remedy="shorten it, or convert the model with a longer --context",
        )
    return tokens


def is_message(item: object) -> bool:
    """Whether this has a role and a text. Calls of tools may take the text's place."""
    if not isinstance(item, Mapping) or not isinstance(item.get("role"), str):
        return False
    content = item.get("content")
    return isinstance(content, str) or (content is None and bool(item.get("tool_calls")))


def _expect_short(characters: int) -> None:
    if characters > MAX_PROMPT_CHARACTERS:
        raise InputError(f"the prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters")


def _messages(prompt: object, system: object) -> Messages:
    listed = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(listed, Sequence) or not listed or not all(map(is_message, listed)):
        raise OptionError(
            f"the prompt is {prompt!r:.60}, but must be text, "
            "or a list of messages that each have text for a role and a content"
        )
    if system is not None and not isinstance(system, str):
        raise OptionError(f"system is {system!r:.60}, but must be text")
    if system is None:
        return list(listed)
    return [{"role": "system", "content": system}, *listed]

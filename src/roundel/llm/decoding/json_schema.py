"""Constrains decoding to JSON that fits a schema, by the token masks of `llguidance`."""

import json
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from roundel.errors import OptionError, UnsupportedError
from roundel.extras import require
from roundel.ir import Array

if TYPE_CHECKING:
    from llguidance import LLTokenizer

Schema = Mapping[str, Any]


def token_trie(tokenizer_json: str, size: int, stop_tokens: Collection[int]) -> "LLTokenizer":
    """Returns the library's index of the vocabulary, which all schemas can share."""
    require("a JSON schema", "llguidance")
    from llguidance import LLTokenizer

    ends = sorted(token for token in stop_tokens if 0 <= token < size)
    try:
        return LLTokenizer(tokenizer_json, size, ends or None, LLTokenizer.json_slices())
    except ValueError as error:
        raise UnsupportedError(
            f"a JSON schema cannot be used with this model's tokenizer: {error!s:.200}"
        ) from error


class SchemaConstraint:
    """Follows one reply through the schema's grammar."""

    def __init__(self, schema: Schema, trie: "LLTokenizer") -> None:
        from llguidance import LLMatcher, LLParserLimits

        if not isinstance(schema, Mapping):
            raise OptionError(f"the schema is {schema!r:.60}, but must be a JSON object or a dict")
        try:
            # A model that may write any white space can go on writing it for ever.
            grammar = LLMatcher.grammar_from_json_schema(
                json.dumps(schema, allow_nan=False),
                {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
            )
        except (TypeError, ValueError, RecursionError) as error:
            raise OptionError(f"the schema cannot be read as JSON: {error!s:.200}") from error
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(trie, grammar, log_level=0, limits=limits)
        self._check()
        if _is_endless(schema):
            raise _impossible("its $ref requires a value to contain itself, without end")
        self._allowed_tokens()

    @property
    def is_complete(self) -> bool:
        """Whether the JSON is whole, and nothing more can follow."""
        return self._matcher.is_stopped()

    def mask(self, logits: Array) -> Array:
        """Returns the logits, with minus infinity for each token that would not fit."""
        return np.where(self._allowed_tokens()[: len(logits)], logits, np.float32(-np.inf))

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _allowed_tokens(self) -> Array:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        return allowed.astype(bool)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _impossible(self._matcher.get_error().replace("<non-verbose/>", ""))


def _impossible(reason: str) -> OptionError:
    return OptionError(f"no reply can be made to fit the schema: {' '.join(reason.split()):.300}")


def _is_endless(schema: Schema) -> bool:
    """Whether only an infinite value would fit, which the library would set out to write.

    The references with a finite value are found by iteration, as a grammar's productive symbols.
    """
    is_finite = {"#": False}

    def can_end(part: Any) -> bool:
        if not isinstance(part, Mapping):
            return True
        needed = list(part.get("allOf", ()))
        if part.get("type") == "object":
            needed += map(part.get("properties", {}).get, part.get("required", ()))
        if part.get("type") == "array" and (least := int(part.get("minItems", 0))):
            needed += [*part.get("prefixItems", ()), part.get("items")][:least]
        choices = part.get("anyOf") or part.get("oneOf") or [True]
        results = [*map(can_end, needed), any(map(can_end, choices))]
        return ("$ref" not in part or is_finite.setdefault(part["$ref"], False)) and all(results)

    before = None
    while not is_finite["#"] and is_finite != before:
        before = dict(is_finite)
        for reference in reversed(before):
            is_finite[reference] = before[reference] or can_end(_referred(schema, reference))
    return not is_finite["#"]


def _referred(schema: Any, reference: str) -> Any:
    """Returns what a plain JSON pointer such as `#/$defs/node` names, or else None."""
    start, *keys = reference.split("/")
    for key in keys:
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema if start == "#" else None

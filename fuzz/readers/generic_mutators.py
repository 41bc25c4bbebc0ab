"""Mutates bytes, text and JSON, with no knowledge of what they mean."""

import json
import re
import struct
from collections.abc import Iterator
from random import Random
from typing import Any

INTEGERS = [0, 0, 1, 1, 2, 3, 4, 7, 9, 127, 255, -1, -1, -2, 70_000, 2**31 - 1, -(2**31)]
WIDE_INTEGERS = [*INTEGERS, 2**32, 2**40, 2**63 - 1, -(2**63)]
REALS = [0.0, -0.0, 0.5, -1.0, 1e-42, 1e-10, 1e10, 3e38, float("inf"), float("nan")]
NAMES = ["", " ", ".", "..", "../x", "/", "C:x", "a\\b", "\0", "\n", "é", "\ud800", "x" * 5000]

_TOKEN = re.compile(r'"[^"\n]*"|[\w.+-]+|\s+|\S')
_NUMBERS = [*map(str, WIDE_INTEGERS), *map(str, REALS), "300", "4294967295", "1e39", "9" * 5000]
_STRINGS = ['""', '"\\0"', '"\\xff"', '"\\ud800"', '"1e999"', '"0x1p9999"', '"-1"', '".."', '"é"']
_WORDS = ["BOOL", "STRING", "UINT64", "COMPLEX64", "GGML_Q4_0", "RESOURCE", "INT4", "INT8", "[]"]
_JSON: list[Any] = [None, True, False, [], {}, [[]], [None], {"": 0}, 10**400]


def a_few(rng: Random) -> range:
    return range(rng.choice([1, 1, 1, 2, 2, 3]))


def mutate_bytes(content: bytes, rng: Random) -> bytes:
    changed = bytearray(content.ljust(4, b"\0"))
    for _ in a_few(rng):
        # Headers come first, and weights and pixels fill the rest.
        place = rng.randrange(min(len(changed), rng.choice([200, 1 << 30, 1 << 30])))
        if rng.random() < 0.4:
            word = min(place, len(changed) - 4) & ~3
            struct.pack_into(rng.choice(["<i", "<i", ">i"]), changed, word, rng.choice(INTEGERS))
        else:
            changed[place] = rng.choice([0, 1, 2, 3, 4, 7, 8, 127, 255, rng.randrange(256)])
    return bytes(changed[: rng.randrange(len(changed))] if rng.random() < 0.05 else changed)


def mutate_text(content: bytes, rng: Random) -> bytes:
    """Mostly swaps a token for another of its kind, so that many results still parse."""
    text = content.decode("latin-1")
    lines = text.splitlines(keepends=True)
    if rng.random() < 0.25:
        rearrange(lines, rng)
        return "".join(lines).encode("latin-1")
    tokens = _TOKEN.findall(text)
    shown = [place for place, token in enumerate(tokens) if not token.isspace()]
    for place in (rng.choice(shown) for _ in a_few(rng) if shown):
        tokens[place] = _other_token(tokens[place], [tokens[other] for other in shown], rng)
    return "".join(tokens).encode(errors="surrogatepass")


def _other_token(token: str, tokens: list[str], rng: Random) -> str:
    if token.startswith('"'):
        return rng.choice(rng.choice([_STRINGS, [t for t in tokens if t.startswith('"')]]))
    if token[-1:].isdigit() and not token[0].isalpha():
        return rng.choice(_NUMBERS)
    if token.isupper():
        return rng.choice(_WORDS)
    return rng.choice(rng.choice([[token], tokens, NAMES, _NUMBERS]))


def rearrange(items: Any, rng: Random) -> None:
    """Drops, repeats or swaps entries of anything that behaves as a list."""
    if not items:
        return
    first, second = rng.randrange(len(items)), rng.randrange(len(items))
    match rng.choice(["drop", "drop", "repeat", "repeat", "move", "move", "clear"]):
        case "drop":
            del items[first]
        case "repeat":
            items.insert(second, items[first])
        case "move":
            items.insert(second, items.pop(first))
        case "clear":
            del items[:]


def mutate_json(content: bytes, rng: Random) -> bytes:
    holder = [json.loads(content)]
    for _ in a_few(rng):
        # Choosing the container first keeps a long vocabulary from taking all the mutations.
        containers = [container for container in _containers(holder) if container]
        owner, donor = rng.choice(containers), rng.choice(containers)
        key = rng.choice(_keys(owner))
        if owner is not holder and rng.random() < 0.15:
            value = owner.pop(key)
            if isinstance(owner, dict) and rng.random() < 0.3:
                owner[rng.choice(NAMES)] = value
            continue
        alike: Any = NAMES if isinstance(owner[key], str) else [*WIDE_INTEGERS, *REALS]
        chosen = rng.choice(rng.choice([alike, alike, _JSON, [donor[rng.choice(_keys(donor))]]]))
        owner[key] = json.loads(json.dumps(chosen))
    return json.dumps(holder[0]).encode()


def _keys(container: Any) -> list[Any]:
    return list(container if isinstance(container, dict) else range(len(container)))


def _containers(item: Any) -> Iterator[Any]:
    if isinstance(item, dict | list):
        yield item
        for key in _keys(item):
            yield from _containers(item[key])

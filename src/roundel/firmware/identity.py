"""Computes a weights blob's identity: a hash of the exported C, up to renaming.

Each name that the file declares is replaced by the number of its declaration (alpha-equivalence).
Every other token counts: keywords, types, operators, numbers, assembly, intrinsics and library
functions. A declaration that is not recognized just keeps its name, which is the safe mistake.
"""

import re
from collections import ChainMap
from collections.abc import Iterator
from itertools import count

from blake3 import blake3

from roundel.firmware.blob import IDENTITY_BYTES
from roundel.firmware.plan import ExportPlan

_TOKEN = re.compile(
    r"""
    /\*.*?\*/                       # a comment
    | "(?:\\.|[^"\\])*"             # a string
    | \d(?:[eEpP][+-]|[\w.])*       # a number
    | \w+
    | -> | \+\+ | -- | && | \|\| | (?:<<|>>|[-+*/%&|^<>=!])=?
    | \S
    """,
    re.DOTALL | re.VERBOSE,
)
_BUILTIN_TYPES = frozenset(
    ["void", "char", "short", "int", "long", "signed", "unsigned", "float", "double"]
    + ["size_t", "ptrdiff_t", "uintptr_t"]
    + [f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
#: What may stand between a type and the name that it declares.
_QUALIFIERS = ("*", "const", "restrict", "volatile", "MAY_ALIAS")


def code_identity(plan: ExportPlan, code: str) -> bytes:
    """Hashes the code and its ports, so that exports with one identity can swap their blobs."""
    prefix = rf"\b({plan.name}_(?=run\b|reset\b|weights\b|custom_)"
    prefix += rf"|{plan.macro}_(?=OK\b|BAD_|FAULT_|NPU_))"
    ports = [
        (slot.offset, str(slot.port.dtype), slot.shape, slot.port.scale is None)
        for slot in (*plan.inputs, *plan.outputs)
    ]
    tokens = list(canonical_tokens(re.sub(prefix, "", code)))
    return blake3(repr((plan.target.isa.name, ports, tokens)).encode()).digest(IDENTITY_BYTES)


def canonical_tokens(code: str) -> Iterator[str | int]:
    """Yields the tokens, with a number for each function, variable and constant defined here."""
    tokens = [token for token in _TOKEN.findall(code) if not token.startswith("/*")]
    types = set(_BUILTIN_TYPES)
    numbers = count()
    scopes = ChainMap[str, int]()
    # Parameters and loop counters are declared before the brace that opens their scope.
    header: dict[str, int] = {}
    parentheses, after_type, storage = 0, False, ""
    for previous, token, following in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False):
        is_qualifier = token in _QUALIFIERS
        if after_type and token.isidentifier() and not is_qualifier and token not in types:
            if storage == "typedef":
                types.add(token)
            elif storage != "extern":
                (header if parentheses else scopes)[token] = next(numbers)
        elif previous == "define" and following.isdigit():
            scopes[token] = next(numbers)
        after_type = token in types or (after_type and is_qualifier)

        is_member = previous in (".", "->")
        yield token if is_member else header.get(token, scopes.get(token, token))

        if token in ("typedef", "extern"):
            storage = token
        elif token == "(":
            parentheses += 1
        elif token == ")":
            parentheses -= 1
        elif token == "{" and parentheses:
            scopes = scopes.new_child()
        elif token == "{":
            scopes, header = scopes.new_child(header), {}
        elif token == "}":
            scopes = scopes.parents
        elif token == ";" and not parentheses:
            header, storage = {}, ""

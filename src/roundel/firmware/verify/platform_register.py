"""Finds writes to r9 in a compiler's Thumb assembly listing.

Reading the listing covers every path and every instruction. A check at run time would miss a
routine that saves and restores r9, which an interrupt handler can still see.
"""

import re

_ALIASES = re.compile(r"\b(sb|v6)\b")
_RANGE = re.compile(r"\br(\d+)\s*-\s*r(\d+)\b")
_LABEL = re.compile(r"\s*([\w.$]+):")
_WRITEBACK = re.compile(r"\br9!|\[r9\b[^\]]*\]\s*[!,]")
#: LDRD may name only the first register of its pair.
_IMPLIED = re.compile(r"ldrd\S*\s+r8\s*,\s*\[")
#: Instructions that write none of their operands, and those that write only the first.
_WRITES_NONE = re.compile(r"str(?!ex)|stm|push|cmp|cmn|tst|teq")
_WRITES_FIRST = re.compile(r"add|sub|mov")


def first_write_to_r9(listing: str) -> tuple[str, str] | None:
    """Returns the function and the instruction. Any use but a known read counts as a write."""
    function = ""
    for line in listing.splitlines():
        if line.lstrip().startswith((".ascii", ".asciz", ".string", ".file")):
            continue
        for statement in line.partition("@")[0].split(";"):
            if label := _LABEL.match(statement):
                function = label[1] if label[1][0].isalpha() else function
                statement = statement[label.end() :]
            instruction = " ".join(statement.split())
            if not instruction.startswith(".") and _writes_r9(instruction.lower()):
                return function, instruction
    return None


def _writes_r9(instruction: str) -> bool:
    text = _RANGE.sub(_expanded, _ALIASES.sub("r9", instruction))
    if _WRITEBACK.search(text) or _IMPLIED.match(text):
        return True
    mnemonic, _, operands = re.sub(r"\[.*?\]", "", text).partition(" ")
    if _WRITES_NONE.match(mnemonic):
        return False
    if _WRITES_FIRST.match(mnemonic):
        operands = operands.partition(",")[0]
    return bool(re.search(r"\br9\b", operands))


def _expanded(registers: re.Match[str]) -> str:
    return ", ".join(f"r{n}" for n in range(int(registers[1]), int(registers[2]) + 1))

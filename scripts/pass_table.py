"""Prints docs/passes.md from the rewrites' declarations. `make docs` runs it."""

from roundel.passes.engine.catalogue import catalogue

INTRODUCTION = """\
# Passes

Generated from the rules by `make docs`. [The optimizer](optimizer.md) says how to use them.

A pass runs *if asked*; *by default*, in `roundel optimize`; or *always*, there and in every
`Session`. Where a name has several rules, the table shows the most that any of them does.

| Pass | Runs | May change | Does |
|---|---|---|---|"""

if __name__ == "__main__":
    print(INTRODUCTION)
    for name, runs, changes, summaries in catalogue():
        does = "<br>".join(text.replace("*", "\\*").replace("|", "\\|") for text in summaries)
        print(f"| `{name}` | {runs} | {changes} | {does} |")

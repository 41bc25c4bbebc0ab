"""Implements ONE's `onecc`: its tools, configuration files and workflows.

`plan`, `workflow` and `arguments` turn a file or a command line into steps, and each step runs a
`Tool`. `docs/from-one.md` is the user's guide.
"""

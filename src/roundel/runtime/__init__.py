"""Runs models: the `Session`, and the JIT and code cache behind its native engine.

Start at `session`. `native` chooses the program for the inputs' shapes, `executable` gives it
memory, and `cpython_builtin` lets Python call it directly. `programs` finds it in the `code_cache`
or has `codegen` compile it, and `image` is the form of its machine code.
"""

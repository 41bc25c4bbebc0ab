"""Runs models: the `Session`, and the JIT and code cache behind its native engine.

Start at `session`. `native` finds or compiles the code for each input shape, `executable` gives it
memory, and `cpython_builtin` lets Python call it directly. `programs` leads into the code cache:
`cache` has the small entries, `blobs` the mapped weights, and `image` the form of the machine code.
"""

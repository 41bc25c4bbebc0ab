"""Turns a program into machine code by LLVM. A model that is in the code cache needs none of this.

Start at `build`, which splits a program into modules for `jit` to compile in `parallel`.
"""

"""Reads language models from llama.cpp's GGUF files. Start at `source.py`."""

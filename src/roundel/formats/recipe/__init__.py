"""Reads and writes recipes, the text form of a model that ONE's tflchef and circlechef use.

`grammar.py` defines the protobuf messages; `reader.py` and `writer.py` convert them.
"""

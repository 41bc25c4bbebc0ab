"""Reads and writes model files: Circle, TFLite, ONNX, recipes, nnpackages and partitions.

This is the only package that knows protobuf or, custom options aside, FlatBuffers. Start at
`source.py` for reading and at `saving.py` for writing.
"""

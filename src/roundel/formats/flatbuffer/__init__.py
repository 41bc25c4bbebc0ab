"""Reads and writes Circle and TFLite FlatBuffers. Start at `reader.py` or `writer.py`."""

"""Turns control flow and sequences into tensors, IF and WHILE."""

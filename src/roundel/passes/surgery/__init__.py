"""Edits models on request: selects nodes, changes ports and shapes, partitions and sparsifies."""

"""Lowering rules for operators that create, copy or index tensors."""

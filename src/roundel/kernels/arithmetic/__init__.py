"""The arithmetic of expressions: float functions, fixed point, conversions and rescaling."""

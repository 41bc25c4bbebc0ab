"""Turns a float model and its calibrated ranges into an integer model.

`convert.py` is the entry. `plan.py` gives each node a type, or a reason to stay float.
`scale_propagation.py` passes ranges between tensors that must share a scale, by TFLite's or ONE's
rules in `conventions.py`. `rewriter.py` writes the nodes, with conversions where types meet.
`quantizer.py` adds GPTQ and bias correction to that, and `equalization.py` prepares the model.
"""

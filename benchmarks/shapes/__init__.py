"""The models, inputs and measurements of dynamic_shapes.py."""

"""The intermediate representation: immutable models, graphs and tensors, in Circle's terms."""

from roundel.ir.dims import Dim, Polynomial, Shape, Symbol
from roundel.ir.dtypes import Array, DType
from roundel.ir.graph import Graph, Model, Node, Signature
from roundel.ir.tensor import Quantization, Record, Tensor

__all__ = [
    "Array",
    "DType",
    "Dim",
    "Graph",
    "Model",
    "Node",
    "Polynomial",
    "Quantization",
    "Record",
    "Shape",
    "Signature",
    "Symbol",
    "Tensor",
]

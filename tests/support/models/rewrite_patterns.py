"""Random float graphs full of what passes look for, and of what only resembles it."""

import numpy as np

from roundel.ir import Symbol, Tensor
from roundel.ir.dims import is_static
from tests.support.sketch import F32, Sketch


class Tangle(Sketch):
    def __init__(self, seed):
        super().__init__(seed, F32)
        self.tensors = []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def add(self, op, *inputs, **options):
        """Every intermediate result may be read again, or become an output."""
        self.tensors.append(super().add(op, *inputs, **options))
        return self.tensors[-1]

    def activation(self):
        return {"fused_activation_function": self.pick(0, 0, 0, 1, 2, 3)}

    def factor(self, x):
        """A constant along any one axis, or several, or none. It may enlarge x."""
        axes = self.pick([], [x.rank - 1], [x.rank - 1], [1], self.axes(x))
        shape = [n if a in axes and isinstance(n, int) else 1 for a, n in enumerate(x.shape)]
        if 1 in x.shape and self.rng.random() < 0.1:
            shape[x.shape.index(1)] = 2
        while shape[:1] == [1] and self.pick(True, False):
            shape.pop(0)
        values = self.rng.uniform(0.5, 2, shape) * self.rng.choice([1, 1, -1], shape)
        return np.asarray(self.pick(values, values, values, values**0), np.float32)

    def axes(self, x):
        return sorted({int(axis) for axis in self.rng.integers(0, x.rank, self.rng.integers(1, 4))})

    def arithmetic(self, x):
        twin = self.pick(*(t for t in (x, *self.tensors) if t.shape == x.shape))
        op = self.pick("ADD", "ADD", "MUL", "MUL", "SUB", "DIV", "MAXIMUM", "MINIMUM")
        other = self.factor(x) if op == "DIV" or self.rng.random() < 0.7 else twin
        if op == "SUB" and other is x:
            op = "ADD"
        operands = (x, other)[:: 1 if op == "DIV" else self.pick(1, -1)]
        return self.add(op, *operands, dtype=F32, **({} if "IMUM" in op else self.activation()))

    def unary(self, x):
        return self.add(self.pick("RELU", "RELU", "RELU6", "ABS", "NEG", "TANH", "LOGISTIC"), x)

    def transpose(self, x):
        order = self.rng.permutation(x.rank)
        if x.rank == 4:
            order = self.pick(order, (0, 2, 3, 1), (0, 3, 1, 2))
        return self.add("TRANSPOSE", x, np.int32(order))

    def reshape(self, x):
        rest = [n for n in x.shape if isinstance(n, int)][is_static(x.shape) :]
        tail = self.pick(rest, rest[::-1], [int(np.prod(rest))], [1, *rest][-3:], rest[-1:])
        return self.add("RESHAPE", x, np.int32([-1, *(tail or [1])]))

    def convolution(self, x):
        if x.rank != 4 or not is_static(x.shape[1:]):
            return self.dense(x)
        around = self.pick(True, False)
        x = self.add("TRANSPOSE", x, np.int32([0, 2, 3, 1])) if around else x
        if self.pick(True, False):
            x = self.add("PAD", x, np.int32([[0, 0], *self.rng.integers(0, 2, (2, 2)), [0, 0]]))
        taps, depth = self.pick(1, 2, 3), x.shape[3]
        op, filters = self.pick(("CONV_2D", self.pick(2, 3, depth)), ("DEPTHWISE_CONV_2D", 1))
        options = {"bias": self.pick(True, False), "stride_h": self.pick(1, 2), **self.activation()}
        options["padding"] = self.pick(0, 1) if min(x.shape[1:3]) >= taps else 0
        x = self.weighted(op, x, [filters, taps, taps, depth], **options)
        return self.add("TRANSPOSE", x, np.int32([0, 3, 1, 2])) if around else x

    def dense(self, x):
        if not isinstance(depth := x.shape[-1], int):
            return self.unary(x)
        units, flipped = self.pick(1, 2, 3, depth), self.pick(True, False)
        if self.pick(True, False):
            options = {
                "keep_num_dims": flipped,
                "bias": self.pick(True, False),
                **self.activation(),
            }
            return self.weighted("FULLY_CONNECTED", x, [units, depth], **options)
        weights = self.random(F32, [depth, units][:: -1 if flipped else 1])
        return self.add("BATCH_MATMUL", x, Tensor.constant("w", weights), adjoint_rhs=flipped)

    def reduction(self, x):
        axes = self.axes(x)
        keep = x.rank - len(axes) < 2 or self.pick(True, False)
        op = self.pick("MEAN", "MEAN", "SUM", "REDUCE_MAX")
        return self.add(
            op, self.add("ABS", x) if op != "REDUCE_MAX" else x, np.int32(axes), keep_dims=keep
        )

    def normalization(self, x):
        axes = np.int32(self.pick([-1], [-1], [1, 2][: x.rank - 1], self.axes(x)))
        if self.pick(True, False):
            x = self.add("SUB", x, self.add("MEAN", x, axes, keep_dims=True))
        square = self.add("MUL", x, x) if self.pick(True, False) else self.add("SQUARE", x)
        size = self.add(self.pick("MEAN", "SUM"), square, axes, keep_dims=True)
        size = self.add(self.pick("ADD", "ADD", "MAXIMUM"), size, np.array(0.1, np.float32))
        if self.pick(True, False):
            return self.add("MUL", x, self.add("RSQRT", size))
        return self.add("DIV", x, self.add("SQRT", size))

    def joining(self, x):
        twin = self.pick(*(t for t in (x, *self.tensors) if t.shape == x.shape))
        return self.add("CONCATENATION", x, twin, axis=int(self.rng.integers(-x.rank, x.rank)))


def tangle(seed):
    t = Tangle(seed)
    shape = [int(n) for n in t.rng.choice([1, 2, 2, 3, 4], t.pick(2, 3, 4, 4, 4))]
    declared = [t.pick(shape[0], shape[0], Symbol("batch").dim), *shape[1:]]
    x = t.given(t.random(F32, shape), shape=declared)
    steps = [t.arithmetic] * 6 + [t.transpose, t.convolution, t.unary, t.dense] * 2
    steps += [t.reshape, t.reduction, t.normalization, t.joining]
    for _ in range(t.rng.integers(2, 10)):
        x = t.pick(*steps)(t.pick(*t.tensors) if t.tensors and t.rng.random() < 0.15 else x)
    return t.case(*dict.fromkeys([x, *(t.pick(*t.tensors) for _ in range(t.pick(0, 0, 1, 2)))]))


def attention_scores(scale_operands):
    """Attention's scores, with a factor on both operands or on the product."""
    s = Sketch(dtype=F32)
    x = s.operand([1, 8, 16])
    q, k = (
        s.add("FULLY_CONNECTED", x, s.random(F32, [16, 16]), None, keep_num_dims=True) for _ in "qk"
    )
    factor = np.float32([0.9])
    if scale_operands:
        q, k = (s.add("MUL", s.add("TANH", t), factor) for t in (q, k))
    scores = s.add("BATCH_MATMUL", q, s.add("TRANSPOSE", k, np.int32([0, 2, 1])))
    scores = scores if scale_operands else s.add("MUL", scores, factor)
    return s.case(s.add("SOFTMAX", s.add("ABS", scores, name="scores")))

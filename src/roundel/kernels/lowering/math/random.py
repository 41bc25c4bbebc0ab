"""Lowers the random operators."""

import numpy as np

from roundel.ir import DType
from roundel.kernels.control import Action
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.kernels.signal.random import DrawClasses, Generator, RandomFloats, StatelessUniform
from roundel.kernels.view import View
from roundel.ops.math import random


@lowers(random.StatelessRandomUniform, shape_generic=True)
def stateless_uniform(op: random.StatelessRandomUniform, context: LoweringContext) -> list[Action]:
    seed, output = context.view(op.seed), context.view(op.output)
    return [StatelessUniform(seed.reshaped([2]), output.reshaped([op.output.size]))]


def _generator(op: random.Sampler, context: LoweringContext) -> Generator:
    state = op.inputs[-1]
    assert state is not None
    return Generator(context.view(state), View.constant(np.array(op.seeds, np.int64)))


@lowers(random.RandomUniform, random.RandomStandardNormal, shape_generic=True)
def random_floats(op: random.FloatSampler, context: LoweringContext) -> list[Action]:
    output = context.view(op.output).reshaped([op.output.size])
    is_normal = isinstance(op, random.RandomStandardNormal)
    return [RandomFloats(_generator(op, context), output, is_normal)]


@lowers(random.Multinomial, shape_generic=True)
def multinomial(op: random.Multinomial, context: LoweringContext) -> list[Action]:
    logits, output = context.view(op.logits), context.view(op.output)
    cumulative = View.scratch(DType.UINT64, logits.shape[1:])
    return [DrawClasses(_generator(op, context), logits, cumulative, output)]

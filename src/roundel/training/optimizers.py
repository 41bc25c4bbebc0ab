"""The rules by which a gradient changes a weight, recorded as nodes."""

from collections.abc import Callable

from roundel.ops.terms import Term
from roundel.training.settings import Settings
from roundel.training.variables import Key, Variables

#: Gives what to subtract from the weights of some name, for their gradient.
Descent = Callable[[str, Term], Term]

#: Added to each running average. That of a gradient that stays zero would otherwise sink into the
#: subnormal numbers, which some CPUs take a hundred times as long over.
_FLOOR = 1e-25


def descent(settings: Settings, rate: Term, variables: Variables) -> Descent:
    """Each update is one chain of operators, since only a chain fuses into one pass."""

    def remembered(key: Key, like: Term, change: Callable[[Term], Term]) -> Term:
        new = change(variables.read(key, like.shape)) + _FLOOR
        variables.assign(key, new)
        return new

    def with_momentum(name: str, g: Term) -> Term:
        return remembered(("velocity", name), g, lambda old: old * settings.momentum + g) * rate

    if settings.optimizer == "sgd":
        return with_momentum if settings.momentum else lambda _, g: g * rate

    beta1, beta2 = settings.beta1, settings.beta2
    count = variables.read(("count", "steps"), ()) + 1
    variables.assign(("count", "steps"), count)
    first, second = (1 - rate.tape.apply("POW", beta, count) for beta in (beta1, beta2))
    corrected = rate * second.apply("SQRT") / first

    def adam(name: str, g: Term) -> Term:
        mean = remembered(("mean", name), g, lambda old: (g - old) * (1 - beta1) + old)
        square = remembered(("square", name), g, lambda old: (g * g - old) * (1 - beta2) + old)
        return mean / (square.apply("SQRT") + settings.epsilon) * corrected

    return adam

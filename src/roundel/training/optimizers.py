"""The rules by which a gradient changes a weight, recorded as nodes."""

from collections.abc import Callable

from roundel.ops.terms import Term
from roundel.training.settings import Settings
from roundel.training.variables import Variables

#: Gives what to subtract from the weights of some name, for their gradient.
Descent = Callable[[str, Term], Term]

#: Added to each running average. That of a gradient that stays zero would otherwise sink into the
#: subnormal numbers, which some CPUs take a hundred times as long over.
_FLOOR = 1e-25


def descent(settings: Settings, rate: Term, variables: Variables) -> Descent:
    def remembered(container: str, name: str, kept: float, added: Term) -> Term:
        new = variables.read((container, name), added.shape) * kept + (added + _FLOOR)
        variables.assign((container, name), new)
        return new

    if settings.optimizer == "sgd" and not settings.momentum:
        return lambda _, g: g * rate
    if settings.optimizer == "sgd":
        return lambda name, g: remembered("velocity", name, settings.momentum, g) * rate

    beta1, beta2 = settings.beta1, settings.beta2
    count = variables.read(("count", "steps"), ()) + 1
    variables.assign(("count", "steps"), count)
    first, second = (1 - rate.tape.apply("POW", beta, count) for beta in (beta1, beta2))
    corrected = rate * second.apply("SQRT") / first

    def adam(name: str, g: Term) -> Term:
        mean = remembered("mean", name, beta1, g * (1 - beta1))
        square = remembered("square", name, beta2, g * g * (1 - beta2))
        return mean / (square.apply("SQRT") + settings.epsilon) * corrected

    return adam

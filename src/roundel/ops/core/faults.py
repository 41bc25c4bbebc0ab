"""Defines the errors that can occur during a run, worded once for both engines."""

from typing import NamedTuple

from roundel.errors import InputError
from roundel.ir import Tensor


class Fault(NamedTuple):
    """A message in which {0}, {1} and {2} stand for the numbers that a kernel reports."""

    problem: str
    remedy: str = ""

    def error(self, *numbers: int) -> InputError:
        return InputError(self.problem.format(*numbers), remedy=self.remedy.format(*numbers))


def quoted(tensor: Tensor) -> str:
    """Returns a tensor's name, safe to put in a fault."""
    return repr(tensor.name).replace("{", "{{").replace("}", "}}")


def index_out_of_range(indices: Tensor, indexed: Tensor) -> Fault:
    """The kernel reports the index, the axis and its dimension."""
    return Fault(
        f"tensor {quoted(indices)} holds index {{0}}, "
        f"but axis {{1}} of {quoted(indexed)} has {{2}} entries",
        remedy="keep indices from 0 to below {2}",
    )

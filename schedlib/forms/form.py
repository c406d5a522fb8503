"""A form: another way to compute one or more prepared functions."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
from tvm import ir, tirx
from tvm.target import Target

from schedlib.analysis.ir import find

# By position, how a constant must change for the new function to take it.
Converters = Mapping[int, Callable[[np.ndarray], np.ndarray]]


@dataclass(frozen=True)
class Rewrite:
    func: tirx.PrimFunc
    pays: bool  # the form's own estimate, which counts until there are measurements
    converters: Converters = field(default_factory=dict)


@dataclass(frozen=True)
class Form:
    name: str  # Records store it.
    description: str  # `explain` says that a function is "in" this.
    family: str  # of what it replaces
    # From a function and the positions of its constants. None if the form does not apply.
    rewrite: Callable[[tirx.PrimFunc, Collection[int], Target], Rewrite | None]
    calls: int = 1  # With more, `rewrite` gets a chain of that many calls merged into one function.


def convertible(func: tirx.PrimFunc, constants: Collection[int]) -> dict[ir.Var, int]:
    """The constants that are read in one place only, with their positions."""
    loads = [load.source for load in find(func.body, ir.TensorLoad)]
    return {p: i for i in constants if sum(map((p := func.params[i]).same_as, loads)) == 1}

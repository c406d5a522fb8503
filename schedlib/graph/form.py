"""A form: another way to compute a region of one or more calls."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np
from tvm import ir, tirx
from tvm.target import Target

from schedlib.analysis.ir import find
from schedlib.base.options import PRECISIONS

# By position, how a constant must change for the new function to take it.
Converters = Mapping[int, Callable[[np.ndarray], np.ndarray]]
# Checks disturb inputs by 2⁻²¹ to learn the error of float32, and bfloat16 rounds them by 2⁻⁹.
BFLOAT16_ROUGHNESS = 2**12


class Level(Enum):
    """What a form rewrites, in the order in which a module passes them."""

    OPERATORS = auto()  # a module, ahead of `prepare`
    CALLS = auto()  # a prepared module
    FUNCTION = auto()  # one of its functions, and so every call of that
    FINISHED = auto()  # the module once its functions are finished; only `compile` gets there


@dataclass(frozen=True)
class Context:
    target: Target  # a CPU
    constants: Collection[int] = ()  # of a function: the parameters that are constants at each call
    # Of a finished module: its functions before their schedules, and how to finish a new one.
    originals: Mapping[str, tirx.PrimFunc] = field(default_factory=dict)
    finish: Callable[[tirx.PrimFunc], tirx.PrimFunc] = lambda func: func
    vector_math: bool = True


@dataclass(frozen=True)
class Rewrite:
    code: ir.IRModule | tirx.PrimFunc
    pays: bool = True  # a function's own estimate, which counts until there are measurements
    converters: Converters = field(default_factory=dict)
    source: ir.IRModule | None = None  # what it was made from, if the module was simplified first


@dataclass(frozen=True)
class Form:
    name: str  # Work dirs store it.
    description: str  # A function or a model is "in" this.
    level: Level
    # It returns None, or raises `DoesNotFit`, if the form does not apply.
    rewrite: Callable[[Any, Context], Rewrite | None]
    family: str = ""  # of the function that it replaces
    knobs: tuple[str, ...] = ()  # that only its own functions have, so that a call may pin them
    precisions: tuple[str, ...] = PRECISIONS  # that allow it
    roughness: float = 1  # Checks allow it this many times the error of float32.

    def refusal(self, subject: str, cause: str) -> str:
        return f"{subject} is not in {self.description}, since {cause}."


def convertible(func: tirx.PrimFunc, constants: Collection[int]) -> dict[ir.Var, int]:
    """The constants that are read in one place only, with their positions."""
    loads = [load.source for load in find(func.body, ir.TensorLoad)]
    return {p: i for i in constants if sum(map((p := func.params[i]).same_as, loads)) == 1}

"""A rule: which stages a loop nest takes, with which knobs, and how it is applied."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from schedlib.analysis.stages import Stage
from schedlib.schedules.knobs import Domain, Knobs
from schedlib.schedules.program import Program

View = TypeVar("View")
Sizes = tuple[int, list[int]]  # (default, neighbours)
Names = tuple[str, list[str]]
# The interest of a switch that is there to be studied, and is almost never better off.
_RARELY = 0.01


class Rule(Generic[View]):
    """An instance schedules one stage. Its knobs are the methods that `knob` declares."""

    families: ClassVar[tuple[str, ...]]  # It is offered only the stages of these.
    # Then it is offered the heaviest stage before any is inlined, and answers for them all.
    takes_whole_function: ClassVar[bool] = False
    takes_irregular_stages: ClassVar[bool] = False

    def __init__(self, program: Program, view: View, knobs: Knobs):
        self.program, self.view, self.knobs = program, view, knobs

    @classmethod
    def match(cls, program: Program, stage: Stage) -> View:
        """The stage as this rule sees it. Raises `DoesNotFit`, with the reason, to decline."""
        raise NotImplementedError

    def apply(self) -> None:
        raise NotImplementedError

    @classmethod
    def domains(cls) -> dict[str, Domain]:
        found = {name: getattr(getattr(cls, name), "domain", None) for name in dir(cls)}
        return {n: tuple(d) if isinstance(d, Mapping) else d for n, d in found.items() if d}


def knob(domain: Domain | Mapping[str, Any], interest: float = 1) -> Callable[[Any], Any]:
    """Declare a method as a knob, which a user may pin to anything in `domain`.

    The method returns the default, and unless the knob is a switch, the neighbours to search. The
    attribute then reads as the answer. One that is never read is not searched or reported.
    """

    def declare(offer: Any) -> Any:
        def ask(rule: Rule[Any]) -> Any:
            name, knobs = attribute.attrname, rule.knobs
            if domain is bool:
                return knobs.switch(name, offer(rule), interest=interest)
            default, neighbours = offer(rule)
            if isinstance(default, str):
                return knobs.choice(name, neighbours, default, interest=interest)
            return knobs.size(name, neighbours, default)

        attribute: Any = cached_property(ask)
        attribute.domain = domain
        return attribute

    return declare


def switch(interest: float = _RARELY) -> Any:
    """A knob that is on by default."""
    return knob(bool, interest)(lambda _: True)


def size(default: int, neighbours: list[int], domain: Domain = int) -> Any:
    """A knob whose default is the same for every stage."""
    return knob(domain)(lambda _: (default, neighbours))

"""The built-in schedules: each target's rules in order, of which a family is a subset."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tvm.s_tir import Schedule
from tvm.target import Target

from schedlib.analysis.reductions import families_of
from schedlib.analysis.stages import Stage, guessed_volume
from schedlib.base.errors import DoesNotFit
from schedlib.kernels import RULES
from schedlib.schedules.knobs import Domain, Knobs, for_stage
from schedlib.schedules.program import Program
from schedlib.schedules.rule import Rule

FAMILIES = {
    "dense": "a matrix product",
    "conv": "a convolution",
    "reduction": "a reduction",
    "elementwise": "elementwise",
}

# A stage with this share of the heaviest one's work has knobs of its own.
_HEAVY = 0.15
_PRODUCTS_FOR_AN_ACCESS = 12


class OtherFamily(DoesNotFit):
    """The function is fine, but is not of the family that was asked for."""


def apply_family(sch: Schedule, knobs: Knobs, wanted: str | None, plainly: bool = False) -> str:
    """Schedule a function and return its family's name. With `wanted`, decline other families."""
    if (rules := RULES.get(knobs.target.kind.name)) is None:
        raise DoesNotFit(f"there are no built-in schedules for {knobs.target.kind.name} targets")
    program, rules = Program(sch, knobs.target), rules[-1:] if plainly else rules
    for rule in rules:
        is_asked = rule.takes_whole_function and wanted in (None, *rule.families)
        if is_asked and program.stages and (view := _match(rule, program, program.heaviest)):
            rule(program, view, knobs).apply()
            return rule.families[0]
    if not plainly:
        program.inline()
    found = families_of(program.heaviest) if program.stages else ("elementwise",)
    if wanted is not None and wanted not in found:
        raise OtherFamily(f"it is {FAMILIES[found[0]]}, which {wanted!r} does not cover")
    if program.stages:
        apply_rules([rule for rule in rules if not rule.takes_whole_function], program, knobs)
    return wanted or found[0]


def family_knobs(target: Target, family: str | None) -> dict[str, Domain]:
    """The knobs of one family on a target, or of all."""
    rules = [r for r in RULES.get(target.kind.name, RULES["llvm"]) if family in (None, *r.families)]
    return {name: domain for rule in rules for name, domain in rule.domains().items()}


def _match(rule: type[Rule[Any]], program: Program, stage: Stage) -> Any:
    concerned = program.stages if rule.takes_whole_function else [stage]
    if not rule.takes_irregular_stages and any(s.is_irregular for s in concerned):
        return None
    try:
        return rule.match(program, stage)
    except DoesNotFit as reason:
        logging.getLogger(__name__).debug("%s: %s", rule.__name__, reason)
        return None


def apply_rules(rules: Sequence[type[Rule[Any]]], program: Program, knobs: Knobs) -> None:
    """Each rule in turn takes what it can. The heaviest stage's knobs go by their plain names."""
    searched = heaviest = program.heaviest
    if not heaviest.is_reduction:  # It may run in the loops of an earlier stage.
        leaders = (s for s in program.stages if heaviest in (m.stage for m in program.epilogue(s)))
        searched = next(leaders, heaviest)

    def knobs_of(stage: Stage) -> AbstractContextManager[Knobs]:
        if stage is searched:
            return nullcontext(knobs)
        if _work(stage) < _HEAVY * _work(heaviest):
            return nullcontext(knobs.unsearched())
        return for_stage(knobs, program.stages.index(stage) + 1)

    for rule in rules:
        for stage in program.stages:
            if stage not in program.pending or families_of(stage)[0] not in rule.families:
                continue
            if (view := _match(rule, program, stage)) is not None:
                with knobs_of(stage) as own:
                    rule(program, view, own).apply()


def _work(stage: Stage) -> int:
    accesses = sum(guessed_volume(access.axes) for access in stage.reads + stage.writes)
    return max(stage.guessed_iterations, _PRODUCTS_FOR_AN_ACCESS * accesses)

"""The built-in schedules: each target's rules in order, of which a family is a subset."""

import logging
from collections.abc import Sequence
from typing import Any

from tvm.s_tir import Schedule
from tvm.target import Target

from schedlib.analysis.reductions import families_of
from schedlib.base.errors import DoesNotFit
from schedlib.rules import cpu, gpu
from schedlib.rules.rule import Rule
from schedlib.schedules.knobs import Domain, Knobs
from schedlib.schedules.program import Program
from schedlib.target.gpu import GPU_KINDS

FAMILIES = {
    "dense": "a matrix product",
    "conv": "a convolution",
    "reduction": "a reduction",
    "elementwise": "elementwise",
}
# By the kind of target. The last of each is right for any stage, and is the fallback from errors.
RULES = {"llvm": cpu.RULES, **dict.fromkeys(GPU_KINDS, gpu.RULES)}


class OtherFamily(DoesNotFit):
    """The function is fine, but is not of the family that was asked for."""


def apply_family(sch: Schedule, knobs: Knobs, wanted: str | None, plainly: bool = False) -> str:
    """Schedule a function and return its family's name. With `wanted`, decline other families."""
    if (rules := RULES.get(knobs.target.kind.name)) is None:
        raise DoesNotFit(f"there are no built-in schedules for {knobs.target.kind.name} targets")
    program = Program(sch, inline=not plainly)
    found = families_of(program.heaviest) if program.stages else ("elementwise",)
    if wanted is not None and wanted not in found:
        raise OtherFamily(f"it is {FAMILIES[found[0]]}, which {wanted!r} does not cover")
    if program.stages:
        _apply_rules(rules[-1:] if plainly else rules, program, knobs)
    return wanted or found[0]


def family_knobs(target: Target, family: str | None) -> dict[str, Domain]:
    """The knobs of one family on a target, or of all."""
    rules = [r for r in RULES.get(target.kind.name, cpu.RULES) if family in (None, *r.families)]
    return {name: domain for rule in rules for name, domain in rule.domains().items()}


def _apply_rules(rules: Sequence[type[Rule[Any]]], program: Program, knobs: Knobs) -> None:
    """Each rule in turn takes what it can. One stage answers to the search."""
    searched = heaviest = program.heaviest
    if not heaviest.is_reduction:  # It may run in the loops of an earlier stage.
        leaders = (s for s in program.stages if heaviest in (m.stage for m in program.epilogue(s)))
        searched = next(leaders, heaviest)
    for rule in rules:
        for stage in program.stages:
            if stage not in program.pending or families_of(stage)[0] not in rule.families:
                continue
            try:
                view = rule.match(program, stage)
            except DoesNotFit as reason:
                logging.getLogger(__name__).debug("%s: %s", rule.__name__, reason)
            else:
                rule(program, view, knobs if stage is searched else knobs.unsearched()).apply()

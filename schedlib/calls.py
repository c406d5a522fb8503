"""The public calls that need no measuring: apply, load and compile."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import tvm
from tvm import ir, tirx
from tvm.target import Target

from schedlib import graph
from schedlib.database.work_dir import PathLike, WorkDir
from schedlib.errors import SchedlibError, warn
from schedlib.graph.call_sites import constant_parameters
from schedlib.modules import ModuleLike, Selection, as_module, select, unscheduled_only
from schedlib.outcomes import (
    Outcome,
    assemble,
    by_rule,
    by_trusted_rule,
    loaded,
    warn_of_no_match,
)
from schedlib.rules.registry import AUTO, Rule, ScheduleLike, builtin_rule, check_asked, find_rules
from schedlib.schedules.knobs import Values
from schedlib.target import TargetLike, names_its_cpu, resolve_target, target_key
from schedlib.text import some_of
from schedlib.weights import pack_constants, transform_constants, winograd_forms

if TYPE_CHECKING:
    from tvm.s_tir.meta_schedule.space_generator import ScheduleFn


def prepare(mod: ModuleLike, target: TargetLike = None) -> ir.IRModule:
    """Lower a Relax module to fused PrimFuncs: fold constants, choose layouts, legalize, fuse.

    A module with no high-level operators comes back as it is.
    """
    return graph.prepare(as_module(mod), resolve_target(target))


def apply_schedule(
    mod: ModuleLike,
    schedule: ScheduleLike = AUTO,
    *,
    target: TargetLike = None,
    functions: Selection = None,
    vector_math: bool = True,
    **knobs: Any,
) -> ir.IRModule:
    """Schedule a module's functions with default knobs, and measure nothing.

    `schedule` names a family or a registered schedule, or is a schedule function. `functions`
    narrows by name or glob. Knobs that are given are pinned.
    """
    portable = not names_its_cpu(target)
    mod, target = as_module(mod), resolve_target(target)
    rules = find_rules(schedule, target, knobs)
    mod = graph.prepare(mod, target)
    selected = select(mod, functions)
    outcomes = _by_rules(mod, selected, rules, target, knobs)
    if fitted := [o.row for o in outcomes.values() if o.row.origin != "unscheduled"]:
        check_asked(knobs, rules, [row.knobs for row in fitted])
    elif rules[-1].name != AUTO:
        warn_of_no_match(rules[-1].name, selected, outcomes)
    return assemble(mod, outcomes, target, vector_math, portable)


def load_tuning(
    mod: ModuleLike,
    work_dir: PathLike,
    *,
    target: TargetLike = None,
    strict: bool = False,
    vector_math: bool = True,
) -> ir.IRModule:
    """Give each function the best schedule that a work dir holds for it.

    A function with no record gets its default schedule and a warning; with `strict`, an error.
    """
    mod = as_module(mod)
    with WorkDir(work_dir) as directory:
        mod, outcomes, resolved = _load(mod, directory, target, strict)
    return assemble(mod, outcomes, resolved, vector_math, portable=not names_its_cpu(target))


def compile(
    mod: ModuleLike,
    target: TargetLike = None,
    *,
    work_dir: PathLike | None = None,
    vector_math: bool = True,
    winograd: bool = True,
) -> tvm.runtime.Executable:
    """Prepare, schedule or load, pack constant weights once, and build.

    `winograd` lets 3×3 convolutions take Winograd's form where that is faster.
    """
    return tvm.compile(*optimize(mod, target, work_dir, vector_math, winograd))


def space(schedule: ScheduleLike = AUTO, target: TargetLike = None, **knobs: Any) -> "ScheduleFn":
    """A schedule's knobs as a space for stock MetaSchedule: `ms.tune_tir(..., space=...)`."""
    from schedlib.tuning.space import rule_space

    target = resolve_target(target)
    return rule_space(find_rules(schedule, target, knobs), target, knobs)


def optimize(
    mod: ModuleLike,
    target: TargetLike,
    work_dir: PathLike | None,
    vector_math: bool,
    winograd: bool = True,
) -> tuple[ir.IRModule, Target]:
    """The module that `compile` builds, and its target."""
    mod = as_module(mod)
    with nullcontext() if work_dir is None else WorkDir(work_dir) as directory:
        if directory is None:
            target = resolve_target(target)
            mod = graph.prepare(mod, target)
            outcomes = _by_rules(mod, select(mod, None), find_rules(AUTO, target, {}), target, {})
        else:
            mod, outcomes, target = _load(mod, directory, target, strict=False)
        if winograd:
            mod, outcomes = _with_winograd(mod, outcomes, target, directory)
    mod, packed = pack_constants(mod, {name: o.func for name, o in outcomes.items()})
    outcomes = {name: Outcome(packed[name], outcome.row) for name, outcome in outcomes.items()}
    return assemble(mod, outcomes, target, vector_math, portable=False), target


def _by_rules(
    mod: ir.IRModule,
    functions: Mapping[str, tirx.PrimFunc],
    rules: list[Rule],
    target: Target,
    pinned: Values,
) -> dict[str, Outcome]:
    constants = constant_parameters(mod)
    return {
        name: by_rule(func, constants[name], rules, target, pinned)
        for name, func in unscheduled_only(functions).items()
    }


def _with_winograd(
    mod: ir.IRModule, outcomes: dict[str, Outcome], target: Target, work_dir: WorkDir | None
) -> tuple[ir.IRModule, dict[str, Outcome]]:
    """A direct form that was measured gives way only to one that was measured to be faster."""
    direct = {name: mod[name] for name, o in outcomes.items() if o.row.schedule == "conv"}
    forms, constants = winograd_forms(mod, direct, target), constant_parameters(mod)
    chosen = {}
    for name, form in forms.items():
        outcome = loaded(form.func, constants[name], work_dir, target) if work_dir else None
        if to_beat := outcomes[name].row.seconds:
            if outcome is None or (outcome.row.seconds or to_beat) >= to_beat:
                continue
        elif outcome is None:
            outcome = by_rule(form.func, constants[name], [builtin_rule(AUTO, target)], target, {})
        chosen[name] = outcome.because("in Winograd's form")
    return transform_constants(mod, {name: forms[name] for name in chosen}), outcomes | chosen


def _load(
    mod: ir.IRModule, work_dir: WorkDir, wanted: TargetLike, strict: bool
) -> tuple[ir.IRModule, dict[str, Outcome], Target]:
    stored = sorted({record.target for record in work_dir.records()})
    target = _target_to_load(wanted, stored, work_dir)
    mod = graph.prepare(mod, target)
    constants, everything = constant_parameters(mod), select(mod, None)
    functions = unscheduled_only(everything)
    found = {n: loaded(f, constants[n], work_dir, target) for n, f in functions.items()}
    if missing := [name for name in everything if not found.get(name)]:
        message = f"{work_dir.path} has no record of {some_of(missing)} for {target_key(target)}."
        if stored and target_key(target) not in stored:
            message += f" Its targets are: {'; '.join(stored)}."
        if len(functions) < len(everything):
            message += " Functions that are already scheduled cannot take one."
        if strict:
            raise SchedlibError(f"{message} Run schedlib.tune, or leave out strict.")
        warn(f"{message} They keep their default schedules.")
    outcomes = {
        name: found[name]
        or by_trusted_rule(func, constants[name], work_dir, target).because("it has no record")
        for name, func in functions.items()
    }
    return mod, outcomes, target


def _target_to_load(wanted: TargetLike, stored: list[str], work_dir: WorkDir) -> Target:
    if wanted is not None or Target.current(allow_none=True) is not None:
        return resolve_target(wanted)
    if len(stored) == 1:
        return resolve_target(stored[0])
    here = resolve_target()
    if stored and target_key(here) not in stored:
        raise SchedlibError(
            f"{work_dir.path} holds several targets, and none is this machine. "
            f"Give one as target: {'; '.join(stored)}."
        )
    return here

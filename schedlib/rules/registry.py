"""Schedules by name: the built-in families, and those that users register."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from tvm import tirx
from tvm.s_tir import Schedule, ScheduleError
from tvm.s_tir.schedule import Trace
from tvm.target import Target

from schedlib.base.errors import DoesNotFit, SchedlibError, summarize
from schedlib.base.options import AUTO, GENERIC, ScheduleLike
from schedlib.rules.families import FAMILIES, apply_family, family_knobs
from schedlib.schedules.knobs import Domain, Knobs, Values, check_value, without_stage
from schedlib.schedules.program import function_of

ScheduleFunction: TypeAlias = Callable[..., Any]
# Knobs that stand for what a user's schedule leaves open: which of several results, which seed.
INTERNAL_KNOBS = _ALTERNATIVE, _DRAW = "alternative", "draw"
_DRAWS = 257


@dataclass(frozen=True)
class Scheduler:
    """A schedule, by its name. `apply` returns the name to report, or raises `DoesNotFit`."""

    name: str
    apply: Callable[[Schedule, Knobs], str]
    knobs: Mapping[str, Domain] | None = None  # A user's are known only once it has run.
    automatic: bool = False

    @property
    def is_builtin(self) -> bool:
        return self.knobs is not None


_registered: dict[str, Scheduler] = {}


def register_schedule(
    name: str | ScheduleFunction | None = None,
    *,
    matches: Callable[[tirx.PrimFunc], bool] | None = None,
) -> Any:
    """A decorator that makes a schedule function available by name.

    The function takes `(sch)` or `(sch, knobs)` and transforms `sch` in place. With `matches`,
    `"auto"` also prefers it for each function that `matches` accepts. Registering a name again
    replaces the earlier schedule.
    """

    def register(function: ScheduleFunction) -> ScheduleFunction:
        scheduler = _user_scheduler(function, name if isinstance(name, str) else None, matches)
        if scheduler.name in (AUTO, GENERIC, *FAMILIES):
            raise SchedlibError(f"{scheduler.name!r} is a built-in schedule. Choose another name.")
        _registered[scheduler.name] = scheduler
        return function

    if matches is not None and not callable(matches):
        raise SchedlibError("matches must be a function that takes a PrimFunc and returns a bool.")
    return register if name is None or isinstance(name, str) else register(name)


def find_schedulers(schedule: ScheduleLike, target: Target, pinned: Values) -> list[Scheduler]:
    """The schedulers to try on each function, in order. Checks the knobs that they declare."""
    if callable(schedule):
        return [_user_scheduler(schedule, None, None)]
    if not isinstance(schedule, str):
        raise SchedlibError(
            f"schedule must be a name or a function, not {type(schedule).__name__}."
        )
    if schedule in _registered:
        return [_registered[schedule]]
    if schedule == GENERIC:
        raise SchedlibError("The 'generic' space has no defaults. Use it with schedlib.tune.")
    if schedule != AUTO and schedule not in FAMILIES:
        names = ", ".join([AUTO, *FAMILIES, GENERIC, *_registered])
        raise SchedlibError(f"Unknown schedule {schedule!r}. The known ones are: {names}.")

    domains = family_knobs(target, None if schedule == AUTO else schedule)
    schedulers = [s for s in reversed(_registered.values()) if s.automatic and schedule == AUTO]
    if not schedulers:
        check_knob_names(pinned, domains, schedule)
    for name, value in pinned.items():
        if domain := domains.get(without_stage(name)):
            check_value(name, value, domain)
    return [*schedulers, builtin_scheduler(schedule, target)]


def builtin_scheduler(name: str, target: Target) -> Scheduler:
    family = None if name == AUTO else name
    return Scheduler(name, partial(apply_family, wanted=family), family_knobs(target, family))


def plain_scheduler() -> Scheduler:
    """Threads over each stage's output, and nothing else."""
    return Scheduler(AUTO, partial(apply_family, wanted=None, plainly=True), {})


def check_knob_names(pinned: Values, known: Mapping[str, Any], schedule: str) -> None:
    if unknown := sorted(n for n in pinned if n not in known and without_stage(n) not in known):
        listing = f"Its knobs are: {', '.join(sorted(known))}." if known else "It has no knobs."
        raise SchedlibError(f"Schedule {schedule!r} has no knob {unknown[0]!r}. {listing}")


def check_asked(pinned: Values, schedulers: list[Scheduler], answers: Sequence[Values]) -> None:
    """A user's schedule shows which knobs it has only by asking for them."""
    declared = {name: None for scheduler in schedulers for name in scheduler.knobs or {}}
    asked = {name: None for answer in answers for name in answer}
    own = {name: value for name, value in pinned.items() if name not in INTERNAL_KNOBS}
    check_knob_names(own, declared | asked, schedulers[-1].name)


def _user_scheduler(
    function: ScheduleFunction, name: str | None, matches: Callable[[tirx.PrimFunc], bool] | None
) -> Scheduler:
    if not callable(function):
        raise SchedlibError(f"A schedule must be a function, not {type(function).__name__}.")
    name = name or str(getattr(function, "__name__", "custom"))
    parameters = inspect.signature(function).parameters
    needed = [
        p
        for p in parameters.values()
        if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        and (p.default is p.empty or p.name == "knobs")
    ]
    if not parameters or len(needed) > 2:
        raise SchedlibError(f"Schedule {name!r} must take (sch) or (sch, knobs).")
    apply = partial(_apply_user_schedule, function, name, len(needed) == 2, matches)
    return Scheduler(name, apply, automatic=matches is not None)


def _apply_user_schedule(
    function: ScheduleFunction,
    name: str,
    takes_knobs: bool,
    matches: Callable[[tirx.PrimFunc], bool] | None,
    sch: Schedule,
    knobs: Knobs,
) -> str:
    if matches is not None and not matches(function_of(sch)):
        raise DoesNotFit(f"{name!r} does not match it")

    def run(seed: int) -> Trace:
        """The steps that the function takes. It works on a copy, since it may return copies."""
        scratch = sch.copy()
        scratch.seed(seed)
        try:
            result = function(scratch, knobs) if takes_knobs else function(scratch)
        except ScheduleError as error:
            raise DoesNotFit(f"{name!r} does not apply: {summarize(error)}") from error
        if isinstance(result, list | tuple) and result and isinstance(result[0], Schedule):
            result = result[knobs.choice(_ALTERNATIVE, range(len(result)))]
        trace = (result if isinstance(result, Schedule) else scratch).trace
        return Trace(trace.insts[len(sch.trace.insts) :], trace.decisions)

    steps = run(seed=1)
    # TVM's own sampling instructions are searched by drawing them again.
    if any(step in steps.decisions for step in steps.insts):
        steps = run(knobs.choice(_DRAW, range(1, _DRAWS)))
    steps.apply_to_schedule(sch, remove_postproc=False)
    return name

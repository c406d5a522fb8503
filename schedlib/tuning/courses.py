"""How a module's tasks are timed: with which rivals, at which sizes, and in whose company."""

from functools import partial

from tvm import ir
from tvm.target import Target

from schedlib.analysis.tunability import symbols_of
from schedlib.base.errors import SchedlibError
from schedlib.pipeline.modules import is_model
from schedlib.target.cpu import cpu_of
from schedlib.target.resolve import is_cpu
from schedlib.tuning.contest import Contest, Course
from schedlib.tuning.replay import Site, calls_at, constant_bytes, sites_of
from schedlib.tuning.samples import Sizes, check_fits_in_memory
from schedlib.tuning.sizes import Wanted, model_symbols, sized_samples, timed_sizes
from schedlib.tuning.task import Task
from schedlib.tuning.verification import Sample

_CACHES = ("auto", "hot", "cold")
_CHECKED_SIZES = 4  # of the awkward ones, besides the largest that is timed


def check_caches(caches: object, target: Target) -> None:
    if not isinstance(caches, str) or caches not in _CACHES:
        raise SchedlibError(f"caches must be 'auto', 'hot' or 'cold', not {caches!r}.")
    if caches == "cold" and not is_cpu(target):
        raise SchedlibError("caches='cold' is for CPUs. A GPU's functions are timed hot.")


def courses_of(mod: ir.IRModule, tasks: list[Task], wanted: Wanted, caches: str) -> list[Course]:
    if not tasks:
        return []
    target, contests, passes = tasks[0].target, _contests(tasks), _passes(mod, wanted)
    cold = 0
    if is_cpu(target) and caches != "hot":
        cpu = cpu_of(target)
        cold = 3 * (cpu.chip.l3_bytes + cpu.cores * cpu.chip.l2_bytes)
    in_model, alone = [], []
    for contest in contests:
        sites = [
            [site for site in sites if site.name in contest.tasks[0].calls] for sites in passes
        ]
        _choose_sizes(contest, mod, [site for own in sites for site in own], wanted)
        if not contest.sizes:
            for task in contest.tasks:
                task.problem = "none of the usual sizes is valid for it, so give sizes"
        elif cold and sites and all(sites):
            contest.calls = len(sites[0])
            in_model.append(contest)
        else:
            alone.append(Course([contest], None, cold if caches == "cold" else 0))
    if not in_model:
        return alone
    weights = cold if caches == "cold" else min(constant_bytes(mod), cold)
    return [Course(in_model, passes, weights), *alone]


def _contests(tasks: list[Task]) -> list[Contest]:
    contests = [Contest([task]) for task in tasks if task.subject.form is None]
    by_name = {name: contest for contest in contests for name in contest.tasks[0].calls}
    for task in (task for task in tasks if task.subject.form):
        by_name[next(iter(task.calls))].tasks.append(task)
    return contests


def _passes(mod: ir.IRModule, wanted: Wanted) -> list[list[Site]]:
    if not is_model(mod):
        return []
    choices = timed_sizes(model_symbols(mod), wanted, partial(calls_at, mod))
    return [sites_of(mod, sizes) for sizes in choices]


def _choose_sizes(contest: Contest, mod: ir.IRModule, sites: list[Site], wanted: Wanted) -> None:
    """Twins have symbols of their own, which match by position."""
    func = contest.tasks[0].subject.original
    symbols = symbols_of(func)
    choices = [tuple(site.sizes[s] for s in symbols_of(mod[site.name])) for site in sites]
    sizes: list[Sizes] = [dict(zip(symbols, c, strict=True)) for c in dict.fromkeys(choices)]
    contest.sizes = sizes or timed_sizes(
        dict.fromkeys(symbols, False), wanted, lambda at: [(func, at)]
    )
    for choice in contest.sizes:
        check_fits_in_memory(contest.name, func, choice)
    if contest.sizes:
        largest = max(contest.sizes, key=lambda choice: sum(choice.values()))
        awkward = sized_samples(contest.name, func, {})[:_CHECKED_SIZES] if symbols else []
        contest.samples = [*awkward, Sample(dict(enumerate(largest[s] for s in symbols)), {})]

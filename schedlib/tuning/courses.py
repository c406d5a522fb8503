"""How a module's tasks are timed: with which rivals, at which sizes, and in whose company."""

from tvm.target import Target

from schedlib.analysis.tunability import symbols_of
from schedlib.base.errors import SchedlibError
from schedlib.rules.size_ranges import RANGES
from schedlib.target.cpu import cpu_of
from schedlib.target.resolve import is_cpu
from schedlib.tuning.contest import Contest, Course
from schedlib.tuning.replay import constant_bytes
from schedlib.tuning.samples import Sampler, check_fits_in_memory
from schedlib.tuning.sizes import samples_within, sized_samples
from schedlib.tuning.task import Task
from schedlib.tuning.timing import Timing
from schedlib.tuning.verification import Sample

_CACHES = ("auto", "hot", "cold")
_CHECKED_SIZES = 4  # of the awkward ones, besides the largest that is timed


def check_caches(caches: object, target: Target) -> None:
    if not isinstance(caches, str) or caches not in _CACHES:
        raise SchedlibError(f"caches must be 'auto', 'hot' or 'cold', not {caches!r}.")
    if caches == "cold" and not is_cpu(target):
        raise SchedlibError("caches='cold' is for CPUs. A GPU's functions are timed hot.")


def courses_of(timing: Timing, tasks: list[Task], caches: str) -> list[Course]:
    if not tasks:
        return []
    target, contests, passes = tasks[0].target, _contests(tasks), timing.passes
    cold = 0
    if is_cpu(target) and caches != "hot":
        cpu = cpu_of(target)
        cold = 3 * (cpu.chip.l3_bytes + cpu.cores * cpu.chip.l2_bytes)
    in_model, alone = [], []
    for contest in contests:
        sites = [
            [site for site in sites if site.name in contest.tasks[0].calls] for sites in passes
        ]
        _choose_data(contest, timing)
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
    weights = cold if caches == "cold" else min(constant_bytes(timing.mod), cold)
    return [Course(in_model, passes, weights), *alone]


def _contests(tasks: list[Task]) -> list[Contest]:
    contests = [Contest([task]) for task in tasks if task.subject.form is None]
    by_name = {name: contest for contest in contests for name in contest.tasks[0].calls}
    for task in (task for task in tasks if task.subject.form):
        by_name[next(iter(task.calls))].tasks.append(task)
    return contests


def _choose_data(contest: Contest, timing: Timing) -> None:
    names, func = contest.tasks[0].calls, contest.tasks[0].subject.original
    symbols, given = symbols_of(func), timing.sample(names)
    contest.sizes = timing.sizes(names, func)
    for choice in contest.sizes:
        check_fits_in_memory(contest.name, func, choice)
    if not contest.sizes:
        return
    largest = max(contest.sizes, key=lambda choice: sum(choice.values()))
    awkward = sized_samples(contest.name, func, {})[:_CHECKED_SIZES] if symbols else []
    task = contest.tasks[0]
    timed = [own for own in RANGES.values() if any(size in own for size in task.timed_sizes)]
    awkward += samples_within(func, [*timed, *(own.sizes for own in task.baseline.ranges)])
    awkward = [sample for i, sample in enumerate(awkward) if sample not in awkward[:i]]
    contest.samples = [*awkward, Sample(dict(enumerate(largest[s] for s in symbols)), {})]
    if given:
        # A schedule may count on its indices being sorted or distinct, which made-up ones are not.
        made_up = [] if Sampler(func, largest).takes_indices else contest.samples
        contest.given, contest.samples = given.given, [*made_up, given]

"""Which graph a module becomes: the fastest, unless a work dir's records are for another."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from tvm import ir, relax, tirx

from schedlib import graph
from schedlib.analysis.ir import prim_funcs
from schedlib.base.errors import FAULTS, cause_of, warn
from schedlib.base.options import AUTO, Options
from schedlib.canonical import canonical
from schedlib.database.work_dir import WorkDir
from schedlib.database.workloads import key_of
from schedlib.forms import GRAPH_FORMS
from schedlib.rules.cpu.attention import BLOCK_KNOBS
from schedlib.rules.registry import Scheduler
from schedlib.target.resolve import is_cpu, target_key


def choose_graph(
    mod: ir.IRModule, options: Options, schedulers: Sequence[Scheduler], work_dir: WorkDir | None
) -> ir.IRModule:
    graphs = _graphs(mod, options, schedulers)
    chosen, key = next(graphs), target_key(options.target)
    if work_dir is None:
        return chosen

    @cache
    def is_tuned(func: tirx.PrimFunc) -> bool:
        return any(work_dir.records_for(spelling, key) for spelling in (func, canonical(func)))

    def tuned_share(one: ir.IRModule, other: ir.IRModule) -> float:
        """Of the functions that only the first has."""
        common = set(map(key_of, prim_funcs(other).values()))
        own = [func for func in prim_funcs(one).values() if key_of(func) not in common]
        return sum(map(is_tuned, own)) / len(own) if own else 0

    if all(map(is_tuned, prim_funcs(chosen).values())):
        return chosen
    for rival in graphs:
        chosen = rival if tuned_share(rival, chosen) > tuned_share(chosen, rival) else chosen
    return chosen


def _graphs(
    mod: ir.IRModule, options: Options, schedulers: Sequence[Scheduler]
) -> Iterator[ir.IRModule]:
    """Fastest first. The last is what `prepare` gives."""
    integers = graph.with_integer_products(mod, options.target)
    # Names, knobs and a user's own schedules are about the functions that `prepare` gives.
    is_free = [s.name for s in schedulers] == [AUTO] and options.functions is None
    is_free = is_free and is_cpu(options.target) and options.pinned.keys() <= BLOCK_KNOBS
    for source in [mod] if integers is mod else [integers, mod]:
        regrouped = prepared = graph.prepare(source, options.target, options.precision)
        for form in GRAPH_FORMS if is_free else ():
            regrouped = _in_form(regrouped, form)
        yield from [prepared] if regrouped is prepared else [regrouped, prepared]


def _in_form(mod: ir.IRModule, form: Callable[[ir.IRModule], ir.IRModule]) -> ir.IRModule:
    try:
        changed = form(mod)
    except FAULTS as error:
        warn(f"The model will be slower, since an error stopped {form.__name__}: {cause_of(error)}")
        return mod
    return mod if changed is mod else relax.transform.DeadCodeElimination()(changed)

"""Telling which graph a work dir was tuned in, if it is from before forms were named there."""

from collections.abc import Iterable
from functools import cache
from typing import TypeVar

from tvm import ir, tirx

from schedlib.analysis.ir import prim_funcs
from schedlib.database.workloads import key_of
from schedlib.pipeline.outcomes import Loader, Subject

Choice = TypeVar("Choice", bound=tuple[ir.IRModule, object])


def best_recorded(chosen: Choice, rivals: Iterable[Choice], loader: Loader) -> Choice:
    """`chosen`, unless more of another graph's own functions have records."""
    records = cache(lambda func: loader.records(Subject.of(func)))

    def is_tuned(func: tirx.PrimFunc) -> bool:
        return any(not record.suits_any_graph for record in records(func))

    def tuned_share(one: Choice, other: Choice) -> float:
        """Of the functions that only the first has."""
        common = set(map(key_of, prim_funcs(other[0]).values()))
        own = [func for func in prim_funcs(one[0]).values() if key_of(func) not in common]
        return sum(map(is_tuned, own)) / len(own) if own else 0

    if all(map(records, prim_funcs(chosen[0]).values())):
        return chosen
    for rival in rivals:
        if rival[0] is not chosen[0] and tuned_share(rival, chosen) > tuned_share(chosen, rival):
            chosen = rival
    return chosen

"""Sums that run over everything, and choose their terms by a condition."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.edits import sequence, stored
from schedlib.analysis.effects import COMPARISONS, branches
from schedlib.analysis.ir import (
    conjuncts,
    dtype_of,
    element_of,
    perfect_nest,
    statements,
    variables,
)
from schedlib.analysis.nests import Nest, inside, stores_in_loops, written
from schedlib.analysis.polynomials import ONE, Polynomial, widened
from schedlib.analysis.reducers import is_own, split_updates
from schedlib.analysis.stages import Stage


@dataclass(frozen=True)
class MaskedSum:
    """`start` at each point of `spatial`, and then `total += term` wherever `conditions` hold."""

    spatial: list[tirx.For]
    reduced: list[tirx.For]
    total: ir.TensorLoad
    start: tirx.BufferStore
    term: ir.Expr
    conditions: list[ir.Expr]
    later: list[tirx.Stmt]  # the nests that follow it

    @classmethod
    def of(cls, nest: Nest) -> "MaskedSum | None":
        first, *later = statements(nest.body)
        (spatial, body), found = perfect_nest(first), [*stores_in_loops(first)]
        if len(found) != 2 or not isinstance(start := statements(body)[0], tirx.BufferStore):
            return None
        reduced, step = perfect_nest(statements(body)[-1])
        if (
            not reduced
            or not (parts := _masked_term(step))
            or not start.buffer.same_as(step.buffer)
        ):
            return None
        if variables([loop.extent for loop in spatial + reduced]) - nest.ranges.sizes:
            return None
        if variables(start.value) & written(first):
            return None
        return cls(spatial, reduced, element_of(step), start, *parts, later)

    def step(self, conditions: list[ir.Expr], total: Any = None) -> tirx.BufferStore:
        total, term = self.total if total is None else total, self.term
        if conditions:
            zero = tirx.const(0, dtype_of(term))
            term = tirx.if_then_else(reduce(tirx.And, conditions), term, zero)
        return stored(total, total + term)

    def in_place_of(self, nest: Nest, body: tirx.Stmt, *scratch: ir.Var) -> Nest:
        return nest.with_body(sequence([body, *self.later]), *scratch)

    def started(self) -> tirx.Stmt:
        return inside(self.spatial, self.start)


def is_masked(stage: Stage) -> bool:
    return stage.is_reduction and _masked_term(stage.block.body) is not None


def margin(condition: ir.Expr) -> Polynomial | None:
    """What is at least 0 exactly if an inequality of integers holds, or 0 if an equality does."""
    is_compared = isinstance(condition, COMPARISONS) and not isinstance(condition, tirx.NE)
    if not is_compared or dtype_of(condition.a) not in ("int32", "int64"):
        return None
    a, b = (Polynomial.of(widened(side)) for side in (condition.a, condition.b))
    difference = b - a if isinstance(condition, tirx.LT | tirx.LE) else a - b
    return difference - ONE if isinstance(condition, tirx.LT | tirx.GT) else difference


def _masked_term(step: tirx.Stmt) -> tuple[ir.Expr, list[ir.Expr]] | None:
    if not isinstance(step, tirx.BufferStore):
        return None
    conditions: list[ir.Expr] = []
    if (choice := branches(step.value)) and is_own(choice[2], step):  # The sum stays as it was.
        if step.buffer in variables(choice[0]):
            return None
        step, conditions = stored(element_of(step), choice[1]), conjuncts(choice[0])
    parts = split_updates(step)
    if not parts or parts[0][0] is not tirx.Add:
        return None
    term = parts[0][1]
    while (choice := branches(term)) and _is_zero(choice[2]):
        term, conditions = choice[1], conditions + conjuncts(choice[0])
    return (term, conditions) if conditions else None


def _is_zero(value: ir.Expr) -> bool:
    return isinstance(value, tirx.IntImm | tirx.FloatImm) and value.value == 0

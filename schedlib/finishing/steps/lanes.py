"""Vectorizing along a reduction: a partial result in each lane, folded together at the end."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import ir, tirx

from schedlib.analysis.affine import Affine
from schedlib.analysis.edits import constant_like, rewrite, sequence, stored, substitute
from schedlib.analysis.ir import dtype_of, element_of, find, statements, static, variables
from schedlib.analysis.loops import new_loop, registers, with_body
from schedlib.analysis.reducers import ArgReduction, split_updates, updates
from schedlib.base import marks
from schedlib.finishing.mends.nans import rank_nans_first, ranked_step
from schedlib.finishing.steps.masks import masked
from schedlib.finishing.steps.sums import chained


@dataclass(frozen=True)
class Phases:
    """What one statement of the reduction's body becomes."""

    start: tirx.Stmt
    step: Callable[[ir.Expr, int], tirx.Stmt]  # (first index, how many) -> statement
    fold: tirx.Stmt


def spread_over_lanes(body: tirx.Stmt, maskable: Sequence[str]) -> tirx.Stmt:
    def visit(loop: tirx.For) -> tirx.Stmt:
        return _spread(loop, maskable) if marks.LANES in loop.annotations else loop

    return rewrite(body, tirx.For, visit)


def _spread(loop: tirx.For, maskable: Sequence[str]) -> tirx.Stmt:
    k, extent = loop.loop_var, static(loop.extent)
    lanes = 1 << (int(loop.annotations[marks.LANES]).bit_length() - 1)
    if static(loop.min) != 0:
        lanes = 1
    while extent is not None and lanes > extent:
        lanes //= 2
    partials: list[ir.Var] = []
    phases = _phases(loop.body, k, lanes, [], partials) if lanes > 1 else None
    if phases is None:
        body = rewrite(loop.body, tirx.SeqStmt, lambda s: sequence(map(rank_nans_first, _parts(s))))
        return with_body(loop, body, drop=marks.LANES)

    whole = loop.extent // lanes
    steps = [with_body(loop, phases.step(k * lanes, lanes), whole, drop=marks.LANES)]
    if extent is None and (
        last := _first_lanes(phases.step(whole * lanes, lanes), loop.extent % lanes, maskable)
    ):
        steps.append(tirx.IfThenElse(loop.extent > 0, last, None))
    elif extent is None:
        rest = phases.step(whole * lanes + k, 1)
        steps.append(with_body(loop, rest, loop.extent % lanes, drop=marks.LANES))
    elif extent % lanes:
        steps.append(phases.step(whole * lanes, extent % lanes))
    return sequence([*map(tirx.AllocBuffer, partials), phases.start, *steps, phases.fold])


def _first_lanes(step: tirx.Stmt, count: ir.Expr, maskable: Sequence[str]) -> tirx.Stmt | None:
    """A step in only so many lanes, if masks can do that."""

    def guarded(loop: tirx.For) -> tirx.For:
        if loop.kind != tirx.ForKind.VECTORIZED:
            return loop
        return with_body(loop, tirx.IfThenElse(loop.loop_var < count, loop.body, None))

    step = rewrite(step, tirx.For, guarded)
    vectors = [loop for loop in find(step, tirx.For) if loop.kind == tirx.ForKind.VECTORIZED]
    return step if all(masked(vector, maskable) for vector in vectors) else None


def _phases(
    stmt: tirx.Stmt, k: ir.Var, lanes: int, around: list[tirx.For], partials: list[ir.Var]
) -> Phases | None:
    if not find(stmt, (tirx.For, tirx.IfThenElse)) and len(_parts(stmt)) == 1:
        return _update_phases(stmt, k, lanes, around, partials)
    if isinstance(stmt, tirx.SeqStmt):
        parts = [_phases(part, k, lanes, around, partials) for part in _parts(stmt)]
        known = [part for part in parts if part is not None]
        return _joined(known, sequence) if len(known) == len(parts) else None
    if isinstance(stmt, tirx.For) and static(stmt.extent) is not None:
        inner = _phases(stmt.body, k, lanes, [*around, stmt], partials)
        return inner and _joined([inner], lambda body: with_body(stmt, body[0]))
    is_guard = isinstance(stmt, tirx.IfThenElse) and stmt.else_case is None
    if is_guard and k not in variables(stmt.condition):
        inner = _phases(stmt.then_case, k, lanes, around, partials)
        return inner and _joined([inner], lambda b: tirx.IfThenElse(stmt.condition, b[0], None))
    return None


def _parts(stmt: tirx.Stmt) -> list[tirx.Stmt]:
    """A sequence's statements, with the bindings and stores of each element's update together."""
    parts: list[list[tirx.Stmt]] = [[]]
    for child in statements(stmt):
        written = {store.buffer for store in find(parts[-1], tirx.BufferStore)}
        is_next = written and (isinstance(child, tirx.Bind) or variables(child) & written)
        if is_next or find([parts[-1], child], (tirx.For, tirx.IfThenElse)):
            parts.append([])
        parts[-1].append(child)
    return [sequence(part) for part in parts if part]


def _joined(parts: list[Phases], join: Callable[[list[tirx.Stmt]], tirx.Stmt]) -> Phases:
    return Phases(
        join([part.start for part in parts]),
        lambda first, count: join([part.step(first, count) for part in parts]),
        join([part.fold for part in parts]),
    )


def _update_phases(
    body: tirx.Stmt, k: ir.Var, lanes: int, around: list[tirx.For], partials: list[ir.Var]
) -> Phases | None:
    parts, ranking = split_updates(body), ArgReduction.of(body)
    if ranking:
        results, terms = [ranking.index, ranking.best], [ranking.position, ranking.value]
        starts = results
    elif parts:
        results = [*map(element_of, updates(body) or [])]
        terms = [term for _, term in parts]
        # Taking a maximum twice does no harm, so its lanes can start from the result so far.
        pairs = zip(parts, results, strict=True)
        starts = [constant_like(own, 0) if op is tirx.Add else own for (op, _), own in pairs]
    else:
        return None
    if k in variables(results):
        return None  # Each step updates another element, so this loop is no reduction.
    shape = [*(loop.extent.value for loop in around), lanes]
    wide = [registers(shape, dtype_of(result), "partial") for result in results]
    partials += wide
    place = [loop.loop_var for loop in around]
    lane = ir.Var("lane", dtype_of(k))

    def over_lanes(count: int, stmts: list[tirx.Stmt]) -> tirx.Stmt:
        return new_loop(lane, count, tirx.ForKind.VECTORIZED, sequence(stmts))

    def partial(at: ir.Expr) -> list[ir.Expr]:
        return [tirx.BufferLoad(buffer, [*place, at]) for buffer in wide]

    def combine(into: list[ir.Expr], terms: list[ir.Expr]) -> list[tirx.Stmt]:
        if ranking:
            (index, best), (position, value) = into, terms
            current = replace(ranking, index=index, best=best, position=position, value=value)
            return ranked_step(current)
        return [
            stored(own, chained(own, term) if op is tirx.Add else op(own, term))
            for (op, _), own, term in zip(parts or [], into, terms, strict=True)
        ]

    advance = combine
    if ranking and _is_met_in_order(ranking, k):
        worst = constant_like(ranking.best, -math.inf if ranking.greatest else math.inf)
        starts = [substitute(ranking.position, {k: lane}), worst]
        advance = functools.partial(_follow_the_best, ranking.greatest)

    def step(first: ir.Expr, count: int) -> tirx.Stmt:
        return over_lanes(count, advance(partial(lane), substitute(terms, {k: first + lane})))

    halves = [lanes >> shift for shift in range(1, lanes.bit_length())]
    folds = [over_lanes(half, combine(partial(lane), partial(lane + half))) for half in halves]
    fold = sequence([*folds, *combine(results, partial(constant_like(k, 0)))])
    return Phases(over_lanes(lanes, [*map(stored, partial(lane), starts)]), step, fold)


def _is_met_in_order(ranking: ArgReduction, k: ir.Var) -> bool:
    """Then a lane's first best is the one to keep, and no step need compare places."""
    rises = (Affine.of(ranking.position).coefficient(k) or 0) > 0
    return rises and ranking.first and dtype_of(ranking.best) == "float32"


def _follow_the_best(greatest: bool, into: list[ir.Expr], terms: list[ir.Expr]) -> list[tirx.Stmt]:
    """The place moves when the best changes. `keep_nans` makes all NaNs one, so the first stays."""
    (index, best), (position, value) = into, terms
    better = (tirx.Max if greatest else tirx.Min)(best, value)
    stays = tirx.EQ(*(tirx.reinterpret("int32", x) for x in (better, best)))
    return [stored(index, tirx.Select(stays, index, position)), stored(best, better)]

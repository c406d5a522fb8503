"""Peeling the tiles that hang over the edge of an array.

A split that does not divide its loop leaves a guard, `outer + inner < extent`, on every
statement, and TVM makes guarded vectors scalar. Here each tile is compiled once for the interior,
with no guard, and once for the edge, with its loops cut to exactly what is left. So nothing is
padded, nothing is computed twice, and any term or reducer stays right.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from tvm import ir, sym, tirx

from schedlib.analysis.affine import Affine
from schedlib.analysis.edits import constant_like, rewrite, sequence, substitute
from schedlib.analysis.effects import may_trap
from schedlib.analysis.ir import (
    ceil_div,
    conjuncts,
    dtype_of,
    element_of,
    find,
    is_empty,
    perfect_nest,
    same,
    static,
    variables,
)
from schedlib.analysis.loops import map_children, with_body
from schedlib.base import marks
from schedlib.finishing.steps.masks import masked
from schedlib.finishing.steps.rows import has_independent_rows, moved_down

Extents = dict[ir.Var, int | None]
Rooms = tuple[ir.Expr, ...]  # those that the code around has already branched on
_FEW_ROWS = 8
_SMALL_WEIGHTS = 2**16  # elements, which stay in any L2 cache
_MOST_HEIGHTS = 3  # that are no more code than pieces would be


@dataclass(frozen=True)
class Guard:
    """`Σ coefficient·variable < room`, where the variables are loops of the statement at hand."""

    terms: dict[ir.Var, int]
    span: int  # one more than the sum's greatest value
    room: ir.Expr

    def within(self, room: int) -> ir.Expr | bool:
        """The guard's condition, for a known amount of room."""
        if room >= self.span or room <= 0:
            return room > 0
        return reduce(tirx.Add, [var * c for var, c in self.terms.items()]) < room


def peel_tails(body: tirx.Stmt, maskable: Sequence[str] = ()) -> tirx.Stmt:
    """`maskable` are the types that a later step can load in some lanes only."""
    scratch = {alloc.buffer for alloc in find(body, tirx.AllocBuffer)}
    if is_open := any(static(loop.extent) is None for loop in find(body, tirx.For)):
        sizes = variables(body) - _extents(body).keys()
        body = _overrun(body, scratch, sizes, maskable, sym.Analyzer())
    return _peel(sym.Analyzer(), is_open and _edges_cost_little(body), body)


def _edges_cost_little(body: tirx.Stmt) -> bool:
    """As in an image, or a small layer. In a short sequence, each piece reads the weights again."""
    inner, loads = _extents(body).keys(), find(body, ir.TensorLoad)
    open_axes = {frozenset(variables(loop.extent) - inner) for loop in find(body, tirx.For)}
    fixed = [math.prod(static(n) or 0 for n in load.source.ty.shape) for load in loads]
    return len(open_axes - {frozenset()}) > 1 or max(fixed, default=0) <= _SMALL_WEIGHTS


def _overrun(
    stmt: tirx.Stmt,
    scratch: set[ir.Var],
    sizes: set[ir.Var],
    maskable: Sequence[str],
    analyzer: sym.Analyzer,
) -> tirx.Stmt:
    """Let a vector of accumulators run past a symbolic extent, where it touches only scratch.

    Such an edge cannot be cut to size ahead of time. The extra lanes are never written back.
    """
    if not isinstance(stmt, tirx.For):
        return map_children(stmt, lambda child: _overrun(child, scratch, sizes, maskable, analyzer))
    analyzer.bind(stmt.loop_var, ir.Range.from_min_extent(stmt.min, stmt.extent), True)
    if stmt.kind != tirx.ForKind.VECTORIZED:
        return with_body(stmt, _overrun(stmt.body, scratch, sizes, maskable, analyzer))
    stores = find(stmt, tirx.BufferStore)
    if not all(store.buffer in scratch and store.buffer.scope() == "local" for store in stores):
        return stmt
    is_start = not find(stmt, ir.TensorLoad)
    if is_start and all(_is_inside(s.buffer, s.indices, analyzer) for s in stores):
        # An accumulator that may go unset lives on from the last tile, and then all of them spill.
        return _refine(stmt, _extents(stmt), lambda g: bool(variables(g.room) & sizes) or None)
    return _in_whole_vectors(stmt, scratch, maskable, analyzer)


def _in_whole_vectors(
    vector: tirx.For, scratch: set[ir.Var], maskable: Sequence[str], analyzer: sym.Analyzer
) -> tirx.Stmt:
    """A vector with at least one lane to compute is computed whole, if that is safe."""
    lane, extents, stores = vector.loop_var, _extents(vector), find(vector, tirx.BufferStore)

    def loosen(guard: Guard) -> ir.Expr | None:
        is_open_ended = lane in guard.terms and analyzer.modular_set(guard.room).coeff == 1
        return tirx.LT(constant_like(lane, 0), guard.room) if is_open_ended else None

    def is_safe(element: ir.TensorLoad) -> bool:
        buffer, indices = element.source, element.indices
        is_scratch = buffer in scratch and _is_inside(buffer, indices, analyzer, lane)
        return is_scratch or lane not in variables(indices)

    edges = [guard for guard in _guards(vector, extents) if loosen(guard) is not None]
    if not edges or may_trap([store.value for store in stores]):
        return vector
    if not all(store.buffer in scratch and is_safe(element_of(store)) for store in stores):
        return vector
    if all(map(is_safe, find(vector, ir.TensorLoad))):
        return _refine(vector, extents, loosen)
    is_live = reduce(tirx.And, [lane * edge.terms[lane] < edge.room for edge in edges])

    def if_live(load: ir.TensorLoad) -> ir.Expr:
        return load if is_safe(load) else tirx.if_then_else(is_live, load, constant_like(load, 0))

    whole = rewrite(_refine(vector, extents, loosen), ir.TensorLoad, if_live)
    return whole if len(extents) == 1 and masked(whole, maskable) else vector


def _is_inside(
    buffer: ir.Var, indices: list[ir.Expr], analyzer: sym.Analyzer, moved_by: ir.Var | None = None
) -> bool:
    bounds = zip(indices, buffer.ty.shape, strict=True)
    pairs = [(i, n) for i, n in bounds if moved_by is None or moved_by in variables(i)]
    return all(analyzer.can_prove(tirx.all(i >= 0, i < n)) for i, n in pairs)


def _peel(analyzer: sym.Analyzer, in_pieces: bool, stmt: tirx.Stmt, done: Rooms = ()) -> tirx.Stmt:
    peel = partial(_peel, analyzer, in_pieces)
    if not isinstance(stmt, tirx.For):
        return map_children(stmt, partial(peel, done=done))
    if not find(stmt, tirx.IfThenElse):
        return stmt
    if (pieces := _cut(stmt)) is not None:
        return peel(pieces, done)
    if stmt.kind == tirx.ForKind.VECTORIZED:
        return _version(stmt, analyzer, lambda tile, _: _cut(tile) or tile, done)
    analyzer.bind(stmt.loop_var, ir.Range.from_min_extent(stmt.min, stmt.extent), True)
    if marks.TILE in stmt.annotations:
        return with_body(stmt, _version(stmt.body, analyzer, peel, (), in_pieces), drop=marks.TILE)
    return with_body(stmt, peel(stmt.body, done), _live_steps(stmt))


def _live_steps(loop: tirx.For) -> ir.Expr:
    """Of a plain nest around a vector, such as a copy's: those before an open edge."""
    (*outer, vector), body = perfect_nest(loop)
    is_plain = all(x.kind == tirx.ForKind.SERIAL and not x.annotations for x in outer)
    is_guarded = isinstance(body, tirx.IfThenElse) and isinstance(body.then_case, tirx.BufferStore)
    if not (is_plain and is_guarded and vector.kind == tirx.ForKind.VECTORIZED and len(outer) > 1):
        return loop.extent
    guards = [g for g in _guards(body, _extents(loop)) if loop.loop_var in g.terms]
    steps = [ceil_div(g.room, g.terms[loop.loop_var]).astype(dtype_of(loop.extent)) for g in guards]
    return reduce(tirx.min, steps, loop.extent)


def _version(
    tile: tirx.Stmt,
    analyzer: sym.Analyzer,
    then: Callable[[tirx.Stmt, Rooms], tirx.Stmt],
    done: Rooms = (),
    in_pieces: bool = False,
) -> tirx.Stmt:
    """Branch once, ahead of a tile, on how much room each of its axes has.

    `in_pieces` makes an edge of few rows out of two small tiles, which is a third of the code.
    """
    extents = _extents(tile)
    guards = [g for g in _guards(tile, extents) if static(g.room) is None]
    guards = [g for g in guards if not any(same(g.room, room) for room in done)]
    if not guards:
        return then(tile, done)
    room = guards[0].room
    span = max(guard.span for guard in guards if same(guard.room, room))

    def case(amount: int | None, tile: tirx.Stmt = tile, room: ir.Expr = room) -> tirx.Stmt:
        def decide(guard: Guard) -> ir.Expr | bool | None:
            if same(guard.room, room):
                return None if amount is None else guard.within(amount)
            # A block's own guard counts the tiles that are left, and so says nothing new.
            counts_tiles = is_symbolic and amount != 0 and guard.span == 1
            return (counts_tiles and analyzer.can_prove_equal(guard.room, tiles_left)) or None

        return _version(_refine(tile, extents, decide), analyzer, then, (*done, room), in_pieces)

    bounds, steps = analyzer.const_int_bound(room), analyzer.modular_set(room)
    is_symbolic, tiles_left = 0 < steps.coeff < span, ceil_div(room, span)
    if steps.coeff == 0 or bounds.min_value == bounds.max_value:
        return case(steps.base if steps.coeff == 0 else bounds.min_value)
    if is_symbolic:  # An edge can have any size.
        amounts = range(1, span) if _has_few_rows(tile, guards[0], span) else [None]
        if in_pieces and len(amounts) > _MOST_HEIGHTS:
            edge = _edge(tile, [guard for guard in guards if same(guard.room, room)], case)
            if edge is not None:
                return tirx.IfThenElse(room >= span, case(span), edge)
        stmt = case(0)
        for amount in [*amounts, span]:
            version = case(amount) if amount else _rolled_if_scalar(case(None))
            stmt = tirx.IfThenElse(room >= (amount or 1), version, stmt)
        return stmt
    rest = steps.base % steps.coeff
    cases = [
        (room >= span, span, bounds.max_value >= span),
        (room > 0, rest, 0 < rest < span and bounds.min_value <= rest <= bounds.max_value),
        (room <= 0, 0, bounds.min_value <= 0),
    ]
    *branches, (_, stmt) = [(test, case(amount)) for test, amount, possible in cases if possible]
    for test, branch in reversed(branches):
        stmt = tirx.IfThenElse(test, branch, stmt)
    return stmt


def _edge(
    tile: tirx.Stmt, guards: list[Guard], case: Callable[[int, tirx.Stmt, ir.Expr], tirx.Stmt]
) -> tirx.Stmt | None:
    """Tiles of a third of the height while they fit, then single rows. `guards` share a room."""
    rows, room = {row for guard in guards for row in guard.terms}, guards[0].room
    # Any other guard on a row would move with it, and need versions of its own.
    on_rows = [guard for guard in _guards(tile, _extents(tile)) if rows & guard.terms.keys()]
    are_plain = all([*g.terms.values()] == [1] and same(g.room, room) for g in on_rows)
    if not are_plain or not has_independent_rows(tile, rows):
        return None
    height, left = ceil_div(guards[0].span, 3), tirx.max(room, 0)
    loops = []
    for step, start, count in (
        (height, 0, left // height),
        (1, left // height * height, left % height),
    ):
        piece, first = ir.Var("piece", room.ty), ir.Var("first", room.ty)
        moved = moved_down(tile, rows, first)
        rooms = [guard.room for guard in _guards(moved, _extents(moved))]
        lower = next(x for x in rooms if Affine.of(x) == Affine.of(room - first))
        body = substitute(case(step, moved, lower), {first: piece * step + start})
        loops.append(tirx.For(piece, constant_like(piece, 0), count, tirx.ForKind.SERIAL, body))
    return sequence(loops)


def _rolled_if_scalar(tile: tirx.Stmt) -> tirx.Stmt:
    """Sums taken lane by lane live in memory anyway, and LLVM takes seconds over them unrolled."""
    vectors = [loop for loop in find(tile, tirx.For) if loop.kind == tirx.ForKind.VECTORIZED]
    guarded = find([find(v, tirx.IfThenElse) for v in vectors], tirx.BufferStore)
    if not any(store.buffer in variables(store.value) for store in guarded):
        return tile

    def rolled(loop: tirx.For) -> tirx.For:
        if loop.kind != tirx.ForKind.UNROLLED or loop.annotations:
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    return rewrite(tile, tirx.For, rolled)


def _has_few_rows(tile: tirx.Stmt, guard: Guard, span: int) -> bool:
    """Then each height gets its own tile, where a test in every step would halve the speed."""
    loops = find(tile, tirx.For)
    is_row = all(x.kind == tirx.ForKind.UNROLLED for x in loops if x.loop_var in guard.terms)
    depths = [loop for loop in loops if loop.kind == tirx.ForKind.SERIAL]
    return is_row and span <= _FEW_ROWS and bool(variables(depths) & guard.terms.keys())


def _cut(loop: tirx.Stmt) -> tirx.Stmt | None:
    """A loop as its whole steps and then its partial one, if a guard of known room ends it."""
    if not isinstance(loop, tirx.For):
        return None
    if loop.kind == tirx.ForKind.PARALLEL or marks.COLLAPSE in loop.annotations:
        return None
    var, extents = loop.loop_var, _extents(loop)
    guards = [g for g in _guards(loop, extents) if var in g.terms and static(g.room) is not None]
    extent = extents[var]
    if not guards or extent is None:
        return None
    ending, step = guards[0], guards[0].terms[var]
    room, reach = ending.room.value, ending.span - step * (extent - 1)
    whole = min(max((room - reach) // step + 1, 0), extent)
    started = min(max(ceil_div(room, step), 0), extent)
    if started - whole > 1:
        return None  # An inner loop takes the larger steps.

    def is_ending(guard: Guard) -> bool:
        return guard.terms == ending.terms and static(guard.room) == room

    def steps(first: int, count: int, truth: bool | None) -> list[tirx.Stmt]:
        if count <= 0:
            return []
        body = _refine(loop.body, extents, lambda guard: truth if is_ending(guard) else None)
        if count > 1:
            shifted = substitute(body, {var: var + first}) if first else body
            return [with_body(loop, shifted, extent=count)] if not is_empty(body) else []
        body = substitute(body, {var: constant_like(var, first)})
        body = _refine(body, _extents(body), _decide_known)
        is_tile = marks.TILE in loop.annotations and not is_empty(body)  # It may have other edges.
        return [with_body(loop, body, extent=1) if is_tile else body]

    pieces = steps(0, whole, True) + steps(whole, started - whole, None)
    pieces += steps(started, extent - started, False)
    return sequence([piece for piece in pieces if not is_empty(piece)])


def _decide_known(guard: Guard) -> ir.Expr | bool | None:
    room = static(guard.room)
    return None if room is None else guard.within(room)


def _refine(
    stmt: tirx.Stmt, extents: Extents, decide: Callable[[Guard], ir.Expr | bool | None]
) -> tirx.Stmt:
    """Replace each guard by what `decide` makes of it. None keeps it."""

    def refine(node: tirx.Stmt) -> tirx.Stmt:
        if isinstance(node, tirx.For):
            return node.body if is_empty(node.body) else node
        if isinstance(node, tirx.SeqStmt):
            kept = [child for child in node.seq if not is_empty(child)]
            return sequence([] if all(isinstance(s, tirx.AllocBuffer) for s in kept) else kept)
        if node.else_case is not None:
            return node
        remaining = []
        for condition in conjuncts(node.condition):
            guard = _read_guard(condition, extents)
            verdict = None if guard is None else decide(guard)
            if verdict is False:
                return sequence([])
            if verdict is not True:
                remaining.append(condition if verdict is None else verdict)
        if not remaining or is_empty(node.then_case):
            return node.then_case
        return tirx.IfThenElse(reduce(tirx.And, remaining), node.then_case, None)

    return rewrite(stmt, (tirx.IfThenElse, tirx.For, tirx.SeqStmt), refine)


def _guards(stmt: tirx.Stmt, extents: Extents) -> list[Guard]:
    branches = [branch for branch in find(stmt, tirx.IfThenElse) if branch.else_case is None]
    conditions = [c for branch in branches for c in conjuncts(branch.condition)]
    return [guard for c in conditions if (guard := _read_guard(c, extents))]


def _read_guard(condition: ir.Expr, extents: Extents) -> Guard | None:
    if not isinstance(condition, tirx.LT | tirx.LE) or find(condition, ir.TensorLoad):
        return None
    if "int" not in str(condition.a.ty):
        return None
    form = Affine.of(tirx.Sub(condition.a, condition.b))
    terms = {var: c for var, c in form.coefficients.items() if var in extents}
    if form.nonlinear_variables() & extents.keys():
        return None
    span = 1
    for var, coefficient in terms.items():
        if (extent := extents[var]) is None or coefficient < 0:
            return None
        span += coefficient * (extent - 1)
    outer = [(var, c) for var, c in form.coefficients.items() if var not in terms] + form.others
    # The simplifier writes `i < n + 1` as `i <= n`, and a convolution's extent has that form.
    room = constant_like(condition.a, int(isinstance(condition, tirx.LE)) - form.constant)
    for part, coefficient in outer:
        room = room - part * coefficient
    return Guard(terms, span, room) if variables(room) or static(room) is not None else None


def _extents(stmt: tirx.Stmt) -> Extents:
    """The extent of each variable that a statement defines, where it is a known loop from 0."""
    extents: Extents = {bind.var: None for bind in find(stmt, tirx.Bind)}
    for loop in find(stmt, tirx.For):
        extent = static(loop.extent) if static(loop.min) == 0 else None
        earlier = extents.get(loop.loop_var, extent)  # Pieces of a cut loop share a variable.
        extents[loop.loop_var] = max(extent, earlier) if extent and earlier else None
    return extents

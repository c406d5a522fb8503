"""Which loops of a nest carry a dependence, and which are independent.

An axis is independent if its steps touch different elements of every buffer that is written. It
need not be one loop: it may be any loops of one extent that between them hold every store. Such an
axis can be moved outermost and shared among threads, or innermost and become a vector.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product

from tvm import ir, tirx

from schedlib.analysis.edits import sequence, substitute
from schedlib.analysis.ir import element_of, find, same, statements, variables
from schedlib.analysis.loops import map_children
from schedlib.analysis.nests import (
    Nest,
    accesses,
    changing,
    serial,
    sides,
    stores_in_loops,
    written,
)
from schedlib.analysis.polynomials import ONE, ZERO, Polynomial, Ranges

_MOST_COVERS = 64  # that are tried, where many loops have one extent


@dataclass(frozen=True, eq=False)
class Free:
    """An independent axis."""

    var: ir.Var
    extent: ir.Expr


def free_axes(nest: Nest) -> tuple[list[Free], Nest]:
    """The independent axes, outermost first, and what one of their points does."""
    axes = []
    while found := next(_free_axis(nest), None):
        axes.append(found[0])
        nest = nest.with_body(found[1])
    return axes, nest


def is_independent(loop: tirx.For, ranges: Ranges) -> bool:
    return not carried_by(loop, ranges)


def carried_by(loop: tirx.For, ranges: Ranges) -> list[ir.Var]:
    """The buffers through which one step of a loop may reach another."""
    ranges.learn(loop)
    moving = changing(loop)

    def is_separated(buffer: ir.Var) -> bool:
        dimensions = zip(*(x.indices for x in accesses(loop.body, buffer)), strict=True)
        return any(_separates(loop, indices, moving, ranges) for indices in dimensions)

    stored = dict.fromkeys(store.buffer for store in find(loop, tirx.BufferStore))
    return [buffer for buffer in stored if not is_separated(buffer)]


def plain_dimension(buffer: ir.Var, var: ir.Var, body: tirx.Stmt) -> int | None:
    """The dimension whose index is `var` at every access."""
    dimensions = zip(*(x.indices for x in accesses(body, buffer)), strict=True)
    return next((d for d, all_ in enumerate(dimensions) if all(map(var.same_as, all_))), None)


def lags(indices: Sequence[ir.Expr], var: ir.Var, moving: set[ir.Var]) -> list[int] | None:
    """How many steps each index is ahead of the first, if they move together, one at a time."""
    forms = [Polynomial.of(index) for index in indices]
    step = forms[0].stride(var)
    if step is None or step.number not in (1, -1):
        return None
    if (forms[0] - step * Polynomial.of(var)).part(lambda used: used & moving).terms:
        return None
    ahead = [((form - forms[0]) * step).number for form in forms]
    return None if None in ahead else [lag or 0 for lag in ahead]


def can_interleave(first: tirx.Stmt, second: tirx.Stmt, var: ir.Var) -> bool:
    """Whether two loops over `var`, with these bodies, may take each step together."""
    moving = changing([first, second]) | {var}

    def keeps_order(buffer: ir.Var) -> bool:
        early, late = accesses(first, buffer), accesses(second, buffer)
        if buffer not in written(second):  # Then only the first one's stores matter.
            early = [
                element_of(s) for s in find(first, tirx.BufferStore) if s.buffer.same_as(buffer)
            ]
        for indices in zip(*(x.indices for x in early + late), strict=True):
            ahead = lags(indices, var, moving)
            if ahead and max(ahead[len(early) :]) <= min(ahead[: len(early)]):
                return True
        return False

    return all(map(keeps_order, shared_by(first, second)))


def shared_by(first: tirx.Stmt, second: tirx.Stmt) -> set[ir.Var]:
    """The buffers that both touch, and that either writes."""
    return written([first, second]) & variables(first) & variables(second)


def is_irregular(nest: Nest) -> bool:
    """Whether data says where or how long it works, or a step needs an earlier one."""
    indexes = bool(find([x.indices for x in accesses(nest.body)], ir.TensorLoad))
    return indexes or is_ragged(nest.body) or recurs(nest)


def is_ragged(body: tirx.Stmt) -> bool:
    return any(find(loop.extent, ir.TensorLoad) for loop in find(body, tirx.For))


def scatters(body: tirx.Stmt) -> list[tirx.BufferStore]:
    """The stores whose place is loaded anew at each step of some loop."""
    return [
        store
        for store, loops in stores_in_loops(body)
        if variables(find(store.indices, ir.TensorLoad)) & {loop.loop_var for loop in loops}
    ]


def recurs(nest: Nest) -> bool:
    """Whether a step of some loop reads what an earlier one left, other than to add to it."""
    for loop in find(nest.body, tirx.For):
        carried = set(carried_by(loop, nest.ranges))
        for store in find(loop, tirx.BufferStore):
            loads = [x for x in find(store, ir.TensorLoad) if x.source in carried]
            if not all(same(load, element_of(store)) for load in loads):
                return True
    return False


def _separates(
    loop: tirx.For, indices: Sequence[ir.Expr], moving: set[ir.Var], ranges: Ranges
) -> bool:
    """Whether the loop's variable is one and the same digit of all these indices."""
    var, forms = loop.loop_var, [Polynomial.of(index) for index in indices]
    stride = forms[0].stride(var)
    if stride is None or len(stride.terms) != 1 or stride.part(lambda used: used & moving).terms:
        return False
    sign = Polynomial.of(1 if min(stride.terms.values()) > 0 else -1)
    rests = [(form - stride * Polynomial.of(var)) * sign for form in forms]
    if any(rest.part(lambda used: var in used).terms for rest in rests):
        return False
    stride *= sign
    period = stride * Polynomial.of(loop.extent)

    def are_digits(origin: Polynomial) -> bool:
        lower = [divmod(rest - origin, period)[1] for rest in rests]
        return all(ranges.is_within(part, stride) for part in lower)

    return are_digits(ZERO) or are_digits(rests[0].part(lambda used: not used & moving))


def _free_axis(nest: Nest) -> Iterator[tuple[Free, tirx.Stmt]]:
    body, moving = nest.body, changing(nest.body)
    is_promised = isinstance(body, tirx.For) and body.kind == tirx.ForKind.PARALLEL
    if is_promised and _can_share_scratch(nest, body) and not variables(body.extent) & moving:
        yield Free(body.loop_var, body.extent), body.body
    _, around = next(stores_in_loops(body), (None, ()))
    for first in around:
        # An extent that loads or divides may be worked out only where it was.
        is_safe = first.same_as(body) or nest.ranges.is_size(first.extent)
        if variables(first.extent) & moving or not is_safe or Polynomial.of(first.extent) == ONE:
            continue
        for cover in islice(_covers(body, Polynomial.of(first.extent)), _MOST_COVERS):
            var = ir.Var(first.loop_var.name, "int64")
            loop = serial(var, first.extent, _without(body, cover, var))
            if is_independent(loop, nest.ranges) and _can_share_scratch(nest, loop):
                yield Free(var, first.extent), loop.body


def _can_share_scratch(nest: Nest, loop: tirx.For) -> bool:
    """A scratch buffer that a step cannot have to itself is allocated whole."""
    whole = [b for b in nest.scratch if plain_dimension(b, loop.loop_var, loop.body) is None]
    return nest.ranges.is_size([buffer.ty.shape for buffer in whole])


def _covers(stmt: tirx.Stmt, extent: Polynomial) -> Iterator[set[ir.Var]]:
    """Each set of loops of one extent such that every store is in exactly one."""
    if isinstance(stmt, tirx.For):
        if Polynomial.of(stmt.extent) == extent:
            yield {stmt.loop_var}
        yield from _covers(stmt.body, extent)
    elif isinstance(stmt, tirx.SeqStmt | tirx.IfThenElse):
        parts = statements(stmt) if isinstance(stmt, tirx.SeqStmt) else sides(stmt)
        for covers in product(*(islice(_covers(part, extent), _MOST_COVERS) for part in parts)):
            yield set().union(*covers)


def _without(stmt: tirx.Stmt, loops: set[ir.Var], var: ir.Var) -> tirx.Stmt:
    if isinstance(stmt, tirx.For) and stmt.loop_var in loops:
        return substitute(stmt.body, {stmt.loop_var: var})
    return sequence([map_children(stmt, lambda child: _without(child, loops, var))])

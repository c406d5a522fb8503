"""Any spelling of a loop nest, as plain loops that dependence analysis can read.

What is left is loops that count from 0 in int64, branches and stores. Blocks and bindings are
gone, fused loops are apart again, and a temporary has a dimension for each loop that it is
private to, so that it ties no two steps together.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import DataType, ir, s_tir, tirx

from schedlib.analysis.edits import move_accesses, rewrite, sequence, stored, substitute, with_parts
from schedlib.analysis.effects import COMPARISONS, has_hidden_accesses, may_trap
from schedlib.analysis.ir import (
    dtype_of,
    element_of,
    find,
    is_empty,
    perfect_nest,
    same,
    same_number,
    statements,
    static,
    variables,
)
from schedlib.analysis.loops import map_children, with_body
from schedlib.analysis.polynomials import ONE, ZERO, Polynomial, Ranges, widened
from schedlib.analysis.stages import guess
from schedlib.base.errors import DoesNotFit

Loops = tuple[tirx.For, ...]
# A name for a larger expression than this stays a name, since a chain of them can double each time.
_LARGEST_COPY = 64


@dataclass(frozen=True)
class Nest:
    body: tirx.Stmt
    scratch: tuple[ir.Var, ...]  # buffers that nothing else sees, and that are not yet allocated
    ranges: Ranges

    def with_body(self, body: tirx.Stmt, *scratch: ir.Var) -> "Nest":
        """It keeps the scratch buffers that the new body uses."""
        self.ranges.learn(body)
        used = variables(body)
        return replace(
            self, body=body, scratch=(*(b for b in self.scratch + scratch if b in used),)
        )


def read_nest(stmt: tirx.Stmt, func: tirx.PrimFunc, scratch: Sequence[ir.Var] = ()) -> Nest:
    """`scratch` is the function's buffers that only `stmt` uses. Raises `DoesNotFit`."""
    _check_effects(stmt)
    ranges = Ranges(variables([p.ty.shape for p in func.params if tirx.is_buffer_var(p)]))
    plain = sequence([*map(tirx.AllocBuffer, scratch), _without_blocks(_started(stmt))])
    plain = _counted_from_zero(_without_names(plain, written(plain)))
    plain = _apart(
        rewrite(plain, (ir.TensorLoad, tirx.BufferStore, tirx.Cast, *COMPARISONS), _wide), ranges
    )
    own = {allocation.buffer for allocation in find(plain, tirx.AllocBuffer)}
    found: list[ir.Var] = []
    body = _privatized(rewrite(plain, tirx.IfThenElse, lambda b: _as_one_store(b, own)), (), found)
    return Nest(body, (), ranges).with_body(body, *found)


def written(node: Any) -> set[ir.Var]:
    return {store.buffer for store in find(node, tirx.BufferStore)}


def accesses(node: Any, buffer: ir.Var | None = None) -> list[ir.TensorLoad]:
    """The elements that are loaded or stored, in order."""
    found = map(element_of, find(node, (ir.TensorLoad, tirx.BufferStore)))
    return [element for element in found if buffer is None or element.source.same_as(buffer)]


def stores_in_loops(stmt: tirx.Stmt, around: Loops = ()) -> Iterator[tuple[Any, Loops]]:
    for part in statements(stmt):
        if isinstance(part, tirx.For):
            yield from stores_in_loops(part.body, (*around, part))
        elif isinstance(part, tirx.IfThenElse):
            for side in sides(part):
                yield from stores_in_loops(side, around)
        elif isinstance(part, tirx.BufferStore):
            yield part, around


def sides(branch: tirx.IfThenElse) -> list[tirx.Stmt]:
    return [side for side in (branch.then_case, branch.else_case) if side is not None]


def changing(body: Any) -> set[ir.Var]:
    """The variables and buffers that do not hold one value throughout."""
    return written(body) | {loop.loop_var for loop in find(body, tirx.For)}


def guessed_steps(loops: Sequence[tirx.For]) -> int:
    """The loops whose bounds come from data are guessed to share out the array that they walk."""
    steps = 1
    for loop in loops:
        walked = [x for x in accesses(loop.body) if loop.loop_var in variables(x.indices)]
        lengths = [guess(x.source.ty.shape[0]) for x in walked if not find(x.indices[1:], ir.Var)]
        if find(loop.extent, ir.TensorLoad) and lengths:
            rows = [guess(f.extent) for f in loops if f.loop_var in variables(loop.extent)]
            steps *= max(min(lengths) // max(math.prod(rows), 1), 1)
        else:
            steps *= guess(loop.extent)
    return steps


def serial(var: ir.Var, extent: Any, body: tirx.Stmt) -> tirx.For:
    extent = tirx.const(extent, "int64") if isinstance(extent, int) else extent
    return tirx.For(var, tirx.const(0, "int64"), extent, tirx.ForKind.SERIAL, body)


def inside(loops: Sequence[tirx.For], body: tirx.Stmt) -> tirx.Stmt:
    """`body` in new copies of some loops."""
    for loop in reversed(loops):
        var = ir.Var(loop.loop_var.name, loop.loop_var.ty)
        body = tirx.For(
            var, loop.min, loop.extent, loop.kind, substitute(body, {loop.loop_var: var})
        )
    return body


def temporary(like: ir.Expr, shape: Sequence[Any] = (), name: str = "held") -> Any:
    extents = [tirx.const(n, "int64") if isinstance(n, int) else widened(n) for n in shape]
    return tirx.decl_buffer(extents, dtype_of(like), getattr(like, "name", name))


def opaque_block(nest: tirx.Stmt, shared: set[ir.Var], name: str, notes: Any) -> tirx.Stmt:
    """A block that says only which of some buffers a nest reads, and which it writes."""

    def whole(buffers: Iterable[ir.Var]) -> list[ir.TensorRegion]:
        return [tirx.BufferRegion(b, [*map(ir.Range, b.ty.shape)]) for b in dict.fromkeys(buffers)]

    def vague(block: s_tir.SBlock) -> s_tir.SBlock:
        """TVM asks the innermost blocks whether they write all that later stages read."""
        stored = (store.buffer for store in find(block, tirx.BufferStore))
        return with_parts(block, reads=[], writes=whole(b for b in stored if b in shared))

    read = whole(x.source for x in accesses(nest) if x.source in shared - written(nest))
    block = rewrite(s_tir.SBlock([], [], [], name, nest, annotations=notes), s_tir.SBlock, vague)
    return s_tir.SBlockRealize([], True, with_parts(block, reads=read))


def _check_effects(stmt: tirx.Stmt) -> None:
    known = (tirx.For, tirx.IfThenElse, tirx.SeqStmt, tirx.BufferStore, tirx.Bind, tirx.AllocBuffer)
    for part in find(stmt, tirx.Stmt):
        if isinstance(part, tirx.For):
            is_plain = part.kind in (tirx.ForKind.SERIAL, tirx.ForKind.PARALLEL)
            if not is_plain or part.annotations:
                raise DoesNotFit("its loops are already scheduled")
        elif isinstance(part, s_tir.SBlock):
            if part.match_buffers:
                raise DoesNotFit("it has two names for one buffer")
        elif isinstance(part, tirx.AttrStmt):
            if part.attr_key != "pragma_scope":  # TOPI's, which only groups statements
                raise DoesNotFit("its loops are already scheduled")
        elif not isinstance(part, (*known, s_tir.SBlockRealize)) and not is_empty(part):
            raise DoesNotFit("it has more than loops, branches and stores")
    if has_hidden_accesses(stmt):
        raise DoesNotFit("it calls an intrinsic that may touch memory")
    for element in accesses(stmt):
        dtype = DataType(dtype_of(element))
        if dtype.lanes != 1 or dtype.bits < 8:
            raise DoesNotFit(f"its elements are {dtype}, and not single numbers of whole bytes")
        if element.source.ty.strides:
            raise DoesNotFit("it takes an array with strides of its own")


def _summed(realize: s_tir.SBlockRealize) -> list[tuple[tirx.IterVar, ir.Expr]]:
    pairs = zip(realize.block.iter_vars, realize.iter_values, strict=True)
    return [(v, value) for v, value in pairs if v.iter_type == v.CommReduce]


def _started(stmt: tirx.Stmt) -> tirx.Stmt:
    """Each `init` moves ahead of its reduction's loops, where those are plain."""

    def start(outermost: tirx.For) -> tirx.Stmt:
        loops, realize = perfect_nest(outermost)
        if not isinstance(realize, s_tir.SBlockRealize) or (block := realize.block).init is None:
            return outermost
        firsts = {loop.loop_var: loop.min for loop in loops}
        summed = {
            x for v, x in _summed(realize) if x in firsts and same_number(firsts[x], v.dom.min)
        }
        kept = [loop for loop in loops if loop.loop_var not in summed]
        names = dict(zip((v.var for v in block.iter_vars), realize.iter_values, strict=True))
        first = inside(kept, substitute(block.init, names))
        places = [store.indices for store in find(substitute(block.init, names), tirx.BufferStore)]
        is_plain = len(summed) == len(_summed(realize)) and static(realize.predicate) == 1
        moving = {loop.loop_var for loop in kept if static(loop.extent) != 1}
        is_own = all(moving <= set(place) for place in places)
        if not (is_plain and is_own and outermost.loop_var in summed) or variables(first) & summed:
            return outermost
        steps = s_tir.SBlock(
            block.iter_vars, [], [], "steps", block.body, None, block.alloc_buffers
        )
        if any(x.source in written(first) and not _is_stored(x, steps) for x in accesses(steps)):
            return outermost
        return sequence(
            [first, inside(loops, s_tir.SBlockRealize(realize.iter_values, True, steps))]
        )

    return rewrite(stmt, tirx.For, start)


def _is_stored(element: ir.TensorLoad, node: Any) -> bool:
    return any(same(element, element_of(store)) for store in find(node, tirx.BufferStore))


def _without_blocks(stmt: tirx.Stmt) -> tirx.Stmt:
    def opened(node: Any) -> tirx.Stmt:
        if isinstance(node, tirx.AttrStmt):
            return node.body
        if isinstance(node, tirx.SeqStmt):
            return sequence(list(node.seq))
        block, steps = node.block, [node.block.body]
        if block.init is not None:
            is_first = tirx.all(
                tirx.const(True),
                *(tirx.EQ(v.var, v.dom.min.astype(dtype_of(v.var))) for v, _ in _summed(node)),
            )
            steps.insert(0, tirx.IfThenElse(is_first, block.init, None))
        names = [
            tirx.Bind(v.var, x) for v, x in zip(block.iter_vars, node.iter_values, strict=True)
        ]
        body = sequence([*names, *map(tirx.AllocBuffer, block.alloc_buffers), *steps])
        return body if static(node.predicate) == 1 else tirx.IfThenElse(node.predicate, body, None)

    return rewrite(stmt, (s_tir.SBlockRealize, tirx.AttrStmt, tirx.SeqStmt), opened)


def _without_names(stmt: tirx.Stmt, changed: Collection[ir.Var]) -> tirx.Stmt:
    """A value that is named once and cannot change is written out. Any other gets a temporary."""
    done, rest = [], statements(stmt)
    cells: set[ir.Var] = set()

    def is_steady(value: ir.Expr) -> bool:
        is_small = len(find(value, ir.Expr)) <= _LARGEST_COPY
        return is_small and variables(value).isdisjoint(changed)

    while rest:
        step, *rest = rest
        if isinstance(step, tirx.Bind):
            value = step.value
            if not is_steady(value):
                cell = temporary(step.var)
                done += [tirx.AllocBuffer(cell), tirx.BufferStore(cell, value, [])]
                value, changed = tirx.BufferLoad(cell, []), {*changed, cell}
            rest = [substitute(later, {step.var: value}) for later in rest]
        elif _sets_cell(step, cells) and step.buffer not in written(rest) and is_steady(step.value):

            def named(load: ir.TensorLoad, store: Any = step) -> ir.Expr:
                return store.value if load.source.same_as(store.buffer) else load

            rest = [rewrite(later, ir.TensorLoad, named) for later in rest]
            done.append(step) if step.buffer in written(done) else None
        else:
            cells |= {step.buffer} if isinstance(step, tirx.AllocBuffer) else set()
            done.append(map_children(step, lambda child: _without_names(child, changed)))  # noqa: B023
    return sequence(done)


def _sets_cell(step: tirx.Stmt, allocated: set[ir.Var]) -> bool:
    is_own = isinstance(step, tirx.BufferStore) and step.buffer in allocated
    return is_own and all(static(extent) == 1 for extent in step.buffer.ty.shape)


def _counted_from_zero(stmt: tirx.Stmt) -> tirx.Stmt:
    def count(loop: tirx.For) -> tirx.Stmt:
        if variables(loop.min) & written(loop):
            raise DoesNotFit("one of its loops changes its own bounds")
        step = 1 if loop.step is None else static(loop.step) or 0
        if step < 1:
            raise DoesNotFit("its loops are already split, fused or shifted")
        if static(loop.extent) == 1:
            return substitute(loop.body, {loop.loop_var: loop.min})
        var = ir.Var(loop.loop_var.name, "int64")
        body = substitute(
            loop.body, {loop.loop_var: var.astype(dtype_of(loop.min)) * step + loop.min}
        )
        extent = widened(loop.extent) if step == 1 else (widened(loop.extent) + (step - 1)) // step
        return tirx.For(
            var, tirx.const(0, "int64"), Polynomial.of(extent).expression(), loop.kind, body
        )

    return rewrite(rewrite(stmt, tirx.For, count), tirx.SeqStmt, lambda s: sequence(list(s.seq)))


def _wide(node: Any) -> Any:
    if isinstance(node, tirx.Cast):
        is_widening = (dtype_of(node.value), dtype_of(node)) == ("int32", "int64")
        return widened(node.value) if is_widening and not find(node, ir.TensorLoad) else node
    if isinstance(node, COMPARISONS):
        return type(node)(widened(node.a), widened(node.b)) if dtype_of(node.a) == "int32" else node
    indices = [Polynomial.of(widened(index)).expression() for index in node.indices]
    if isinstance(node, ir.TensorLoad):
        return tirx.BufferLoad(node.source, indices)
    return tirx.BufferStore(node.buffer, node.value, indices)


def _apart(stmt: tirx.Stmt, ranges: Ranges) -> tirx.Stmt:
    """A loop whose variable is divided by a factor of its extent becomes two."""

    def split(loop: tirx.For) -> tirx.Stmt:
        for division in find(loop.body, (tirx.FloorDiv, tirx.FloorMod)):
            if not (
                division.a.same_as(loop.loop_var) and ranges.is_size([division.b, loop.extent])
            ):
                continue
            count, rest = divmod(Polynomial.of(loop.extent), factor := Polynomial.of(division.b))
            if (
                rest == ZERO
                and ONE not in (count, factor)
                and min(factor.terms.values(), default=0) > 0
            ):
                outer, inner = (ir.Var(loop.loop_var.name, "int64") for _ in range(2))
                body = substitute(loop.body, {loop.loop_var: outer * division.b + inner})
                body = tirx.For(inner, loop.min, division.b, loop.kind, body)
                return tirx.For(outer, loop.min, count.expression(), loop.kind, body)
        return loop

    while True:
        ranges.learn(stmt)
        stmt = ranges.without_divisions(stmt)
        if (apart := rewrite(stmt, tirx.For, split)).same_as(stmt):
            return stmt
        stmt = apart


def _as_one_store(branch: tirx.IfThenElse, own: set[ir.Var]) -> tirx.Stmt:
    """A choice between two values for one element. A variable of its `own` may keep its value."""
    stores = [side for side in sides(branch) if isinstance(side, tirx.BufferStore)]
    if branch.else_case is None and stores and _sets_cell(stores[0], own):
        stores.append(stored(element_of(stores[0]), element_of(stores[0])))
    if len(stores) != 2 or not same(*map(element_of, stores)) or may_trap(stores[0].indices):
        return branch
    value = tirx.if_then_else(branch.condition, *(store.value for store in stores))
    return stored(element_of(stores[0]), value)


def _privatized(stmt: tirx.Stmt, around: Loops, found: list[ir.Var]) -> tirx.Stmt:
    steps = [step for step in statements(stmt) if not isinstance(step, tirx.AllocBuffer)]
    for buffer in (s.buffer for s in statements(stmt) if isinstance(s, tirx.AllocBuffer)):
        users = [i for i, step in enumerate(steps) if buffer in variables(step)]
        if len(users) == 1 and _starts_afresh(loop := steps[users[0]], buffer):
            steps[users[0]] = with_body(loop, sequence([tirx.AllocBuffer(buffer), loop.body]))
        elif users:
            if find(buffer.ty.shape, ir.TensorLoad) or variables(buffer.ty.shape) & changing(
                around
            ):
                raise DoesNotFit("the size of one of its buffers depends on its data")
            found.append(own := temporary(buffer, [*(f.extent for f in around), *buffer.ty.shape]))
            place = [loop.loop_var for loop in around]
            move = {buffer: lambda *at: (own, [*place, *at])}  # noqa: B023
            steps = [move_accesses(step, move) for step in steps]

    def enter(step: tirx.Stmt) -> tirx.Stmt:
        loops = (*around, step) if isinstance(step, tirx.For) else around
        return map_children(step, lambda child: _privatized(child, loops, found))

    return sequence(map(enter, steps))


def _starts_afresh(loop: tirx.Stmt, buffer: ir.Var) -> bool:
    """Whether each step of a loop overwrites all of a buffer before it reads any."""
    if not isinstance(loop, tirx.For) or buffer in variables(loop.extent):
        return False
    first, *later = [step for step in statements(loop.body) if buffer in variables(step)]
    if not later and _starts_afresh(first, buffer):
        return True
    loops, body = perfect_nest(first)
    store = next(step for step in statements(body) if buffer in variables(step))
    if not isinstance(store, tirx.BufferStore) or len(accesses(store, buffer)) != 1:
        return False
    extents = {f.loop_var: Polynomial.of(f.extent) for f in loops}
    whole = [Polynomial.of(widened(extent)) for extent in buffer.ty.shape]
    covered = [ONE if static(i) == 0 else extents.pop(i, None) for i in store.indices]
    is_alone = all(same(x, element_of(store)) for x in accesses(first, buffer))
    return store.buffer.same_as(buffer) and covered == whole and is_alone and not extents

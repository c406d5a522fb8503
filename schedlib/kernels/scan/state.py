"""Keeping only the state of a recurrence, and not its history."""

from collections.abc import Iterator
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.dependence import can_interleave, is_independent, lags, shared_by
from schedlib.analysis.edits import move_accesses, rewrite, sequence, stored, substitute
from schedlib.analysis.ir import element_of, find, statements, static, variables
from schedlib.analysis.loops import with_body
from schedlib.analysis.nests import Nest, accesses, changing, serial, temporary, written
from schedlib.analysis.polynomials import Polynomial, Ranges, widened

_DEEPEST = 4  # steps that a recurrence may look back, for its state to be kept apart


def with_readers_fused(nest: Nest) -> Nest:
    """A loop that follows a recurrence takes each step with it, as soon as that is ready."""
    steps = statements(nest.body)
    for position in reversed(range(len(steps) - 1)):
        first, second = steps[position : position + 2]
        are_loops = isinstance(first, tirx.For) and isinstance(second, tirx.For)
        if are_loops and shared_by(first, second):
            fused = (
                _fused(a, b)
                for a in _orders(first, nest.ranges)
                for b in _orders(second, nest.ranges)
            )
            if (loop := next((f for f in fused if f is not None), None)) is not None:
                steps[position : position + 2] = [loop]
    return nest.with_body(sequence(steps))


def _orders(loop: tirx.For, ranges: Ranges) -> Iterator[tirx.For]:
    """The same work as it is, backwards, and with an inner loop outermost, where each is right."""
    yield loop
    if not is_independent(loop, ranges):
        return
    yield with_body(loop, substitute(loop.body, {loop.loop_var: loop.extent - 1 - loop.loop_var}))
    if isinstance(loop.body, tirx.For):
        for inner in _orders(loop.body, ranges):
            if ranges.is_size(inner.extent):
                yield with_body(inner, with_body(loop, inner.body))


def _fused(first: tirx.For, second: tirx.For) -> tirx.For | None:
    """The first may be a few steps shorter, as when a statement of its own takes the first."""
    late = (Polynomial.of(second.extent) - Polynomial.of(first.extent)).number
    if (
        late is None
        or not 0 <= late <= _DEEPEST
        or variables(second.extent) & written([first, second])
    ):
        return None
    var = ir.Var(first.loop_var.name, "int64")
    early = substitute(first.body, {first.loop_var: var - late})
    early = tirx.IfThenElse(var >= late, early, None) if late else early
    follower = substitute(second.body, {second.loop_var: var})
    is_right = can_interleave(early, follower, var)
    return serial(var, second.extent, sequence([early, follower])) if is_right else None


def with_windows(nest: Nest) -> Nest:
    """A scratch history becomes a window of its last few steps, which moves up after each."""
    for buffer in nest.scratch:
        steps = statements(nest.body)
        for position, loop in enumerate(steps):
            if isinstance(loop, tirx.For) and buffer in written(loop) - variables(loop.extent):
                found = (_window(nest, position, buffer, d) for d in range(len(buffer.ty.shape)))
                if smaller := next(filter(None, found), None):
                    nest = smaller
                    break
    return nest


def _window(nest: Nest, position: int, buffer: ir.Var, dimension: int) -> Nest | None:
    steps = statements(nest.body)
    before, loop, after = steps[:position], steps[position], steps[position + 1 :]
    indices = [x.indices[dimension] for x in accesses(loop, buffer)]
    ahead = lags(indices, loop.loop_var, changing(nest.body))
    if ahead is None or variables(loop.extent) & changing(nest.body):
        return None
    oldest = Polynomial.of(indices[ahead.index(min(ahead))])
    step, depth = oldest.stride(loop.loop_var), max(ahead) - min(ahead)
    assert step is not None
    if not depth and accesses(after, buffer):  # The last step's value must outlast the move.
        oldest, depth = oldest - step, 1
    first = oldest - step * Polynomial.of(loop.loop_var)
    # What the window starts at, and how many of its places hold a value, at each of the three.
    views = [(before, first, depth + 1), ([loop], oldest, depth + 1)]
    views.append((after, first + step * Polynomial.of(loop.extent), depth))

    def slot(index: ir.Expr, start: Polynomial) -> int | None:
        return ((Polynomial.of(index) - start) * step).number

    shape = [*buffer.ty.shape]
    is_smaller = depth <= _DEEPEST and depth + 1 < (static(shape[dimension]) or _DEEPEST + 2)
    for part, start, size in views:
        if not is_smaller or any(
            slot(x.indices[dimension], start) not in range(size) for x in accesses(part, buffer)
        ):
            return None
    window = temporary(buffer, _replaced(shape, dimension, depth + 1))

    def moved(part: list[tirx.Stmt], start: Polynomial) -> tirx.Stmt:
        def place(*at: Any) -> tuple[ir.Var, list[Any]]:
            return window, _replaced(at, dimension, tirx.const(slot(at[dimension], start), "int64"))

        return move_accesses(sequence(part), {buffer: place})

    head, loop, tail = (moved(part, start) for part, start, _ in views)
    moves = [_copy(window, dimension, older + 1, older) for older in range(depth)]
    return nest.with_body(
        sequence([head, with_body(loop, sequence([loop.body, *moves])), tail]), window
    )


def _copy(window: ir.Var, dimension: int, source: int, target: int) -> tirx.Stmt:
    at = [ir.Var("i", "int64") for _ in window.ty.shape]
    old, new = (_replaced(at, dimension, tirx.const(n, "int64")) for n in (source, target))
    copy = tirx.BufferStore(window, tirx.BufferLoad(window, old), new)
    for d in reversed(range(len(at))):
        copy = copy if d == dimension else serial(at[d], window.ty.shape[d], copy)
    return copy


def _replaced(items: Any, position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position + 1 :]]


def with_carries(nest: Nest) -> Nest:
    """What a step reads of the one before, in an array that must be stored, waits in a register."""
    steps: list[tirx.Stmt] = []
    cells: list[ir.Var] = []
    for step in statements(nest.body):
        for buffer in written(step) - set(nest.scratch) if isinstance(step, tirx.For) else ():
            if buffer.scope() != "local" and (found := _carried(step, buffer)):
                start, step = found
                steps.append(start)
                cells += written(start)
        steps.append(step)
    return nest.with_body(sequence(steps), *cells)


def _carried(loop: tirx.For, buffer: ir.Var) -> tuple[tirx.Stmt, tirx.For] | None:
    """(what fills the register, the loop), for one store that reads only its last result."""
    var, steps = loop.loop_var, statements(loop.body)
    users = [step for step in steps if buffer in variables(step)]
    if (
        not users
        or not isinstance(store := users[0], tirx.BufferStore)
        or buffer in variables(loop.extent)
    ):
        return None
    now, moving = element_of(store), changing(loop)
    along = [d for d, index in enumerate(now.indices) if variables(index) & moving]
    if not store.buffer.same_as(buffer) or len(along) != 1 or buffer in written(users[1:]):
        return None
    if lags([now.indices[along[0]]], var, moving) is None:
        return None
    previous = substitute(now, {var: var - 1})

    def is_previous(load: ir.TensorLoad) -> bool:
        pairs = zip(load.indices, previous.indices, strict=False)
        is_there = all(Polynomial.of(a) == Polynomial.of(b) for a, b in pairs)
        return load.source.same_as(buffer) and is_there

    if not any(map(is_previous, find(store.value, ir.TensorLoad))):
        return None
    cell = temporary(buffer)[()]
    value = rewrite(store.value, ir.TensorLoad, lambda x: cell if is_previous(x) else x)
    body = [
        sequence([stored(cell, value), stored(now, cell)]) if s.same_as(store) else s for s in steps
    ]
    first = substitute(now, {var: tirx.const(-1, "int64")})
    index = Polynomial.of(first.indices[along[0]]).expression()
    exists = tirx.all(loop.extent > 0, index >= 0, index < widened(buffer.ty.shape[along[0]]))
    start = stored(cell, tirx.if_then_else(exists, first, tirx.const(0, first.ty.dtype)))
    return start, with_body(loop, sequence(body))

"""Writing any nest with threads and vectors across its independent axes.

    for each point of the other axes, and each tile of one, in parallel:
        the loops that carry a dependence, in their own order:
            for each vector of the tile:
                the stores

Each element thus sees the same operations in the same order as before. A tile is either a few
vectors, whose sums and state stay in registers, or a long strip, which keeps them in L1 and reads
memory in runs. Where no axis is independent, each inner nest is given the same treatment.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import msgspec
from tvm import ir, tirx

from schedlib.analysis.dependence import Free, free_axes, is_independent, plain_dimension
from schedlib.analysis.edits import move_accesses, prefetch, rewrite, sequence, stored, substitute
from schedlib.analysis.effects import branches, may_trap, unconditional_loads
from schedlib.analysis.ir import (
    bytes_of,
    ceil_div,
    distinct,
    dtype_of,
    element_of,
    find,
    same,
    statements,
    static,
    variables,
)
from schedlib.analysis.nests import (
    Loops,
    Nest,
    accesses,
    changing,
    guessed_steps,
    sides,
    stores_in_loops,
    temporary,
)
from schedlib.analysis.polynomials import Ranges, stride_of, widened
from schedlib.analysis.stages import guess
from schedlib.schedules.writing import Writer, wide
from schedlib.target.microarchitectures import LINE_BYTES

_MOST_UNROLLED = 32  # vectors of state, in a loop that is unrolled to keep them in registers
_OPEN_STRIP = 4096  # elements of an elementwise task, if their number is known only at run time
_WORTH_WAKING = 2**18  # steps, of a nest that would wake the threads again and again
_LIGHT = 8  # A store that runs this many times less than another does not choose the vectors.
_STACK_BYTES = 8192


class Layout(msgspec.Struct, frozen=True, kw_only=True):
    """What a trace notes, as JSON. It is part of the work dir format."""

    lanes: int
    vectors: int  # in a tile that is kept in registers
    strip: int = 0  # elements, if tiles are strips
    ahead: int = 0  # steps by which rows are prefetched
    threads: int
    unroll: bool


@dataclass(frozen=True)
class Tile:
    """`count` points of an axis, from `first`. Private buffers have room for `width`."""

    axis: ir.Var
    first: Any
    count: Any
    width: int
    lanes: int
    in_registers: bool
    slot: ir.Var = field(default_factory=lambda: ir.Var("slot", "int64"))

    def slots(self, w: Writer) -> Iterator[Any]:
        """Opens the loops over it. A last, partial vector has loops of its own."""
        whole, rest = self.count // self.lanes, self.count % self.lanes
        kind = tirx.ForKind.UNROLLED if self.in_registers else tirx.ForKind.SERIAL
        for _ in w.only_if(whole > 0 if isinstance(whole, int) else True):
            with w.loop(whole, kind) as vector, self.vector(w, self.lanes) as lane:
                yield vector * self.lanes + lane
        for _ in w.only_if(rest > 0 if isinstance(rest, int) else self.lanes > 1):
            with self.vector(w, rest) as lane:
                yield lane + whole * self.lanes

    def at(self, node: Any, slot: Any) -> Any:
        return substitute(node, {self.axis: wide(self.first + slot), self.slot: wide(slot)})

    @staticmethod
    def vector(w: Writer, count: Any) -> Any:
        return w.vector(count) if isinstance(count, int) and count > 1 else w.loop(count)


@dataclass(frozen=True)
class Direction:
    """An axis that tiles could run along, and what its accesses would cost there."""

    axis: Free
    gathers: int  # accesses that go lane by lane
    staged: int  # those that would, but for a copy
    is_vector: bool  # Otherwise it only keeps memory in order.


class Jammer:
    """Subclasses reshape a nest in `prepared`, and may write some loops and tasks their own way."""

    def __init__(self, w: Writer, layout: Any):
        self.w, self.layout = w, layout
        self.depth = 0  # of the serial loops around what is being written
        self.has_threads = layout.threads > 1

    def run(self, nest: Nest) -> None:
        """Of a whole group of stages."""
        self.write(nest)

    def write(self, nest: Nest, tile: Tile | None = None) -> None:
        axes, core = free_axes(nest) if tile is None else ([], nest)
        if axes:
            self.across(axes, core)
        else:
            self.in_order(nest, tile)

    # Independent axes.

    @classmethod
    def direction(cls, axes: Sequence[Free], core: Nest) -> Direction | None:
        core.ranges.extents |= {axis.var: axis.extent for axis in axes}
        control = [loop.extent for loop in find(core.body, tirx.For)]
        control += [branch.condition for branch in find(core.body, tirx.IfThenElse)]
        found = [cls._along(a, core) for a in reversed(axes) if a.var not in variables(control)]
        return min(
            filter(None, found),
            key=lambda d: (d.gathers, d.staged, -min(guess(d.axis.extent), 64)),
            default=None,
        )

    @classmethod
    def can_stage(cls, element: ir.TensorLoad, axis: Free, loops: Loops, core: Nest) -> bool:
        return False

    @classmethod
    def _along(cls, axis: Free, core: Nest) -> Direction | None:
        stores = [*stores_in_loops(core.body)]
        most = max(guessed_steps(loops) for _, loops in stores)
        heavy = [(s, loops) for s, loops in stores if guessed_steps(loops) * _LIGHT > most]
        used = [(x, f) for s, f in heavy for x in accesses(s) if x.source not in set(core.scratch)]
        strided = [(x, f) for x, f in used if stride_of(x, axis.var) not in (0, 1)]
        gathered = [x for x, loops in strided if not cls.can_stage(x, axis, loops, core)]
        is_scattered = any(same(element_of(s), x) for s, _ in heavy for x in gathered)
        if gathered:
            has_runs = any(stride_of(x, axis.var) == 1 for x, _ in used)
            inner = [loops[-1] for _, loops in heavy if loops]
            if not has_runs or any(is_independent(loop, core.ranges) for loop in inner):
                return None
        return Direction(axis, len(gathered), len(strided) - len(gathered), not is_scattered)

    def across(self, axes: list[Free], core: Nest) -> None:
        direction = self.direction(axes, core)
        steps = math.prod(guess(axis.extent) for axis in axes)
        steps *= max(guessed_steps(loops) for _, loops in stores_in_loops(core.body))
        parallel = self.has_threads and (not self.depth or steps > _WORTH_WAKING)
        others = [axis for axis in axes if not direction or axis is not direction.axis]
        core = self._private(axes, core)
        had_threads, self.has_threads = self.has_threads, self.has_threads and not parallel
        shape = direction and self._shape(direction, core, bool(others) or not parallel)
        tiles = ceil_div(direction.axis.extent, shape.width) if direction and shape else wide(1)
        for place, index in self.tasks(others, tiles, core, parallel):
            core.ranges.extents |= {
                var: a.extent for a, var in place.items() if static(var) is None
            }
            point = core.with_body(substitute(core.body, {a.var: at for a, at in place.items()}))
            if direction and shape:
                self._tile(point, replace(shape, first=index * shape.width), direction)
            else:
                self.write(point)
        self.has_threads = had_threads

    def tasks(
        self, axes: list[Free], tiles: ir.Expr, core: Nest, parallel: bool
    ) -> Iterator[tuple[dict[Free, Any], Any]]:
        """Opens the loops over (a point of `axes`, a tile)."""
        extents = [tirx.max(axis.extent, 0) for axis in axes]
        with self.w.tasks([*extents, tirx.max(tiles, 0)], parallel) as (*place, index):
            yield dict(zip(axes, place, strict=True)), index

    def _shape(self, direction: Direction, core: Nest, may_be_whole: bool) -> Tile:
        layout, extent = self.layout, static(direction.axis.extent)
        lanes, strip = layout.lanes if direction.is_vector else 1, 0 if self.depth else layout.strip
        if not find(core.body, tirx.For) or not direction.is_vector:
            share = extent and ceil_div(extent, 1 if may_be_whole else layout.threads)
            strip = strip or share or _OPEN_STRIP
        width = ceil_div(strip, lanes) * lanes or layout.vectors * lanes
        width = min(width, ceil_div(extent, lanes) * lanes) if extent and extent > 0 else width
        return Tile(direction.axis.var, 0, width, width, lanes, layout.unroll and not strip)

    def _tile(self, nest: Nest, tile: Tile, direction: Direction) -> None:
        """A whole tile, or the last."""
        w, extent = self.w, direction.axis.extent
        size, left = static(extent), extent - tile.first
        is_whole, is_last = left >= tile.width, left < tile.width
        if size is not None and (size % tile.width == 0 or size < tile.width):
            is_last = size > 0 and size % tile.width > 0
            is_whole = not is_last
        for _ in w.only_if(is_whole):
            self.write(nest, tile)
        for _ in w.only_if(is_last):
            if size is not None:
                self.write(nest, replace(tile, count=size % tile.width))
            elif direction.staged:  # Only a tile of a known size can be transposed.
                with w.loop(left) as slot:
                    self.write(nest.with_body(tile.at(nest.body, slot)))
            else:
                self.write(nest, replace(tile, count=w.name(left), in_registers=False))

    def _private(self, axes: Sequence[Free], nest: Nest) -> Nest:
        """Each point gets its own part of a scratch buffer, where it has one."""
        for buffer in nest.scratch:
            own = [plain_dimension(buffer, axis.var, nest.body) for axis in axes]
            nest = (
                self.allocated(nest, [buffer], None) if None in own else without(nest, buffer, own)
            )
        return nest

    # Loops that keep their order.

    def prepared(self, nest: Nest, tile: Tile | None) -> Nest:
        return _with_sums_held(nest) if tile is None or tile.in_registers else nest

    def in_order(self, nest: Nest, tile: Tile | None) -> None:
        nest = self.prepared(nest, tile)
        steps = statements(nest.body)
        for buffer in nest.scratch:
            first, *others = [step for step in steps if buffer in variables(step)]
            is_loops = isinstance(first, tirx.For) and buffer not in variables(first.extent)
            is_own = is_loops and plain_dimension(buffer, first.loop_var, first.body) is not None
            if others or not (is_own or (is_loops and tile is None and len(steps) > 1)):
                nest = self.allocated(nest, [buffer], tile)
        steps = statements(nest.body)
        for are_stores, run in groupby(steps, lambda step: isinstance(step, tirx.BufferStore)):
            for step in [sequence(run)] if are_stores else run:
                if are_stores:
                    self.stores(step, nest.ranges, tile)
                elif isinstance(step, tirx.IfThenElse):
                    self._branch(nest.with_body(step), tile)
                elif isinstance(step, tirx.For) and tile is None and len(steps) > 1:
                    self.write(nest.with_body(step))
                elif isinstance(step, tirx.For):
                    self.depth += 1
                    self.loop(nest.with_body(step), tile)
                    self.depth -= 1

    def loop(self, nest: Nest, tile: Tile | None) -> None:
        loop, kind = nest.body, tirx.ForKind.SERIAL
        if tile and tile.in_registers and not find(loop.body, tirx.For):
            held = [x.indices for x in accesses(loop) if x.source.scope() == "local"]
            size = (static(loop.extent) or math.inf) * ceil_div(tile.count, tile.lanes)
            is_state = loop.loop_var in variables(held) and size <= _MOST_UNROLLED
            kind = tirx.ForKind.UNROLLED if is_state else kind
        with self.w.loop(loop.extent, kind) as index:
            if tile and tile.in_registers and self.layout.ahead and self.depth == 1:
                self.prefetch(loop.body, loop.loop_var, index + self.layout.ahead, tile)
            self.step(nest, index, tile)

    def step(self, nest: Nest, index: Any, tile: Tile | None) -> None:
        """The body of a loop, at one of its steps."""
        loop, nest = nest.body, nest.with_body(nest.body.body)
        for buffer in nest.scratch:
            nest = without(nest, buffer, [plain_dimension(buffer, loop.loop_var, nest.body)])
        outside, self.w.statements = self.w.statements, []
        self.write(nest, tile)
        self.w.statements = [*outside, *substitute(self.w.statements, {loop.loop_var: wide(index)})]

    def stores(self, stores: tirx.Stmt, ranges: Ranges, tile: Tile | None) -> None:
        stores = sequence(_settled(store, ranges) for store in statements(stores))
        if tile is None:
            self.w.add(stores)
        for slot in tile.slots(self.w) if tile else ():
            self.w.add(tile.at(stores, slot))  # type: ignore[union-attr]

    def prefetch(self, body: tirx.Stmt, var: ir.Var, step: Any, tile: Tile) -> None:
        """The rows of a later step, where the hardware could not foresee them."""

        def clamped(load: ir.TensorLoad) -> ir.Expr:
            pairs = zip(load.indices, load.source.ty.shape, strict=True)
            return load.source[tuple(tirx.max(tirx.min(i, widened(n) - 1), 0) for i, n in pairs)]

        inner = changing(body)
        for row in distinct(always_accessed(body)):
            is_far = (stride := stride_of(row, var)) is None or abs(stride) > tile.width
            is_known = not variables(row.indices) & inner and not may_trap(row.indices)
            if is_far and is_known and stride_of(row, tile.axis) == 1:
                later = substitute(tile.at(list(row.indices), 0), {var: step})
                start = tirx.address_of(row.source[tuple(rewrite(later, ir.TensorLoad, clamped))])
                size = tile.count if isinstance(tile.count, int) else tile.width
                for line in range(0, size * bytes_of(dtype_of(row)), LINE_BYTES):
                    self.w.add(prefetch(start, line, cache_level=1))

    def allocated(self, nest: Nest, buffers: Sequence[ir.Var], tile: Tile | None) -> Nest:
        """In a tile, each gets one more dimension, for the tile's points."""
        slot, width = ([tile.slot], [tile.width]) if tile else ([], [])
        nest.ranges.extents |= dict(zip(slot, map(wide, width), strict=True))
        for buffer in buffers:
            own = self.buffer(buffer.name, [*buffer.ty.shape, *width] or [1], dtype_of(buffer))
            move = {buffer: lambda *at: (own, [*at, *slot] or [wide(0)])}  # noqa: B023
            nest = nest.with_body(move_accesses(nest.body, move))
        return nest

    def buffer(self, name: str, shape: Sequence[Any], dtype: str) -> Any:
        """On the stack if it is small, and so in registers if its indices are constants."""
        shape = [tirx.max(wide(extent), 1) for extent in shape]
        size = math.prod(static(extent) or math.inf for extent in shape) * bytes_of(dtype)
        own = tirx.decl_buffer(
            shape, dtype, name, scope="local" if size <= _STACK_BYTES else "global"
        )
        self.w.add(tirx.AllocBuffer(own))
        self.w.add(keeping_whole(own))
        return own

    def _branch(self, nest: Nest, tile: Tile | None) -> None:
        branch, outside, written = nest.body, self.w.statements, []
        for side in sides(branch):
            self.w.statements = []
            self.write(nest.with_body(side), tile)
            written.append(sequence(self.w.statements))
        self.w.statements = [*outside, tirx.IfThenElse(branch.condition, *[*written, None][:2])]


def keeping_whole(buffer: ir.Var) -> tirx.Stmt:
    """TVM cuts a buffer down to the part that it thinks is used, unless its address is taken."""
    return tirx.Evaluate(buffer.data)


def without(nest: Nest, buffer: ir.Var, dimensions: Sequence[Any]) -> Nest:
    """A scratch buffer loses some dimensions."""

    def kept(items: Sequence[Any]) -> list[Any]:
        return [item for d, item in enumerate(items) if d not in dimensions]

    smaller = temporary(buffer, kept(buffer.ty.shape))
    move = {buffer: lambda *at: (smaller, kept(at))}
    return nest.with_body(move_accesses(nest.body, move), smaller)


def always_accessed(body: tirx.Stmt) -> list[ir.TensorLoad]:
    """The elements that are loaded or stored whatever any condition says."""
    found = []
    for step in statements(body):
        if isinstance(step, tirx.BufferStore):
            found += [*unconditional_loads([step.value, *step.indices]), element_of(step)]
        elif isinstance(step, tirx.For) and (static(step.extent) or 0) > 0:
            found += always_accessed(step.body)
    return found


def can_access(element: ir.TensorLoad, body: tirx.Stmt, ranges: Ranges) -> bool:
    return ranges.is_in_bounds(element) or any(same(element, x) for x in always_accessed(body))


def is_stored_first(buffer: ir.Var, body: tirx.Stmt) -> bool:
    first = next(step for step in statements(body) if buffer in variables(step))
    is_store = isinstance(first, tirx.BufferStore) and first.buffer.same_as(buffer)
    return is_store and len(accesses(first, buffer)) == 1


def _with_sums_held(nest: Nest) -> Nest:
    """An element that a loop keeps coming back to waits in a register."""
    moving = changing(nest.body)
    in_loops = [store.buffer for store, loops in stores_in_loops(nest.body) if loops]
    for buffer in dict.fromkeys(in_loops):
        element, *others = distinct(accesses(nest.body, buffer))
        is_near = buffer in set(nest.scratch) or buffer.scope() == "local"
        if others or is_near or variables(element.indices) & moving:
            continue
        if can_access(element, nest.body, nest.ranges):
            cell = temporary(buffer)
            fill = [] if is_stored_first(buffer, nest.body) else [stored(cell[()], element)]
            steps = move_accesses(nest.body, {buffer: lambda *_: (cell, [])})  # noqa: B023
            nest = nest.with_body(sequence([*fill, steps, stored(element, cell[()])]), cell)
    return nest


def _settled(store: tirx.BufferStore, ranges: Ranges) -> tirx.Stmt:
    """Both sides of a condition are computed, which vectorizes, if that cannot fault."""

    def settle(node: ir.Expr) -> ir.Expr:
        if (parts := branches(node)) is None:
            return node
        loads = find(parts[1:], ir.TensorLoad)
        is_safe = not may_trap(parts[1:]) and all(can_access(x, store, ranges) for x in loads)
        return (tirx.Select if is_safe else tirx.if_then_else)(*parts)

    return rewrite(store, (tirx.Select, ir.Call), settle)

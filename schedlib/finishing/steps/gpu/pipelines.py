"""The main loop of a GPU's matrix product, as a software pipeline with one barrier in each step.

Shared memory holds a ring of `stages` tiles of each operand. While one is multiplied, the next
ones are on their way. TVM's own pipeline takes two barriers a step, and only static depths.
"""

from typing import Any

from tvm import ir, tirx

from schedlib.analysis.edits import (
    Place,
    constant_like,
    move_accesses,
    rewrite,
    sequence,
    substitute,
)
from schedlib.analysis.ir import statements
from schedlib.analysis.loops import new_loop
from schedlib.base import marks
from schedlib.finishing.steps.gpu.banks import reshaped, shared_tile
from schedlib.finishing.steps.gpu.fetches import split_fetch
from schedlib.intrinsics import ptx

Steps = list[tirx.Stmt]
# With this many stages, a step's `wgmma` may still be running while the next one's start.
_STAGES_TO_OVERLAP = 4


def build_pipelines(body: tirx.Stmt) -> tirx.Stmt:
    """Assumes that a marked loop holds only allocations, marked fetches and the product."""

    def build(loop: tirx.For) -> tirx.Stmt:
        if marks.EXCHANGE in loop.annotations:
            barrier = _barrier(shared_tile(loop))
            return sequence([barrier, loop, barrier])
        return _Pipeline(loop).build() if marks.STAGES in loop.annotations else loop

    return rewrite(body, tirx.For, build)


class _Pipeline:
    def __init__(self, loop: tirx.For):
        self.loop, self.stages = loop, int(loop.annotations[marks.STAGES])
        allocated, rest = _allocations_and_rest(loop.body)
        nests = [s for s in rest if isinstance(s, tirx.For) and marks.FETCH in s.annotations]
        self.fetches, self.product = [*map(split_fetch, nests)], rest[len(nests) :]
        self.rings = {tile: _copies(tile, self.stages) for tile in map(shared_tile, nests)}
        self.barrier = _barrier(next(iter(self.rings)))
        self.is_async = any(fetch.asynchronous for fetch in self.fetches)
        self.buffers = [self.rings.get(buffer, buffer) for buffer in allocated]
        self.buffers += [buffer for fetch in self.fetches for buffer in fetch.held]

    def build(self) -> tirx.Stmt:
        inner, k = self.product[-1], self.loop.loop_var
        loads_ahead = isinstance(inner, tirx.For) and marks.LOAD_AHEAD in inner.annotations
        if marks.BACKGROUND in self.loop.annotations:
            in_flight = int(self.stages >= _STAGES_TO_OVERLAP)
            start = [ptx.BEGIN_PRODUCTS(), *self._at(k, self.product), ptx.COMMIT_PRODUCTS()]
            steps = self._overlapped(start, [], [ptx.await_products(in_flight)()], in_flight)
            steps.append(ptx.await_products(0)())
        elif loads_ahead and self.stages > 1 and int(inner.extent) % 2 == 0:
            steps = self._loading_ahead(inner)
        else:
            steps = self._overlapped([], self._at(k, self.product), [], 0)
        # TVM cannot tell the ring's slots apart, and would add barriers between them.
        kernel = tirx.AttrStmt(0, "hand_threaded", 0, sequence(steps))
        return sequence([*map(tirx.AllocBuffer, self.buffers), kernel])

    def _overlapped(self, start: Steps, work: Steps, end: Steps, in_flight: int) -> Steps:
        """Each step starts its products, starts a later tile's fetch, works, and ends."""
        k, ahead = self.loop.loop_var, self.stages - 1 - in_flight
        arrive = [*self._await(max(ahead - 1, 0)), *[ptx.PUBLISH_COPIES()] * bool(start)]
        arrive.append(self.barrier)
        if not ahead:
            return [self._each_step([*self._fetch(k), *arrive, *start, *work, *end, self.barrier])]
        fetch = [*self._loads(k + ahead), *self._copies(k + ahead)]
        step = [*arrive, *start, *fetch, *work, *self._stores(k + ahead), *end]
        return [*self._fill(ahead), self._each_step(step)]

    def _loading_ahead(self, inner: tirx.For) -> Steps:
        """The barrier comes before a tile's last product, whose fragments are in registers.

        So the tensor cores work through the wait, and the tile's own slot is free to be filled.
        """
        fragments, (*loads, multiply) = _allocations_and_rest(inner.body)
        pairs = {fragment: _copies(fragment, 2) for fragment in fragments}
        self.buffers += pairs.values()
        k, i, last = self.loop.loop_var, inner.loop_var, int(inner.extent) - 1

        def at(tile: Any, step: Any, work: Steps) -> Steps:
            step = constant_like(i, step) if isinstance(step, int) else step
            moved = move_accesses(substitute(sequence(work), {i: step}), _slots(pairs, step % 2))
            return self._at(tile, [moved])

        early = sequence([*at(k, i + 1, loads), *at(k, i, [multiply])])
        step = [*self._loads(k + self.stages), new_loop(i, last, tirx.ForKind.UNROLLED, early)]
        step += [*self._await(self.stages - 2), self.barrier, *at(k + 1, 0, loads)]
        step += [*at(k, last, [multiply]), *self._stores(k + self.stages)]
        step += self._copies(k + self.stages)
        first = [*self._await(self.stages - 1), self.barrier, *at(constant_like(k, 0), 0, loads)]
        return [*self._fill(self.stages), *first, self._each_step(step)]

    def _fill(self, count: int) -> Steps:
        tile = ir.Var("tile", self.loop.loop_var.ty)
        return [new_loop(tile, count, tirx.ForKind.SERIAL, sequence(self._fetch(tile)))]

    def _fetch(self, tile: Any) -> Steps:
        return [*self._loads(tile), *self._copies(tile), *self._stores(tile)]

    def _loads(self, tile: Any) -> Steps:
        return self._if_any(tile, [step for fetch in self.fetches for step in fetch.loads])

    def _stores(self, tile: Any) -> Steps:
        return self._if_any(tile, [step for fetch in self.fetches for step in fetch.stores])

    def _copies(self, tile: Any) -> Steps:
        """Past the end the group is empty, so that every step waits for as many."""
        copies = self._if_any(tile, [s for fetch in self.fetches for s in fetch.asynchronous])
        return [*copies, ptx.COMMIT_COPIES()] if self.is_async else []

    def _await(self, in_flight: int) -> Steps:
        return [ptx.await_copies(in_flight)()] if self.is_async else []

    def _if_any(self, tile: Any, steps: Steps) -> Steps:
        if not steps:
            return []
        return [tirx.IfThenElse(tile < self.loop.extent, sequence(self._at(tile, steps)), None)]

    def _at(self, tile: Any, steps: Steps) -> Steps:
        steps = [substitute(step, {self.loop.loop_var: tile}) for step in steps]
        return [move_accesses(step, _slots(self.rings, tile % self.stages)) for step in steps]

    def _each_step(self, steps: Steps) -> tirx.Stmt:
        loop = self.loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, sequence(steps))


def _allocations_and_rest(body: tirx.Stmt) -> tuple[list[ir.Var], Steps]:
    steps = statements(body)
    allocated = [step.buffer for step in steps if isinstance(step, tirx.AllocBuffer)]
    return allocated, [step for step in steps if not isinstance(step, tirx.AllocBuffer)]


def _copies(buffer: ir.Var, count: int) -> ir.Var:
    return reshaped(buffer, [count, *buffer.ty.shape])


def _slots(copies: dict[ir.Var, ir.Var], slot: ir.Expr) -> dict[ir.Var, Place]:
    def place(ring: ir.Var) -> Place:
        return lambda *index: (ring, [slot, *index])

    return {buffer: place(ring) for buffer, ring in copies.items()}


def _barrier(tile: ir.Var) -> tirx.Stmt:
    return tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", tile.scope()))

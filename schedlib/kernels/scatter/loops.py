"""Scatters, in which no two threads touch one element, and each element keeps its order of updates.

Threads take the axes that the indices leave alone, such as the columns of `out[index[e], :]`.
Where those are too short to share, each thread owns some of the rows:

    for thread in parallel:
        for batch of entries:
            list the entries whose row is this thread's     # with no branch
            for entry in the list:
                prefetch a later entry's rows
                out[index[entry], :] += values[entry, :]
"""

from tvm import ir, tirx

from schedlib.analysis.dependence import free_axes, scatters
from schedlib.analysis.edits import substitute
from schedlib.analysis.effects import may_trap
from schedlib.analysis.ir import ceil_div, find, same, statements, static, variables
from schedlib.analysis.nests import Nest, accesses, changing, written
from schedlib.schedules.jamming import Jammer, Layout, Tile, can_access

_BATCH = 512  # entries
_AHEAD = 8  # entries
_NEIGHBOURS = 4  # rows that have one owner, so that short ones seldom share a line with another's
_PREFETCHED = 256  # elements of a row. The hardware follows a longer one.


class ScatterLayout(Layout, frozen=True):
    by_rows: bool


class ScatterWriter(Jammer):
    def run(self, nest: Nest) -> None:
        """What starts the output goes through it in its own order, and not the scatter's."""
        if len(statements(nest.body)) > 1:
            self.in_order(nest, None)
        else:
            self.write(nest)

    def write(self, nest: Nest, tile: Tile | None = None) -> None:
        if (
            self.layout.by_rows
            and self.has_threads
            and not self.depth
            and row_index(nest) is not None
        ):
            self._by_rows(nest)
        else:
            super().write(nest, tile)

    def _by_rows(self, nest: Nest) -> None:
        w, loop, row, threads = self.w, nest.body, row_index(nest), self.layout.threads
        axes, core = free_axes(nest.with_body(_unguarded(loop.body)))
        direction = self.direction(axes, core) if len(axes) == 1 else None
        self.has_threads, self.depth = False, 1
        with w.tasks([threads], True) as (thread,), w.loop(ceil_div(loop.extent, _BATCH)) as batch:
            entries = w.scratch("entries", _BATCH + 1, dtype="int64", scope="local")
            w.store(count := w.scratch("count", 1, dtype="int64", scope="local")[0], 0)
            with w.loop(tirx.min(loop.extent - batch * _BATCH, _BATCH)) as offset:
                w.store(entries[count], entry := batch * _BATCH + offset)
                group = substitute(row, {loop.loop_var: entry}).astype("uint32") // _NEIGHBOURS
                w.store(count, count + (group % threads == thread.astype("uint32")).astype("int64"))
            with w.loop(listed := w.name(count)) as position:
                if direction and (width := static(direction.axis.extent)):
                    width = min(width, _PREFETCHED)
                    later = w.name(entries[tirx.min(position + _AHEAD, listed - 1)])
                    rows = Tile(direction.axis.var, 0, width, width, 1, False)
                    self.prefetch(core.body, loop.loop_var, later, rows)
                self.step(nest, w.name(entries[position]), None)
        self.has_threads, self.depth = True, 0


def row_index(nest: Nest) -> ir.Expr | None:
    """Of a loop over entries, the index that all accesses to its one output have in common."""
    loop = nest.body
    if (
        not isinstance(loop, tirx.For)
        or len(written(loop)) != 1
        or nest.scratch
        or not scatters(loop)
    ):
        return None
    (output,) = written(loop)
    if output in variables(loop.extent):
        return None
    for first, *others in zip(*(x.indices for x in accesses(loop, output)), strict=True):
        loads = find(first, ir.TensorLoad)
        is_known = loads and not variables(first) & changing(loop.body) and not may_trap(first)
        is_safe = all(can_access(load, loop.body, nest.ranges) for load in loads)
        if is_known and is_safe and all(same(first, other) for other in others):
            return first
    return None


def _unguarded(body: tirx.Stmt) -> tirx.Stmt:
    return body.then_case if isinstance(body, tirx.IfThenElse) else body

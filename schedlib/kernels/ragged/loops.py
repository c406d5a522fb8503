"""Ragged sums, in tasks of equal work.

    add up the lengths of each run of rows          # one pass over the offsets
    for thread in parallel:
        for each run whose middle is in this thread's share of the total:
            for row, tile of columns:
                for entry in row:                   # the tile's sums stay in registers
                    prefetch a later entry's row
                    sums += table[index[entry], tile]

Nothing is assumed of the offsets: they may repeat, fall or overlap.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import reduce
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.dependence import Free
from schedlib.analysis.edits import substitute
from schedlib.analysis.ir import ceil_div, statements, variables
from schedlib.analysis.nests import Nest, written
from schedlib.schedules.jamming import Jammer

_RUNS = 512
_ROW_STEPS = 4  # Starting and storing a row takes as long as this many of its entries.


class RaggedWriter(Jammer):
    def tasks(
        self, axes: list[Free], tiles: ir.Expr, core: Nest, parallel: bool
    ) -> Iterator[tuple[dict[Free, Any], Any]]:
        loops = [step for step in statements(core.body) if isinstance(step, tirx.For)]
        lengths = [f.extent for f in loops if not variables(f.extent) & written(core.body)]
        uneven = [axis for axis in axes if axis.var in variables(lengths)]
        if not (parallel and uneven):
            yield from super().tasks(axes, tiles, core, parallel)
            return
        w, length = self.w, sum(tirx.max(length, 0) for length in lengths)
        rows = reduce(tirx.Mul, (tirx.max(axis.extent, 0) for axis in uneven))
        run = w.name(tirx.max(ceil_div(rows, _RUNS), 1))
        runs = w.name((rows + run - 1) // run)

        def points(index: Any) -> Iterator[dict[Free, Any]]:
            with w.loop(tirx.min(rows - index * run, run)) as row:
                place, rest = {}, index * run + row
                for axis in reversed(uneven[1:]):
                    place[axis], rest = w.name(rest % axis.extent), rest // axis.extent
                yield place | {uneven[0]: w.name(rest)}

        middles = w.scratch("middles", _RUNS, dtype="int64", scope="local")
        w.store(total := w.scratch("total", 1, dtype="int64", scope="local")[0], 0)
        with w.loop(runs) as index:
            before = w.name(total)
            for place in points(index):
                steps = substitute(length, {axis.var: at for axis, at in place.items()})
                w.store(total, total + steps + _ROW_STEPS)
            w.store(middles[index], (before + total) >> 1)
        share = w.name(total // self.layout.threads + 1)
        with (
            w.tasks([self.layout.threads], parallel) as (thread,),
            w.loop(runs) as index,
            w.when(
                tirx.And(thread * share <= middles[index], middles[index] < thread * share + share)
            ),
        ):
            for place in points(index):
                with ExitStack() as inner:
                    for axis in (axis for axis in axes if axis not in uneven):
                        place[axis] = inner.enter_context(w.loop(axis.extent))
                    yield place, inner.enter_context(w.loop(tiles))

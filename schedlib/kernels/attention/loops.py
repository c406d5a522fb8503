"""The loop nest of fused attention, in which the matrix of scores never exists.

    for batch, block of queries in parallel:    # with their sums, they stay in L2
        for block of keys:
            find how far each strip sees        # past that, a mask hides every key
            pack those keys and their values    # which stay in L2
            for strip of tile_m queries:        # whose scores stay in L1
                S = Q ⊗ K                       # in register tiles
                peak′ = max(peak, score(S))
                P = exp(score(S) − peak′),  fade = exp(peak − peak′)
                total = total·fade + ΣP
                sums = sums·fade + P ⊗ V        # in register tiles
        output = sums / total

A query or two read the keys and values where they lie, with no packing. If there are too few blocks
of queries for the threads, several tasks take turns at the keys, and their sums are then joined.

No primitive can derive a running softmax.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.edits import substitute
from schedlib.analysis.ir import ceil_div, find, static, variables
from schedlib.intrinsics.micro_kernels.kernel import PLAIN
from schedlib.kernels.attention.match import Attention, Index
from schedlib.schedules.writing import Writer, real, wide
from schedlib.schedules.written import Tiling

# A key is hidden if its score is below the first whatever its product, which is within ± the
# second. It is passed over only in a row with a score above the third, so that its weight is 0.
_HIDDEN, _ANY_PRODUCT, _SEEN = -1e30, 1e22, -1e29
_FEW_QUERIES = 2  # As in decoding. They do not repay packing, and take inner products in place.
_LOWEST = tirx.min_value("float32")


class AttentionTiling(Tiling, frozen=True):
    block_queries: int  # a multiple of `tile_m`
    block_keys: int  # a multiple of `lanes`, and of the micro-kernel's step
    key_shares: int = 1  # tasks that the blocks of keys are dealt to, where queries are too few


def write_attention(w: Writer, view: Attention, tiling: AttentionTiling) -> None:
    blocks, shares = ceil_div(wide(view.row.extent), tiling.block_queries), tiling.key_shares
    grid = [*(axis.extent for axis in view.batch), blocks]

    def task(*at: Any) -> "_Task":
        block = at[-1]
        if view.may_hide_keys:  # Under a causal mask, the first and the last make an even pair.
            block = w.name(tirx.Select(block % 2 == 0, block // 2, blocks - 1 - block // 2))
        place = {axis.var: index for axis, index in zip(view.batch, at, strict=False)}
        return _Task(w, view, tiling, place, w.name(block * tiling.block_queries))

    if shares == 1:
        with w.tasks(grid, tiling.parallel) as at:
            (own := task(*at)).run(0)
            own.finish()
        return
    # For each query: its sums, a vector of totals, and its peak.
    width = (ceil_div(int(view.channel.extent), w.lanes) + 2) * w.lanes
    partials = w.scratch("partials", *grid, shares, tiling.block_queries, width)
    with w.tasks([*grid, shares], tiling.parallel) as (*at, share):
        (own := task(*at)).run(share)
        own.hand_over(lambda r, c: partials[(*at, share, r, c)])
    with w.tasks(grid, tiling.parallel and tiling.block_queries > _FEW_QUERIES) as at:
        (own := task(*at)).join(lambda share, r, c: partials[(*at, share, r, c)])
        own.finish()


class _Task:
    """One block of queries, from `first`."""

    def __init__(
        self, w: Writer, view: Attention, tiling: AttentionTiling, place: dict[Any, Any], first: Any
    ):
        self.w, self.view, self.tiling, self.place, self.first = w, view, tiling, place, first
        lanes, rows, keys = tiling.lanes, tiling.block_queries, tiling.block_keys
        self.depth, self.channels = int(view.depth.extent), int(view.channel.extent)
        self.width = ceil_div(self.channels, lanes) * lanes
        self.rows = w.name(tirx.min(wide(view.row.extent) - first, rows))
        self.types = [*view.types] if w.kernel.is_written else [("float32", "float32")] * 2
        # Both depths are filled up with zeros to whole steps of the micro-kernel.
        self.step = w.kernel.step_depth
        self.padded = ceil_div(self.depth, self.step) * self.step
        self.queries = w.scratch("queries", rows, self.padded, dtype=self.types[0][0])
        # The spare step keeps neighbouring vectors of keys out of one set of the cache.
        self.keys = w.scratch("keys", keys // lanes, self.padded + 1, lanes)
        self.values = w.scratch("values", keys, self.width)
        self.scores = w.scratch("scores", tiling.tile_m, keys + lanes)
        # The same as the micro-kernel reads them, if that is in groups or in another type.
        self.key_panels, self.value_panels, self.weights = self.keys, self.values, self.scores
        if w.kernel.group > 1 or self.types != [("float32", "float32")] * 2:
            group, ((_, key), (weight, value)) = w.kernel.group, self.types
            steps, width = self.padded // group + 1, self.width * group
            self.key_panels = w.scratch("keys", keys // lanes, steps, lanes * group, dtype=key)
            self.value_panels = w.scratch("values", keys // group, width, dtype=value)
            self.weights = w.scratch("weights", tiling.tile_m, keys + 2 * lanes, dtype=weight)
        self.sums = w.scratch("sums", rows, self.width)
        self.peak, self.total = w.scratch("peak", rows), w.scratch("total", rows, lanes)
        self.fade = w.scratch("fade", tiling.tile_m)

    def run(self, share: Any) -> None:
        w, tile_m, block_keys = self.w, self.tiling.tile_m, self.tiling.block_keys
        length, strips = wide(self.view.column.extent), ceil_div(self.rows, tile_m)
        reach = w.scratch("reach", self.tiling.block_queries // tile_m + 1, dtype="int64")
        is_direct: Any = False
        if self.width == self.channels and _is_contiguous(self.view.key, self.view.depth):
            is_direct = wide(self.view.row.extent) <= _FEW_QUERIES
        is_packed = is_direct is False or wide(self.view.row.extent) > _FEW_QUERIES
        self._start()
        blocks, shares = ceil_div(length, block_keys), self.tiling.key_shares
        with w.loop(w.name(ceil_div(blocks - share, shares)) if shares > 1 else blocks) as turn:
            start = w.name((turn * shares + share) * block_keys)
            count = w.name(tirx.min(length - start, block_keys))
            w.store(reach[strips], 0)
            with w.loop(strips) as strip:
                w.store(reach[strip], count)
                if self.view.may_hide_keys:
                    self._shorten(reach[strip], *self._strip(strip), start)
                w.store(reach[strips], tirx.max(reach[strips], reach[strip]))
            for _ in w.only_if(is_packed):
                self._pack(start, packed := w.name(reach[strips]))
                if self.key_panels is not self.keys:
                    self._regroup(packed)
            with w.loop(strips) as strip:
                (top, height), seen = self._strip(strip), w.name(reach[strip])
                with w.when(seen > 0):
                    for _ in w.only_if(is_packed):
                        self._in_tiles(height, partial(self._score, top, seen))
                    for _ in w.only_if(is_direct):
                        self._score_in_place(top, height, start, seen)
                    self._weigh(top, height, start, seen)
                    for _ in w.only_if(is_packed):
                        self._in_tiles(height, partial(self._mix, top, seen, None))
                    for _ in w.only_if(is_direct):
                        with w.loop(height) as r:
                            self._mix(top, seen, start, 1, r)

    def hand_over(self, kept: Callable[[Any, Any], Any]) -> None:
        w = self.w
        with w.loop(self.rows) as r:
            for c in w.vectors(self.width):
                w.store(kept(r, c), self.sums[r, c])
            for lane in w.vectors(w.lanes):
                w.store(kept(r, self.width + lane), self.total[r, lane])
            w.store(kept(r, self.width + w.lanes), self.peak[r])

    def join(self, kept: Callable[[Any, Any, Any], Any]) -> None:
        """Each share's sums fade by how far its peak is below the highest."""
        w, shares, at_peak = self.w, self.tiling.key_shares, self.width + self.w.lanes
        self._start()
        with w.loop(self.rows) as r:
            with w.loop(shares) as share:
                w.store(self.peak[r], _greater(self.peak[r], kept(share, r, at_peak)))
            with w.loop(shares) as share:
                fade = w.name(tirx.exp(kept(share, r, at_peak) - self.peak[r]))
                for c in w.vectors(self.width):
                    w.store(self.sums[r, c], self.sums[r, c] + kept(share, r, c) * fade)
                for lane in w.vectors(w.lanes):
                    total = kept(share, r, self.width + lane)
                    w.store(self.total[r, lane], self.total[r, lane] + total * fade)

    # The steps, in order.

    def _start(self) -> None:
        w, view = self.w, self.view
        if w.kernel.is_matrix_unit:  # Its spare rows must hold no subnormals, which are slow.
            with w.loop(-self.rows % self.tiling.tile_m) as r:
                for c in w.vectors(self.width):
                    w.store(self.sums[self.rows + r, c], 0)
            for r in w.vectors(self.tiling.tile_m):
                w.store(self.fade[r], 0)
        with w.loop(self.rows) as r:
            for k in w.vectors(self.depth):
                w.store(self.queries[r, k], self._at(view.query, row=r, depth=k))
            for k in w.vectors(self.padded - self.depth):
                w.store(self.queries[r, self.depth + k], 0)
            for c in w.vectors(self.width):
                w.store(self.sums[r, c], 0)
            for lane in w.vectors(w.lanes):
                w.store(self.total[r, lane], 0)
            w.store(self.peak[r], _LOWEST)

    def _shorten(self, reach: Any, top: Any, height: Any, start: Any) -> None:
        """Drop the vectors of keys at a block's end that every row of a strip may pass over."""
        w, count = self.w, self.w.name(reach)

        def is_hidden(key: Any) -> Any:
            # Held in a variable, or the simplifier would reason about the whole mask in each test.
            most = w.variable("most", self._extreme(tirx.Max, top + height - 1, key))
            return most < real(_HIDDEN)

        with w.when(is_hidden(start + count - 1)):
            has_seen = w.variable("has_seen", real(math.inf))
            with w.loop(height) as r:
                own = _greater(self._extreme(tirx.Min, top + r, start), self.peak[top + r])
                if self.tiling.key_shares > 1:  # Another task has the first key.
                    own = _greater(own, self._extreme(tirx.Min, top + r, 0))
                w.store(has_seen, tirx.Select(own < has_seen, own, has_seen))
            with w.when(has_seen > real(_SEEN)):
                # Most often a whole block is hidden, and that takes only one fold to show.
                with w.when(is_hidden(start)):
                    self._drop_if_hidden(reach, top, height, start, 0)
                with w.loop(vectors := w.name(ceil_div(reach, w.lanes))) as back:
                    begin = w.name((vectors - 1 - back) * w.lanes)
                    with w.when(tirx.And(begin < reach, reach <= begin + w.lanes)):
                        self._drop_if_hidden(reach, top, height, start, begin)

    def _drop_if_hidden(self, reach: Any, top: Any, height: Any, start: Any, begin: Any) -> None:
        w, count = self.w, self.w.name(reach - begin)
        shown = w.partials("shown", 0)
        with w.loop(height) as r:
            for j, lane in w.vectors_and_lanes(count):
                is_hidden = self._extreme(tirx.Max, top + r, start + begin + j) < real(_HIDDEN)
                w.store(shown[lane], tirx.Select(is_hidden, shown[lane], real(1)))
        with w.when(w.fold(shown, _greater) < real(1)):
            w.store(reach, begin)

    def _pack(self, start: Any, count: Any) -> None:
        w, view, lanes = self.w, self.view, self.w.lanes

        def copy(vector: Any, k: Any, lane: Any) -> None:
            key = self._at(view.key, column=start + vector * lanes + lane, depth=k)
            w.store(self.keys[vector, k, lane], key)

        with w.loop(count // lanes) as vector:
            if _is_contiguous(view.key, view.column):
                with w.loop(self.depth) as k, w.vector(lanes) as lane:
                    copy(vector, k, lane)
            else:
                for k, lane in w.squares(self.depth, lanes):
                    copy(vector, k, lane)
        with w.when(count % lanes > 0), w.loop(self.depth) as k:
            with w.vector(lanes) as lane:
                w.store(self.keys[count // lanes, k, lane], 0)
            with w.loop(count % lanes) as lane:
                copy(count // lanes, k, lane)
        with w.loop(count) as j:
            if self.width > self.channels:
                with w.vector(lanes) as lane:
                    w.store(self.values[j, self.width - lanes + lane], 0)
            for c in w.vectors(self.channels):
                w.store(self.values[j, c], self._at(view.value, column=start + j, channel=c))

    def _regroup(self, count: Any) -> None:
        w = self.w
        with w.loop(ceil_div(count, w.lanes)) as vector:
            if self.padded > self.depth:
                with w.loop(self.padded - self.depth) as k, w.vector(w.lanes) as lane:
                    w.store(self.keys[vector, self.depth + k, lane], 0)
            w.interleave(self.keys, self.key_panels, [vector], self.padded)
        with w.loop(-count % self.step) as j:  # Their weight is 0, which a NaN would spoil.
            for c in w.vectors(self.width):
                w.store(self.values[count + j, c], 0)
        w.interleave(self.values, self.value_panels, [], count + -count % self.step)

    def _score(self, top: Any, count: Any, rows: int, down: Any) -> None:
        w, width = self.w, self.tiling.tile_vectors

        def tile(first: Any, vectors: int) -> None:
            w.multiply(
                (rows, vectors, self.depth),
                lambda r, k: self.queries[top + down + r, k],
                lambda step, v, place: self.key_panels[first + v, step, place],
                lambda r, j: self.scores[down + r, first * w.lanes + j],
            )

        vectors = w.name(ceil_div(count, w.lanes))
        with w.loop(vectors // width) as panel:
            tile(panel * width, width)
        with w.loop(vectors % width) as rest:
            tile(vectors // width * width + rest, 1)

    def _score_in_place(self, top: Any, height: Any, start: Any, count: Any) -> None:
        w = self.w
        with w.loop(height) as r, w.loop(count) as j:
            products = w.partials("products", 0)
            for k, lane in w.vectors_and_lanes(self.depth):
                key = self._at(self.view.key, column=start + j, depth=k)
                query = self.queries[top + r, k].astype("float32")
                w.store(products[lane], products[lane] + query * key)
            w.store(self.scores[r, j], w.fold(products, tirx.Add))

    def _weigh(self, top: Any, height: Any, start: Any, count: Any) -> None:
        """A NaN need not reach the peak, since it reaches the total by itself."""
        w, view, scores = self.w, self.view, self.scores
        run = max(w.lanes, self.step)
        vectors = w.name(ceil_div(count, run) * (run // w.lanes))
        with w.loop(height) as r:
            peaks = w.partials("peaks", self.peak[top + r])
            for j, lane in w.vectors_and_lanes(count):
                score = self._at(view.score, row=top + r, column=start + j)
                w.store(scores[r, j], substitute(score, {view.product: scores[r, j]}))
                w.store(peaks[lane], _greater(peaks[lane], scores[r, j]))
            with w.loop(vectors * w.lanes - count) as j:
                w.store(scores[r, count + j], -math.inf)
            peak = w.fold(peaks, _greater)
            w.store(self.fade[r], tirx.exp(self.peak[top + r] - peak))
            w.store(self.peak[top + r], peak)
        with w.loop(height) as r:
            peak, fade = w.name(self.peak[top + r]), w.name(self.fade[r])
            totals = w.partials("totals", 0)
            with w.loop(vectors) as v, w.vector(w.lanes) as lane:
                weight = scores[r, v * w.lanes + lane]
                w.store(weight, tirx.exp(weight - peak))
                w.store(totals[lane], totals[lane] + weight)
                if self.weights is not scores:
                    w.store(self.weights[r, v * w.lanes + lane], weight)
            with w.vector(w.lanes) as lane:
                w.store(self.total[top + r, lane], self.total[top + r, lane] * fade + totals[lane])

    def _mix(self, top: Any, count: Any, start: Any, rows: int, down: Any) -> None:
        """With `start`, the values are read where they lie."""
        w, kernel = self.w, self.w.kernel if start is None else PLAIN

        def tile(first: Any, vectors: int) -> None:
            def value(step: Any, v: Any, place: Any) -> Any:
                c = (first + v) * w.lanes * kernel.group + place
                if start is None:
                    return self.value_panels[step, c]
                return self._at(self.view.value, column=start + step, channel=c)

            w.multiply(
                (rows, vectors, count),
                lambda r, j: (self.weights if start is None else self.scores)[down + r, j],
                value,
                lambda r, c: self.sums[top + down + r, first * w.lanes + c],
                lambda r: self.fade[down + r],
                kernel,
            )

        for first, vectors in w.panels(self.width // w.lanes, self.tiling.tile_vectors):
            tile(first, vectors)

    def finish(self) -> None:
        w, view = self.w, self.view
        with w.loop(self.rows) as r:
            totals = w.partials("totals", 0)
            with w.vector(w.lanes) as lane:
                w.store(totals[lane], self.total[r, lane])
            total = w.fold(totals, tirx.Add)
            # The peak's own weight is 1, so a total is 0 only if nothing was seen.
            is_empty = total < real(0.5)
            if view.zeroes_nan_rows:
                is_empty = tirx.Or(tirx.isnan(total), is_empty)
            share = w.name(real(1) / total)
            for c in w.vectors(self.channels):
                mixed = self.sums[r, c] * share
                mixed = tirx.Select(is_empty, real(0), mixed) if view.zeroes_empty_rows else mixed
                w.add(substitute(self._at(view.output, row=r, channel=c), {view.mixed: mixed}))

    # What the steps share.

    def _strip(self, strip: Any) -> tuple[Any, Any]:
        """(its first row, its height)"""
        top = self.w.name(strip * self.tiling.tile_m)
        return top, self.w.name(tirx.min(self.rows - top, self.tiling.tile_m))

    def _in_tiles(self, height: Any, step: Callable[[int, Any], None]) -> None:
        """`step` takes a tile's height and its first row. A short strip goes row by row."""
        w, tile_m, length = self.w, self.tiling.tile_m, static(self.view.row.extent)
        if w.kernel.is_matrix_unit:
            for rows in w.tile_heights(height, tile_m, length):
                step(rows, 0)
            return
        with w.when(height == tile_m):
            step(tile_m, 0)
        if length is None or length % tile_m:
            with w.when(height < tile_m):
                if length is None:
                    with w.loop(height) as r:
                        step(1, r)
                else:
                    step(length % tile_m, 0)

    def _extreme(self, kind: type, row: Any, column: Any) -> Any:
        """The greatest or the least that a score can be."""
        score = self._at(self.view.score, row=row, column=column)
        a, b = (substitute(score, {self.view.product: real(s * _ANY_PRODUCT)}) for s in (1, -1))
        return tirx.Select(a < b, *((b, a) if kind is tirx.Max else (a, b)))

    def _at(self, expr: Any, **indices: Any) -> Any:
        indices |= {"row": self.first + indices["row"]} if "row" in indices else {}
        place = self.place | {getattr(self.view, name).var: i for name, i in indices.items()}
        return substitute(expr, {var: wide(i).astype(var.ty.dtype) for var, i in place.items()})


def _greater(a: Any, b: Any) -> Any:
    return tirx.Select(a < b, b, a)


def _is_contiguous(operand: ir.Expr, along: Index) -> bool:
    return any(along.var in variables(load.indices[-1:]) for load in find(operand, ir.TensorLoad))

"""The loop nest of a convolution in Winograd's form, whose transformed tiles never leave L2.

    for share of the output channels, block of tiles in parallel:
        V = the block's patches of the image, transformed
        for block of those channels:
            for each place in a patch:
                M = V ⊗ U                       # in register tiles
            output = epilogue(M, transformed back)

Stage by stage, V and M would each be several times the image. No primitive can share the terms of
a transform.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.edits import prefetch, substitute
from schedlib.analysis.ir import ceil_div, find, variables
from schedlib.kernels.winograd.match import Winograd
from schedlib.kernels.winograd.transforms import Line, Namer
from schedlib.schedules.writing import Writer, wide
from schedlib.schedules.written import Tiling
from schedlib.target.cpu import FLOAT_BYTES
from schedlib.target.microarchitectures import LINE_BYTES

_LINE_FLOATS = LINE_BYTES // FLOAT_BYTES


class WinogradTiling(Tiling, frozen=True):
    block_tiles: int  # a multiple of `tile_m`
    blocks_across: int = 1  # of the output channels. It divides their vectors.
    shares: int = 1  # tasks that those are dealt to, each of which makes its own V
    prefetch_weights: bool = False
    prefetch_pixels: bool = False


def write_winograd(w: Writer, view: Winograd, tiling: WinogradTiling) -> None:
    (_, height, width, _), size, transform = view.shape, tiling.block_tiles, view.transform
    side, outs = transform.side, view.shape[3] // tiling.blocks_across
    down, across = ceil_div(height, transform.tile), ceil_div(width, transform.tile)

    def corner(tile: Any) -> list[Any]:
        top, left = tile // across % down * transform.tile, tile % across * transform.tile
        return [*map(w.name, (tile // (down * across), top, left))]

    def at(expr: Any, *index: Any) -> Any:
        pairs = zip(view.place, index, strict=True)
        return substitute(expr, {var: i.astype(var.ty.dtype) for var, i in pairs})

    def transform_patch(t: Any, n: Any, top: Any, left: Any) -> None:
        # What lies past an edge counts only in outputs that do not exist.
        ys = [w.name(tirx.min(top + i, height + 1)) for i in range(side)]
        xs = [w.name(tirx.min(left + j, width + 1)) for j in range(side)]
        for c in w.vectors(view.ins):
            patch = ([w.name(at(view.pixel, n, y, x, c)) for x in xs] for y in ys)
            for a, b, value in _both_ways(w, transform.to_v, patch):
                w.store(v[a * side + b, t * view.ins + c], value)

    def fetch_pixels(place: Any, strip: Any) -> None:
        """The transforms would wait for memory, which is idle during the products.

        At every few places, a strip asks for one pixel of each of its tiles: in the next block's
        image, whose first two rows are old, and in this block's output.
        """
        every, tile = transform.places // transform.tile**2, transform.tile
        image, output = _streams(view, view.pixel), _streams(view, view.output)
        with w.when(tirx.all(place % every == 0, place < every * tile**2)):
            y, x = place // every // tile, place // every % tile
            for loads, ahead, skipped, depth in (
                (image, 1, 2, view.ins),
                (output, 0, 0, view.shape[3]),
            ):
                with w.loop(tiling.tile_m) as r:
                    n, top, left = corner((block + ahead) * size + strip * tiling.tile_m + r)
                    with w.loop(ceil_div(depth, _LINE_FLOATS)) as line:
                        for load in loads:
                            element = at(load, n, top + skipped + y, left + x, line * _LINE_FLOATS)
                            w.add(prefetch(tirx.address_of(element), 0))

    def multiply(place: Any, strips: Any, start: Any, first: Any, vectors: int) -> None:
        a, b, left = place // side, place % side, first * w.lanes

        def weight(k: Any, vector: Any, lane: Any) -> Any:
            return view.weight(a, b, k, start + left, vector * w.lanes + lane)

        def fetch_weights(k: Any) -> None:
            """Each strip asks for a line of the same step of the next place."""
            line = view.weight(a, b, k, start + left, strip * _LINE_FLOATS % (vectors * w.lanes))
            w.add(prefetch(tirx.address_of(line), view.ins * view.shape[3] * FLOAT_BYTES))

        def stream_weights(k: Any) -> None:
            """Each step of each strip asks for an equal share of the next place's panel."""
            row_bytes, panel = view.panel * FLOAT_BYTES, view.weight(a, b, 0, start + left)
            share = ceil_div(row_bytes, size // tiling.tile_m)
            for line in range(0, share, LINE_BYTES):
                ahead = view.ins * row_bytes + (strip * view.ins + k) * share + line
                w.add(prefetch(tirx.address_of(panel), ahead))

        fetch = stream_weights if view.panel else fetch_weights

        with w.loop(strips) as strip:
            top = strip * tiling.tile_m
            for _ in w.only_if(wide(start + left) == 0 if tiling.prefetch_pixels else False):
                fetch_pixels(place, strip)
            w.multiply(
                (tiling.tile_m, vectors, view.ins),
                lambda r, k: v[place, (top + r) * view.ins + k],
                weight,
                lambda r, o: m[place, (top + r) * outs + left + o],
                each_step=fetch if tiling.prefetch_weights else None,
            )

    def write_tile(start: Any, t: Any, n: Any, top: Any, left: Any) -> None:
        for o in w.vectors(outs):
            patch = ([m[a * side + b, t * outs + o] for b in range(side)] for a in range(side))
            for i, j, value in _both_ways(w, transform.to_y, patch):
                edges = ((top, i, height), (left, j, width))
                tests = [x + d < end for x, d, end in edges if d >= end % transform.tile > 0]
                for _ in w.only_if(tirx.all(*tests) if tests else True):
                    store = at(view.output, n, top + i, left + j, start + o)
                    w.add(substitute(store, {view.sum: value}))

    grid = [tiling.shares, ceil_div(view.tiles, size)]
    with w.tasks(grid, tiling.parallel) as (share, block):
        # A spare vector keeps a patch's places out of one set of the cache.
        v = w.scratch("v", side**2, ceil_div(size * view.ins, w.lanes) * w.lanes + w.lanes)
        m = w.scratch("m", side**2, size * outs + w.lanes)
        count = w.name(tirx.min(view.tiles - block * size, size))
        strips = w.name(ceil_div(count, tiling.tile_m))
        with w.loop(strips * tiling.tile_m) as t:  # The last strip repeats the last tile.
            transform_patch(t, *corner(tirx.min(block * size + t, view.tiles - 1)))
        with w.loop(each := tiling.blocks_across // tiling.shares) as channels:
            start = (share * each + channels) * outs
            with w.loop(side**2) as place:
                for first, vectors in w.panels(outs // w.lanes, tiling.tile_vectors):
                    multiply(place, strips, start, first, vectors)
            with w.loop(count) as t:
                write_tile(start, t, *corner(block * size + t))


def _streams(view: Winograd, code: Any) -> list[ir.TensorLoad]:
    """What it touches anew at each pixel, at an address that takes no load to work out."""
    stores = [tirx.BufferLoad(s.buffer, s.indices) for s in find(code, tirx.BufferStore)]
    return [
        access
        for access in (*find(code, ir.TensorLoad), *stores)
        if view.place[2] in variables(access.indices) and not find(access.indices, ir.TensorLoad)
    ]


def _both_ways(
    w: Writer, along: Callable[[Line, Namer], Line], square: Iterable[Line]
) -> Iterator[tuple[int, int, Any]]:
    """(row, column, value), each as soon as it is known, so that few wait in registers."""
    rows = [[*map(w.name, along(row, w.name))] for row in square]
    for j, column in enumerate(zip(*rows, strict=True)):
        for i, value in enumerate(along(list(column), w.name)):
            yield i, j, w.name(value)

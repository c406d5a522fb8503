"""The loop nest of a convolution in Winograd's form, whose transformed tiles never leave L2.

    for block of 2×2 tiles in parallel:
        V = the block's 4×4 patches of the image, transformed
        for each of the 16 places in a patch:
            M = V ⊗ U                           # in register tiles
        output = epilogue(M, transformed back)

Stage by stage, V and M would each be four times the image. No primitive can share the terms of a
transform.
"""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from schedlib.analysis.edits import substitute
from schedlib.analysis.ir import ceil_div
from schedlib.kernels.winograd.match import Winograd
from schedlib.schedules.writing import Writer
from schedlib.schedules.written import Tiling

_PATCH, _TILE = 4, 2  # the sides of what a tile reads, and of what it writes
Line = list[Any]


class WinogradTiling(Tiling, frozen=True):
    block_tiles: int  # a multiple of `tile_m`


def _to_v(d: Line) -> Line:
    return [d[0] - d[2], d[1] + d[2], d[1] - d[2], d[1] - d[3]]


def _to_y(m: Line) -> Line:
    return [m[0] + (m[1] + m[2]), m[1] - (m[2] + m[3])]


def write_winograd(w: Writer, view: Winograd, tiling: WinogradTiling) -> None:
    (_, height, width, outs), size = view.shape, tiling.block_tiles
    down, across = ceil_div(height, _TILE), ceil_div(width, _TILE)

    def corner(tile: Any) -> list[Any]:
        parts = tile // (down * across), tile // across % down * _TILE, tile % across * _TILE
        return [*map(w.name, parts)]

    def at(expr: Any, *index: Any) -> Any:
        pairs = zip(view.place, index, strict=True)
        return substitute(expr, {var: i.astype(var.ty.dtype) for var, i in pairs})

    def transform_patch(t: Any, n: Any, top: Any, left: Any) -> None:
        # Past an odd edge, the last inputs feed only outputs that do not exist.
        ys = [w.name(tirx.min(top + i, height + 1)) for i in range(_PATCH)]
        xs = [w.name(tirx.min(left + j, width + 1)) for j in range(_PATCH)]
        for c in w.vectors(view.ins):
            patch = [[w.name(at(view.pixel, n, y, x, c)) for x in xs] for y in ys]
            for a, line in enumerate(_both_ways(w, _to_v, patch)):
                for b, value in enumerate(line):
                    w.store(v[a * _PATCH + b, t * view.ins + c], value)

    def multiply(place: Any, strips: Any, first: Any, vectors: int) -> None:
        a, b, left = place // _PATCH, place % _PATCH, first * w.lanes
        with w.loop(strips) as strip:
            top = strip * tiling.tile_m
            w.multiply(
                (tiling.tile_m, vectors, view.ins),
                lambda r, k: v[place, (top + r) * view.ins + k],
                lambda k, vector, lane: view.weights[a, b, k, left + vector * w.lanes + lane],
                lambda r, o: m[place, (top + r) * outs + left + o],
            )

    def write_tile(t: Any, n: Any, top: Any, left: Any) -> None:
        for o in w.vectors(outs):
            patch = [
                [m[a * _PATCH + b, t * outs + o] for b in range(_PATCH)] for a in range(_PATCH)
            ]
            for i, line in enumerate(_both_ways(w, _to_y, patch)):
                for j, value in enumerate(line):
                    edges = ((top, i, height), (left, j, width))
                    tests = [x + d < extent for x, d, extent in edges if d >= extent % _TILE > 0]
                    for _ in w.only_if(tirx.all(*tests) if tests else True):
                        store = at(view.output, n, top + i, left + j, o)
                        w.add(substitute(store, {view.sum: value}))

    with w.tasks([ceil_div(view.tiles, size)], tiling.parallel) as (block,):
        # A spare vector keeps a patch's places out of one set of the cache.
        v = w.scratch("v", _PATCH**2, ceil_div(size * view.ins, w.lanes) * w.lanes + w.lanes)
        m = w.scratch("m", _PATCH**2, size * outs + w.lanes)
        count = w.name(tirx.min(view.tiles - block * size, size))
        strips = w.name(ceil_div(count, tiling.tile_m))
        with w.loop(strips * tiling.tile_m) as t:  # The last strip repeats the last tile.
            transform_patch(t, *corner(tirx.min(block * size + t, view.tiles - 1)))
        with w.loop(_PATCH**2) as place:
            for first, vectors in w.panels(outs // w.lanes, tiling.tile_vectors):
                multiply(place, strips, first, vectors)
        with w.loop(count) as t:
            write_tile(t, *corner(block * size + t))


def _both_ways(w: Writer, transform: Callable[[Line], Line], square: list[Line]) -> list[Line]:
    rows = [[*map(w.name, transform(row))] for row in square]
    columns = [[*map(w.name, transform(list(column)))] for column in zip(*rows, strict=True)]
    return [list(row) for row in zip(*columns, strict=True)]

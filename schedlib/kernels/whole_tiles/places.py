"""Several axes of a stage, counted through as one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from tvm import tirx

from schedlib.analysis.edits import substitute
from schedlib.analysis.ir import dtype_of
from schedlib.analysis.stages import Axis
from schedlib.schedules.writing import Writer, wide

Place = dict[Axis, Any]
Extents = Mapping[Axis, Any]  # Each is a number if it can be.


def extents_of(axes: Sequence[Axis]) -> Extents:
    return {axis: axis.size if axis.is_static else wide(axis.extent) for axis in axes}


def volume(axes: Sequence[Axis]) -> Any:
    return math.prod(extents_of(axes).values())


def at_place(expr: Any, place: Place) -> Any:
    return substitute(expr, {a.var: wide(i).astype(dtype_of(a.var)) for a, i in place.items()})


def flattened(extents: Extents, place: Place) -> Any:
    flat = 0
    for axis, extent in extents.items():
        flat = flat * extent + place[axis]
    return flat


def unflattened(extents: Extents, flat: Any) -> Place:
    axes, place = list(extents), {}
    for axis in reversed(axes[1:]):
        flat, place[axis] = flat // extents[axis], flat % extents[axis]
    return place | dict.fromkeys(axes[:1], flat)


def locate(w: Writer, extents: Extents, flat: Any) -> Place:
    """TVM puts constant quotients together again, and cannot bound any others."""
    place = unflattened(extents, flat)
    is_static = all(axis.is_static for axis in list(extents)[1:])
    return place if is_static else {axis: w.name(index) for axis, index in place.items()}


def share(w: Writer, total: Any, start: Any, size: int) -> Any:
    """The length of a block from `start`, which is a number wherever it can be."""
    if isinstance(total, int) and (total <= size or total % size == 0):
        return min(total, size)
    return w.name(tirx.min(wide(total) - start, size))


def tile_widths(w: Writer, column: Axis, corner: Any, tile_n: int) -> Iterator[tuple[Any, bool]]:
    """A case for a whole tile and one for the edge, where each can be: (width, is the edge)."""
    room = wide(column.extent) - corner
    rest = column.size % tile_n if column.is_static else room
    if not column.is_static or column.size >= tile_n:
        with w.when(room >= tile_n) if not column.is_static or rest else nullcontext():
            yield tile_n, False
    if not column.is_static or rest:
        with w.when(room < tile_n):
            yield rest, True

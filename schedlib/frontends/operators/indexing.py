"""Slices, gathers, scatters and pads. An index may count from the end; `compile` checks it."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from tvm import ir, tirx
from tvm.relax import op

from schedlib.analysis.ir import static
from schedlib.frontends.emitter import Emitter, dims, replaced
from schedlib.frontends.extents import Extent, expression, flat_index, product
from schedlib.graph.rewriter import constant
from schedlib.graph.scatters import from_front


def cut(
    emit: Emitter, x: ir.Expr, shape: Sequence[Extent], runs: Mapping[int, tuple[Extent, Extent]]
) -> ir.Expr:
    """`runs` has the start and the step on some axes. The result is known to lie inside `x`."""
    starts, steps = zip(*(runs.get(d, (0, 1)) for d in range(len(shape))), strict=True)

    def element(index: list[Any], x: Any, starts: list[Any], steps: list[Any]) -> Any:
        return x(*(a + i * step for a, i, step in zip(starts, index, steps, strict=True)))

    return emit.compute(shape, element, x, list(starts), list(steps), name="slice")


def part(emit: Emitter, x: ir.Expr, axis: int, start: Extent, size: Extent) -> ir.Expr:
    """`cut` along one axis, as ONNX spells it."""

    def element(index: list[Any], x: Any, start: list[Any]) -> Any:
        return x(*replaced(index, axis, index[axis] + start[0]))

    return emit.compute(replaced(dims(x), axis, size), element, x, [emit.extents.simplify(start)])


def spans(sizes: Sequence[Extent]) -> list[tuple[Extent, Extent]]:
    """The start and the size of each part of a split."""
    return list(zip(accumulate(sizes, initial=0), sizes, strict=False))


def equal_sizes(extent: int, size: int) -> list[int]:
    """The last takes what is left."""
    return [min(size, extent - start) for start in range(0, extent, size)]


def look_up(emit: Emitter, x: ir.Expr, indices: Mapping[int, ir.Expr], shape: list[Any]) -> ir.Expr:
    """As in NumPy, the indices broadcast together, and their axes lead unless adjacent."""
    axes, rank = list(indices), max(index.ty.ndim for index in indices.values())
    first = _first_axis(indices)
    wraps = [(known := constant(i)) is None or bool((known < 0).any()) for i in indices.values()]

    def element(at: list[Any], x: Any, *tables: Any) -> Any:
        shared, place = at[first : first + rank], at[:first] + at[first + rank :]
        for axis, table, may_wrap in zip(axes, tables, wraps, strict=True):
            own = zip(shared[rank - table.ndim :], table.shape, strict=True)
            index = table(*(0 if static(n) == 1 else i for i, n in own)).astype("int64")
            place.insert(axis, from_front(index, x.shape[axis]) if may_wrap else index)
        return x(*place)

    return emit.compute(shape, element, x, *indices.values(), name="index")


def put(
    emit: Emitter, x: ir.Expr, indices: Mapping[int, ir.Expr], values: ir.Expr, combiner: str
) -> ir.Expr:
    """`x` with `values` where `look_up` would read. They have the shape that it would give."""
    offsets = emit.compute(dims(x), lambda at, shape: flat_index(at, shape), dims(x))
    places = look_up(emit, offsets, indices, dims(values))
    flat = (emit.reshape(each, [product(dims(each))]) for each in (x, places, values))
    return emit.reshape(op.scatter_elements(*flat, 0, combiner), dims(x))


def looked_up_shape(emit: Emitter, x: ir.Expr, indices: Mapping[int, ir.Expr]) -> list[Extent]:
    rest, first = [n for d, n in enumerate(dims(x)) if d not in indices], _first_axis(indices)
    shared = emit.extents.broadcast([dims(index) for index in indices.values()])
    return [*rest[:first], *shared, *rest[first:]]


def _first_axis(indices: Mapping[int, ir.Expr]) -> int:
    axes = list(indices)
    return axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0


def take(emit: Emitter, x: ir.Expr, indices: ir.Expr, axis: int) -> ir.Expr:
    """`look_up` along one axis, as ONNX spells it."""
    shape, rank = dims(x), indices.ty.ndim

    def element(index: list[Any], x: Any, indices: Any) -> Any:
        place = from_front(indices(*index[axis : axis + rank]), x.shape[axis])
        return x(*index[:axis], place, *index[axis + rank :])

    return emit.compute([*shape[:axis], *dims(indices), *shape[axis + 1 :]], element, x, indices)


def pad(
    emit: Emitter, x: ir.Expr, shape: list[Extent], widths: dict[int, tuple[Extent, Extent]],
    value: ir.Expr, mode: str = "constant",
) -> ir.Expr:  # fmt: skip
    """`widths` are those before and after, on the axes that are padded. A negative one crops."""

    def element(index: list[Any], x: Any, fill: Any, front: list[Any], back: list[Any]) -> Any:
        at, inside = list(index), []
        for d, before, after in zip(widths, front, back, strict=True):
            at[d] = index[d] - before
            inside += [at[d] >= 0, at[d] < x.shape[d]]
            # It crops before anything is mirrored or repeated.
            first = tirx.max(-before, expression(0))
            size = x.shape[d] - first - tirx.max(-after, expression(0))
            at[d] = first + _folded(mode, at[d] - first, size)
        if mode != "constant" or not inside:
            return x(*at)
        return tirx.if_then_else(tirx.all(*inside), x(*at), fill())

    front, back = ([pair[side] for pair in widths.values()] for side in (0, 1))
    return emit.compute(shape, element, x, value, front, back, name="pad")


def _folded(mode: str, place: ir.Expr, size: ir.Expr) -> ir.Expr:
    if mode == "edge":
        return tirx.max(tirx.min(place, size - 1), expression(0))
    if mode == "wrap":
        return place % size
    if mode == "reflect":
        return size - 1 - tirx.abs(place % tirx.max(2 * size - 2, expression(1)) - (size - 1))
    return place

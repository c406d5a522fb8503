"""Views, slices, indexing and new tensors. Each takes its shape from PyTorch, as an expression."""

import sys
from typing import Any

from tvm import ir, relax, sym, te, tirx

from schedlib.base.errors import SchedlibError
from schedlib.frontends.torch.table import Emitter, converts, dims, is_size
from schedlib.graph.rewriter import constant

op = relax.op


@converts(
    "alias clone contiguous detach lift_fresh_copy _to_copy to.dtype to.device to.dtype_layout "
    "type_as"
)
def _same(emit: Emitter, x: Any, *_: Any, **__: Any) -> ir.Expr:
    return emit.tensor(x)


@converts(
    "view reshape _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims flatten.using_ints "
    "unflatten.int"
)
def _view(emit: Emitter, x: Any, *_: Any) -> ir.Expr:
    return emit.reshape(x)


@converts("expand")
def _expand(emit: Emitter, x: Any, *_: Any, **__: Any) -> ir.Expr:
    return emit.broadcast(x)


@converts("copy full_like fill.Scalar")
def _overwrite(emit: Emitter, _: Any, value: Any, *__: Any, **___: Any) -> ir.Expr:
    return emit.broadcast(emit.tensor(value))


@converts("full")
def _full(emit: Emitter, _: Any, value: Any, **__: Any) -> ir.Expr:
    return emit.broadcast(emit.tensor(value))


@converts("scalar_tensor")
def _scalar(emit: Emitter, value: Any, **_: Any) -> ir.Expr:
    return emit.tensor(value)


@converts("ones new_ones ones_like")
def _ones(emit: Emitter, *_: Any, **__: Any) -> ir.Expr:
    return emit.broadcast(emit.tensor(1))


@converts("zeros new_zeros zeros_like empty.memory_format empty_permuted empty_strided")
def _zeros(emit: Emitter, *_: Any, **__: Any) -> ir.Expr:
    return emit.broadcast(emit.tensor(0))


@converts("arange arange.start arange.start_step")
def _arange(emit: Emitter, *bounds: Any, **_: Any) -> ir.Expr:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    wide = "float64" if "float" in emit.dtype else "int64"
    start, step = (
        x.astype(wide) if isinstance(x, ir.Expr) else tirx.const(x, wide) for x in (start, step)
    )

    def element(at: list[Any], start: ir.Expr, step: ir.Expr) -> ir.Expr:
        return (start + at[0].astype(wide) * step).astype(emit.dtype)

    return emit.compute("arange", emit.shape, element, start, step)


def _position(index: Any, extent: Any) -> Any:
    """Where a slice's bound falls, as in Python."""
    if isinstance(index, int) and isinstance(extent, int):
        return min(max(index + extent * (index < 0), 0), extent)
    if isinstance(index, int) and index >= 0:
        return extent if index >= sys.maxsize // 2 else index
    wrapped = (
        index + extent if isinstance(index, int) else tirx.Select(index < 0, index + extent, index)
    )
    return sym.Analyzer().simplify(tirx.max(wrapped, 0))


def _replaced(items: list[Any], axis: int, item: Any) -> list[Any]:
    return [*items[:axis], item, *items[axis + 1 :]]


def _cut(emit: Emitter, x: Any, axis: int, start: Any, step: Any, shape: list[Any]) -> ir.Expr:
    if is_size(start, 0) and is_size(step, 1) and emit.has_shape(x, shape):
        return x

    def element(at: list[Any], data: te.Tensor, start: Any, step: Any) -> ir.Expr:
        return data(*_replaced(at, axis, start + at[axis] * step))

    return emit.compute("slice", shape, element, x, start, step)


@converts("slice.Tensor")
def _slice(emit: Emitter, x: Any, axis: int, start: Any, _: Any, step: Any) -> ir.Expr:
    axis %= x.ty.ndim
    return _cut(
        emit, x, axis, _position(0 if start is None else start, dims(x)[axis]), step, emit.shape
    )


@converts("select.int")
def _select(emit: Emitter, x: Any, axis: int, index: Any) -> ir.Expr:
    axis %= x.ty.ndim
    is_fixed = isinstance(index, int) and index >= 0
    place = tirx.const(index, "int64") if is_fixed else _position(index, dims(x)[axis])
    return emit.compute(
        "select", emit.shape, lambda at, data, i: data(*at[:axis], i, *at[axis:]), x, place
    )


@converts("split.Tensor split_with_sizes")
def _split(emit: Emitter, x: Any, sizes: Any, axis: int) -> list[ir.Expr]:
    axis, start, parts = axis % x.ty.ndim, 0, []
    if not isinstance(sizes, list):
        if not isinstance(extent := dims(x)[axis], int) or not isinstance(sizes, int):
            raise SchedlibError("equal parts of an open dimension")
        sizes = [min(sizes, extent - first) for first in range(0, extent, sizes)]
    for size in sizes:
        parts.append(_cut(emit, x, axis, start, 1, _replaced(dims(x), axis, size)))
        start = start + size
    return parts


@converts("slice_scatter")
def _slice_scatter(
    emit: Emitter, x: Any, part: Any, axis: int, start: Any, _: Any, step: Any
) -> ir.Expr:
    axis %= x.ty.ndim

    def element(at: list[Any], data: te.Tensor, new: te.Tensor, start: Any, step: Any) -> ir.Expr:
        offset = at[axis] - start
        is_new = tirx.all(offset >= 0, offset % step == 0, offset // step < new.shape[axis])
        return tirx.if_then_else(is_new, new(*_replaced(at, axis, offset // step)), data(*at))

    start = _position(0 if start is None else start, dims(x)[axis])
    return emit.compute("slice_scatter", emit.shape, element, x, emit.tensor(part), start, step)


@converts("cat")
def _concatenate(emit: Emitter, parts: list[Any], axis: int) -> ir.Expr:
    """PyTorch passes over an empty vector, whatever the others' rank."""
    parts = [emit.tensor(x) for x in parts if not any(is_size(n, 0) for n in dims(x))]
    if not parts:
        return _zeros(emit)
    return op.concat(parts, axis % len(emit.shape)) if len(parts) > 1 else parts[0]


@converts("constant_pad_nd")
def _pad(emit: Emitter, x: Any, widths: list[Any], value: Any) -> ir.Expr:
    """Pairs of widths run from the last axis back. A negative one cuts."""
    before = [0] * (x.ty.ndim - len(widths) // 2) + list(widths[-2::-2])

    def element(at: list[Any], data: te.Tensor, filler: te.Tensor, before: list[Any]) -> ir.Expr:
        place = [i - width for i, width in zip(at, before, strict=True)]
        padded = range(len(at) - len(widths) // 2, len(at))
        is_inside = [tirx.all(place[d] >= 0, place[d] < data.shape[d]) for d in padded]
        return tirx.if_then_else(tirx.all(*is_inside), data(*place), filler())

    return emit.compute("pad", emit.shape, element, x, emit.tensor(value), before) if widths else x


@converts("embedding")
def _embedding(emit: Emitter, table: Any, indices: Any, *_: Any) -> ir.Expr:
    """The other arguments are about gradients."""
    return op.take(table, indices, 0)


@converts("index.Tensor _unsafe_index.Tensor")
def _index(emit: Emitter, x: Any, indices: list[Any]) -> ir.Expr:
    """As in NumPy, the indices broadcast together, and their axes lead unless adjacent."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [indices[axis] for axis in axes]
    if any(str(index.ty.dtype) in ("bool", "uint8") for index in given):
        raise SchedlibError("a mask as an index")
    rank = max(index.ty.ndim for index in given)
    first = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
    wraps = [(values := constant(index)) is None or bool((values < 0).any()) for index in given]

    def element(at: list[Any], data: te.Tensor, tables: list[te.Tensor]) -> ir.Expr:
        shared, place = at[first : first + rank], at[:first] + at[first + rank :]
        for axis, table, may_wrap in zip(axes, tables, wraps, strict=True):
            own = zip(shared[rank - table.ndim :], table.shape, strict=True)
            index = table(
                *(0 if tirx.IntImm is type(n) and n.value == 1 else i for i, n in own)
            ).astype("int64")
            place.insert(
                axis, tirx.Select(index < 0, index + data.shape[axis], index) if may_wrap else index
            )
        return data(*place)

    return emit.compute("index", emit.shape, element, x, given)


@converts("index_put")
def _index_put(emit: Emitter, x: Any, indices: list[Any], values: Any, accumulate: bool) -> ir.Expr:
    """Only `x[mask] = value`."""
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or mask.ty.dtype != "bool" or not all(is_size(n, 1) for n in dims(values)):
        raise SchedlibError("anything but one value under one mask")
    mask = emit.reshape(mask, dims(mask) + [1] * (x.ty.ndim - mask.ty.ndim))
    value = emit.tensor(emit.reshape(values, []))
    return op.where(mask, x + value if accumulate else value, x)

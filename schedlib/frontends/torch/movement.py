"""Views, slices, indexing and new tensors. Each takes its shape from PyTorch, as an expression."""

import sys
from typing import Any

from tvm import ir, sym, te, tirx
from tvm.relax import op

from schedlib.base.errors import SchedlibError
from schedlib.frontends.emitter import dims, has_shape, replaced, type_of
from schedlib.frontends.extents import is_fixed, is_size
from schedlib.frontends.operators.indexing import cut, equal_sizes, look_up, pad, spans
from schedlib.frontends.torch.table import Call, converts


@converts("alias clone contiguous detach lift_fresh_copy")
@converts("_to_copy to.dtype to.device to.dtype_layout type_as")
def _same(emit: Call, x: Any, *_: Any, **__: Any) -> ir.Expr:
    return emit.tensor(x)


@converts("view reshape _unsafe_view flatten.using_ints unflatten.int")
@converts("unsqueeze squeeze squeeze.dim squeeze.dims")
def _view(emit: Call, x: Any, *_: Any) -> ir.Expr:
    return emit.reshape(x)


@converts("expand scalar_tensor")
def _expand(emit: Call, x: Any, *_: Any, **__: Any) -> ir.Expr:
    return emit.filled(x)


@converts("copy full full_like fill.Scalar")
def _full(emit: Call, _: Any, value: Any, *__: Any, **___: Any) -> ir.Expr:
    return emit.filled(value)


@converts("ones new_ones ones_like")
def _ones(emit: Call, *_: Any, **__: Any) -> ir.Expr:
    return emit.filled(1)


@converts("zeros new_zeros zeros_like empty.memory_format empty_permuted empty_strided")
def _zeros(emit: Call, *_: Any, **__: Any) -> ir.Expr:
    return emit.filled(0)


@converts("arange arange.start arange.start_step")
def _arange(emit: Call, *bounds: Any, **_: Any) -> ir.Expr:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    exact = "float64" if "float" in emit.dtype else "int64"
    run = [
        x.astype(exact) if isinstance(x, ir.Expr) else tirx.const(x, exact) for x in (start, step)
    ]

    def element(at: list[Any], run: list[Any]) -> ir.Expr:
        return (run[0] + at[0].astype(exact) * run[1]).astype(emit.dtype)

    return emit.compute(emit.shape, element, run)


def _position(index: Any, extent: Any) -> Any:
    """Where a slice's bound falls, as in Python."""
    index = 0 if index is None else index
    if isinstance(index, int) and isinstance(extent, int):
        return min(max(index + extent * (index < 0), 0), extent)
    if isinstance(index, int) and index >= 0:
        return extent if index >= sys.maxsize // 2 else index
    wrapped = (
        index + extent if isinstance(index, int) else tirx.Select(index < 0, index + extent, index)
    )
    return sym.Analyzer().simplify(tirx.max(wrapped, 0))


def _cut(emit: Call, x: Any, axis: int, start: Any, size: Any, step: Any = 1) -> ir.Expr:
    shape = replaced(dims(x), axis, size)
    is_whole = is_size(start, 0) and is_size(step, 1) and has_shape(x, shape)
    return x if is_whole else cut(emit, x, shape, {axis: (start, step)})


@converts("slice.Tensor")
def _slice(emit: Call, x: Any, axis: int, start: Any, _: Any, step: Any) -> ir.Expr:
    axis %= x.ty.ndim
    return _cut(emit, x, axis, _position(start, dims(x)[axis]), emit.shape[axis], step)


@converts("select.int")
def _select(emit: Call, x: Any, axis: int, index: Any) -> ir.Expr:
    axis %= x.ty.ndim
    place = index if isinstance(index, int) and index >= 0 else _position(index, dims(x)[axis])
    return emit.compute(emit.shape, lambda at, x, i: x(*at[:axis], *i, *at[axis:]), x, [place])


@converts("split.Tensor split_with_sizes")
def _split(emit: Call, x: Any, sizes: Any, axis: int) -> list[ir.Expr]:
    if not isinstance(sizes, list):
        if not is_fixed([extent := dims(x)[axis], sizes]):
            raise SchedlibError("equal parts of an open dimension")
        sizes = equal_sizes(extent, sizes)
    return [_cut(emit, x, axis % x.ty.ndim, *span) for span in spans(sizes)]


@converts("slice_scatter")
def _slice_scatter(
    emit: Call, x: Any, part: Any, axis: int, start: Any, _: Any, step: Any
) -> ir.Expr:
    axis %= x.ty.ndim

    def element(at: list[Any], data: te.Tensor, new: te.Tensor, run: list[Any]) -> ir.Expr:
        offset, step = at[axis] - run[0], run[1]
        is_new = tirx.all(offset >= 0, offset % step == 0, offset // step < new.shape[axis])
        return tirx.if_then_else(is_new, new(*replaced(at, axis, offset // step)), data(*at))

    run = [_position(start, dims(x)[axis]), step]
    return emit.compute(emit.shape, element, x, emit.tensor(part), run)


@converts("cat")
def _concatenate(emit: Call, parts: list[Any], axis: int) -> ir.Expr:
    """PyTorch passes over an empty vector, whatever the others' rank."""
    parts = [emit.tensor(x) for x in parts if not any(is_size(n, 0) for n in dims(x))]
    if not parts:
        return _zeros(emit)
    return op.concat(parts, axis % len(emit.shape)) if len(parts) > 1 else parts[0]


@converts("constant_pad_nd")
def _pad(emit: Call, x: Any, widths: list[Any], value: Any) -> ir.Expr:
    """Pairs of widths run from the last axis back. A negative one cuts."""
    pairs = list(zip(widths[-2::-2], widths[::-2], strict=True))
    padded = dict(enumerate(pairs, x.ty.ndim - len(pairs)))
    return pad(emit, x, emit.shape, padded, emit.tensor(value)) if padded else x


@converts("embedding")
def _embedding(emit: Call, table: Any, indices: Any, *_: Any) -> ir.Expr:
    """The other arguments are about gradients."""
    return op.take(table, indices, 0)


@converts("index.Tensor _unsafe_index.Tensor")
def _index(emit: Call, x: Any, indices: list[Any]) -> ir.Expr:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(type_of(index) in ("bool", "uint8") for index in given.values()):
        raise SchedlibError("a mask as an index")
    return look_up(emit, x, given, emit.shape)


@converts("index_put")
def _index_put(emit: Call, x: Any, indices: list[Any], values: Any, accumulate: bool) -> ir.Expr:
    """Only `x[mask] = value`."""
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or mask.ty.dtype != "bool" or not all(is_size(n, 1) for n in dims(values)):
        raise SchedlibError("anything but one value under one mask")
    mask = emit.reshape(mask, dims(mask) + [1] * (x.ty.ndim - mask.ty.ndim))
    value = emit.tensor(emit.reshape(values, []))
    return op.where(mask, x + value if accumulate else value, x)

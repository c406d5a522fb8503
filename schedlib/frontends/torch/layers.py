"""Attention, pools and norms."""

import math
from functools import partial, reduce
from operator import mul
from typing import Any

import numpy as np
from tvm import ir, relax, te, tirx

from schedlib.base.errors import SchedlibError
from schedlib.frontends.torch.arithmetic import product
from schedlib.frontends.torch.table import Emitter, converts, dims

op = relax.op


@converts("dropout feature_dropout alpha_dropout")
def _dropout(emit: Emitter, x: Any, rate: float, training: bool) -> ir.Expr:
    if training and rate:
        raise SchedlibError("training mode: call eval() first")
    return x


@converts("scaled_dot_product_attention")
def _attention(
    emit: Emitter, query: Any, key: Any, value: Any, mask: Any, rate: float, is_causal: bool,
    scale: Any, enable_gqa: bool,
) -> ir.Expr:  # fmt: skip
    _dropout(emit, query, rate, True)
    if enable_gqa:
        key, value = (_shared_by_heads(emit, x, dims(query)[-3]) for x in (key, value))
    rank = key.ty.ndim
    scores = product(
        emit, query, emit(op.permute_dims(key, [*range(rank - 2), rank - 1, rank - 2]))
    )
    dtype, width = str(scores.ty.dtype), dims(query)[-1]
    if scale is None:
        scale = width**-0.5 if isinstance(width, int) else emit(op.rsqrt(emit.tensor(width, dtype)))
    if not (isinstance(scale, float) and scale == 1):
        scores = emit(scores * emit.tensor(scale, dtype))
    if is_causal:
        scores = emit(scores + _causal_bias(emit, dims(scores)[-2:], dtype))
    if mask is None:
        weights = emit(op.nn.softmax(scores))
    else:
        scores = emit(scores + _mask_bias(emit, mask, dtype))
        weights = emit.builder.emit_te(_masked_softmax, scores, primfunc_name_hint="softmax")
    return product(emit, emit.tensor(weights), value)


def _shared_by_heads(emit: Emitter, x: ir.Expr, heads: int) -> ir.Expr:
    *batch, own, length, width = dims(x)
    apart = emit.reshape(x, [*batch, own, 1, length, width])
    repeated = emit.broadcast(apart, [*batch, own, heads // own, length, width])
    return emit.reshape(repeated, [*batch, heads, length, width])


def _causal_bias(emit: Emitter, shape: list[Any], dtype: str) -> ir.Expr:
    seen, hidden = tirx.const(0, dtype), tirx.const(-math.inf, dtype)
    if (key := ("causal", str(shape), dtype)) not in emit.memo:
        emit.memo[key] = emit.compute(
            "causal", shape, lambda at: tirx.Select(at[1] <= at[0], seen, hidden)
        )
    return emit.memo[key]


def _mask_bias(emit: Emitter, mask: ir.Expr, dtype: str) -> ir.Expr:
    """Layers that share a mask share this work."""
    if mask.ty.dtype != "bool":
        return emit.tensor(mask, dtype)
    if (key := ("mask", mask, dtype)) not in emit.memo:
        emit.memo[key] = emit(op.where(mask, emit.tensor(0, dtype), emit.tensor(-math.inf, dtype)))
    return emit.memo[key]


def _masked_softmax(scores: te.Tensor) -> te.Tensor:
    """A row that sees nothing gives zeros in PyTorch, where a plain softmax gives NaN.

    TVM's maximum starts from the least finite number, so that row's sum is 0. Any other's is 1 or
    more.
    """
    *rows, length = scores.shape
    j, k = te.reduce_axis((0, length), "k"), te.reduce_axis((0, length), "k")
    peak = te.compute(rows, lambda *at: te.max(scores(*at, j), j), "peak")
    powers = te.compute(scores.shape, lambda *at: te.exp(scores(*at) - peak(*at[:-1])), "powers")
    total = te.compute(rows, lambda *at: te.sum(powers(*at, k), k), "total")
    one = tirx.const(1, str(scores.dtype))
    return te.compute(
        scores.shape, lambda *at: powers(*at) / tirx.max(total(*at[:-1]), one), "softmax"
    )


def _convolution(
    rank: int, emit: Emitter, x: Any, weight: Any, bias: Any, stride: Any, padding: Any,
    dilation: Any, groups: int,
) -> ir.Expr:  # fmt: skip
    batched = emit.reshape(x, [1] * (rank + 2 - x.ty.ndim) + dims(x))
    wide = "float64" if emit.dtype == "float64" else "float32"
    convolve = getattr(op.nn, f"conv{rank}d")
    result = emit(convolve(batched, weight, stride, padding, dilation, groups, out_dtype=wide))
    if bias is not None:
        result = emit(result + emit.reshape(emit.tensor(bias, wide), [1, *dims(bias)] + [1] * rank))
    return result if x.ty.ndim == rank + 2 else emit.reshape(result)


def _window(rank: int, *settings: Any) -> list[list[int]]:
    """Each setting for each axis. No stride means the window's size."""
    size, stride, *others = ([s] if isinstance(s, int) else list(s) for s in settings)
    return [
        values * rank if len(values) == 1 else values for values in (size, stride or size, *others)
    ]


def _overhang(
    emit: Emitter, x: Any, spans: list[int], strides: list[int], padding: list[int]
) -> list[int]:
    """How far the last window of `ceil_mode` reaches past the padding, on each axis."""
    sizes, counts = dims(x)[-len(spans) :], emit.shape[-len(spans) :]
    if not all(isinstance(size, int) for size in sizes):
        raise SchedlibError("ceil_mode over an open dimension")
    axes = zip(sizes, counts, spans, strides, padding, strict=True)
    return [
        max((count - 1) * stride + span - size - 2 * pad, 0)
        for size, count, span, stride, pad in axes
    ]


def _pooled(emit: Emitter, kind: str, x: Any, rank: int, **settings: Any) -> ir.Expr:
    batched = emit.reshape(x, [1] * (rank + 2 - x.ty.ndim) + dims(x))
    result = emit(getattr(op.nn, f"{kind}_pool{rank}d")(batched, **settings))
    return result if x.ty.ndim == rank + 2 else emit.reshape(result)


def _max_pool(
    rank: int,
    emit: Emitter,
    x: Any,
    size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil: bool,
) -> ir.Expr:
    """It gives no indices."""
    size, stride, padding, dilation = _window(rank, size, stride, padding, dilation)
    spans = [(n - 1) * gap + 1 for n, gap in zip(size, dilation, strict=True)]
    extra = _overhang(emit, x, spans, stride, padding) if ceil else [0] * rank
    padding = padding + [pad + more for pad, more in zip(padding, extra, strict=True)]
    return _pooled(
        emit, "max", x, rank, pool_size=size, strides=stride, padding=padding, dilation=dilation
    )


def _average_pool(
    rank: int, emit: Emitter, x: Any, size: Any, stride: Any, padding: Any, ceil: bool,
    counts_padding: bool, divisor: int | None = None,
) -> ir.Expr:  # fmt: skip
    """What hangs over in `ceil_mode` is never counted, even where the padding is."""
    size, stride, padding = _window(rank, size, stride, padding)
    extra = _overhang(emit, x, size, stride, padding) if ceil else [0] * rank
    both = padding + [pad + more for pad, more in zip(padding, extra, strict=True)]
    counts_all = counts_padding or divisor is not None
    mean = _pooled(
        emit,
        "avg",
        x,
        rank,
        pool_size=size,
        strides=stride,
        padding=both,
        count_include_pad=counts_all,
    )
    if divisor is not None:
        return mean * emit.tensor(math.prod(size) / divisor)
    if not counts_padding or not any(extra):
        return mean
    factors = [np.ones(count) for count in emit.shape[-rank:]]
    for factor, span, more in zip(factors, size, extra, strict=True):
        factor[-1] = span / (span - more)
    return mean * emit.tensor(reduce(np.multiply.outer, factors))


for _rank in (1, 2, 3):
    converts(f"conv{_rank}d")(partial(_convolution, _rank))
    converts(f"max_pool{_rank}d max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    converts(f"avg_pool{_rank}d")(partial(_average_pool, _rank))


@converts("group_norm")
def _group_norm(
    emit: Emitter, x: Any, groups: int, scale: Any, shift: Any, epsilon: float, *_: Any
) -> ir.Expr:
    batch, channels, *rest = dims(x)
    rows = emit.reshape(x, [batch, groups, reduce(mul, rest, channels // groups)])
    wide = "float64" if emit.dtype == "float64" else "float32"
    rows = emit.tensor(rows, wide)
    centred = emit(rows - op.mean(rows, -1, keepdims=True))
    variance = op.mean(centred * centred, -1, keepdims=True)
    result = emit.reshape(emit(centred * op.rsqrt(variance + emit.tensor(epsilon, wide))))
    for combine, values in ((op.multiply, scale), (op.add, shift)):
        if values is not None:
            values = emit.reshape(emit.tensor(values, wide), [channels] + [1] * len(rest))
            result = emit(combine(result, values))
    return result


@converts("batch_norm")
def _batch_norm(
    emit: Emitter, x: Any, scale: Any, shift: Any, mean: Any, variance: Any, training: bool,
    _: Any, epsilon: float, __: Any,
) -> ir.Expr:  # fmt: skip
    channels = dims(x)[1]
    scale = emit.tensor(np.ones(channels) if scale is None else scale)
    shift = emit.tensor(np.zeros(channels) if shift is None else shift)
    if training and mean is not None:
        raise SchedlibError("training mode: call eval() first")
    if not training:
        statistics = emit.tensor(mean), emit.tensor(variance)
        return emit(op.nn.batch_norm(x, scale, shift, *statistics, 1, epsilon, training=False))[0]
    axes, along = [0, *range(2, x.ty.ndim)], [channels] + [1] * (x.ty.ndim - 2)
    centred = emit(x - op.mean(x, axes, keepdims=True))
    normal = centred * op.rsqrt(
        op.mean(centred * centred, axes, keepdims=True) + emit.tensor(epsilon)
    )
    return normal * emit.reshape(scale, along) + emit.reshape(shift, along)


@converts("_native_batch_norm_legit_no_training")
def _stored_batch_norm(
    emit: Emitter, x: Any, scale: Any, shift: Any, mean: Any, variance: Any, _: Any, epsilon: float
) -> ir.Expr:
    return _batch_norm(emit, x, scale, shift, mean, variance, False, None, epsilon, None)


@converts("_native_batch_norm_legit.no_stats")
def _live_batch_norm(
    emit: Emitter, x: Any, scale: Any, shift: Any, _: Any, __: Any, epsilon: float
) -> ir.Expr:
    """An instance norm arrives as this, with its batch among the channels."""
    return _batch_norm(emit, x, scale, shift, None, None, True, None, epsilon, None)


@converts("layer_norm native_layer_norm")
def _layer_norm(
    emit: Emitter, x: Any, shape: list[Any], scale: Any, shift: Any, epsilon: float, *_: Any
) -> ir.Expr:
    scale, shift = (
        emit.broadcast(emit.tensor(neutral if given is None else given), shape)
        for given, neutral in ((scale, 1), (shift, 0))
    )
    return op.nn.layer_norm(x, scale, shift, list(range(-len(shape), 0)), epsilon)

"""Fourier transforms, as products with tables of sines and cosines. A last axis of 2 is complex."""

import math
from typing import Any

import numpy as np
from tvm import ir, te, tirx
from tvm.relax import op

from schedlib.frontends.emitter import Emitter, dims, number, type_of
from schedlib.frontends.extents import Extent, expression

_LONGEST_TABLE = 4096  # A longer transform would take over 100 MB, and looks up one turn instead.


def fourier(emit: Emitter, x: ir.Expr, length: Extent, bins: Extent, sign: int = -1) -> ir.Expr:
    """[..., n, 1 or 2] to [..., bins, 2]. The signal is `length` long, and zero past its n."""
    *outer, n, parts = dims(x)
    if isinstance(length, int) and isinstance(n, int) and length <= _LONGEST_TABLE:
        angles = sign * 2 * np.pi / length * (np.outer(range(n), range(bins)) % length)
        cos, sin = np.cos(angles), np.sin(angles)
        table = np.stack([np.stack([cos, sin], -1), np.stack([-sin, cos], -1)][:parts], 1)
        weights = number(table.reshape(n * parts, 2 * bins), type_of(x))
        product = op.matmul(emit.reshape(x, [*outer, n * parts]), weights)
        return emit.reshape(product, [*outer, bins, 2])

    def turn(at: list[Any], length: list[Any]) -> Any:
        angle = at[0].astype("float64") * tirx.const(sign * 2 * math.pi, "float64") / length[0]
        return tirx.Select(at[1] == 0, tirx.cos(angle), tirx.sin(angle)).astype(type_of(x))

    def element(at: list[Any], x: Any, turns: Any) -> Any:
        *row, frequency, part = at
        k = te.reduce_axis((0, x.shape[-2]), "k")
        place = k * frequency % tirx.max(turns.shape[0], expression(1))
        term = x(*row, k, 0) * turns(place, part)
        if parts == 2:
            term += x(*row, k, 1) * turns(place, 1 - part) * (2 * part - 1).astype(x.dtype)
        return te.sum(term, k)

    return emit.compute([*outer, bins, 2], element, x, emit.compute([length, 2], turn, [length]))


def real_signal(emit: Emitter, half: ir.Expr, length: Extent) -> ir.Expr:
    """[..., bins, 2] to [..., length], not yet divided by that. Most bins stand for two."""

    def counted(at: list[Any], x: Any, length: list[Any]) -> Any:
        is_alone = tirx.Or(at[-2] == 0, 2 * at[-2] == length[0])
        return x(*at) * tirx.Select(is_alone, 1, 2).astype(x.dtype)

    both = fourier(emit, emit.compute(dims(half), counted, half, [length]), length, length, 1)
    return emit.compute(dims(both)[:-1], lambda at, x: x(*at, 0), both)


def frames(emit: Emitter, x: ir.Expr, length: Extent, hop: Extent, window: Any = None) -> ir.Expr:
    """[batch, samples, parts] to [batch, frames, length, parts]."""
    batch, samples, parts = dims(x)
    emit.extents.assume_at_most(length, samples)
    emit.extents.assume_at_most(1, hop)
    count = emit.extents.simplify((samples - length) // tirx.max(expression(hop), 1) + 1)

    def element(at: list[Any], x: Any, hop: list[Any], *window: Any) -> Any:
        value = x(at[0], at[1] * hop[0] + at[2], at[3])
        return value * window[0](at[2]) if window else value

    windows = [] if window is None else [window]
    return emit.compute([batch, count, length, parts], element, x, [hop], *windows, name="frames")

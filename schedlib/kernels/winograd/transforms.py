"""Winograd's transforms along one axis. With the inputs d and three weights g, the outputs are

    y = to_y(m),  where m = Σ to_v(d) · (G g) over the channels.

What they spell is part of the work dir format.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from tvm import ir, te, tirx

from schedlib.analysis.edits import constant_like
from schedlib.analysis.ir import ceil_div

Line = list[Any]
Namer = Callable[[Any], Any]  # It binds a term that is used twice.
Element = Callable[[ir.Expr], ir.Expr]


class Transform:
    tile: int  # outputs along one axis
    columns: int = 1  # output channels whose weights lie side by side, if not all
    g: np.ndarray

    @property
    def side(self) -> int:
        """Of the patch that a tile reads."""
        return self.tile + 2

    @property
    def places(self) -> int:
        return self.side**2

    def count_tiles(self, shape: Sequence[int]) -> int:
        return int(shape[0] * ceil_div(shape[1], self.tile) * ceil_div(shape[2], self.tile))

    def to_v(self, d: Line, name: Namer) -> Line:
        raise NotImplementedError

    def to_y(self, m: Line, name: Namer) -> Line:
        raise NotImplementedError

    def v_at(self, i: ir.Expr, d: Element) -> ir.Expr:
        """One element of `to_v`, for a stage."""
        return _row_of(self.to_v, self.side, i, d)

    def y_at(self, i: ir.Expr, m: Element) -> ir.Expr:
        return _row_of(self.to_y, self.side, i, m)

    def weights_shape(self, ins: int, outs: int) -> list[int]:
        inner = [ins, outs] if self.columns == 1 else [outs // self.columns, ins, self.columns]
        return [self.side, self.side, *inner]

    def weight_at(self, a: Any, b: Any, k: Any, o: Any) -> tuple[Any, ...]:
        return (a, b, k, o) if self.columns == 1 else (a, b, o // self.columns, k, o % self.columns)

    def weights(self, weights: np.ndarray) -> np.ndarray:
        """From [3, 3, in, out]."""
        u = (np.kron(self.g, self.g) @ weights.reshape(9, -1)).astype(weights.dtype)
        if self.columns > 1:
            u = u.reshape(self.places, weights.shape[2], -1, self.columns).swapaxes(1, 2)
        return u.reshape(self.weights_shape(*weights.shape[2:]))


class TwoByTwo(Transform):
    """4/9 of the multiplies. It is as accurate as the direct sum, since no constant is larger than
    1, and no output touches an input outside its own window.
    """

    tile = 2
    g = np.array([[2, 0, 0], [1, 1, 1], [-1, 1, -1], [0, 0, 2]]) / 2

    def to_v(self, d: Line, name: Namer) -> Line:
        return [d[0] - d[2], d[1] + d[2], d[1] - d[2], d[1] - d[3]]

    def to_y(self, m: Line, name: Namer) -> Line:
        return [m[0] + (m[1] + m[2]), m[1] - (m[2] + m[3])]

    def v_at(self, i: ir.Expr, d: Element) -> ir.Expr:
        return d(te.min(i, 1)) + _sign(i == 1) * d(te.max(i, 2))

    def y_at(self, i: ir.Expr, m: Element) -> ir.Expr:
        return m(i) + _sign(i == 0) * (m(i + 1) + m(i + 2))


# The product of two polynomials is taken at 0, ±p, ±q and ∞. Near reciprocals lose the fewest bits.
_P, _Q = 0.625, 1.5


def _weights_at(x: float) -> list[float]:
    scale = np.prod([x - other for other in (0, _P, -_P, _Q, -_Q) if other != x])
    return [x**power / scale for power in range(3)]


class FourByFour(Transform):
    """1/4 of the multiplies. An input reaches every output of its tile, and cancels in most."""

    tile, columns = 4, 16
    g = np.array([*map(_weights_at, (0, _P, -_P, _Q, -_Q)), [0, 0, 1]])

    def to_v(self, d: Line, name: Namer) -> Line:
        def at_both(x: float, other: float) -> Line:
            even, odd = name(d[4] - d[2] * other**2), name(d[3] - d[1] * other**2)
            return [even + odd * x, even - odd * x]

        first, last = (
            d[i + 4] - d[i + 2] * (_P**2 + _Q**2) + d[i] * (_P * _Q) ** 2 for i in (0, 1)
        )
        return [first, *at_both(_P, _Q), *at_both(_Q, _P), last]

    def to_y(self, m: Line, name: Namer) -> Line:
        p_even, p_odd = name(m[1] + m[2]), name(m[1] - m[2])
        q_even, q_odd = name(m[3] + m[4]), name(m[3] - m[4])
        return [
            m[0] + p_even + q_even,
            p_odd * _P + q_odd * _Q,
            p_even * _P**2 + q_even * _Q**2,
            m[5] + p_odd * _P**3 + q_odd * _Q**3,
        ]


SMALL, LARGE = TwoByTwo(), FourByFour()
TRANSFORMS = {transform.side: transform for transform in (SMALL, LARGE)}


def _row_of(along: Callable[[Line, Namer], Line], side: int, i: ir.Expr, x: Element) -> ir.Expr:
    """Row `i` of a transform's matrix, times a vector."""

    def coefficient(column: np.ndarray) -> ir.Expr:
        *values, result = (tirx.const(float(value), "float32") for value in column)
        for row, value in enumerate(values):
            result = tirx.Select(i == row, value, result)
        return result

    matrix = np.array(along([*np.eye(side)], lambda term: term))
    return reduce(
        tirx.Add, (coefficient(c) * x(constant_like(i, j)) for j, c in enumerate(matrix.T))
    )


def _sign(is_positive: ir.Expr) -> ir.Expr:
    return tirx.Select(is_positive, tirx.const(1, "float32"), tirx.const(-1, "float32"))

"""The probabilistic forward pass through weights: a mean and a variance in one reduction."""

from collections.abc import Callable
from typing import Any, TypeAlias

from tvm import ir, te, topi

from schedlib.analysis.ir import static
from schedlib.base.errors import SchedlibError
from schedlib.ops.moments import (
    Gaussian,
    MeanVariance,
    also_in_relax,
    at_least_zero,
    checked,
    parts,
)
from schedlib.ops.pfp_activations import pfp_relu, pfp_sigmoid

_ACTIVATIONS: dict[str | None, Callable[..., Gaussian]] = {
    None: lambda x, keep_variance: x,
    "relu": pfp_relu,
    "sigmoid": pfp_sigmoid,
}
_sum_both = te.comm_reducer(
    lambda a, b: (a[0] + b[0], a[1] + b[1]),
    lambda first, second: (te.const(0, first), te.const(0, second)),
    name="sum_both",
)
Input: TypeAlias = te.Tensor | Gaussian


@also_in_relax
def pfp_dense(
    x: Input,
    weights: Gaussian,
    bias: Input | None = None,
    *,
    activation: str | None = None,
    keep_variance: bool = False,
) -> Gaussian:
    """x [batch, in] through weights [out, in]. A plain tensor, as `x` or `bias`, is exact.

    The result is a `MeanVariance`; after `activation`, "relu" or "sigmoid", a `MeanSecondMoment`,
    unless `keep_variance`.
    """
    shape, (outs, ins) = _check_shapes(x, weights, rank=2)
    k = te.reduce_axis((0, ins), "k")
    result = _layer((shape[0], outs), [k], x, weights, bias, lambda n, o: ((n, k), (o, k)))
    return _activated(result, activation, keep_variance)


@also_in_relax
def pfp_conv2d(
    x: Input,
    weights: Gaussian,
    bias: Input | None = None,
    *,
    stride: int = 1,
    padding: int = 0,
    activation: str | None = None,
    keep_variance: bool = False,
) -> Gaussian:
    """As `pfp_dense`, for x [batch, in, height, width] and weights [out, in, height, width]."""
    shape, (outs, *window) = _check_shapes(x, weights, rank=4)
    if stride < 1 or padding < 0:
        raise SchedlibError(
            f"stride must be positive and padding not negative: {stride}, {padding}."
        )
    if padding:
        margins = [0, 0, padding, padding]
        padded = [topi.nn.pad(part, margins, margins, name="padded") for part in _tensors(x)]
        x = padded[0] if isinstance(x, te.Tensor) else type(x)(*padded)
    c, r, s = axes = [te.reduce_axis((0, extent), "k") for extent in window]
    sides = zip(shape[2:], window[1:], strict=True)
    image = [(n + 2 * padding - k) // stride + 1 for n, k in sides]

    def places(n: Any, o: Any, h: Any, w: Any) -> tuple[Any, Any]:
        return (n, c, h * stride + r, w * stride + s), (o, c, r, s)

    result = _layer((shape[0], outs, *image), axes, x, weights, bias, places)
    return _activated(result, activation, keep_variance)


def _activated(x: MeanVariance, activation: str | None, keep_variance: bool) -> Gaussian:
    if activation not in _ACTIVATIONS:
        raise SchedlibError(f"activation must be 'relu', 'sigmoid' or None, not {activation!r}.")
    return _ACTIVATIONS[activation](x, keep_variance=keep_variance)


def _layer(
    shape: tuple[Any, ...],
    axes: list[Any],
    x: Input,
    weights: Gaussian,
    bias: Input | None,
    places: Callable[..., tuple[Any, Any]],
) -> MeanVariance:
    shift = None if bias is None else _tensors(bias)[0]
    if shift is not None and [*map(static, shift.shape)] != [static(shape[1])]:
        raise SchedlibError(f"bias must have the shape [{shape[1]}], not {shift.shape}.")
    terms = _terms(x, weights)
    means, variances = te.compute(
        shape, lambda *i: _sum_both(terms(*places(*i)), axis=axes), "moments"
    )

    def mean(*i: ir.Var) -> ir.Expr:
        return means(*i) if shift is None else means(*i) + shift[i[1]]

    def variance(*i: ir.Var) -> ir.Expr:
        total = at_least_zero(variances(*i))
        return total + bias.variance_at(i[1]) if isinstance(bias, Gaussian) else total

    return MeanVariance(te.compute(shape, mean, "mean"), te.compute(shape, variance, "variance"))


def _terms(x: Input, w: Gaussian) -> Callable[[Any, Any], tuple[ir.Expr, ir.Expr]]:
    """The two terms, given a place in x and one in w. What x alone decides is computed once."""
    mx = _tensors(x)[0]

    def derived(element: Callable[..., ir.Expr]) -> te.Tensor:
        return te.compute(mx.shape, lambda *i: element(*i), "derived")

    if isinstance(x, te.Tensor):
        square = derived(lambda *i: mx(*i) * mx(*i))
        return lambda i, j: (mx(*i) * w.mean(*j), square(*i) * w.variance_at(*j))

    def mean_square(j: Any) -> ir.Expr:
        return w.mean(*j) * w.mean(*j)

    if isinstance(x, MeanVariance):
        vx, sx = x.variance, derived(lambda *i: mx(*i) * mx(*i) + x.variance(*i))
    elif isinstance(w, MeanVariance):
        vx, sx = derived(x.variance_at), x.second_moment
    else:
        square, sx, sw = derived(lambda *i: mx(*i) * mx(*i)), x.second_moment, w.second_moment
        return lambda i, j: (mx(*i) * w.mean(*j), sx(*i) * sw(*j) - square(*i) * mean_square(j))
    # No term is negative, so nothing cancels.
    return lambda i, j: (mx(*i) * w.mean(*j), sx(*i) * w.variance_at(*j) + vx(*i) * mean_square(j))


def _tensors(x: Input) -> list[te.Tensor]:
    return [x] if isinstance(x, te.Tensor) else parts(checked(x, "x or bias"))


def _check_shapes(x: Input, weights: Gaussian, rank: int) -> tuple[Any, Any]:
    given, wanted = _tensors(x)[0].shape, checked(weights, "weights").mean.shape
    if not len(given) == len(wanted) == rank or static(given[1]) != static(wanted[1]):
        raise SchedlibError(
            f"x has the shape {given} and the weights {wanted}. Each needs {rank} dimensions, "
            "and weights are [out, in, …]."
        )
    return given, wanted

"""The probabilistic forward pass through weights: a mean and a variance in one reduction."""

from collections.abc import Callable
from typing import Any

from tvm import ir, te, topi

from schedlib.analysis.ir import static
from schedlib.errors import SchedlibError
from schedlib.ops.moments import (
    Gaussian,
    MeanSecondMoment,
    MeanVariance,
    also_in_relax,
    at_least_zero,
    checked,
    parts,
)
from schedlib.ops.pfp_activations import pfp_relu, pfp_sigmoid

_ACTIVATIONS = {None: lambda x: x, "relu": pfp_relu, "sigmoid": pfp_sigmoid}
_sum_both = te.comm_reducer(
    lambda a, b: (a[0] + b[0], a[1] + b[1]),
    lambda first, second: (te.const(0, first), te.const(0, second)),
    name="sum_both",
)
Input = te.Tensor | Gaussian


@also_in_relax
def pfp_dense(
    x: Input, weights: Gaussian, bias: Input | None = None, *, activation: str | None = None
) -> Gaussian:
    """x [batch, in] through weights [out, in]. A plain tensor, as `x` or `bias`, is exact.

    The result is a `MeanVariance`; after `activation`, "relu" or "sigmoid", a `MeanSecondMoment`.
    """
    shape, (outs, ins) = _check_shapes(x, weights, rank=2)
    k = te.reduce_axis((0, ins), "k")
    return _layer((shape[0], outs), [k], x, weights, bias, activation, lambda n, o: ((n, k), (o, k)))


@also_in_relax
def pfp_conv2d(
    x: Input,
    weights: Gaussian,
    bias: Input | None = None,
    *,
    stride: int = 1,
    padding: int = 0,
    activation: str | None = None,
) -> Gaussian:
    """As `pfp_dense`, for x [batch, in, height, width] and weights [out, in, height, width]."""
    shape, (outs, *window) = _check_shapes(x, weights, rank=4)
    if stride < 1 or padding < 0:
        raise SchedlibError(f"stride must be positive and padding not negative: {stride}, {padding}.")
    if padding:
        margins = [0, 0, padding, padding]
        padded = [topi.nn.pad(part, margins, margins, name="padded") for part in _tensors(x)]
        x = padded[0] if isinstance(x, te.Tensor) else type(x)(*padded)
    c, r, s = axes = [te.reduce_axis((0, extent), "k") for extent in window]
    image = [(n + 2 * padding - k) // stride + 1 for n, k in zip(shape[2:], window[1:], strict=True)]

    def places(n: Any, o: Any, h: Any, w: Any) -> tuple[Any, Any]:
        return (n, c, h * stride + r, w * stride + s), (o, c, r, s)

    return _layer((shape[0], outs, *image), axes, x, weights, bias, activation, places)


def _layer(
    shape: tuple[Any, ...],
    axes: list[Any],
    x: Input,
    weights: Gaussian,
    bias: Input | None,
    activation: str | None,
    places: Callable[..., tuple[Any, Any]],
) -> Gaussian:
    if activation not in _ACTIVATIONS:
        raise SchedlibError(f"activation must be 'relu', 'sigmoid' or None, not {activation!r}.")
    if bias is not None and [static(n) for n in _tensors(bias)[0].shape] != [static(shape[1])]:
        raise SchedlibError(f"bias must have the shape [{shape[1]}], not {_tensors(bias)[0].shape}.")
    means, variances = te.compute(
        shape, lambda *i: _sum_both(_terms(x, weights, *places(*i)), axis=axes), "moments"
    )

    def mean(*i: ir.Var) -> ir.Expr:
        return means(*i) if bias is None else means(*i) + _tensors(bias)[0][i[1]]

    def variance(*i: ir.Var) -> ir.Expr:
        total = at_least_zero(variances(*i))
        return total if bias is None or isinstance(bias, te.Tensor) else total + bias.variance_at(i[1])

    result = MeanVariance(te.compute(shape, mean, "mean"), te.compute(shape, variance, "variance"))
    return _ACTIVATIONS[activation](result)  # type: ignore[operator]


def _terms(x: Input, w: Gaussian, at: Any, weight_at: Any) -> tuple[ir.Expr, ir.Expr]:
    mx, mw = _tensors(x)[0](*at), w.mean(*weight_at)
    if isinstance(x, te.Tensor):
        return mx * mw, (mx * mx) * w.variance_at(*weight_at)
    if isinstance(x, MeanSecondMoment) and isinstance(w, MeanSecondMoment):
        return mx * mw, x.second_moment(*at) * w.second_moment(*weight_at) - (mx * mx) * (mw * mw)
    # No term is negative, so nothing cancels.
    vx = x.variance_at(*at)
    sx = x.second_moment(*at) if isinstance(x, MeanSecondMoment) else mx * mx + vx
    return mx * mw, sx * w.variance_at(*weight_at) + vx * (mw * mw)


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

"""Random TE programs, each made beside its answer in NumPy and a bound on its rounding error.

Inputs are small whole numbers, so most results are exact in any order and must match exactly.
What jumps (a comparison, argmax, a cast to integers) is applied only to exact values.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np
from scipy import special
from tvm import te, tirx, topi

FLOATS = ["float32"] * 6 + ["float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
INTEGERS = ["int32", "int8", "uint8", "int16", "int64", "uint32"]
EXTENTS = [4, 1, 2, 3, 5, 7, 8, 13, 16, 17, 32, 33, 50, 64, 100, 130]
MOST_ELEMENTS = 40_000
# name: (NumPy's, the interval that it is used on, its greatest slope there)
MATH = {
    "tanh": (np.tanh, (-1e3, 1e3), 1),
    "exp": (np.exp, (-1e3, 3), 21),
    "sigmoid": (special.expit, (-1e3, 1e3), 1),
    "erf": (special.erf, (-1e3, 1e3), 2),
    "sqrt": (np.sqrt, (0.5, 1e3), 1),
    "rsqrt": (lambda x: x**-0.5, (0.5, 1e3), 2),
    "log": (np.log, (0.5, 1e3), 2),
    "log1p": (np.log1p, (0, 1e3), 1),
    "cosh": (np.cosh, (-3, 3), 11),
    "sinh": (np.sinh, (-3, 3), 11),
    "sin": (np.sin, (-50, 50), 1),
    "atan": (np.arctan, (-1e3, 1e3), 1),
    "asinh": (np.arcsinh, (-1e3, 1e3), 1),
    "exp2": (np.exp2, (-1e3, 3), 6),
}


class Unfit(Exception):
    """This step would overflow, be too large, or have no one right answer. It is left out."""


@dataclass(frozen=True, eq=False)
class Dim:
    extent: Any
    size: int


@dataclass(frozen=True, eq=False)
class Value:
    at: Any  # a tensor, or any function of indices
    dims: tuple
    dtype: str
    data: np.ndarray  # float64
    error: float = 0

    @property
    def is_float(self):
        return "float" in self.dtype

    @property
    def peak(self):
        return peak(self.data)


def peak(data):
    return float(np.max(np.abs(data), where=~np.isnan(data), initial=0))


def shape_of(dims):
    return [dim.extent for dim in dims]


def sizes_of(dims):
    return [dim.size for dim in dims]


def result(at, dims, dtype, data, error=0, reach=None, steps=1, inexact=False):
    """`reach` bounds every partial result, and `steps` counts the roundings on the way."""
    data = np.asarray(data, "float64")
    reach = peak(data) if reach is None else reach
    if data.size > MOST_ELEMENTS:
        raise Unfit
    if "float" not in dtype:
        limits = np.iinfo("uint8" if dtype == "bool" else dtype)
        if np.isnan(data).any() or reach > min(limits.max, 2**40) or (data < limits.min).any():
            raise Unfit
        return Value(at, tuple(dims), dtype, data)
    limits = ml_dtypes.finfo(dtype)
    is_whole = np.array_equal(data, np.round(data), equal_nan=True)
    if error or inexact or not is_whole or reach > 2 ** (limits.nmant + 1):
        error += 2 * float(limits.eps) * steps * (reach + error) + float(limits.smallest_subnormal)
        error += 2e-6 * max(reach, 1) * inexact
    if reach + error > min(float(limits.max), 1e6) / 2:
        raise Unfit
    return Value(at, tuple(dims), dtype, data, error)


class Program:
    def __init__(self, random, floats=FLOATS, symbolic=True):
        self.random, self.floats = random, floats
        self.numbers = np.random.default_rng(random.randrange(256))
        self.index = self.pick(["int32", "int64"])
        self.symbolic_share = self.pick([0, 0, 0, 0.3, 0.8]) if symbolic else 0
        self.zero_share = self.pick([0] * 9 + [0.3])
        self.has_nans = self.chance(0.1)
        self.inputs, self.values, self.symbols = [], [], []
        latest = [self.input([self.dim() for _ in range(self.pick([2, 1, 3, 2, 4, 0]))], False)]
        for _ in range(random.randrange(1, 6)):
            for _ in range(8):
                source = self.pick([*latest, *latest, *latest, *self.values])
                known = len(self.inputs)
                try:
                    with np.errstate(all="ignore"):
                        latest = getattr(self, self.pick(STEPS))(source)
                except Unfit:
                    del self.inputs[known:]
                    continue
                self.values += latest
                break
        if not self.values:
            self.values = latest = self.computed(latest[0].dims, latest)
        others = [value for value in self.values if value not in latest and self.chance(0.15)]
        self.outputs = [*others, latest[0], *(v for v in latest[1:] if self.chance(0.8))]
        self.func = te.create_prim_func([value.at for value in self.inputs + self.outputs])
        if self.chance(0.1):
            self.func = self.func.without_attr("tirx.noalias")

    def pick(self, options):
        return options[self.random.randrange(len(options))]

    def chance(self, share):
        return self.random.randrange(20) >= 20 * (1 - share)

    def dim(self, most=130):
        size = 0 if self.chance(self.zero_share) else self.pick([n for n in EXTENTS if n <= most])
        if not self.chance(self.symbolic_share):
            return Dim(tirx.const(size, self.index), size)
        if self.symbols and self.chance(0.3):
            return self.pick(self.symbols)
        self.symbols.append(
            Dim(tirx.Var(f"n{len(self.symbols)}", self.pick(["int64", "int32"])), size)
        )
        return self.symbols[-1]

    def fixed(self, size):
        return Dim(tirx.const(size, self.index), size)

    def input(self, dims, dtype=None, low=-3, high=3):
        dims = list(dims)
        while dtype is False and math.prod(sizes_of(dims)) > MOST_ELEMENTS:
            dims.pop()
        if math.prod(sizes_of(dims)) > MOST_ELEMENTS:
            raise Unfit
        dtype = dtype or self.pick(self.floats * 2 + INTEGERS)
        low = max(low, 0) if dtype.startswith("u") else low
        data = np.asarray(self.numbers.integers(low, high + 1, sizes_of(dims)), "float64")
        if self.has_nans and "float" in dtype:
            data = np.where(self.numbers.random(data.shape) < 0.02, np.nan, data)
        tensor = te.placeholder(shape_of(dims), dtype, f"x{len(self.inputs)}")
        self.inputs.append(Value(tensor, tuple(dims), dtype, np.asarray(data)))
        return self.inputs[-1]

    def computed(self, dims, terms):
        """One `te.compute`, which is tuple-valued for several terms."""
        tensors = te.compute(shape_of(dims), lambda *i: [term.at(*i) for term in terms], "t")
        tensors = [tensors] if isinstance(tensors, te.Tensor) else tensors
        return [replace(term, at=tensor) for term, tensor in zip(terms, tensors)]

    # Expressions

    def operand(self, x, dtype):
        """Something of `x`'s shape: an earlier value, or a new input that is broadcast."""
        twins = [v for v in self.values + self.inputs if v.dims == x.dims]
        if twins and self.chance(0.5):
            return self.cast(self.pick(twins), dtype)
        kept = [d for d in range(len(x.dims)) if not self.chance(0.35)]
        if self.chance(0.2):
            kept.reverse()
        new = self.input([x.dims[d] for d in kept], dtype)
        spread = [dim.size if d in kept else 1 for d, dim in enumerate(x.dims)]
        data = np.broadcast_to(new.data.transpose(np.argsort(kept)).reshape(spread), x.data.shape)
        return Value(lambda *i: new.at(*(i[d] for d in kept)), x.dims, dtype, data)

    def cast(self, x, dtype):
        if x.dtype == dtype:
            return x
        if x.error and "float" not in dtype:
            raise Unfit
        return result(lambda *i: x.at(*i).astype(dtype), x.dims, dtype, x.data, x.error)

    def constant(self, like, number):
        at = lambda *i: tirx.const(number, like.dtype)
        return result(at, like.dims, like.dtype, np.full(like.data.shape, number))

    def binary(self, name, x, y):
        make, data, error = {
            "add": (tirx.Add, x.data + y.data, x.error + y.error),
            "multiply": (
                tirx.Mul,
                x.data * y.data,
                (x.peak + x.error) * y.error + y.peak * x.error,
            ),
            "subtract": (tirx.Sub, x.data - y.data, x.error + y.error),
            "max": (tirx.Max, np.maximum(x.data, y.data), max(x.error, y.error)),
            "min": (tirx.Min, np.minimum(x.data, y.data), max(x.error, y.error)),
        }[name]
        if self.has_nans and name in ("subtract", "multiply") and np.isnan(data).any():
            raise Unfit  # TVM takes x - x and x * 0 for 0.
        return result(lambda *i: make(x.at(*i), y.at(*i)), x.dims, x.dtype, data, error)

    def math(self, x):
        name = self.pick(list(MATH))
        function, (low, high), slope = MATH[name]
        if x.dtype not in ("float32", "float64"):
            x = self.cast(x, "float32") if name not in ("tanh", "exp") or not x.is_float else x
        if (x.data - x.error < low).any():
            x = self.binary("max", x, self.constant(x, math.ceil(low)))
        if (x.data + x.error > high).any():
            x = self.binary("min", x, self.constant(x, high))
        at = lambda *i: getattr(tirx, name)(x.at(*i))
        return result(at, x.dims, x.dtype, function(x.data), slope * x.error, steps=8, inexact=True)

    def term(self, terms):
        x = self.pick(terms[::-1])
        kind = self.pick(["binary"] * 3 + ["math", "math", "constant", "cast", "choose", "integer"])
        if kind == "math":
            return self.math(x)
        if kind == "cast":
            return self.cast(x, self.pick(self.floats + INTEGERS))
        y = self.cast(self.pick(terms), x.dtype) if self.chance(0.4) else self.operand(x, x.dtype)
        if kind in ("binary", "constant"):
            y = self.constant(x, self.pick([2, 1, 3])) if kind == "constant" else y
            return self.binary(self.pick(["add", "multiply", "subtract", "max", "min"]), x, y)
        if kind == "integer":
            if x.is_float:
                raise Unfit
            divisor = self.input(x.dims, x.dtype, low=1)
            make, function = self.pick(
                [
                    (tirx.floordiv, np.floor_divide),
                    (tirx.floormod, np.mod),
                    (tirx.shift_right, lambda a, b: np.floor(a / 2**b)),
                ]
            )
            at = lambda *i: make(x.at(*i), divisor.at(*i))
            return result(at, x.dims, x.dtype, function(x.data, divisor.data))
        z, make = self.operand(x, x.dtype), self.pick([tirx.Select, tirx.if_then_else])
        if x.error or z.error or np.isnan(x.data + z.data).any():
            raise Unfit
        at = lambda *i: make(x.at(*i) < z.at(*i), y.at(*i), x.at(*i))
        return result(at, x.dims, x.dtype, np.where(x.data < z.data, y.data, x.data), y.error)

    # Steps. Each takes a value and returns the new ones.

    def elementwise(self, x):
        terms = [x]
        for _ in range(self.random.randrange(1, 7)):
            terms.append(self.term(terms))
        chosen = [terms[-1], *(self.pick(terms) for _ in range(self.pick([0, 1, 1, 2, 3])))]
        if self.chance(0.1) and not x.error and not self.has_nans:
            at = lambda *i: x.at(*i) > tirx.const(0, x.dtype)
            mask = result(at, x.dims, "bool", x.data > 0)
            *outputs, mask = self.computed(x.dims, [*chosen, mask])
            return [*outputs, *self.computed(x.dims, [self.cast(mask, "int32")])]
        return self.computed(x.dims, chosen)

    def moved(self, x):
        """A transpose, a slice, padding or a gather, of one value or of two at once."""
        if not x.dims:
            raise Unfit
        axis = self.random.randrange(len(x.dims))
        old, dims = x.dims[axis], list(x.dims)
        put = lambda i, index: [*i[:axis], index, *i[axis + 1 :]]
        kind = self.pick(["transpose", "pad", "slice", "flip", "gather", "join", "flatten"])
        if kind == "transpose":
            order = [axis, *(d for d in range(len(dims)) if d != axis)][:: self.pick([-1, 1])]
            dims = [dims[d] for d in order]
            at = lambda v, i: v.at(*(i[order.index(d)] for d in range(len(order))))
            data = lambda v: v.data.transpose(order)
        elif kind == "pad":
            before, after = self.pick([1, 0, 3]), self.pick([1, 0, 2])
            choose = self.pick([tirx.if_then_else, tirx.Select])
            dims[axis] = Dim(old.extent + before + after, old.size + before + after)
            inside = lambda i: tirx.all(i[axis] >= before, i[axis] < old.extent + before)
            at = lambda v, i: choose(
                inside(i), v.at(*put(i, i[axis] - before)), tirx.const(1, v.dtype)
            )
            margins = put([(0, 0)] * len(dims), (before, after))
            data = lambda v: np.pad(v.data, margins, constant_values=1)
        elif kind == "slice":
            step = self.pick([2, 3])
            dims[axis], start = Dim(old.extent // step, old.size // step), self.pick([0, 1])
            at = lambda v, i: v.at(*put(i, i[axis] * step + start))
            data = lambda v: v.data.take(np.arange(dims[axis].size) * step + start, axis)
        elif kind == "flip":
            at = lambda v, i: v.at(*put(i, old.extent - 1 - i[axis]))
            data = lambda v: np.flip(v.data, axis)
        elif kind == "gather":
            if not old.size:
                raise Unfit
            dims[axis] = self.dim()
            rows = self.input([dims[axis]], self.pick(["int32", "int64"]), 0, old.size - 1)
            at = lambda v, i: v.at(*put(i, rows.at(i[axis])))
            data = lambda v: v.data.take(np.asarray(rows.data, "int64"), axis)
        elif kind == "join":
            other = self.input(put(dims, self.dim()), x.dtype)
            dims[axis] = Dim(old.extent + other.dims[axis].extent, old.size + other.dims[axis].size)
            rest = lambda v, i: other.at(*put(i, i[axis] - old.extent)).astype(v.dtype)
            at = lambda v, i: tirx.if_then_else(i[axis] < old.extent, v.at(*i), rest(v, i))
            data = lambda v: np.concatenate([v.data, other.data], axis)
        else:
            if axis == 0 or not dims[axis].size:
                raise Unfit
            outer = dims.pop(axis - 1)
            dims[axis - 1] = Dim(outer.extent * old.extent, outer.size * old.size)
            both = lambda index: [index // old.extent, index % old.extent]
            at = lambda v, i: v.at(*i[: axis - 1], *both(i[axis - 1]), *i[axis:])
            data = lambda v: v.data.reshape(sizes_of(dims))
        sources = [x, self.operand(x, x.dtype)] if self.chance(0.4) else [x]
        terms = [result(lambda *i, v=v: at(v, i), dims, v.dtype, data(v), v.error) for v in sources]
        return self.computed(dims, terms)

    def reduction(self, x):
        if not x.dims:
            raise Unfit
        axes = sorted({self.random.randrange(len(x.dims)) for _ in range(self.pick([1, 1, 2]))})
        keep, shift = self.chance(0.3), self.pick([0, 0, 0, 2])
        dims = [self.fixed(1) if d in axes else dim for d, dim in enumerate(x.dims)]
        dims = dims if keep else [dim for d, dim in enumerate(dims) if d not in axes]
        ks = [te.reduce_axis((shift, x.dims[d].extent + shift), "k") for d in axes]

        def read(v, i):
            kept, steps = iter([j for d, j in enumerate(i) if not keep or d not in axes]), iter(ks)
            return v.at(
                *(next(steps) - shift if d in axes else next(kept) for d in range(len(x.dims)))
            )

        def steps(v):
            """The data with the steps, in order, along its first axis."""
            length = math.prod(x.dims[d].size for d in axes)
            return np.moveaxis(v.data, axes, range(len(axes))).reshape(length, *sizes_of(dims))

        return self.reduced(x, dims, ks, read, steps)

    def pool(self, x):
        if len(x.dims) < 2 or min(sizes_of(x.dims)) < 3:
            raise Unfit
        axes = sorted({self.random.randrange(len(x.dims)) for _ in range(2)})
        size, stride = self.pick([2, 3]), self.pick([2, 1])
        shrunk = lambda n: (n - size) // stride + 1
        dims = [
            Dim(shrunk(n.extent), shrunk(n.size)) if d in axes else n for d, n in enumerate(x.dims)
        ]
        ks = {d: te.reduce_axis((0, tirx.const(size, self.index)), "k") for d in axes}
        read = lambda v, i: v.at(*(j * stride + ks[d] if d in ks else j for d, j in enumerate(i)))

        def steps(v):
            windows = np.lib.stride_tricks.sliding_window_view(v.data, [size] * len(axes), axes)
            windows = windows[
                tuple(slice(None, None, stride if d in ks else 1) for d in range(len(dims)))
            ]
            return np.moveaxis(windows.reshape(*sizes_of(dims), -1), -1, 0)

        return self.reduced(x, dims, list(ks.values()), read, steps)

    def reduced(self, x, dims, ks, read, steps):
        """One of the usual reducers, several at once, or one whose order matters."""
        kind = self.pick(["sum", "extreme", "several", "several", "arg", "decay", "softly"])
        data, zero = steps(x), lambda v: tirx.const(0, v.dtype)
        count = len(data)

        def summed(v):
            reach = peak(np.abs(steps(v)).sum(0, where=~np.isnan(steps(v))))
            total = result(
                None, dims, v.dtype, steps(v).sum(0), count * v.error, reach, count**0.5 + 1
            )
            return total, tirx.Add, zero(v)

        def extreme(v):
            greatest = self.chance(0.5)
            start = 0 if v.dtype.startswith("u") else -2 if greatest else 2
            found = (np.max if greatest else np.min)(steps(v), 0, initial=start)
            make = tirx.Max if greatest else tirx.Min
            return result(None, dims, v.dtype, found, v.error), make, tirx.const(start, v.dtype)

        if kind in ("sum", "extreme", "several"):
            sources = [x, *(self.term([x]) for _ in range(self.pick([1, 2]) * (kind == "several")))]
            kinds = {"sum": [summed], "extreme": [extreme], "several": [summed, summed, extreme]}
            totals, makes, starts = zip(*(self.pick(kinds[kind])(v) for v in sources))
            combine = lambda a, b: tuple(make(p, q) for make, p, q in zip(makes, a, b))
            terms = lambda i: tuple(read(v, i) for v in sources)
        elif kind == "arg":
            if x.error or len(ks) > 1 or not count or x.dtype.startswith("u"):
                raise Unfit
            by_index = self.chance(0.6)
            if np.isnan(data).any() and not by_index:
                raise Unfit

            def combine(a, b):
                tie = a[0] < b[0] if by_index else a[0] >= 0
                keeps = tirx.Or(a[1] > b[1], tirx.And(a[1].equal(b[1]), tie))
                return tirx.Select(keeps, a[0], b[0]), tirx.Select(keeps, a[1], b[1])

            lowest = -2 * x.peak - 1
            result(None, [], x.dtype, lowest)
            starts = (
                tirx.const(-1, "int32"),
                tirx.const(lowest if x.is_float else int(lowest), x.dtype),
            )
            totals = (
                result(None, dims, "int32", data.argmax(0)),
                result(None, dims, x.dtype, data.max(0)),
            )
            terms = lambda i: ((ks[0] - ks[0].dom.min).astype("int32"), read(x, i))
        else:
            if x.dtype not in ("float32", "float64"):
                raise Unfit
            half = tirx.const(0.5, x.dtype)
            if kind == "decay":
                combine = lambda a, b: (a[0] * half + b[0],)
                found = [reduce(lambda a, b: a / 2 + b, data, np.zeros(data.shape[1:]))]
            else:  # Both outputs use one costly term.
                shared = lambda a, b: tirx.tanh(a[0] * half + b[0])
                combine = lambda a, b: (shared(a, b), a[1] * half + shared(a, b))
                step = lambda a, b: (np.tanh(a[0] / 2 + b), a[1] / 2 + np.tanh(a[0] / 2 + b))
                found = reduce(step, data, [np.zeros(data.shape[1:])] * 2)
            error = 4 * x.error + 1e-5 * (1 + x.peak)
            totals = [result(None, dims, x.dtype, part, error) for part in found]
            starts, terms = [zero(x)] * len(found), lambda i: (read(x, i),) * len(found)
        return self.with_reducer(dims, ks, combine, starts, terms, totals)

    def with_reducer(self, dims, ks, combine, starts, terms, totals):
        reducer = te.comm_reducer(lambda a, b: combine(a, b), lambda *_: tuple(starts))
        tensors = te.compute(shape_of(dims), lambda *i: reducer(terms(i), axis=ks), "r")
        tensors = [tensors] if isinstance(tensors, te.Tensor) else tensors
        return [replace(total, at=tensor) for total, tensor in zip(totals, tensors)]

    def product(self, x):
        """A matrix product in any layout, perhaps batched, perhaps with two outputs."""
        if not x.dims:
            raise Unfit
        rank, axis = len(x.dims), self.pick([len(x.dims) - 1, self.random.randrange(len(x.dims))])
        own = "abcd"[:rank]
        named = dict(zip(own, x.dims)) | {"n": self.dim()}
        batch = own[0] if axis and rank > 2 and self.chance(0.5) else ""
        columns = "" if self.chance(0.1) else "n"
        right = batch + (own[axis] + columns)[:: self.pick([1, -1])]
        out = (own.replace(own[axis], "") + columns)[:: self.pick([1, 1, 1, -1])]
        k = te.reduce_axis((0, x.dims[axis].extent), "k")
        index = lambda i, names: [k if name == own[axis] else i[out.index(name)] for name in names]
        return self.contracted(
            x,
            [named[name] for name in right],
            [named[name] for name in out],
            [k],
            lambda i: (index(i, own), index(i, right)),
            lambda a, b: np.einsum(f"{own},{right}->{out}", a, b),
        )

    def convolution(self, x):
        """Along one axis, padded, with the channels along another; or depthwise."""
        if len(x.dims) < 2:
            raise Unfit
        along = self.random.randrange(len(x.dims))
        across = self.pick([d for d in range(len(x.dims)) if d != along][::-1])
        taps, stride, margin = self.pick([3, 1, 5]), self.pick([1, 1, 2]), self.pick([1, 0, 2])
        if x.dims[along].size + 2 * margin < taps:
            raise Unfit
        margins = [margin * (d == along) for d in range(len(x.dims))]
        grown = [Dim(n.extent + 2 * m, n.size + 2 * m) if m else n for n, m in zip(x.dims, margins)]
        if margin:
            tensor = topi.nn.pad(x.at, margins, margins, tirx.const(0, x.dtype))
            x = result(tensor, grown, x.dtype, np.pad(x.data, [(m, m) for m in margins]), x.error)
        dims, depthwise = list(grown), self.chance(0.3)
        shrunk = lambda n: (n - taps) // stride + 1
        dims[along] = Dim(shrunk(grown[along].extent), shrunk(grown[along].size))
        dims[across] = dims[across] if depthwise else self.dim(50)
        r, c = (te.reduce_axis((0, n.extent), "k") for n in (self.fixed(taps), x.dims[across]))

        def places(i):
            image = [j * stride + r if d == along else j for d, j in enumerate(i)]
            image[across] = i[across] if depthwise else c
            return image, [r, i[across]] if depthwise else [r, c, i[across]]

        def convolve(a, b):
            windows = np.lib.stride_tricks.sliding_window_view(a, taps, along)
            windows = np.moveaxis(
                windows.take(range(0, windows.shape[along], stride), along), across, -1
            )
            total = np.einsum("...rc,rc->...c" if depthwise else "...rc,rco->...o", windows, b)
            return np.moveaxis(total, -1, across)

        weights = [self.fixed(taps), *([] if depthwise else [x.dims[across]]), dims[across]]
        return self.contracted(x, weights, dims, [r] if depthwise else [r, c], places, convolve)

    def contracted(self, x, weight_dims, dims, ks, places, contract):
        if math.prod(sizes_of(dims)) > MOST_ELEMENTS:
            raise Unfit
        wide = "float32" if x.is_float else "int32"
        dtype = wide if np.dtype(x.dtype).itemsize < 4 and not self.chance(0.25) else x.dtype
        pairs, totals = [], []
        for left in [x, self.operand(x, x.dtype)] if self.chance(0.3) else [x]:
            w = self.input(
                weight_dims, "int8" if x.dtype == "uint8" and dtype == wide else x.dtype, -2, 2
            )
            if np.isnan(w.data).any() or np.isnan(left.data).any():
                raise Unfit
            reach, weight = (
                peak(contract(a, np.abs(w.data))) for a in (np.abs(left.data), left.data * 0 + 1)
            )
            total = contract(left.data, w.data)
            totals.append(
                result(None, dims, dtype, total, weight * left.error, reach, weight**0.5 + 1)
            )
            pairs.append((left, w))

        def terms(i):
            image, kernel = places(i)
            return tuple(a.at(*image).astype(dtype) * b.at(*kernel).astype(dtype) for a, b in pairs)

        combine = lambda a, b: tuple(p + q for p, q in zip(a, b))
        return self.with_reducer(
            dims, ks, combine, [tirx.const(0, dtype)] * len(pairs), terms, totals
        )

    def softmax(self, x):
        if not x.dims or x.dtype not in ("float32", "float64") or not x.data.size or x.error > 1e-3:
            raise Unfit
        axis = self.pick([len(x.dims) - 1, 0])
        data, error = special.softmax(x.data, axis), 4 * x.error + 2e-5
        return [result(topi.nn.softmax(x.at, axis), x.dims, x.dtype, data, error)]


STEPS = ["elementwise"] * 4 + ["product"] * 3 + ["moved", "reduction"] * 2
STEPS += ["convolution", "pool", "softmax"]

"""Every math function, with NumPy's, and values that are hard on fast versions."""

import re

import numpy as np
import scipy.special
from tvm import te, tirx

_RNG = np.random.default_rng(0)
_ANY = _RNG.choice([-1, 1], 4096) * 10 ** _RNG.uniform(-6, 1.9, 4096)
_UNIT = _RNG.uniform(-0.999, 0.999, 4096)
_POSITIVE = np.r_[np.abs(_ANY), 1 + _UNIT * 1e-3]
# name: (the operator, NumPy's, where to try it)
FUNCTIONS = {
    **{
        name: (getattr(tirx, name), getattr(np, re.sub("^a", "arc", name)), values)
        for names, values in [
            ("exp exp2 sinh cosh tanh atan asinh", _ANY),
            ("sin cos tan", np.r_[_ANY, _ANY * 1e4]),
            ("log log2 log10 log1p sqrt", _POSITIVE),
            ("asin acos atanh", _UNIT),
            ("acosh", 1 + _POSITIVE),
            ("floor ceil round trunc", _ANY),
        ]
        for name in names.split()
    },
    "nearbyint": (tirx.nearbyint, np.rint, _ANY),
    "exp10": (tirx.exp10, lambda x: 10**x, _ANY / 3),
    "erf": (tirx.erf, scipy.special.erf, _ANY),
    "sigmoid": (tirx.sigmoid, scipy.special.expit, _ANY),
    "rsqrt": (tirx.rsqrt, lambda x: x**-0.5, _POSITIVE),
    "square": (lambda x: tirx.pow(x, tirx.const(2, x.ty.dtype)), np.square, _ANY),
    "fifth power": (lambda x: tirx.pow(x, tirx.const(5, x.ty.dtype)), lambda x: x**5, _ANY),
    "power": (lambda x: tirx.pow(x, tirx.floor(x)), lambda x: x ** np.floor(x), _UNIT * 9),
    "quotient": (lambda x: tirx.floor(x * 7 / x), lambda x: x * 0 + 7, np.arange(1.0, 256)),
    "by a constant": (lambda x: tirx.floor(x / 41), lambda x: x // 41, np.arange(1.0, 7) * 41),
    "atan2": (lambda x: tirx.atan2(x, x * x), lambda x: np.arctan2(x, x * x), _UNIT),
    "hypot": (lambda x: tirx.hypot(x, x + x), lambda x: np.hypot(x, x + x), _ANY),
    "fmod": (lambda x: tirx.fmod(x, tirx.const(3, x.ty.dtype)), lambda x: np.fmod(x, 3), _ANY * 99),
}
BINARY = ("square", "fifth power", "power", "atan2", "hypot")  # TVM refuses them in bfloat16.


def elementwise(name, dtype="float32"):
    operator, reference, values = FUNCTIONS[name]
    x, values = te.placeholder(values.shape, dtype), values.astype(dtype)
    func = te.create_prim_func([x, te.compute(x.shape, lambda i: operator(x(i)))])
    return func, values, reference(np.float64(values))

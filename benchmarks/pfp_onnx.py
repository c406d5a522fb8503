"""The mathematics of a PFP network, in ONNX operators."""

import numpy as np
from networks import Builder
from onnx import TensorProto, helper


def pfp_in_onnx(network, parameters, shape):
    net, supply = Builder(), iter(parameters)

    def op(operator, *inputs, **attributes):
        names = [x if isinstance(x, str) else net.weight("", x) for x in inputs]
        return net.node(operator, *names, **attributes)

    def add(*terms):
        return op("Sum", *terms)

    def mul(a, b):
        return op("Mul", a, b)

    def standardize(mean, variance):
        sigma = op("Sqrt", variance)
        z = op("Div", mean, op("Max", sigma, 1e-18))
        below = op("Add", mul(op("Erf", mul(z, 0.5**0.5)), 0.5), 0.5)
        return below, mul(sigma, mul(op("Exp", mul(mul(z, z), -0.5)), (2 * np.pi) ** -0.5))

    def maximum(m1, v1, m2, v2):
        gap = op("Sub", m1, m2)
        p, lift = standardize(gap, add(v1, v2))
        q = op("Sub", 1.0, p)
        cross = mul(add(mul(gap, p), lift), op("Sub", mul(gap, q), lift))
        return add(mul(m1, p), mul(m2, q), lift), op("Relu", add(mul(v1, p), mul(v2, q), cross))

    mean, variance = "x", None
    for index, spec in enumerate(network, start=1):
        if spec == "pool":
            taps = [
                [net.every_other(x, i, j) for x in (mean, variance)] for i in (0, 1) for j in (0, 1)
            ]
            mean, variance = taps[0]
            for tap in taps[1:]:
                mean, variance = maximum(mean, variance, *tap)
            continue
        mw, vw, mb, vb = next(supply)
        if isinstance(spec[0], tuple):
            operator, attributes = "Conv", {"pads": [spec[1]] * 4}
        else:
            operator, attributes = "Gemm", {"transB": 1}
            mean, variance = op("Flatten", mean), variance and op("Flatten", variance)
        second = add(mul(mean, mean), variance) if variance else mul(mean, mean)
        spread = op(operator, second, vw, vb, **attributes)
        variance = add(spread, op(operator, variance, mw**2, **attributes)) if variance else spread
        mean = op(operator, mean, mw, mb, **attributes)
        if index < len(network):
            below, lift = standardize(mean, variance)
            second = add(mul(add(mul(mean, mean), variance), below), mul(mean, lift))
            mean = add(mul(mean, below), lift)
            variance = op("Relu", op("Sub", second, mul(mean, mean)))
    outputs = [helper.make_tensor_value_info(y, TensorProto.FLOAT, None) for y in (mean, variance)]
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]
    return net.model(inputs, outputs).SerializeToString()

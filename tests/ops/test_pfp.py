import itertools
from functools import reduce

import numpy as np
import pfp_reference as reference
import pytest
import tvm
from pfp_reference import gaussian
from scipy.special import entr, expit, softmax
from support import (
    HOST,
    TARGETS,
    assert_close,
    check,
    long_after,
    pick,
    random_dense_knobs,
    run,
    run_model,
    scheduled,
    seeds,
)
from tvm import relax, te

import schedlib
from schedlib import SchedlibError, ops
from schedlib.ops import MeanSecondMoment, MeanVariance
from schedlib.ops.moments import parts

RNG = np.random.default_rng(0)
SWITCHES = ("blocking", "reorder", "vectorize", "unroll", "parallel", "packed")


class Case:
    """Collects placeholders and their values."""

    def __init__(self):
        self.tensors, self.inputs = [], []

    def add(self, values, form=MeanVariance):
        mean, variance = values
        arrays = {
            None: [mean],
            MeanVariance: [mean, variance],
            MeanSecondMoment: [mean, mean**2 + variance],
        }[form]
        tensors = [te.placeholder(array.shape) for array in arrays]
        self.tensors += tensors
        self.inputs += arrays
        return form(*tensors) if form else tensors[0]

    def func(self, result):
        return te.create_prim_func(
            [*self.tensors, *(result if isinstance(result, tuple) else parts(result))]
        )

    def run(self, result, family):
        outputs = [([int(n) for n in result.mean.shape], "float32")] * 2
        return run(
            tvm.compile(scheduled(self.func(result), family), HOST)["main"], self.inputs, outputs
        )


@pytest.mark.parametrize("seed", long_after(6, seeds(12)))
def test_dense_in_every_form(seed):
    rng, case = np.random.default_rng(seed), Case()
    batch, ins, outs = pick(rng, [1, 10, 37]), pick(rng, [7, 100, 784]), pick(rng, [10, 84, 100])
    x_form = [None, MeanVariance, MeanSecondMoment][seed % 3]
    x, w, bias = gaussian(rng, batch, ins), gaussian(rng, outs, ins), gaussian(rng, outs)
    x[1] *= x_form is not None
    activation, w_form = (
        pick(rng, [None, "relu", "sigmoid"]),
        pick(rng, [MeanVariance, MeanSecondMoment]),
    )
    result = ops.pfp_dense(
        case.add(x, x_form), case.add(w, w_form), case.add(bias), activation=activation
    )
    wanted = np.add(reference.dense(x, w), bias[:, None])
    wanted = getattr(reference, activation)(wanted) if activation else wanted
    target = pick(rng, TARGETS)
    mod = scheduled(case.func(result), "dense", target, **random_dense_knobs(rng))
    check(mod, case.inputs, *wanted, target=target)


def users_own(form, batch=10, ins=50, outs=100):
    """As a user would write it, with a reducer of their own and the packing in their own blocks."""
    case, x, w = Case(), gaussian(RNG, batch, ins), gaussian(RNG, outs, ins)
    both = te.comm_reducer(
        lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda s, t: (te.const(0, s), te.const(0, t))
    )
    k = te.reduce_axis((0, ins))
    if form == "first layer":
        x[1] = 0
        a, (b, c) = case.add(x, None), parts(case.add(w))
        result = te.compute(
            (batch, outs), lambda i, j: both((a[i, k] * b[j, k], a[i, k] * a[i, k] * c[j, k]), k)
        )
    else:
        (a, s), weights = parts(case.add(x, MeanSecondMoment)), parts(case.add(w, MeanSecondMoment))

        def reader(t):
            if form != "packed":
                return t
            panels = te.compute((outs // 20, ins, 20), lambda p, r, q: t[p * 20 + q, r])
            return lambda j, r: panels[j // 20, r, j % 20]

        b, c = map(reader, weights)

        def element(i, j):
            product = a[i, k] * b(j, k)
            return both((product, s[i, k] * c(j, k) - product * product), k)

        result = te.compute((batch, outs), element)
    return case.func(tuple(result)), case.inputs, reference.dense(x, w)


@pytest.mark.parametrize("form", ["general", "first layer", "packed"])
@pytest.mark.parametrize("off", long_after(2, [None, *SWITCHES]))
def test_a_users_own_definition_under_each_switch(form, off):
    func, inputs, wanted = users_own(form)
    check(scheduled(func, "dense", **{name: name != off for name in SWITCHES}), inputs, *wanted)


def test_tuning_with_a_switch_pinned(tmp_path):
    func, inputs, wanted = users_own("general")
    tuned = schedlib.tune(func, work_dir=tmp_path, max_trials=4, progress=False, packed=False)
    assert schedlib.explain(tuned)[0].knobs["packed"] is False
    check(tuned, inputs, *wanted)


@pytest.mark.parametrize("x_form", [None, MeanVariance, MeanSecondMoment])
@pytest.mark.parametrize(("outs", "stride", "padding"), [(6, 1, 2), (16, 2, 0)])
def test_conv2d(x_form, outs, stride, padding):
    case, x, w = Case(), gaussian(RNG, 2, 3, 14, 14), gaussian(RNG, outs, 3, 5, 5)
    x[1] *= x_form is not None
    result = ops.pfp_conv2d(
        case.add(x, x_form), case.add(w), stride=stride, padding=padding, activation="relu"
    )
    padded = np.pad(x, [(0, 0)] * 3 + [(padding, padding)] * 2)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), (3, 4))[
        :, :, :, ::stride, ::stride
    ]
    rows = np.moveaxis(windows, 2, 4).reshape(2, -1, 75)
    wanted = np.reshape(
        reference.relu(reference.dense(rows, w.reshape(2, outs, 75))),
        (2, 2, *windows.shape[3:5], outs),
    )
    check(scheduled(case.func(result), "conv"), case.inputs, *np.moveaxis(wanted, -1, 2))


@pytest.mark.parametrize("name", ["relu", "sigmoid"])
def test_activations_are_finite_and_right_at_any_variance(name):
    grid = itertools.product([-1e4, -30, -1, -1e-6, 0, 1e-6, 2, 1e4], [0, 1e-30, 1e-9, 1, 1e6])
    case, x = Case(), np.float32(list(grid)).T.copy()
    mean, second = case.run(getattr(ops, f"pfp_{name}")(case.add(x)), "elementwise")
    for got, wanted, size in zip((mean, second), getattr(reference, name)(x), (1, 2), strict=True):
        assert np.all(
            np.abs(got - wanted) <= 2e-6 * np.maximum(np.abs(x[0]) + np.sqrt(x[1]), 1) ** size
        )
    assert np.all(second >= mean * mean)


def test_small_variances_do_not_go_negative():
    case, x, w = Case(), gaussian(RNG, 20, 300, spread=1e-9), gaussian(RNG, 40, 300, spread=1e-9)
    _, variance = case.run(
        ops.pfp_dense(case.add(x, MeanSecondMoment), case.add(w, MeanSecondMoment)), "dense"
    )
    assert variance.min() >= 0
    case = Case()
    _, variance = case.run(ops.pfp_dense(case.add(x), case.add(w)), "dense")
    np.testing.assert_allclose(variance, reference.dense(x, w)[1], rtol=1e-4)


@pytest.mark.parametrize(("size", "spread"), [(2, 1), (2, 0), (3, 1)])
def test_pools(size, spread):
    case, x = Case(), gaussian(RNG, 2, 3, 6, 42, spread=spread)
    taps = [x[..., i::size, j::size] for i in range(size) for j in range(size)]
    given = case.add(x)
    check(
        scheduled(case.func(ops.pfp_max_pool2d(given, size)), "elementwise"),
        case.inputs,
        *reduce(reference.maximum, taps),
    )
    mean, variance = np.mean(taps, 0)
    check(
        scheduled(case.func(ops.pfp_avg_pool2d(given, size)), "elementwise"),
        case.inputs,
        mean,
        variance / size**2,
    )


def test_a_layer_matches_monte_carlo():
    case, x, w = Case(), gaussian(RNG, 1, 40), gaussian(RNG, 6, 40)
    mean, second = case.run(ops.pfp_dense(case.add(x), case.add(w), activation="relu"), "dense")
    xs, ws = (RNG.normal(g[0], np.sqrt(g[1]), (40_000, *g[0].shape)) for g in (x, w))
    outputs = np.maximum(xs @ ws.transpose(0, 2, 1), 0)
    assert_close(mean, outputs.mean(0), 0.02)
    assert_close(second, (outputs**2).mean(0), 0.02)


def test_a_network_in_relax_with_its_uncertainty():
    x, noise = gaussian(RNG, 3, 2, 4, 4), np.float32(RNG.standard_normal((50, 10)))
    w = gaussian(RNG, 10, 8)
    builder = relax.BlockBuilder()
    inputs = [relax.Var(name, relax.TensorType(x[0].shape, "float32")) for name in "mv"]
    with builder.function("main", inputs):
        with builder.dataflow():
            flat = ops.pfp_flatten(ops.pfp_max_pool2d(MeanVariance(*inputs)))
            logits = ops.pfp_to_variance(ops.pfp_dense(flat, MeanVariance(*w), activation="relu"))
            result = builder.emit_output(ops.pfp_uncertainty(logits, noise))
        builder.emit_func_output(result)
    entropy, information = run_model(schedlib.compile(builder.get()), *x)

    pooled = reduce(reference.maximum, [x[..., i::2, j::2] for i in (0, 1) for j in (0, 1)])
    mean, second = reference.relu(reference.dense(np.reshape(pooled, (2, 3, 8)), w))
    chances = softmax(mean + np.sqrt(second - mean**2) * noise[:, None], -1)
    assert_close(entropy, entr(chances.mean(0)).sum(-1), 1e-3)
    assert_close(information, entr(chances.mean(0)).sum(-1) - entr(chances).sum(-1).mean(0), 1e-3)


def test_mix_ups_are_errors():
    a, b = te.placeholder((4, 5)), te.placeholder((5, 4))
    with pytest.raises(SchedlibError, match="weights must be a MeanVariance.*not tuple"):
        ops.pfp_dense(a, (a, a))
    with pytest.raises(SchedlibError, match=r"weights are \[out, in"):
        ops.pfp_dense(a, MeanVariance(b, b))
    with pytest.raises(SchedlibError, match="two parts of x"):
        ops.pfp_relu(MeanVariance(a, b))


@pytest.mark.parametrize("flatten", [False, True])
def test_to_variance_after_a_relu_keeps_small_variances(flatten):
    grid = itertools.product([-30, -1, 0, 1e-3, 0.3, 2, 30, 1e4], [0, 1e-12, 1e-6, 1e-2, 1, 1e4])
    case, x = Case(), np.float32(list(grid)).T.reshape(2, 2, 4, 6).copy()
    y = ops.pfp_relu(case.add(x))
    _, got = case.run(ops.pfp_to_variance(ops.pfp_flatten(y) if flatten else y), "elementwise")
    assert np.all(np.abs(got.reshape(x[1].shape) - reference.relu_variance(x)) <= 3e-5 * x[1])


def test_a_sigmoids_variance_is_near_the_integral_at_any_scale():
    grid = itertools.product([-20, -3, 0, 1, 6], [1e-10, 1e-4, 0.1, 1])
    case, x = Case(), np.float32(list(grid)).T.copy()
    _, got = case.run(ops.pfp_sigmoid(case.add(x), keep_variance=True), "elementwise")
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    # By symmetry, on the side where float64 keeps the digits.
    values = expit(-np.abs(np.float64(x[0])) + np.sqrt(np.float64(x[1])) * nodes[:, None])
    wanted = np.average((values - np.average(values, 0, weights)) ** 2, 0, weights)
    np.testing.assert_allclose(got[x[1] < 0.01], wanted[x[1] < 0.01], rtol=0.01)
    central = np.abs(x[0]) <= 3
    np.testing.assert_allclose(got[central], wanted[central], rtol=0.12)


@pytest.mark.parametrize("route", ["keep_variance", "to_variance"])
def test_small_variances_pass_through_a_whole_network(route):
    """Every mean is far above zero, so each ReLU changes nothing."""
    x = np.float32(1 + RNG.random((2, 1, 6, 6)))
    first, second = (
        np.float32([1 + RNG.random(s), 1e-9 * RNG.random(s)]) for s in [(3, 1, 3, 3), (5, 12)]
    )

    def rectified(layer, *operands):
        if route == "keep_variance":
            return layer(*operands, activation="relu", keep_variance=True)
        return ops.pfp_to_variance(layer(*operands, activation="relu"))

    builder, image = relax.BlockBuilder(), relax.Var("x", relax.TensorType(x.shape, "float32"))
    with builder.function("main", [image]):
        with builder.dataflow():
            y = ops.pfp_avg_pool2d(rectified(ops.pfp_conv2d, image, MeanVariance(*first)))
            y = rectified(ops.pfp_dense, ops.pfp_flatten(y), MeanVariance(*second))
            result = builder.emit_output(y.variance)
        builder.emit_func_output(result)

    windows = np.lib.stride_tricks.sliding_window_view(np.float64(x[:, 0]), (3, 3), (1, 2))
    mean, variance = (
        np.einsum("nhwij,oij->nohw", windows**power, np.float64(w[:, 0]))
        .reshape(2, 3, 2, 2, 2, 2)
        .sum((3, 5))
        .reshape(2, 12)
        / 4**power
        for power, w in zip((1, 2), first)
    )
    wanted = (mean**2 + variance) @ second[1].T + variance @ (np.float64(second[0]) ** 2).T
    np.testing.assert_allclose(run_model(schedlib.compile(builder.get()), x), wanted, rtol=1e-4)

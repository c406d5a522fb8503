"""Tests that run AMX's instructions. `test_amx.py` starts them, under the emulator if need be."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import tvm
from amx_support import HAS_AMX, NARROW, WIDEST, counted
from grouped_cases import model_of, random_weights
from support import (
    assert_close,
    check,
    int8_matmul,
    long_after,
    matmul,
    pick,
    random_array,
    relax_model,
    run,
    run_model,
    seeds,
)
from tvm import relax, te, tirx, topi

import schedlib
from schedlib.api import planned
from schedlib.base import ffi
from schedlib.kernels.whole_tiles.strips import SlidingStrips

TYPES = {
    "tdpbssd": ("int8", "int8", "int32"),
    "tdpbf16ps": ("bfloat16", "bfloat16", "float32"),
    "tdpbf16ps_x3": ("float32", "float32", "float32"),
    "tdpbusd": ("uint8", "int8", "int32"),
    "tdpbsud": ("int8", "uint8", "int32"),
    "tdpbuud": ("uint8", "uint8", "int32"),
}


@pytest.fixture(autouse=True)
def host_with_amx(monkeypatch):
    shown = ffi.host_cpu_features() | dict.fromkeys(("amx-tile", "amx-int8", "amx-bf16"), True)
    monkeypatch.setattr(ffi, "host_cpu_features", lambda: shown)


def instructions(mod):
    return [name for row in schedlib.explain(mod) if (name := row.knobs.get("instruction"))]


def built(mod, target=WIDEST, precision="float32", **knobs):
    """(what `compile` would build, its instructions)"""
    mod = planned(mod, target, builds=True, precision=precision, pinned=knobs).result()
    return mod, instructions(mod)


def error_of(got, wanted):
    return np.abs(got - wanted).max() / np.abs(wanted).max()


def in_bfloat16(x):
    return np.float64(x.astype(ml_dtypes.bfloat16))


def random_knobs(rng):
    sizes = {"block_m": 100, "block_n": 100, "block_k": 150}
    knobs = {name: int(rng.integers(1, most)) for name, most in sizes.items()}
    knobs |= {"tile_m": pick(rng, [16, 32]), "tile_n": pick(rng, [16, 32])}
    knobs |= {"parallel": bool(rng.random() < 0.7)}
    return {name: value for name, value in knobs.items() if rng.random() < 0.6}


@pytest.mark.parametrize("seed", long_after(2, seeds(36)))
def test_dense_of_any_shape_layout_and_knobs(seed):
    rng, name = np.random.default_rng(seed), list(TYPES)[seed % len(TYPES)]
    left, right, total = TYPES[name]
    sizes = [pick(rng, options) for options in ([2, 17, 48, 70], [5, 32, 50, 96], [3, 64, 65, 200])]
    m, n, k = (tirx.Var(x, "int64") if rng.random() < 0.3 else s for x, s in zip("mnk", sizes))
    turn_a, turn_b, batch = rng.random() < 0.2, rng.random() < 0.4, pick(rng, [1, 2])
    a = te.placeholder((batch, k, m) if turn_a else (batch, m, k), left)
    b, bias = te.placeholder((n, k) if turn_b else (k, n), right), te.placeholder((n,), total)
    r = te.reduce_axis((0, k))

    def element(g, i, j):
        x, w = a[g, r, i] if turn_a else a[g, i, r], b[j, r] if turn_b else b[r, j]
        return te.sum(x.astype(total) * w.astype(total), r)

    c = te.compute((batch, m, n), element)
    d = te.compute(c.shape, lambda g, i, j: te.max(c[g, i, j] + bias[j], 0))
    target, both = pick(rng, [WIDEST, NARROW]), rng.random() < 0.3
    func = te.create_prim_func([a, b, bias, *[c] * both, d])
    mod = schedlib.apply_schedule(func, target=target, instruction=name, **random_knobs(rng))
    m, n, k = sizes
    x, w, z = (
        random_array(rng, *each) for each in [((batch, m, k), left), ((k, n), right), ((n,), total)]
    )
    sums = np.float64(x) @ np.float64(w)
    inputs = [(x.swapaxes(1, 2) if turn_a else x).copy(), (w.T if turn_b else w).copy(), z]
    with counted() as counts:
        check(mod, inputs, *[sums] * both, np.maximum(sums + z, 0), target=target)
    assert counts.get("products", HAS_AMX)


def test_an_open_depth_of_nothing_gives_zeros():
    func = matmul(20, 32, tirx.Var("k", "int32"))
    mod = schedlib.apply_schedule(func, target=WIDEST, instruction="tdpbf16ps_x3")
    inputs = [np.zeros(shape, "float32") for shape in ((20, 0), (0, 32))]
    check(mod, inputs, np.zeros((20, 32)), target=WIDEST)


@pytest.mark.parametrize("seed", long_after(1, seeds(18)))
def test_convolutions(seed):
    rng, name = np.random.default_rng(seed), list(TYPES)[seed % 3]
    dtype, _, total = TYPES[name]
    ins, outs, window = pick(rng, [3, 24, 64]), pick(rng, [8, 40, 64]), pick(rng, [1, 3, 5])
    stride, dilation, shape = (
        pick(rng, [1, 2]),
        pick(rng, [1, 1, 2]),
        [pick(rng, [1, 2]), 9, 11, ins],
    )
    x, w = random_array(rng, shape, dtype), random_array(rng, (window, window, ins, outs), dtype)
    pad = window // 2 * dilation
    padded = np.pad(np.float64(x), [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, [2 * pad + 1] * 2, (1, 2))
    taps = windows[:, ::stride, ::stride, :, ::dilation, ::dilation]
    wanted = np.einsum("nhwcij,ijco->nhwo", taps, np.float64(w))
    target, knobs = pick(rng, [WIDEST, NARROW]), random_knobs(rng) | {"instruction": name}
    if seed % 4 == 3:
        x, w, wanted = (
            a.transpose(o).copy()
            for a, o in [(x, (0, 3, 1, 2)), (w, (3, 2, 0, 1)), (wanted, (0, 3, 1, 2))]
        )
        tensors = [te.placeholder(a.shape, dtype) for a in (x, w)]
        y = topi.nn.conv2d_nchw(*tensors, stride, pad, dilation, total)
        mod = schedlib.apply_schedule(te.create_prim_func([*tensors, y]), target=target, **knobs)
        check(mod, [x, w], wanted, target=target)
        return

    def layer(x):
        weights = relax.const(tvm.runtime.tensor(w), dtype)
        return relax.op.nn.conv2d(
            x, weights, stride, pad, dilation, 1, "NHWC", "HWIO", out_dtype=total
        )

    mod = relax_model(layer, x, open_axes={9: "h", 11: "w"} if seed % 4 == 1 else None)
    mod, used = built(mod, target, **knobs)
    assert used == [name]
    assert_close(run_model(mod, x, target=target), wanted)


@pytest.mark.parametrize("seed", long_after(1, seeds(9)))
def test_a_convolutions_taps_share_one_packing(seed):
    rng, name = np.random.default_rng(seed), list(TYPES)[seed % 3]
    dtype, _, total = TYPES[name]
    shape, window = (
        (pick(rng, [1, 2]), 20, pick(rng, [13, 18]), 64),
        pick(rng, [(3, 3), (2, 5), (1, 3)]),
    )
    x, w, dilation = (
        random_array(rng, shape, dtype),
        random_array(rng, (*window, 64, 16), dtype),
        1 + (seed > 6),
    )
    reach = [(n - 1) * dilation + 1 for n in window]
    padded = np.pad(np.float64(x), [(0, 0), (1, 1), (1, 1), (0, 0)])
    taps = np.lib.stride_tricks.sliding_window_view(padded, reach, (1, 2))[
        ..., ::dilation, ::dilation
    ]

    def layer(x):
        weights = relax.const(tvm.runtime.tensor(w), dtype)
        return relax.op.nn.conv2d(x, weights, 1, 1, dilation, 1, "NHWC", "HWIO", out_dtype=total)

    mod = relax_model(layer, x, open_axes={2: "batch"} if seed % 2 else None)
    with mock.patch.object(
        SlidingStrips, "pack", autospec=True, side_effect=SlidingStrips.pack
    ) as pack:
        mod, _ = built(mod, instruction=name, block_m=pick(rng, [64, 200]))
    assert pack.called
    assert_close(
        run_model(mod, x, target=WIDEST), np.einsum("nhwcij,ijco->nhwo", taps, np.float64(w))
    )


def test_two_products_and_a_softmax_in_one_function():
    x, w, v = (te.placeholder(s, "bfloat16") for s in ((40, 64), (64, 48), (48, 32)))

    def product(a, b):
        k = te.reduce_axis((0, a.shape[1]))
        terms = lambda i, j: a[i, k].astype("float32") * b[k, j].astype("float32")
        return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(terms(i, j), k))

    y = topi.nn.softmax(product(topi.cast(topi.nn.relu(product(x, w)), "bfloat16"), v), 0)
    func = te.create_prim_func([x, w, v, y])
    mod = schedlib.apply_schedule(func, target=WIDEST, instruction="tdpbf16ps")
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-2, 3, [*map(int, t.shape)]) / 4 for t in (x, w, v))
    powers = np.exp(np.maximum(a @ b, 0) @ c)
    with counted() as counts:
        inputs = [each.astype("bfloat16") for each in (a, b, c)]
        check(mod, inputs, powers / powers.sum(0), target=WIDEST)
    assert counts.get("products", 36) == 3 * 4 * 2 + 3 * 2 * 2


@pytest.mark.parametrize("seed", long_after(1, seeds(10)))
def test_attention(seed):
    rng = np.random.default_rng(seed)
    queries, keys, depth = pick(rng, [7, 37, 80]), pick(rng, [5, 45, 130]), pick(rng, [20, 64, 81])
    q, k, v = (random_array(rng, (2, n, depth)) for n in (queries, keys, keys))
    mask = np.float32(np.where(np.tri(queries, keys, 1) + seed % 2, 0, -np.inf))

    def attention(q, k, v, mask):
        scores = relax.op.matmul(q * relax.const(0.25), relax.op.permute_dims(k, [0, 2, 1]))
        return relax.op.matmul(relax.op.nn.softmax(scores + mask), v)

    mod = relax_model(
        attention, q, k, v, mask, open_axes={queries: "n", keys: "m"} if seed % 3 else None
    )
    target, knobs = pick(rng, [WIDEST, NARROW]), {"block_keys": 40, "block_queries": 20}
    mod, used = built(mod, target, precision="bfloat16", **knobs if seed % 4 > 1 else {})
    powers = np.exp(in_bfloat16(q / 4) @ in_bfloat16(k).swapaxes(1, 2) + mask)
    wanted = powers / powers.sum(-1, keepdims=True) @ in_bfloat16(v)
    with counted() as counts:
        assert error_of(run_model(mod, q, k, v, mask, target=target), wanted) < 4e-3
    assert used == ["tdpbf16ps"] and counts.get("products", HAS_AMX)


def perceptron(rng, rows=64, sizes=(96, 160, 64)):
    x = random_array(rng, (rows, sizes[0]))
    first, second = (random_array(rng, sizes[i : i + 2]) / 10 for i in (0, 1))

    def layers(x):
        hidden = relax.op.nn.relu(relax.op.matmul(x, relax.const(first)))
        return relax.op.matmul(hidden, relax.const(second))

    return relax_model(layers, x), x, np.maximum(np.float64(x) @ first, 0) @ second


@pytest.mark.parametrize(
    ("precision", "instruction", "passes", "error"),
    [("bfloat16", "tdpbf16ps", 1, 1e-2), ("high", "tdpbf16ps_x2", 3, 1e-5)],
)
def test_every_multiply_of_a_model_is_on_the_unit(precision, instruction, passes, error):
    mod, x, wanted = perceptron(np.random.default_rng(0))
    mod, used = built(mod, precision=precision)
    with counted() as counts:
        assert error_of(run_model(mod, x, target=WIDEST), wanted) < error
    assert used == [instruction] * 2
    if counts:
        assert counts["products"] * 16 * 16 * 32 == passes * 64 * 160 * (96 + 64)
        assert counts["loads"] <= counts["products"]


@pytest.mark.parametrize("is_constant", [False, True])
def test_three_parts_keep_the_meaning_of_float32(is_constant):
    rng, limits = np.random.default_rng(0), np.finfo("float32")
    x, w = random_array(rng, (70, 80)), random_array(rng, (80, 70))
    x[0, 3], x[1, 70], x[2, 5], x[3], x[4] = np.inf, np.nan, limits.max, x[3] * 1e-39, x[4] * 1e-30
    w[5], w[7, 1], w[:, 2], w[:, 3] = w[5] / 8, -np.inf, w[:, 2] * 1e-41, w[:, 3] * 1e-12
    x[5], x[5, 9], w[9, 4] = 0, limits.tiny * 1.001, 1e37
    inputs = [x] if is_constant else [x, w]
    mod = relax_model(lambda x, y=relax.const(w): relax.op.matmul(x, y), *inputs)  # noqa: B008
    mod, _ = built(mod, instruction="tdpbf16ps_x3", block_k=32)
    got = run_model(mod, *inputs, target=WIDEST)
    with np.errstate(all="ignore"):
        terms = np.float64(x)[:, :, None] * w
        wanted, slack = terms.sum(1), 3e-7 * np.abs(terms).sum(1) + 80 * limits.smallest_subnormal
        is_finite = np.isfinite(np.float32(wanted))
        np.testing.assert_array_equal(got[~is_finite], np.float32(wanted)[~is_finite])
    assert (np.abs(got[is_finite] - wanted[is_finite]) <= slack[is_finite]).all()


@pytest.mark.parametrize("seed", long_after(1, seeds(9)))
def test_prompts_through_grouped_weights(seed):
    rng, kind = np.random.default_rng(seed), seed % 3
    rows, depth, columns = pick(rng, [40, 64]), pick(rng, [32, 230, 256]), pick(rng, [50, 64])
    bits = pick(rng, [4, 8]) if kind else 4
    weights = random_weights(rng, depth, columns, bits, pick(rng, [32, 128]), has_zeros=seed % 2)
    x = np.float32(rng.integers(-127, 128, (rows, depth)))
    x[:, ::32] = 127  # Then rounding to int8 changes nothing.
    mod = model_of(weights, tirx.Var("n", "int64") if seed > 4 else rows, not kind)
    precision, instruction, error = [
        ("float32", "tdpbsud_4", 1e-6),
        ("bfloat16", "tdpbf16ps", 1e-2),
        ("high", "tdpbf16ps_x2", 1e-5),
    ][kind]
    knobs = {} if kind or seed < 3 else {"instruction": instruction, "block_k": 64}
    mod, used = built(mod, NARROW, precision=precision, **knobs)
    assert used == [instruction]
    assert error_of(run_model(mod, x, target=NARROW), np.float64(x) @ weights.dequantized()) < error


@pytest.mark.parametrize(
    ("rounds_inputs", "precision"), long_after(1, [(True, "float32"), (False, "bfloat16")])
)
def test_one_token_through_the_same_weights_stays_on_vectors(rounds_inputs, precision):
    weights = random_weights(rng := np.random.default_rng(0), 256, 80)
    mod = model_of(weights, tirx.Var("n", "int64"), rounds_inputs)
    model = schedlib.load(schedlib.compile(mod, NARROW, precision=precision))
    for rows in (1, 3, 40):
        x = random_array(rng, (rows, 256))
        with counted() as counts:
            assert error_of(model(x)[0], x @ weights.dequantized()) < 2e-2
        assert HAS_AMX or bool(counts["products"]) == (rows == 40)


@pytest.fixture(scope="module")
def kernel():
    """It returns whether its answer was right."""
    func, reference = int8_matmul(64, 64, 128)
    main = tvm.compile(schedlib.apply_schedule(func, target=WIDEST, parallel=False), WIDEST)["main"]
    x, w = (random_array(np.random.default_rng(0), s, "int8") for s in ((64, 128), (128, 64)))
    return lambda *_: (run(main, [x, w], [((64, 64), "int32")])[0] == reference(x, w)).all()


def test_any_thread_and_a_forked_child_may_call(kernel):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(kernel, range(8)))
    if (child := os.fork()) == 0:
        os._exit(0 if kernel() else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_another_librarys_configuration_is_put_back(kernel):
    def stepping(name):
        config = tirx.decl_buffer([64], "uint8")
        call = tirx.call_llvm_intrin("void", f"llvm.x86.{name}", config.data)
        func = tirx.PrimFunc([config], tirx.Evaluate(call)).with_attr("global_symbol", "main")
        return tvm.compile(func, WIDEST)["main"]

    theirs = np.zeros(64, "uint8")
    theirs[[0, 16, 48]] = 1, 8, 3
    found = tvm.runtime.tensor(theirs * 0)
    assert kernel()  # which asks for the permission
    stepping("ldtilecfg")(tvm.runtime.tensor(theirs))
    assert kernel()
    stepping("sttilecfg")(found)
    np.testing.assert_array_equal(found.numpy(), theirs)


@pytest.mark.skipif(HAS_AMX, reason="Linux never takes its permission back.")
def test_a_refusal_is_an_error(kernel, monkeypatch):
    monkeypatch.setenv("AMX_REFUSED", "1")
    with pytest.raises(RuntimeError, match=r"uses AMX, and Linux refuses.*-amx-tile"):
        kernel()


def test_a_library_is_saved_and_loaded(tmp_path):
    mod, x, wanted = perceptron(np.random.default_rng(0))
    schedlib.compile(mod, WIDEST, precision="high").export_library(str(tmp_path / "model.so"))
    assert error_of(schedlib.load(tmp_path / "model.so")(x)[0], wanted) < 1e-5


@pytest.mark.long
@pytest.mark.parametrize("precision", ["float32", "high", "bfloat16"])
def test_tuned_checked_and_reloaded(tmp_path, precision):
    mod, x, wanted = perceptron(np.random.default_rng(0), 64, (256, 128, 64))
    pinned = {"instruction": "tdpbf16ps_x3"} if precision == "float32" else {}
    settings = {"work_dir": tmp_path, "precision": precision}
    schedlib.tune(mod, WIDEST, max_trials=8, **settings, **pinned)
    schedlib.verify(mod, WIDEST, **settings)
    loaded = schedlib.load_tuning(mod, tmp_path, target=WIDEST, strict=True, precision=precision)
    error = {"float32": 1e-6, "high": 1e-5, "bfloat16": 1e-2}[precision]
    assert error_of(run_model(loaded, x, target=WIDEST), wanted) < error
    records = (tmp_path / "database_tuning_record.json").read_text()
    assert "tdpbf16ps" in records
    if precision == "high":  # No rough record may reach float32.
        exact = schedlib.load_tuning(mod, tmp_path, target=WIDEST, strict=True)
        assert error_of(run_model(exact, x, target=WIDEST), wanted) < 1e-6

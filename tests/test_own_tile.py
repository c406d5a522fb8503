"""Every kernel's register tiles are a micro-kernel's to write."""

import numpy as np
import pytest
from own_tile import amplifier
from support import (
    assert_close,
    check,
    conv_3x3,
    matmul,
    random_array,
    random_inputs,
    relax_model,
    run_model,
)
from tvm import relax

import schedlib
from schedlib.api import planned
from schedlib.intrinsics.micro_kernels import MICRO_KERNELS

# With a gain, whole tiles show in the result. Without, edges that it does not own must be right.
GAINS = pytest.mark.parametrize("gain", [2, 1], ids=["whole", "ragged"])
PINNED = {"instruction": "amplifier", "variant": "outer"}


@pytest.fixture
def added(monkeypatch, gain):
    monkeypatch.setitem(MICRO_KERNELS, "amplifier", amplifier(gain))


def uses_it(mod):
    return [row.knobs.get("instruction") for row in schedlib.explain(mod)].count("amplifier") == 1


@GAINS
@pytest.mark.parametrize("block_k", [8, 64])
def test_dense(added, gain, block_k):
    func = matmul(20, 48, 33) if gain > 1 else matmul(21, 53, 33)
    a, b = random_inputs(func, 2)
    mod = schedlib.apply_schedule(func, block_k=block_k, packed=True, **PINNED)
    assert uses_it(mod)
    check(mod, [a, b], gain * (np.float64(a) @ b))


@GAINS
def test_convolution(added, gain):
    func, reference = conv_3x3(5, 32 if gain > 1 else 37, "float32")
    x, w = random_inputs(func, 2)
    mod = schedlib.apply_schedule(func, packed=True, **PINNED)
    wanted = reference(x, w)
    wanted[:, :, :8] *= gain  # The ninth pixel of a row is an edge.
    assert uses_it(mod)
    check(mod, [x, w], wanted)


@GAINS
def test_both_products_of_attention(added, gain):
    rng, (queries, keys, depth) = np.random.default_rng(0), (8, 32, 16) if gain > 1 else (9, 37, 21)
    q, k, v = (random_array(rng, (1, n, 2, depth)) for n in (queries, keys, keys))
    mod = schedlib.apply_schedule(relax_model(relax.op.nn.attention, q, k, v), tile_n=16)
    powers = np.exp(gain * np.einsum("bihd,bjhd->bhij", np.float64(q), k) / depth**0.5)
    wanted = gain * np.einsum("bhij,bjhd->bihd", powers / powers.sum(-1, keepdims=True), v)
    assert uses_it(mod)
    assert_close(run_model(mod, q, k, v), wanted)


@pytest.mark.parametrize("gain", [2])
def test_winograds_products(added, gain):
    rng, reference = np.random.default_rng(0), conv_3x3(32, 32, "float32")[1]
    x, w = random_array(rng, (1, 24, 24, 32)), random_array(rng, (3, 3, 32, 32))
    layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
    mod = relax_model(lambda x: relax.op.nn.conv2d(x, relax.const(w), padding=1, **layouts), x)
    mod = planned(mod, "llvm -num-cores 2", builds=True).result()
    assert uses_it(mod) and any("block_tiles" in row.knobs for row in schedlib.explain(mod))
    assert_close(run_model(mod, x), gain * reference(x, w))

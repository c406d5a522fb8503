"""Whole models as other CPUs get them, in the portable spelling; and checking and tuning them."""

import warnings

import numpy as np
import pytest
from grouped_cases import model_of, random_weights
from onnx_models import cnn, peer, reference, statically_quantized
from support import IS_X86, run_model

import schedlib
from schedlib.base.options import Options
from schedlib.pipeline import Pipeline

ZEN_4 = schedlib.resolve_target("llvm -mtriple=x86_64-linux-gnu -mcpu=znver4 -num-cores 2")
RANDOM = np.random.default_rng(0)
on_x86 = pytest.mark.skipif(not IS_X86, reason="the schedules are for x86")


def as_on_zen_4(mod, x, instruction, **settings):
    plan = Pipeline(mod, Options(ZEN_4, portable=True, builds=True, **settings)).decide()
    assert instruction in [row.knobs.get("instruction") for row in schedlib.explain(plan.result())]
    return run_model(plan.result(), x)


@on_x86
def test_bfloat16_convolutions():
    x, mod = RANDOM.standard_normal((1, 3, 20, 18), "float32"), schedlib.from_onnx(model := cnn())
    got, wanted = as_on_zen_4(mod, x, "vdpbf16ps", precision="bfloat16"), reference(model, x)[0]
    assert 1e-4 < np.linalg.norm(got - wanted) / np.linalg.norm(wanted) < 2e-2


@on_x86
def test_a_signed_qdq_network(tmp_path):
    x = RANDOM.standard_normal((1, 3, 14, 12), "float32")
    wanted = peer(model := statically_quantized(tmp_path, x, per_channel=True), x)
    got = as_on_zen_4(schedlib.from_onnx(model), x, "vpdpbusd")
    np.testing.assert_allclose(got, wanted, atol=2.1 * np.ptp(wanted) / 255)


@on_x86
def test_four_bit_weights():
    x, weights = np.sign(RANDOM.standard_normal((7, 96), "float32")), random_weights(RANDOM, 96, 37)
    got = as_on_zen_4(model_of(weights, 7, rounds_inputs=True), x, "vpdpbusd4")
    np.testing.assert_allclose(got, x @ weights.dequantized(), atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["qdq", "four bits", "bfloat16"])
def test_each_is_verified_tuned_and_reloaded(kind, tmp_path):
    x = RANDOM.standard_normal((1, 3, 14, 12), "float32")
    mod = {
        "qdq": lambda: schedlib.from_onnx(statically_quantized(tmp_path, x, per_channel=True)),
        "four bits": lambda: model_of(random_weights(RANDOM, 256, 96), 3, rounds_inputs=True),
        "bfloat16": lambda: schedlib.from_onnx(cnn()),
    }[kind]()
    settings = {"work_dir": tmp_path / "w", "precision": kind if kind == "bfloat16" else "float32"}
    tuned = schedlib.explain(schedlib.tune(mod, max_trials=16, **settings))
    assert not any("failed" in row.reason for row in tuned)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*has no record")
        report = schedlib.verify(mod, **settings)
    assert "tuned" in {row.origin for row in report}
    assert all(row.reason.endswith("verified") for row in report)

"""Under `precision="bfloat16"`, activations are rounded once, and stay in 16 bits."""

import numpy as np
import pytest
from amx_support import XEON
from onnx_models import Net, reference
from support import HOST, IS_X86, random_array, run_model

import schedlib
from schedlib.analysis.ir import dtype_of, prim_funcs
from schedlib.api import planned
from schedlib.graph import prepare

pytestmark = pytest.mark.skipif(not IS_X86, reason="Its targets are x86's.")
ZEN_4 = "llvm -mcpu=znver4 -num-cores 2"


def attention_layer():
    n = Net(1, 48, 64)

    def heads(order):
        projected = n("Add", n("MatMul", "x", n.weight(64, 64)), n.weight(64))
        return n("Transpose", n("Reshape", projected, [1, 48, 2, 32]), perm=order)

    queries, keys = (n("Mul", heads(order), 0.42) for order in ([0, 2, 1, 3], [0, 2, 3, 1]))
    weights = n("Softmax", n("MatMul", queries, keys), axis=-1)
    mixed = n("Transpose", n("MatMul", weights, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return n.model(n("MatMul", n("Reshape", mixed, [1, 48, 64]), n.weight(64, 64)))


@pytest.mark.parametrize("target", [XEON, ZEN_4], ids=["xeon", "zen"])
def test_only_the_input_and_the_output_are_float32(target):
    pipeline = planned(schedlib.from_onnx(attention_layer()), target, precision="bfloat16")
    functions = prim_funcs(pipeline.mod)
    results = [
        dtype_of(f.params[-1]) for n, f in functions.items() for _ in range(pipeline.calls[n])
    ]
    # One rounding of the input, three projections and attention; then the last projection.
    assert sorted(results) == ["bfloat16"] * 5 + ["float32"]


def test_a_call_that_names_functions_gets_those_of_prepare():
    mod, settings = (
        schedlib.from_onnx(attention_layer()),
        {"target": ZEN_4, "precision": "bfloat16"},
    )
    names = set(prim_funcs(prepare(mod, schedlib.resolve_target(ZEN_4), "bfloat16")))
    assert set(prim_funcs(planned(mod, functions=sorted(names), **settings).mod)) == names


@pytest.mark.long
def test_it_is_checked_at_its_own_precision_and_is_right(monkeypatch):
    monkeypatch.setattr("schedlib.forms.rounded.multiplies_bfloat16", lambda _: True)
    mod = schedlib.from_onnx(model := attention_layer())
    assert "rounded once" in [
        c.form.name for c in planned(mod, HOST, precision="bfloat16").forms.changes
    ]
    schedlib.verify(mod, precision="bfloat16")
    x = random_array(np.random.default_rng(0), (1, 48, 64))
    got, wanted = run_model(schedlib.compile(mod, precision="bfloat16"), x), reference(model, x)[0]
    assert np.linalg.norm(got - wanted) < 1e-2 * np.linalg.norm(wanted)

"""`verify` on a model as a whole, where no one function or form is at fault."""

import numpy as np
import pytest
from onnx_models import Net, cnn, reference, statically_quantized, transformer
from support import matmul, random_array, relax_model
from tvm import relax

import schedlib
from schedlib import SchedlibError
from schedlib.graph import folding

RNG = np.random.default_rng(0)


def small():
    n = Net(3, 8)
    return n.model(n("Relu", n("MatMul", "x", n.weight(8, 5)))), random_array(RNG, n.shape)


@pytest.mark.long
def test_a_fault_in_prepare_is_found_and_its_layer_named(monkeypatch):
    def layers(x):
        stacked = relax.op.stack([relax.op.exp(x), relax.op.tanh(x)])
        return relax.op.max(stacked, [0]) * relax.op.sin(x)

    monkeypatch.setitem(folding._PAIRWISE, "max", relax.op.minimum)
    with pytest.raises(SchedlibError, match=r"first at layer 4 of 6, \w+ = max: .* of output 0"):
        schedlib.verify(relax_model(layers, np.zeros((3, 8), "float32")))


def test_the_source_frameworks_outputs():
    model, x = small()
    mod, (y,) = schedlib.from_onnx(model), reference(model, x)
    assert [row.reason for row in schedlib.verify(mod, inputs=[x], expected=[y])] == ["verified"]
    with pytest.raises(SchedlibError, match="differs from what is expected.*The module itself"):
        schedlib.verify(mod, inputs={"x": x}, expected=y + 0.01)


@pytest.mark.long
@pytest.mark.parametrize(
    ("expected", "message"),
    [([np.ones((5, 3))], r"shapes \[\[5, 3\]\]"), ("y", "arrays of numbers")],
)
def test_outputs_that_cannot_be_the_models(expected, message):
    model, x = small()
    with pytest.raises(SchedlibError, match=message):
        schedlib.verify(schedlib.from_onnx(model), inputs=[x], expected=expected)


def test_expected_needs_a_model_and_its_inputs():
    for mod, inputs in [(schedlib.from_onnx(small()[0]), None), (matmul(2, 2, 2), [np.eye(2)] * 2)]:
        with pytest.raises(SchedlibError, match="expected is for"):
            schedlib.verify(mod, inputs=inputs, expected=[np.eye(2)])


@pytest.mark.long
@pytest.mark.parametrize("kind", ["cnn", "open", "bfloat16", "quantized"])
def test_right_models_pass_on_made_up_inputs(kind, tmp_path):
    model = {
        "cnn": cnn,
        "open": lambda: transformer("length"),
        "bfloat16": transformer,
        "quantized": lambda: statically_quantized(tmp_path, random_array(RNG, (1, 3, 14, 12))),
    }[kind]()
    precision = "bfloat16" if kind == "bfloat16" else "float32"
    report = schedlib.verify(schedlib.from_onnx(model), precision=precision)
    assert all(row.reason.endswith("verified") for row in report)

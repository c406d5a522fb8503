"""`verify` on a model as a whole, where no one function or form is at fault."""

import numpy as np
import onnx
import pytest
from onnx_models import Net, cnn, reference, statically_quantized, transformer
from support import matmul, random_array, relax_model
from tvm import relax

import schedlib
from schedlib import SchedlibError
from schedlib.cli import main
from schedlib.frontends.onnx import converters
from schedlib.graph import folding, norms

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


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Some functions will be slow")
def test_the_reference_shares_no_norm_with_prepare(monkeypatch):
    nn, x, scale = relax.op.nn, random_array(RNG, (2, 4, 4)) + 1000, random_array(RNG, (4,)) * 5

    def layers(x, scale, halves):
        results = nn.layer_norm(x, scale, scale, [-1]), nn.rms_norm(x, scale, [-1])
        results += (
            nn.group_norm(x, scale, scale, 2, 1, [2]),
            nn.instance_norm(x, scale, scale, 1, [2]),
        )
        top = relax.op.topk(relax.op.astype(scale, "bfloat16"), 2)[0]
        return relax.Tuple([*results, relax.op.mean(halves), relax.op.cumsum(halves, 0), top])

    inputs = [x, scale, np.ones(5000, "float16")]
    schedlib.verify(relax_model(layers, *inputs), inputs=inputs)
    normalized = norms._normalized
    monkeypatch.setattr(norms, "_normalized", lambda *given, **named: -normalized(*given, **named))
    with pytest.raises(SchedlibError, match=r"first at layer 1 of 1, \w+ = nn.rms_norm"):
        schedlib.verify(relax_model(lambda x, scale: nn.rms_norm(x, scale, [-1]), x, scale))


@pytest.mark.long
def test_the_command_names_the_first_layer_that_was_imported_wrongly(monkeypatch, tmp_path, capsys):
    n = Net(3, 8)
    faulty = n("Tanh", n("Relu", "x"))
    onnx.save(n.model(n("MatMul", n("Exp", faulty), n.weight(8, 5))), path := tmp_path / "m.onnx")
    monkeypatch.setitem(converters._DOMAINS[""], "Tanh", lambda node: relax.op.sin(node.values[0]))
    assert main(["compile", str(path), "-o", str(tmp_path / "m.so"), "--verify"]) == 1
    assert f"first at output {faulty!r}, from layer 2 of 4" in capsys.readouterr().err


def test_the_source_frameworks_outputs():
    model, x = small()
    mod, (y,) = schedlib.from_onnx(model), reference(model, x)
    assert [row.reason for row in schedlib.verify(mod, inputs=[x], expected=[y])] == ["verified"]
    with pytest.raises(
        SchedlibError, match="expected, first at output .* = nn.relu.*module itself"
    ):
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

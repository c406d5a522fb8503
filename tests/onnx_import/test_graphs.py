"""Whole ONNX files, as exporters and users leave them."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_models import Net, cnn, reference, transformer
from support import assert_close
from tvm.relax.frontend.onnx import from_onnx as stock_from_onnx

import schedlib
from schedlib import SchedlibError
from schedlib.analysis.ir import prim_funcs
from schedlib.database.workloads import key_of


def check(source, model, *shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    (result,) = schedlib.load(schedlib.compile(schedlib.from_onnx(source)))(x)
    assert_close(result, reference(model, x)[0])


def dense():
    n = Net("batch", 64)
    return n.model(n("Exp", n("Neg", n("MatMul", "x", n.weight(64, 64)))))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [cnn, transformer])
def test_a_file_that_tvm_imports_keeps_its_functions(make):
    ours, theirs = (
        {key_of(func) for func in prim_funcs(schedlib.prepare(read(make()))).values()}
        for read in (schedlib.from_onnx, stock_from_onnx)
    )
    assert ours == theirs


def test_shape_arithmetic_leaves_as_many_kernels_as_in_the_static_twin():
    n = Net("batch", "length", 12)
    sizes = n("Shape", "x")
    first, second = (n("Unsqueeze", n("Gather", sizes, axis), [0]) for axis in (0, 1))
    rows = n("Reshape", "x", n("Concat", n("Mul", first, second), [-1], axis=0))
    places = n("Slice", n.weight(20, 12), [0], second, [0])
    y = n("Reshape", n("Relu", n("MatMul", rows, n.weight(12, 12))), sizes)
    model = n.model(n("Add", y, places))
    mods = [schedlib.from_onnx(model, shapes) for shapes in (None, {"x": [2, 5, 12]})]
    assert len({len(prim_funcs(schedlib.prepare(mod))) for mod in mods}) == 1
    check(model, model, 3, 7, 12)
    with pytest.raises(SchedlibError, match="length = 21, and the model takes at most 20"):
        schedlib.load(schedlib.compile(mods[0]))(np.zeros((1, 21, 12), "float32"))


def test_nodes_in_any_order():
    model = dense()
    model.graph.node.reverse()
    check(model, dense(), 3, 64)


def test_weights_in_another_file_and_without_it(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(dense(), path, save_as_external_data=True, location="weights.bin")
    check(path, dense(), 3, 64)
    with pytest.raises(SchedlibError, match="weights are still in weights.bin"):
        schedlib.from_onnx(onnx.load(path, load_external_data=False))
    path.with_name("weights.bin").unlink()
    with pytest.raises(SchedlibError, match="weights file of .* is missing: .*weights.bin"):
        schedlib.from_onnx(path)


def test_a_local_function_with_an_attribute():
    n, leaky = Net(2, 5), helper.make_node("LeakyRelu", ["a"], ["b"])
    leaky.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    model = n.model(n("Mine", "x", domain="local", alpha=0.3))
    opsets = list(model.opset_import)
    mine = helper.make_function("local", "Mine", ["a"], ["b"], [leaky], opsets, ["alpha"])
    model.functions.append(mine)
    model.opset_import.append(helper.make_opsetid("local", 1))
    check(model, model, 2, 5)


def test_one_error_lists_every_missing_operator():
    n = Net(2, 2)
    model = n.model(n("Det", n("Strange", n("Relu", "x"), domain="acme")))
    with pytest.raises(SchedlibError, match="not supported: Det, acme.Strange"):
        schedlib.from_onnx(model)

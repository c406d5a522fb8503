import numpy as np
import pytest
import tvm
from onnx_models import Net, cnn, reference, transformer
from support import HOST, assert_close, random_array, run_model
from tvm.relax.frontend.onnx import from_onnx

import schedlib
from schedlib.api import planned

RNG = np.random.default_rng(0)
MODELS = {"cnn": (cnn, (2, 3, 20, 18), 0), "transformer": (transformer, (2, 19, 48), 1)}


@pytest.mark.parametrize("name", MODELS)
def test_every_function_is_scheduled_and_agrees_with_onnx_runtime(name):
    build, shape, open_axis = MODELS[name]
    model, x = build(shape[open_axis]), random_array(RNG, shape)
    mod = from_onnx(model)
    before = tvm.ir.save_json(mod)
    applied = schedlib.apply_schedule(mod)
    assert {(row.origin, row.reason) for row in schedlib.explain(applied)} == {("default", "")}
    for built in (applied, schedlib.compile(mod)):
        assert_close(run_model(built, x), reference(model, x)[0])
    assert tvm.ir.save_json(mod) == before


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.long
def test_a_symbolic_dimension_is_right_at_every_size(name):
    build, shape, open_axis = MODELS[name]
    model = build("n")
    executable = schedlib.compile(from_onnx(model))
    for size in (1, 5, 70):
        x = random_array(RNG, [size if d == open_axis else n for d, n in enumerate(shape)])
        assert_close(run_model(executable, x), reference(model, x)[0])


def test_what_prepare_fuses_and_folds():
    prepared = schedlib.prepare(from_onnx(transformer()))
    names = [row.function for row in schedlib.explain(prepared)]
    assert not any("transpose" in name for name in names)
    assert sum("mean" in name for name in names) == 1
    tvm.ir.assert_structural_equal(schedlib.prepare(prepared), prepared)

    script = schedlib.prepare(from_onnx(cnn()))["main"].script()
    assert "sqrt" not in script and "batch_norm" not in script
    assert script.count("transpose") == 3  # on the way in, for the shuffle, and on the way out


def test_only_compile_packs_weights_ahead():
    n = Net(40, 64)
    mod = from_onnx(n.model(n("MatMul", "x", n.weight(64, 200))))

    def weight_rank(result):
        (row,) = schedlib.explain(result)
        return len(result[row.function].params[1].ty.shape)

    assert weight_rank(schedlib.apply_schedule(mod)) == 2
    assert weight_rank(planned(mod, HOST, builds=True).result()) == 3


def test_a_convolution_with_two_users_keeps_its_own_weights():
    n = Net(1, 4, 6, 6)
    conv = n("Conv", "x", n.weight(8, 4, 3, 3))
    model, x = n.model(n.norm(conv, 8), n("Relu", conv)), random_array(RNG, n.shape)
    for got, wanted in zip(run_model(schedlib.compile(from_onnx(model)), x), reference(model, x)):
        assert_close(got, wanted)


def test_layer_norm_of_values_far_from_zero():
    n = Net(4, 96)
    model = n.model(n("LayerNormalization", "x", np.ones(96), np.zeros(96)))
    x = random_array(RNG, n.shape) + 1000
    wanted = (x - np.float64(x).mean(1, keepdims=True)) / np.float64(x).std(1, keepdims=True)
    assert_close(run_model(schedlib.compile(from_onnx(model)), x), wanted, 1e-3)


@pytest.mark.long
def test_tune_then_load_and_compile(tmp_path):
    model, x = transformer(), random_array(RNG, (2, 19, 48))
    mod = from_onnx(model)
    tuned = schedlib.tune(mod, work_dir=tmp_path, max_trials=14, progress=False)
    assert {row.origin for row in schedlib.explain(tuned)} == {"tuned"}
    loaded = schedlib.load_tuning(from_onnx(model), tmp_path, strict=True)
    assert list(schedlib.explain(loaded)) == list(schedlib.explain(tuned))
    for built in (loaded, schedlib.compile(mod, work_dir=tmp_path)):
        assert_close(run_model(built, x), reference(model, x)[0])


@pytest.mark.parametrize("per_sequence", [False, True])
def test_open_batches_are_joined_only_where_rows_stand_alone(per_sequence):
    n = Net("batch", "length", 24)
    y = n("Relu", n("MatMul", "x", n.weight(24, 24)))
    y = n("Add", y, n("ReduceMean", "x", axes=[1]) if per_sequence else "x")
    mod = schedlib.from_onnx(model := n.model(y))
    batch = schedlib.prepare(mod)["fused_matmul_relu_add"].params[0].ty.shape[0]
    assert isinstance(batch, tvm.ir.Var) == per_sequence
    built = schedlib.load(schedlib.compile(mod))
    for batch, length in [(1, rows) for rows in range(1, 8)] + [(3, 5), (2, 140)]:
        x = np.random.default_rng(0).standard_normal((batch, length, 24), "float32")
        np.testing.assert_allclose(built.run({"x": x})[0], reference(model, x)[0], atol=1e-5)


def test_a_cube_of_negative_numbers():
    n, x = Net(3, 21), np.linspace(-4, 4, 63, dtype="float32").reshape(3, 21)
    got = run_model(schedlib.compile(schedlib.from_onnx(n.model(n("Pow", "x", 3.0)))), x)
    np.testing.assert_allclose(got, x**3, 1e-6)


def test_nested_tuple_parameters():
    builder, tensor = tvm.relax.BlockBuilder(), tvm.relax.TensorType((3, 4), "float32")
    x = tvm.relax.Var("x", tvm.relax.TupleType([tensor, tvm.relax.TupleType([tensor, tensor])]))
    with builder.function("main", [x]):
        inner = builder.emit(x[1])
        builder.emit_func_output(
            (builder.emit(x[0]) + builder.emit(inner[0])) * builder.emit(inner[1])
        )
    a, b, c = arrays = RNG.standard_normal((3, 3, 4), "float32")
    first, *rest = map(tvm.runtime.tensor, arrays)
    main = tvm.relax.VirtualMachine(schedlib.compile(builder.get()), tvm.cpu())["main"]
    assert_close(main((first, tuple(rest))).numpy(), (a + b) * c)

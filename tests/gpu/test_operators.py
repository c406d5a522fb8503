"""Everything in a model besides the plain matrix product."""

import numpy as np
import pytest
import scipy.special
import tuple_cases
import tvm
from gpu_cases import OPERATORS, operator_case, product
from gpu_kernels import Kernels
from machine_code import compiled
from onnx_models import cnn, reference, transformer
from pfp_reference import dense, gaussian, relu
from support import assert_close, long_after, random_inputs, run, shape_of
from tvm import te, topi
from tvm.relax.frontend.onnx import from_onnx

import schedlib


@pytest.mark.parametrize("name", long_after(7, OPERATORS))
def test_operator(check_cuda, name):
    family, func, inputs, wanted = operator_case(name)
    check_cuda(func, family, inputs, wanted)


@pytest.mark.parametrize(
    "model", [cnn(), transformer(), transformer("n")], ids=["cnn", "static", "symbolic"]
)
def test_a_whole_model_builds_with_every_function_bound(model):
    target = schedlib.resolve_target("cuda -arch=sm_80")
    mod = schedlib.apply_schedule(from_onnx(model), target=target)
    assert {(row.origin, row.reason) for row in schedlib.explain(mod)} == {("default", "")}
    assert isinstance(tvm.compile(mod, target), tvm.runtime.Executable)


@pytest.mark.gpu
@pytest.mark.skipif(not tvm.cuda().exist, reason="there is no GPU")
@pytest.mark.parametrize(
    ("model", "shape"), [(cnn(), (1, 3, 20, 18)), (transformer(), (2, 19, 48))]
)
def test_a_whole_model_runs(model, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    vm = tvm.relax.VirtualMachine(schedlib.compile(from_onnx(model), "cuda"), tvm.cuda())
    assert_close(
        vm["main"](tvm.runtime.tensor(x, tvm.cuda())).numpy(), reference(model, x)[0], 1e-3
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_sixteen_bit_softmax_takes_a_block_for_each_row(check_cuda, dtype):
    x = te.placeholder((3, 3000), dtype)
    (data,) = random_inputs(func := te.create_prim_func([x, topi.nn.softmax(x) * 1000]), 1)
    kernels = check_cuda(
        func, "reduction", [data], scipy.special.softmax(np.float64(data), 1) * 1000
    )
    assert [launch.blocks for launch in kernels.launches_on(kernels.arrays([]))] == [3]


def test_pfp_dense(check_cuda):
    rng = np.random.default_rng(0)
    x, w = gaussian(rng, 10, 50), gaussian(rng, 21, 50)
    tensors = [te.placeholder(part.shape) for part in (*x, *w)]
    pairs = (schedlib.ops.MeanVariance(*pair) for pair in (tensors[:2], tensors[2:]))
    out = schedlib.ops.pfp_dense(*pairs, activation="relu")
    func = te.create_prim_func([*tensors, out.mean, out.second_moment])
    kernels = check_cuda(func, "dense", [*x, *w], *relu(dense(x, w)))
    assert len(kernels.launches) == 1 and kernels.source.count("schedlib_erf(") > 1


def check_against_cpu(check_cuda, tensors, family, **knobs):
    func = te.create_prim_func(tensors)
    count = sum(isinstance(tensor.op, te.PlaceholderOp) for tensor in tensors)
    inputs, outputs = random_inputs(func, count), func.params[count:]
    kernel = tvm.compile(func, "llvm")["main"]
    wanted = run(kernel, inputs, [(shape_of(p), p.ty.dtype) for p in outputs])
    return check_cuda(func, family, inputs, *wanted, **knobs)


@pytest.mark.parametrize("name", tuple_cases.CASES)
def test_tuple_valued_computes(check_cuda, name):
    family, tensors, launches = tuple_cases.CASES[name]()
    assert len(check_against_cpu(check_cuda, tensors, family).launches) <= launches


@pytest.mark.parametrize("layer", ["relu", "conv"])
def test_a_pfp_activation_is_no_kernel_of_its_own(check_cuda, layer):
    x, w = te.placeholder((2, 3, 7, 6)), te.placeholder((5, 3, 3, 3))
    given = schedlib.ops.MeanVariance(w, topi.abs(w))
    if layer == "relu":
        out, tensors, family = schedlib.ops.pfp_relu(given), [w], "elementwise"
    else:
        out, tensors, family = schedlib.ops.pfp_conv2d(x, given, activation="relu"), [x, w], "conv"
    assert (
        len(check_against_cpu(check_cuda, [*tensors, out.mean, out.second_moment], family).launches)
        == 1
    )


@pytest.mark.parametrize("name", ["max", "min", "argmax", "relu"])
def test_nan_goes_through(check_cuda, name):
    x, data = te.placeholder((6, 100)), np.float32(np.random.default_rng(0).random((6, 100)))
    data[1, 0] = data[2, 99] = data[3, 40] = data[3, 50] = np.nan
    if name == "relu":
        check_cuda(
            te.create_prim_func([x, topi.nn.relu(x)]), "elementwise", [data], np.maximum(data, 0)
        )
    else:
        func = te.create_prim_func([x, getattr(topi, name)(x, 1)])
        check_cuda(func, "reduction", [data], getattr(np, name)(data, 1))


@pytest.mark.parametrize("length", [3, 100, 3000])
def test_a_row_of_the_worst_value(check_cuda, length):
    x, data = te.placeholder((3, length)), np.float32([[-np.inf], [np.inf], [2]]).repeat(length, 1)
    func = te.create_prim_func([x, topi.max(x, 1), topi.min(x, 1)])
    check_cuda(func, "reduction", [data], data.max(1), data.min(1))


def test_overlapping_arguments_and_empty_grids_are_guarded_on_the_host():
    target = schedlib.resolve_target("cuda -arch=sm_80")
    x = te.placeholder((tvm.tirx.Var("n", "int64"), 80))
    func = te.create_prim_func([x, topi.nn.softmax(x)]).without_attr("tirx.noalias")
    mod = schedlib.apply_schedule(func, target=target)
    source = tvm.compile(mod, target).mod.imports[0].inspect_source()
    assert "placeholder_copy" in source
    assert mod.script().count("for once") >= 3


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_product_may_overwrite_its_operand(dtype, on_gpu):
    func, inputs, wanted = product((200, 200, 200), types=(dtype,) * 3)
    target = schedlib.resolve_target("cuda" if on_gpu else "cuda -arch=sm_90a")
    mod = schedlib.apply_schedule(func.without_attr("tirx.noalias"), target=target)
    kernels = Kernels(mod, target)
    assert "placeholder_copy" in kernels.source and compiled(kernels, "ptx")
    if on_gpu and tvm.cuda().exist:
        a, b = (tvm.runtime.tensor(x, tvm.cuda()) for x in inputs)
        kernels.executable["main"](a, b, a)
        assert_close(a.numpy(), wanted)


@pytest.mark.parametrize(
    ("dtype", "threads"), [("int16", 128), ("int8", 64), ("int32", 48), ("int32", 12)]
)
def test_no_sum_relies_on_a_warp_in_lock_step(check_cuda, dtype, threads):
    x = te.placeholder((3, 130), dtype)
    kernels = check_against_cpu(check_cuda, [x, topi.sum(x, 1)], "reduction", threads=threads)
    assert "w_1_0" not in kernels.source


def many_products(count, dtype):
    a, k = te.placeholder((40, 7), dtype), te.reduce_axis((0, 7))
    weights = [te.placeholder((7, 33), dtype) for _ in range(count)]
    zeros = lambda *types: tuple(tvm.tirx.const(0, t) for t in types)
    sums = te.comm_reducer(lambda x, y: tuple(p + q for p, q in zip(x, y)), zeros)
    outputs = te.compute((40, 33), lambda i, j: sums(tuple(a[i, k] * w[k, j] for w in weights), k))
    return [a, *weights, *outputs]


@pytest.mark.parametrize(("count", "dtype"), [(2, "int32"), (9, "float64")])
def test_products_with_many_outputs(check_cuda, count, dtype):
    check_against_cpu(check_cuda, many_products(count, dtype), "dense")


@pytest.mark.parametrize("unread", ["sum", "epilogue"])
def test_a_result_that_nothing_reads(check_cuda, unread):
    *inputs, first, second = many_products(2, "float32")
    if unread == "epilogue":
        first, _ = te.compute(first.shape, lambda *i: (first(*i) + second(*i), te.exp(first(*i))))
    check_against_cpu(check_cuda, [*inputs, first], "dense")


def test_defaults_that_a_chip_cannot_run_give_way_to_a_plain_kernel():
    func = te.create_prim_func(many_products(2, "float32"))
    with pytest.warns(schedlib.SchedlibWarning, match="too large for this chip"):
        mod = schedlib.apply_schedule(func, target="cuda -arch=sm_80 -max_threads_per_block=32")
    assert schedlib.explain(mod)[0].origin == "default"


@pytest.mark.parametrize("index", [lambda j: j // 2, lambda j: j * 3 % 32, lambda j: 31 - j])
def test_a_reader_of_a_product_that_is_as_large_but_takes_other_elements(check_cuda, index):
    a, b = te.placeholder((16, 8)), te.placeholder((8, 32))
    product = topi.matmul(a, b)
    picked = te.compute((16, 32), lambda i, j: product[i, index(j)] + 1)
    check_against_cpu(check_cuda, [a, b, picked], "dense")

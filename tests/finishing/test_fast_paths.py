"""Each step may leave code as it is, and that code is right. So only these tests see that they act."""

import re

import numpy as np
import pytest
import tvm
from onnx_models import Net
from support import HOST, check, matmul, random_inputs, relax_model, scheduled
from tvm import ir, te, tirx, topi
from tvm.relax.frontend.onnx import from_onnx

import schedlib
from schedlib.analysis.edits import substitute
from schedlib.analysis.ir import find, op_name, static
from schedlib.api import planned

AVX2 = schedlib.resolve_target("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell -num-cores 2")


def for_avx2(tensors, family, **knobs):
    func = te.create_prim_func(tensors) if isinstance(tensors, list) else tensors
    return scheduled(func, family, AVX2, **knobs)


def body(tensors, family, **knobs):
    return for_avx2(tensors, family, **knobs)["main"].body


def registers(node, name):
    return [d.buffer for d in find(node, tirx.DeclBuffer) if d.buffer.name.startswith(name)]


def assembly(tensors, family, **knobs):
    return tvm.compile(for_avx2(tensors, family, **knobs), AVX2).mod.inspect_source("asm")


@pytest.mark.parametrize("prefetch", [True, False])
def test_packed_weights_are_prefetched(prefetch):
    n = Net(64, 512)
    mod = from_onnx(n.model(n("MatMul", "x", n.weight(512, 512 if prefetch else 48))))
    source = planned(mod, AVX2, builds=True).result().script()
    assert ("handle_add_byte_offset" in source) == prefetch


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_transpose_is_shuffled_in_registers(dtype):
    x = te.placeholder((48, 64), dtype)
    assert find(body([x, topi.transpose(x)], "elementwise"), tirx.Shuffle)


def test_so_are_the_operands_of_a_tuple_and_of_a_strided_read():
    x = te.placeholder((48, 64))

    def both(read):
        return te.compute((32, 32), lambda *i: (te.exp(read(*i)) + 1, te.exp(read(*i)) * 2))

    for read, name in ((lambda i, j: x[j, i], "square"), (lambda i, j: x[i, 2 * j], "picked")):
        assert registers(body([x, *both(read)], "elementwise"), name)


def test_waiting_sums_are_held_in_registers():
    finished = body(matmul(48, 64, 300), "dense", block_k=100, variant="outer")
    (sums, *_) = registers(finished, "sums")
    updates = [
        s
        for s in find(finished, tirx.BufferStore)
        if find(s.value, tirx.Mul) and isinstance(s.value, tirx.Add)
    ]
    assert updates and all(store.buffer.name == sums.name for store in updates)


@pytest.mark.parametrize("reduce", [topi.sum, topi.max, topi.argmax])
def test_a_reduction_keeps_a_partial_result_in_each_lane(reduce):
    x = te.placeholder((7, 300))
    assert registers(body([x, reduce(x, 1)], "reduction", variant="dot", tile_m=3), "partial")


def test_edge_tiles_stay_vectorized():
    finished = body(matmul(31, 45, 20), "dense", variant="outer")
    vectors = [loop for loop in find(finished, tirx.For) if loop.kind == tirx.ForKind.VECTORIZED]
    assert vectors and not find(vectors, tirx.IfThenElse)


@pytest.mark.parametrize("index", ["int32", "int64"])
def test_a_symbolic_product_keeps_its_tile_in_registers(index):
    n = tirx.Var("n", index)
    tiles = registers(body(matmul(n, n, n), "dense"), "C_local")
    assert tiles and all(np.prod([static(extent) for extent in t.ty.shape]) <= 128 for t in tiles)


def test_relu_is_still_one_instruction():
    x = te.placeholder((8,))
    source = assembly([x, topi.nn.relu(x)], "elementwise")
    assert source.count("vmaxps") == 1 and "vblend" not in source


def test_a_condition_on_data_is_vectorized():
    x = te.placeholder((64,))
    y = te.compute((64,), lambda i: te.if_then_else(x[i] > 0, x[i], te.exp(x[i]) - 1))
    assert "if_then_else" not in map(op_name, find(body([x, y], "elementwise"), ir.Call))


@pytest.mark.parametrize("shape", [(3, 7, 5, 5), (1, 2, 9, 14), (2, 33, 3, 3), (70, 19)])
@pytest.mark.parametrize("shifted", [False, True])
def test_short_rows_of_costly_stages_are_joined(shape, shifted):
    """With `shifted`, a stage reads its neighbour's result, which a joined row has elsewhere."""
    x, bias = te.placeholder((*shape[:-1], 2 * shape[-1])), te.placeholder(shape[-2:-1])
    e = te.compute(shape, lambda *i: te.exp(x(*i[:-1], 2 * i[-1]) + bias[i[-2]]))
    first = te.compute(shape, lambda *i: te.tanh(e(*i)) * x(*i[:-1], 2 * i[-1] + 1))
    second = te.compute(shape, lambda *i: e(*i[:-1], (i[-1] + shifted) % shape[-1]) + first(*i))
    mod = schedlib.apply_schedule(
        func := te.create_prim_func([x, bias, first, second]), target=HOST
    )
    values, offsets = inputs = random_inputs(func, 2)
    exact = np.exp(np.float64(values[..., ::2]) + offsets[:, None])
    wanted = np.tanh(exact) * values[..., 1::2]
    check(mod, inputs, wanted, np.roll(exact, -shifted, -1) + wanted)
    assert "joined" in mod.script() or shifted or len(shape) == 2


def test_a_tile_tests_no_row_in_its_inner_loop_even_if_its_task_has_one_whole_panel():
    depths = find(
        body(matmul(256, 40, 400), "dense", tile_m=6, tile_n=24, tile_k=1, block_m=132, block_n=40),
        tirx.For,
    )
    depths = [loop for loop in depths if static(loop.extent) == 400 and "local" in str(loop)]
    assert depths and not find(depths, tirx.IfThenElse)


def test_the_weights_of_a_batch_lie_in_the_order_that_its_tasks_read_them():
    n = Net(4, 16, 256)
    mod = from_onnx(n.model(n("MatMul", "x", n.weight(4, 256, 256))))
    (func,) = (
        f
        for f in planned(mod, AVX2, builds=True).result().functions.values()
        if isinstance(f, tirx.PrimFunc) and f.attrs.get("schedlib.packed")
    )
    batch, panels, depth, width = map(int, func.params[1].ty.shape)
    assert (batch, depth) == (4, 256) and panels == -(-256 // width)
    assert func.script().count("handle_add_byte_offset") in range(1, 5)  # One for each height.


def test_large_weights_are_not_read_a_few_scalars_to_a_line():
    n = Net(1, 512, 12, 16)
    mod = from_onnx(n.model(n("Relu", n("Conv", "x", n.weight(2048, 512, 1, 1)))))
    rows = schedlib.explain(planned(mod, AVX2, builds=True).result())
    assert [row.knobs["variant"] for row in rows if "variant" in row.knobs] == ["outer"]


@pytest.mark.parametrize(("reduce", "rest"), [(topi.sum, (128, 384)), (topi.argmax, (6625,))])
def test_a_few_open_rows_that_share_nothing_are_several_tasks(reduce, rest):
    x = te.placeholder((rows := te.var("rows", "int64"), *rest))
    finished = body([x, reduce(x, 1)], "reduction")
    (tasks,) = (loop for loop in find(finished, tirx.For) if loop.kind == tirx.ForKind.PARALLEL)
    count = substitute(tasks.extent, {rows: tirx.const(5, "int64")})
    assert int(tvm.sym.Analyzer().simplify(count)) >= 2


@pytest.mark.parametrize("open_axes", [{}, {128: "rows"}], ids=["fixed", "open"])
def test_vectors_run_along_a_wide_layer_and_not_along_its_tokens(open_axes):
    weights = tvm.relax.const(np.ones((1024, 1024), "float32"))
    x = np.ones((128, 1024), "float32")
    mod = relax_model(lambda x: tvm.relax.op.matmul(x, weights), x, open_axes=open_axes)
    (row,) = schedlib.explain(planned(mod, AVX2).result())
    assert row.knobs["variant"] == "outer"


@pytest.mark.parametrize("columns", [8, 12, 20])
def test_a_tile_of_one_vector_or_with_half_of_one_does_not_spill(columns):
    func = matmul(960, columns, 256).with_attr("tirx.noalias", True)
    source = assembly(func, "dense", variant="outer")
    loops = [block.split("\tj")[0] for block in source.split("\n.LBB")]
    inner = [loop for loop in loops if loop.count("vfmadd") > 4]
    assert inner and not any(re.search(r"mm\d+, -?\d*\(%rsp\)", loop) for loop in inner)


def test_an_open_convolution_transposes_its_result_in_registers():
    weights = tvm.relax.const(np.ones((32, 1, 10), "float32"))
    x = np.ones((1, 1, 99), "float32")
    mod = relax_model(lambda x: tvm.relax.op.nn.conv1d(x, weights, 5), x, open_axes={99: "length"})
    assert find(planned(mod, AVX2).result()["fused_conv1d_transpose"], tirx.Shuffle)

import itertools
import re

import numpy as np
import pytest
import scipy.special
import tvm
from support import (
    TARGETS,
    assert_close,
    check,
    check_against_unscheduled,
    check_matmul,
    long_after,
    matmul,
    pick,
    random_array,
    random_dense_knobs,
    random_inputs,
    run,
    scheduled,
    seeds,
)
from tvm import te

import schedlib

EXTENTS = [1, 1, 2, 3, 7, 10, 16, 17, 31, 48, 64, 67, 101, 130]
SWITCHES = ("blocking", "reorder", "vectorize", "unroll", "parallel", "packed")
# Each is (the TE form, the NumPy form) of a function of (product, bias, residual).
EPILOGUES = [
    None,
    (lambda x, b, r: x + b, lambda x, b, r: x + b),
    (lambda x, b, r: te.max(x + b, 0), lambda x, b, r: np.maximum(x + b, 0)),
    (lambda x, b, r: x * r + b, lambda x, b, r: x * r + b),
    (
        lambda x, b, r: x * (te.erf(x * 0.7) + 1) + r,
        lambda x, b, r: x * (scipy.special.erf(x * np.float32(0.7)) + 1) + r,
    ),
]


@pytest.mark.parametrize("seed", long_after(18, seeds(36)))
def test_random_contraction_matches_einsum(seed):
    rng = np.random.default_rng(seed)
    sizes = {axis: pick(rng, EXTENTS) for axis in "ijk"} | {"b": pick(rng, [1, 2, 3])}
    batched = rng.random() < 0.4
    left, right, out = (
        "".join(rng.permutation(list(axes + ("b" if batched and rng.random() < odds else ""))))
        for axes, odds in (("ik", 1), ("kj", 0.5), ("ij", 1))
    )
    dtype, index = pick(rng, ["float32", "float32", "float64"]), pick(rng, ["int32", "int64"])
    stored, relu_first = pick(rng, [dtype, dtype, "float16"]), rng.random() < 0.25

    def shape(axes):
        return [tvm.tirx.IntImm(index, sizes[axis]) for axis in axes]

    a, b = te.placeholder(shape(left), dtype), te.placeholder(shape(right), stored)
    bias, residual = te.placeholder(shape(out[-1]), dtype), te.placeholder(shape(out), dtype)
    x = te.compute(a.shape, lambda *i: te.max(a(*i), 0), "relu") if relu_first else a
    w = te.compute(b.shape, lambda *i: b(*i).astype(dtype), "cast") if stored != dtype else b
    k = te.reduce_axis((0, shape("k")[0]))

    def product(*place):
        at = dict(zip(out, place, strict=True), k=k)
        return te.sum(x(*(at[n] for n in left)) * w(*(at[n] for n in right)), k)

    result = c = te.compute(shape(out), product, "product")
    if epilogue := pick(rng, EPILOGUES):
        result = te.compute(c.shape, lambda *i: epilogue[0](c(*i), bias[i[-1]], residual(*i)))
    func = te.create_prim_func([a, b, bias, residual, result])

    inputs = random_inputs(func, 4, seed)
    first = np.maximum(inputs[0], 0) if relu_first else inputs[0]
    wanted = np.einsum(f"{left},{right}->{out}", first, inputs[1], dtype="float64")
    wanted = epilogue[1](wanted, *inputs[2:]) if epilogue else wanted
    target = pick(rng, TARGETS)
    mod = scheduled(func, "dense", target, **random_dense_knobs(rng))
    check(mod, inputs, wanted, target=target, tolerance=1e-6 if dtype == "float64" else None)


@pytest.mark.parametrize("values", list(itertools.product([False, True], repeat=5)))
@pytest.mark.long
def test_every_combination_of_any_five_switches(values):
    knobs = dict(zip(SWITCHES, [*values, sum(values) % 2 == 1], strict=True))
    check_matmul(scheduled(matmul(13, 41, 19), "dense", tile_m=4, tile_n=16, block_k=8, **knobs))


@pytest.mark.parametrize("shape", [(1, 700, 900), (600, 1, 900), (131, 257, 3100), (300, 5, 7)])
@pytest.mark.parametrize("target", TARGETS, ids=lambda t: t.attrs["mcpu"])
def test_defaults_on_larger_shapes(shape, target):
    check_matmul(scheduled(matmul(*shape), "dense", target), target=target)


def test_vector_products():
    a, x, k = te.placeholder((37, 53)), te.placeholder((53,)), te.reduce_axis((0, 53))
    y = te.compute((37,), lambda i: te.sum(a[i, k] * x[k], k))
    inputs = random_inputs(func := te.create_prim_func([a, x, y]), 2)
    check(scheduled(func, "dense"), inputs, inputs[0] @ inputs[1])
    other = te.placeholder((53,))
    dot = te.compute((), lambda: te.sum(x[k] * other[k], k))
    inputs = random_inputs(func := te.create_prim_func([x, other, dot]), 2)
    check(scheduled(func, "dense"), inputs, inputs[0] @ inputs[1])


@pytest.mark.parametrize("columns", [96, 100])
@pytest.mark.parametrize("packed", [False, True])
def test_weights_packed_by_the_users_own_block(columns, packed):
    a, b, k = te.placeholder((10, 70)), te.placeholder((columns, 70)), te.reduce_axis((0, 70))
    panels = te.compute(
        (-(-columns // 32), 70, 32),
        lambda p, r, q: te.if_then_else(p * 32 + q < columns, b[p * 32 + q, r], 0.0),
    )
    c = te.compute((10, columns), lambda i, j: te.sum(a[i, k] * panels[j // 32, k, j % 32], k))
    inputs = random_inputs(func := te.create_prim_func([a, b, c]), 2)
    check(scheduled(func, "dense", packed=packed), inputs, inputs[0] @ inputs[1].T)


def test_terms_that_zero_padding_would_spoil():
    a, b = te.placeholder((13, 29), "int32"), te.placeholder((29, 21), "int32")
    k = te.reduce_axis((0, 29))
    c = te.compute((13, 21), lambda i, j: te.sum((a[i, k] - 3) * (b[k, j] - 2), k))
    x, y = random_inputs(func := te.create_prim_func([a, b, c]), 2)
    for variant in ("outer", "dot"):
        check(scheduled(func, "dense", variant=variant, tile_k=4), [x, y], (x - 3) @ (y - 2))


def test_product_with_its_own_transpose():
    a, k = te.placeholder((45, 70)), te.reduce_axis((0, 70))
    c = te.compute((45, 45), lambda i, j: te.sum(a[i, k] * a[j, k], k))
    (x,) = random_inputs(func := te.create_prim_func([a, c]), 1)
    check(scheduled(func, "dense"), [x], x @ x.T)


def test_several_products_and_outputs_in_one_function():
    x, v, w = te.placeholder((9, 20)), te.placeholder((20, 33)), te.placeholder((33, 33))
    first = tvm.topi.matmul(x, v)
    hidden = tvm.topi.nn.relu(first)
    total = tvm.topi.matmul(hidden, w) + first
    check_against_unscheduled([x, v, w, first, total, tvm.topi.nn.softmax(total)], "dense")
    check_against_unscheduled([x, v, tvm.topi.reshape(hidden, (3, 99))], "dense")
    check_against_unscheduled([x, v, tvm.topi.transpose(hidden)], "dense")


def test_product_that_is_then_summed():
    a, x = te.placeholder((2, 2)), te.placeholder((2,))
    check_against_unscheduled([a, x, tvm.topi.sum(a * x)], "dense")
    k = te.reduce_axis((0, 2))
    y = te.compute((2,), lambda i: te.sum(a[i, k] * x[k], k))
    check_against_unscheduled([a, x, tvm.topi.sum(y)], "dense")


@pytest.mark.parametrize("symbolic", long_after(2, ["m", "nk", "mnk"]))
@pytest.mark.parametrize("variant", ["outer", "transposed", "dot"])
def test_symbolic_extents_are_right_at_every_size(symbolic, variant):
    extents = {axis: tvm.tirx.Var(axis, "int64") if axis in symbolic else 37 for axis in "mnk"}
    mod = scheduled(matmul(*extents.values(), index="int64"), "dense", variant=variant)
    kernel, rng = tvm.compile(mod, TARGETS[0])["main"], np.random.default_rng(0)
    for size in (1, 2, 15, 16, 64, 77, 200):
        m, n, k = (size + i if axis in symbolic else 37 for i, axis in enumerate("mnk"))
        for shape in ((m, n, k), tuple(size if axis in symbolic else 37 for axis in "mnk")):
            a, b = random_array(rng, shape[::2]), random_array(rng, (shape[2], shape[1]))
            assert_close(run(kernel, [a, b], [(shape[:2], "float32")])[0], a @ b)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell", r"vfmadd\w+\s.*%ymm"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512", r"vfmadd\w+\s.*%zmm"),
    ],
)
def test_edge_tiles_stay_vectorized(target, instruction):
    target = schedlib.resolve_target(target)
    mod = scheduled(matmul(127, 131, 137), "dense", target)
    assembly = tvm.compile(mod, target).mod.inspect_source("s")
    assert re.search(instruction, assembly)
    assert not re.search(r"vfmadd\w+ss", assembly)


def test_tiny_products_stay_on_one_thread():
    target = "llvm -num-cores 8"
    assert "parallel(" not in scheduled(matmul(8, 8, 8), "dense", target).script()
    assert "parallel(" in scheduled(matmul(256, 256, 256), "dense", target).script()


@pytest.mark.parametrize("variant", ["outer", "transposed"])
def test_a_packed_operand_that_another_stage_also_reads(variant):
    a, b = te.placeholder((20, 50)), te.placeholder((50, 40))
    tensors = [a, b, tvm.topi.exp(a), tvm.topi.matmul(a, b), tvm.topi.exp(b)]
    check_against_unscheduled(tensors, "dense", variant=variant, packed=True)


def test_a_symbolic_length_leaves_the_sums_in_registers():
    target = schedlib.resolve_target("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell -num-cores=2")
    func = matmul(tvm.tirx.Var("m", "int64"), 384, 384, index="int64")
    assembly = tvm.compile(scheduled(func, "dense", target), target).mod.inspect_source("s")
    busiest = max(assembly.split("\n.LBB"), key=lambda block: block.count("vfmadd"))
    assert "vfmadd" in busiest and not re.search(r"%ymm\d+, -?\d*\(%r[sb]p\)", busiest)

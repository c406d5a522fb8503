"""Functions for the GPU tests."""

import numpy as np
import tvm
from support import pick, random_array, random_inputs, run, shape_of
from tvm import te, tirx, topi

from schedlib import ops

INT8, FLOAT16, BFLOAT16 = ("int8", "int8", "int32"), ("float16",) * 3, ("bfloat16",) * 3


def product(
    sizes, left="ik", right="kj", output="ij", types=("float32",) * 3, symbolic="", with_data=True
):
    """An einsum over k: (its function, random inputs, their result)."""
    sizes = dict(zip("ijkb", sizes))
    extents = {x: tirx.Var(x, "int64") if x in symbolic else n for x, n in sizes.items()}
    a, b = (te.placeholder([extents[x] for x in axes], t) for axes, t in zip((left, right), types))
    k = te.reduce_axis((0, extents["k"]))

    def element(*index):
        at = dict(zip(output, index, strict=True), k=k)
        x, y = a(*(at[n] for n in left)), b(*(at[n] for n in right))
        return te.sum(x.astype(types[2]) * y.astype(types[2]), k)

    func = te.create_prim_func([a, b, te.compute([extents[x] for x in output], element)])
    if not with_data:
        return func, None, None
    rng = np.random.default_rng(0)
    inputs = [
        random_array(rng, [sizes[x] for x in axes], t) for axes, t in zip((left, right), types)
    ]
    return (
        func,
        inputs,
        np.einsum(f"{left},{right}->{output}", *map(np.float64, inputs), optimize=True),
    )


def random_knobs(rng, instruction):
    """Some pinned, to values that no default would take. Not every draw fits a chip."""
    knobs = {
        "block_m": pick(rng, [16, 32, 48, 64, 128, 192]),
        "block_n": pick(rng, [16, 32, 64, 96, 128, 256]),
        "block_k": pick(rng, [8, 16, 32, 64, 96, 128]),
        "stages": pick(rng, [1, 2, 3, 4, 5]),
        "split_k": pick(rng, [1, 2, 3]),
        "block_order": pick(rng, [1, 2]),
        "warps_m": pick(rng, [4, 8] if instruction == "wgmma" else [1, 2, 3]),
        "warps_n": pick(rng, [1, 2, 4]),
        "threads_m": pick(rng, [2, 4, 8, 12]),
        "threads_n": pick(rng, [4, 8, 16]),
        "vthreads_m": pick(rng, [1, 2]),
        "vthreads_n": pick(rng, [1, 2, 4]),
        "unroll": pick(rng, [1, 3]),
        **{name: bool(rng.integers(2)) for name in ("pad", "swizzle", "turn")},
    }
    return {name: value for name, value in knobs.items() if rng.random() < 0.5}


def gemm_relu_add(m, n, k):
    a, b, c = (te.placeholder(shape) for shape in ((m, k), (k, n), (m, n)))
    return te.create_prim_func([a, b, c, ops.gemm_relu_add(a, b, c)])


def stored(matrix, layout):
    matrix = matrix if "row" in layout else matrix.T
    if layout.endswith("32"):
        matrix = matrix.reshape(-1, 32, matrix.shape[1]).transpose(0, 2, 1)
    return np.ascontiguousarray(matrix)


def int8_case(sizes, layouts, out_dtype, alpha, beta, saturate=False):
    (m, n, k), rng = sizes, np.random.default_rng(0)
    a, b = random_array(rng, (m, k), "int8"), random_array(rng, (k, n), "int8")
    c, limits = random_array(rng, (m, n), out_dtype), np.iinfo(out_dtype)
    exact = np.float64(np.float32(alpha)) * (np.float64(a) @ b) + np.float64(np.float32(beta)) * c
    wanted = np.clip(np.rint(exact), limits.min, limits.max).astype(out_dtype)
    inputs = [stored(matrix, layout) for matrix, layout in zip((a, b, c), layouts, strict=True)]
    tensors = [te.placeholder(x.shape, str(x.dtype)) for x in inputs]
    options = dict(zip(("a_layout", "b_layout", "out_layout"), layouts, strict=True))
    d = ops.gemm_int8(
        *tensors, alpha=alpha, beta=beta, out_dtype=out_dtype, saturate=saturate, **options
    )
    return te.create_prim_func([*tensors, d]), inputs, stored(wanted, layouts[2])


CUTLASS = [
    (("column32", "row32", "column32"), "int8", 64, 6),
    (("row", "column", "row"), "int8", 128, 3),
    (("row", "column", "column"), "int8", 128, 3),
    (("row", "column", "column"), "int32", 128, 3),
    (("row", "column", "row"), "int32", 128, 3),
]


def dense_with_bias(x, w, bias):
    return topi.nn.dense(x, w, out_dtype="float32").astype("float16") + bias


OPERATORS = {
    "float16 dense with bias": (
        "dense",
        "float16",
        [(1, 512), (1000, 512), (1, 1000)],
        dense_with_bias,
    ),
    "matrix-vector": ("dense", "float32", [(1, 70), (70, 300)], topi.matmul),
    "columns": ("reduction", "float32", [(2, 67, 45)], lambda x: topi.nn.relu(topi.max(x, 1))),
    "integer columns": ("reduction", "int8", [(300, 5)], lambda x: topi.sum(x, 0)),
    "attention": ("dense", "float32", [(3, 21, 12), (3, 21, 12)], topi.nn.batch_matmul),
    "conv NHWC": (
        "conv",
        "float32",
        [(2, 9, 7, 5), (3, 3, 5, 20)],
        lambda x, w: topi.nn.relu(topi.nn.conv(x, w, 2, 1, 1, 1, "NHWC", "HWIO")),
    ),
    "conv NCHW": (
        "conv",
        "float32",
        [(1, 4, 8, 8), (8, 4, 3, 3)],
        lambda x, w: topi.nn.conv2d_nchw(x, w, 1, 1, 1),
    ),
    "conv int8": (
        "conv",
        "int8",
        [(1, 6, 6, 16), (3, 3, 16, 24)],
        lambda x, w: topi.nn.conv(x, w, 1, 1, 1, 1, "NHWC", "HWIO", "int32"),
    ),
    "depthwise": (
        "conv",
        "float32",
        [(1, 8, 8, 6), (3, 3, 1, 6)],
        lambda x, w: topi.nn.relu(topi.nn.conv(x, w, 1, 1, 1, 6, "NHWC", "HWIO")),
    ),
    "pool": (
        "reduction",
        "float32",
        [(1, 7, 7, 512)],
        lambda x: topi.nn.pool2d(x, (7, 7), (1, 1), (1, 1), (0,) * 4, "avg", layout="NHWC"),
    ),
    "softmax": ("reduction", "float32", [(2, 3, 150)], topi.nn.softmax),
    "layer norm": (
        "reduction",
        "float32",
        [(5, 70), (70,)],
        lambda x, g: topi.nn.layer_norm(x, g, g, [-1]),
    ),
    "sum": ("reduction", "float32", [(9, 50)], topi.sum),
    "argmax": ("reduction", "float32", [(9, 50)], lambda x: topi.argmax(x, 1)),
    "transpose": ("elementwise", "float32", [(9, 50)], lambda x: topi.transpose(topi.exp(x))),
}


def operator_case(name):
    """(its family, its function, random inputs, the result of TVM's unscheduled CPU build)"""
    family, dtype, shapes, operator = OPERATORS[name]
    tensors = [te.placeholder(shape, dtype) for shape in shapes]
    func = te.create_prim_func([*tensors, out := operator(*tensors)])
    inputs, output = random_inputs(func, len(shapes)), (shape_of(func.params[-1]), out.dtype)
    return family, func, inputs, run(tvm.compile(func, "llvm")["main"], inputs, [output])[0]

"""Small functions to schedule, and the one way that tests run them."""

import logging
import os
import platform
import socket

import numpy as np
import pytest
import tvm
from tvm import ir, relax, te

import schedlib
from schedlib.analysis.ir import find

HOST = schedlib.resolve_target()
# More seeds, for a longer hunt: SCHEDLIB_TEST_SCALE=20 make test
SCALE = int(os.environ.get("SCHEDLIB_TEST_SCALE", "1"))
IS_X86 = platform.machine() == "x86_64"
FEATURES = set(tvm.target.codegen.llvm_get_cpu_features(HOST))
# Every vector width that this machine can run, and core counts that it may not have.
TARGETS = [HOST] + [
    schedlib.resolve_target(f"llvm -mcpu={cpu} -num-cores {cores}")
    for cpu, feature, cores in [("haswell", "avx2", 3), ("x86-64", "sse2", 16)]
    if IS_X86 and feature in FEATURES
]


def seeds(count):
    return range(count * SCALE)


def long_after(count, cases):
    """The first few cases are for `make test`, and the rest for `make test-long`."""
    rest = [case if isinstance(case, tuple) else (case,) for case in list(cases)[count:]]
    return [*list(cases)[:count], *(pytest.param(*case, marks=pytest.mark.long) for case in rest)]


def pick(rng, options):
    return options[rng.integers(len(options))]


def matmul(m, n, k, dtype="float32", names="ABC", index="int32"):
    m, n, k = (tvm.tirx.IntImm(index, x) if isinstance(x, int) else x for x in (m, n, k))
    a = te.placeholder((m, k), dtype, names[0])
    b = te.placeholder((k, n), dtype, names[1])
    r = te.reduce_axis((0, k))
    c = te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], r), names[2])
    return te.create_prim_func([a, b, c])


def module(**functions):
    return tvm.IRModule({name: f.with_attr("global_symbol", name) for name, f in functions.items()})


def random_array(rng, shape, dtype="float32"):
    if "int" in dtype:
        limits = np.iinfo(dtype)
        return rng.integers(max(limits.min, -1000), min(limits.max, 1000) + 1, shape).astype(dtype)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def random_inputs(func, count, seed=0):
    rng = np.random.default_rng(seed)
    return [random_array(rng, shape_of(p), str(p.ty.dtype)) for p in func.params[:count]]


def shape_of(param):
    return [int(extent) for extent in param.ty.shape]


def poison(shape, dtype):
    return np.full(shape, 77 if "int" in str(dtype) else np.nan).astype(str(dtype))


def run(kernel, inputs, outputs):
    """Call a built function on poisoned outputs, given as (shape, dtype), and return them."""
    tensors = [tvm.runtime.tensor(x) for x in [*inputs, *(poison(*out) for out in outputs)]]
    kernel(*tensors)
    for tensor, original in zip(tensors, inputs, strict=False):
        np.testing.assert_array_equal(tensor.numpy(), original, "an input was changed")
    return [tensor.numpy() for tensor in tensors[len(inputs) :]]


def assert_close(got, wanted, tolerance=None):
    wanted = np.asarray(wanted)
    assert got.shape == wanted.shape
    if got.dtype.kind in "biu":
        np.testing.assert_array_equal(got, wanted)
    else:
        got = got.astype("float32") if (is_bfloat := got.dtype.kind == "V") else got
        wanted = wanted.astype("float32") if wanted.dtype.kind == "V" else wanted
        tolerance = (
            tolerance or is_bfloat * 2e-2 or {2: 2e-2, 4: 2e-5, 8: 1e-12}[got.dtype.itemsize]
        )
        scale = max(1, np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * scale)


def check(mod, inputs, *wanted, target=HOST, name="main", tolerance=None):
    """Build with plain `tvm.compile`, run, and compare with the expected outputs."""
    dtypes = [param.ty.dtype for param in mod[name].params[len(inputs) :]]
    outputs = [(np.shape(w), dtype) for w, dtype in zip(wanted, dtypes, strict=False)]
    results = run(tvm.compile(mod, target)[name], inputs, outputs)
    for got, expected in zip(results, wanted, strict=True):
        assert_close(got, expected, tolerance)


def check_matmul(mod, name="main", target=HOST):
    a, b = random_inputs(mod[name], 2)
    check(mod, [a, b], a.astype("float64") @ b, name=name, target=target)


def scheduled(func, family, target=HOST, **knobs):
    """`func` under "auto", which must choose `family` and meet no trouble."""
    mod = schedlib.apply_schedule(func, target=target, **knobs)
    (row,) = schedlib.explain(mod)
    assert (row.origin, row.schedule, row.reason) == ("default", family, "")
    return mod


def check_against_unscheduled(tensors, family, target=HOST, seed=0, **knobs):
    """For operators with no short NumPy form, TVM's unscheduled build is the reference."""
    func = te.create_prim_func(tensors) if isinstance(tensors, list) else tensors
    check_against(scheduled(func, family, target, **knobs), func, target, seed)


def check_against(mod, func, target=HOST, seed=0):
    written = {store.buffer for store in find(func.body, tvm.tirx.BufferStore)}
    count = sum(param not in written for param in func.params)
    inputs = random_inputs(func, count, seed)
    outputs = [(shape_of(p), p.ty.dtype) for p in func.params[count:]]
    check(mod, inputs, *run(tvm.compile(func, "llvm")["main"], inputs, outputs), target=target)


def random_dense_knobs(rng):
    """Some knobs pinned, to values that no default would take."""
    knobs = {
        "variant": pick(rng, ["outer", "transposed", "dot"]),
        "tile_m": int(rng.integers(1, 9)),
        "tile_n": pick(rng, [1, 3, 4, 8, 16, 20, 32]),
        "tile_k": pick(rng, [1, 2, 3]),
        "block_m": int(rng.integers(1, 60)),
        "block_n": int(rng.integers(1, 90)),
        "block_k": int(rng.integers(1, 40)),
    }
    for switch in ("blocking", "reorder", "vectorize", "unroll", "parallel", "packed"):
        knobs[switch] = bool(rng.random() < 0.75)
    share = pick(rng, [0, 0.4, 0.9])
    return {name: value for name, value in knobs.items() if rng.random() < share}


def run_model(mod_or_executable, *inputs, target=HOST):
    built = mod_or_executable
    if isinstance(built, tvm.IRModule):
        built = tvm.compile(built, target)
    result = tvm.relax.VirtualMachine(built, tvm.cpu())["main"](*map(tvm.runtime.tensor, inputs))
    return result.numpy() if hasattr(result, "numpy") else [part.numpy() for part in result]


def forget_log_handlers():
    """After one stock search, its logger holds pytest's handlers, which TVM cannot configure."""
    logging.getLogger("tvm.s_tir.meta_schedule").handlers.clear()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def int8_matmul(m, n, k, dtype="int8", transposed=False):
    """A function, and its NumPy reference."""
    a, b = te.placeholder((m, k), dtype), te.placeholder((n, k) if transposed else (k, n), "int8")
    c = schedlib.ops.gemm_int8(a, b, b_layout="column" if transposed else "row")
    return te.create_prim_func([a, b, c]), lambda x, w: np.int64(x) @ (w.T if transposed else w)


def conv_3x3(ins, outs, dtype="int8"):
    """A padded channels-last function, and its NumPy reference."""
    weight_type, sum_type = ("int8", "int32") if "int" in dtype else (dtype, dtype)
    x, w = te.placeholder((1, 7, 9, ins), dtype), te.placeholder((3, 3, ins, outs), weight_type)
    y = tvm.topi.nn.conv(x, w, 1, 1, 1, 1, "NHWC", "HWIO", sum_type)

    def reference(image, weights):
        padded = np.pad(np.float64(image), [(0, 0), (1, 1), (1, 1), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
        return np.einsum("nhwcij,ijco->nhwo", windows, weights).astype(sum_type)

    return te.create_prim_func([x, w, y]), reference


def half_matmul(m, n, k, dtype, is_turned=False):
    a, b = te.placeholder((m, k), dtype), te.placeholder((n, k) if is_turned else (k, n), dtype)
    r = te.reduce_axis((0, k))

    def element(i, j):
        return te.sum(
            a[i, r].astype("float32") * (b[j, r] if is_turned else b[r, j]).astype("float32"), r
        )

    func = te.create_prim_func([a, b, te.compute((m, n), element)])
    return func, lambda x, w: np.float64(x) @ np.float64(w.T if is_turned else w)


def relax_model(build, *arrays, open_axes=None):
    """`open_axes` maps each extent that is to stay open to its symbol's name."""
    symbols = {n: ir.Var(name, "int64") for n, name in (open_axes or {}).items()}
    types = [relax.TensorType([symbols.get(n, n) for n in x.shape], str(x.dtype)) for x in arrays]
    params, builder = [relax.Var(f"x{i}", ty) for i, ty in enumerate(types)], relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(build(*params))
        builder.emit_func_output(result)
    return builder.get()

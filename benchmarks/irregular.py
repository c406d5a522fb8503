"""Operators that index by data or depend on an earlier step, untuned and in float32.

Each is a library from `compile`, index checks included, beside PyTorch. Both sides write into an
array that they are given, except `embedding_bag`, which takes none.
"""

import argparse
import math
import warnings
from functools import partial
from statistics import median

import common
import numpy as np
import torch
import tvm
from tvm import relax, te, tirx
from tvm.script import tirx as T

import schedlib
from schedlib.analysis.ir import find
from schedlib.base.environment import thread_count
from schedlib.cli.timing import speed_ratio, time_in_turns

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, "float32")


def offsets_of(rows, entries):
    return np.concatenate([[0], np.sort(RANDOM.integers(0, entries, rows - 1)), [entries]])


def ragged_sum(words, width, rows, entries, is_weighted):
    table, weights = te.placeholder((words, width)), te.placeholder((entries,))
    index, offset = te.placeholder((entries,), "int32"), te.placeholder((rows + 1,), "int32")

    def element(i, j):
        e = te.reduce_axis((offset[i], offset[i + 1]))
        return te.sum(weights[e] * table[index[e], j] if is_weighted else table[index[e], j], e)

    operands = [table, index, offset, *[weights] * is_weighted]
    return te.create_prim_func([*operands, te.compute((rows, width), element)])


def embedding_bag(words, width, rows, entries):
    index, offsets = RANDOM.integers(0, words, entries), offsets_of(rows, entries)
    inputs = [normal(words, width), np.int32(index), np.int32(offsets)]
    table, index, offsets = map(torch.tensor, inputs)
    bags = partial(torch.nn.functional.embedding_bag, mode="sum", include_last_offset=True)
    return (
        ragged_sum(words, width, rows, entries, False),
        inputs,
        partial(bags, index, table, offsets),
    )


def csr_product(rows, width, entries):
    row, column = np.divmod(np.sort(RANDOM.choice(rows * rows, entries, replace=False)), rows)
    offsets = np.searchsorted(row, np.arange(rows + 1))
    inputs = [normal(rows, width), np.int32(column), np.int32(offsets), normal(entries)]
    dense, columns, starts, values = map(torch.tensor, inputs)
    sparse, out = (
        torch.sparse_csr_tensor(starts, columns, values, (rows, rows)),
        torch.zeros_like(dense),
    )
    peer = partial(torch.addmm, out, sparse, dense, beta=0, out=out)
    return ragged_sum(rows, width, rows, entries, True), inputs, peer


def index_add(rows, width, entries):
    @T.prim_func(s_tir=True)
    def main(
        x: T.Buffer((rows, width)),
        index: T.Buffer((entries,), "int64"),
        values: T.Buffer((entries, width)),
        out: T.Buffer((rows, width)),
    ):
        T.func_attr({"tirx.noalias": True})
        for r, d in T.grid(rows, width):
            out[r, d] = x[r, d]
        for e, d in T.grid(entries, width):
            out[index[e], d] += values[e, d]

    inputs = [normal(rows, width), RANDOM.integers(0, rows, entries), normal(entries, width)]
    x, index, values = map(torch.tensor, inputs)
    return main, inputs, partial(torch.index_add, x, 0, index, values, out=torch.empty_like(x))


def cumsum(axis, *shape):
    """The function that a model's `cumsum` becomes. Like PyTorch's, its total is a float64."""
    x, builder = relax.Var("x", relax.TensorType(shape, "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.cumsum(x, axis))
    func = schedlib.prepare(builder.get())["cumsum"].with_attr("global_symbol", "main")
    given = torch.tensor(data := normal(*shape))
    return func, [data], partial(torch.cumsum, given, axis, out=torch.empty_like(given))


def experts(tokens, count, depth, columns):
    x, w = te.placeholder((tokens, depth)), te.placeholder((count, depth, columns))
    chosen, k = te.placeholder((tokens,), "int32"), te.reduce_axis((0, depth))
    y = te.compute((tokens, columns), lambda i, j: te.sum(x[i, k] * w[chosen[i], k, j], k))
    picked = np.int32(RANDOM.integers(0, count, tokens))
    inputs = [normal(tokens, depth), normal(count, depth, columns), picked]
    (rows, weights, picks), out = map(torch.tensor, inputs), torch.empty(tokens, columns)

    def peer():
        for expert in range(count):
            (own,) = torch.where(picks == expert)
            out.index_copy_(0, own, torch.mm(rows.index_select(0, own), weights[expert]))
        return out

    return te.create_prim_func([x, w, chosen, y]), inputs, peer


def selective_scan(length, states, width):
    """Mamba's. Its peer is its own unscheduled build."""

    @T.prim_func(s_tir=True)
    def main(
        u: T.Buffer((length, width)),
        dt: T.Buffer((length, width)),
        a: T.Buffer((states, width)),
        b: T.Buffer((length, states)),
        c: T.Buffer((length, states)),
        y: T.Buffer((length, width)),
    ):
        T.func_attr({"tirx.noalias": True})
        h = T.sblock_alloc_buffer((length, states, width), "float32")
        for t, n, d in T.grid(length, states, width):
            with T.sblock("h"):
                vt = T.axis.scan(length, t)
                vn, vd = T.axis.remap("SS", [n, d])
                last: T.let[T.float32] = T.if_then_else(vt > 0, h[vt - 1, vn, vd], T.float32(0))
                h[vt, vn, vd] = (
                    T.exp(dt[vt, vd] * a[vn, vd]) * last + dt[vt, vd] * b[vt, vn] * u[vt, vd]
                )
        for t, n, d in T.grid(length, states, width):
            with T.sblock("y"):
                vt, vn, vd = T.axis.remap("SRS", [t, n, d])
                with T.init():
                    y[vt, vd] = T.float32(0)
                y[vt, vd] += h[vt, vn, vd] * c[vt, vn]

    u, dt, b, c = (normal(length, n) for n in (width, width, states, states))
    inputs = [u, abs(dt) / 8, -abs(normal(states, width)), b, c]
    return main, inputs, bound(tvm.compile(main, schedlib.resolve_target()), main, inputs)


def bound(library, func, inputs):
    """A call that returns the output."""
    out = tvm.runtime.empty([int(n) for n in func.params[-1].ty.shape], "float32")
    call = partial(library.jit()["main"], *map(tvm.runtime.tensor, inputs), out)
    return lambda: call() or out


def scratch_kilobytes(func):
    allocations = find(schedlib.apply_schedule(func)["main"], (tirx.AllocBuffer, tirx.DeclBuffer))
    return sum(4 * math.prod(map(int, each.buffer.ty.shape)) for each in allocations) / 1e3


def measure(operator, sizes):
    func, inputs, peer = operator(*sizes)
    ours = bound(schedlib.compile(func), func, inputs)
    got, wanted = ours().numpy(), peer().numpy()
    np.testing.assert_allclose(got, wanted, atol=1e-4 * np.abs(wanted).max())
    times = time_in_turns({"ours": ours, "peer": peer}, 7, 0.03)
    row = {"operator": operator.__name__, "sizes": " ".join(map(str, sizes))}
    row |= {"µs": 1e6 * median(times["ours"]), "speed": speed_ratio(times, "ours", "peer")}
    return row | ({"scratch kB": scratch_kilobytes(func)} if operator is selective_scan else {})


SHAPES = [(64, 256), (512, 1024), (4096, 4096)]
# By part, each operator with its sizes, which are in the order of its parameters.
PARTS = {
    "torch": {
        embedding_bag: [
            (1000, 32, 64, 1280),
            (10_000, 128, 512, 20_480),
            (500_000, 64, 4096, 163_840),
        ],
        csr_product: [(512, 32, 5000), (4096, 64, 80_000), (32_768, 128, 600_000)],
        index_add: [(256, 32, 1024), (4096, 128, 16_384), (50_000, 256, 100_000)],
        cumsum: [(axis, *shape) for axis in (0, 1) for shape in SHAPES],
    },
    "experts": {experts: [(64, 8, 256, 256), (256, 8, 512, 512), (2048, 16, 1024, 1024)]},
    "scan": {selective_scan: [(256, 16, 768), (2048, 16, 768)]},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--only", default="", help="a word in the operators' names; saves nothing")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse")
    torch.set_num_threads(thread_count())
    for part in options.parts:
        chosen = [(op, sizes) for op, all_sizes in PARTS[part].items() for sizes in all_sizes]
        rows = [measure(op, sizes) for op, sizes in chosen if options.only in op.__name__]
        if options.only:
            print(*rows, sep="\n")
        else:
            common.report(f"irregular-{part}", rows, ["speed"], torch=torch.__version__)

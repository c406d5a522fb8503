"""Operators that index by data or depend on an earlier step. Each gives (function, inputs, answer)."""

from itertools import pairwise

import numpy as np
from support import random_array
from tvm import te
from tvm.script import tirx as T

RNG = np.random.default_rng(0)


def skewed_offsets(rows, entries):
    """Many rows are empty, and a few hold most of the entries."""
    inner = np.sort(entries * RNG.random(rows - 1) ** 8)
    return np.concatenate([[0], inner, [entries]]).astype("int32")


def embedding_bag(words=300, width=72, entries=900, rows=40, dtype="float32"):
    @T.prim_func(s_tir=True)
    def main(
        table: T.Buffer((words, width), dtype),
        index: T.Buffer((entries,), "int32"),
        offset: T.Buffer((rows + 1,), "int32"),
        out: T.Buffer((rows, width), "float32"),
    ):
        T.func_attr({"tirx.noalias": True})
        for b in range(rows):
            with T.sblock("row"):
                vb = T.axis.spatial(rows, b)
                for j, d in T.grid(offset[vb + 1] - offset[vb], width):
                    with T.sblock("sum"):
                        vj = T.axis.reduce(offset[vb + 1] - offset[vb], j)
                        vd = T.axis.spatial(width, d)
                        with T.init():
                            out[vb, vd] = T.float32(0)
                        out[vb, vd] += T.Cast("float32", table[index[offset[vb] + vj], vd])

    table, index = (
        random_array(RNG, (words, width), dtype),
        np.int32(RNG.integers(0, words, entries)),
    )
    offsets = skewed_offsets(rows, entries)
    sums = [table[index[a:b]].astype("float64").sum(0) for a, b in pairwise(offsets)]
    return main, [table, index, offsets], np.array(sums)


def index_add(rows=50, width=40, entries=1200):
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
        for e in range(entries):
            row = index[e]
            for d in range(width):
                out[row, d] += values[e, d]

    x, values = random_array(RNG, (rows, width)), random_array(RNG, (entries, width))
    index, out = np.int64(rows * RNG.random(entries) ** 3), x.copy()
    np.add.at(out, index, values)  # in float32, and in order
    return main, [x, index, values], out


def experts(tokens=45, columns=70, depth=37, count=5, is_turned=False):
    x, chosen = te.placeholder((tokens, depth)), te.placeholder((tokens,), "int32")
    shape = (count, columns, depth) if is_turned else (count, depth, columns)
    w, k = te.placeholder(shape), te.reduce_axis((0, depth))

    def element(i, j):
        return te.sum(x[i, k] * (w[chosen[i], j, k] if is_turned else w[chosen[i], k, j]), k)

    func = te.create_prim_func([x, w, chosen, te.compute((tokens, columns), element)])
    rows, weights = random_array(RNG, (tokens, depth)), random_array(RNG, shape)
    picks = np.int32([count - 1, *RNG.integers(0, count - 2, tokens - 1)])  # One expert has none.
    wanted = np.einsum(
        "ik,ijk->ij" if is_turned else "ik,ikj->ij", np.float64(rows), weights[picks]
    )
    return func, [rows, weights, picks], wanted


def selective_scan(length=21, states=4, width=40):
    """Mamba's, with its decays as a stage of their own."""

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
        decay = T.sblock_alloc_buffer((length, states, width), "float32")
        h = T.sblock_alloc_buffer((length, states, width), "float32")
        for t, n, d in T.grid(length, states, width):
            with T.sblock("decay"):
                vt, vn, vd = T.axis.remap("SSS", [t, n, d])
                decay[vt, vn, vd] = T.exp(dt[vt, vd] * a[vn, vd])
        for t, n, d in T.grid(length, states, width):
            with T.sblock("h"):
                vt = T.axis.scan(length, t)
                vn, vd = T.axis.remap("SS", [n, d])
                before: T.let[T.float32] = T.if_then_else(vt > 0, h[vt - 1, vn, vd], T.float32(0))
                h[vt, vn, vd] = decay[vt, vn, vd] * before + dt[vt, vd] * b[vt, vn] * u[vt, vd]
        for t, n, d in T.grid(length, states, width):
            with T.sblock("y"):
                vt, vn, vd = T.axis.remap("SRS", [t, n, d])
                with T.init():
                    y[vt, vd] = T.float32(0)
                y[vt, vd] += h[vt, vn, vd] * c[vt, vn]

    u, dt, b, c = (random_array(RNG, (length, n)) for n in (width, width, states, states))
    dt, a, h, y = abs(dt) / 8, -abs(random_array(RNG, (states, width))), np.zeros(()), []
    for t in range(length):
        h = np.exp(dt[t] * a) * h + np.outer(b[t], dt[t] * u[t])
        y.append(c[t] @ h)
    return main, [u, dt, a, b, c], np.array(y)

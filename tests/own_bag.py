"""A user's own embedding bag, with real inputs and a schedule."""

import numpy as np
from tvm.script import tirx as T


def bag():
    @T.prim_func(s_tir=True)
    def bag(
        table: T.Buffer((100, 8)),
        index: T.Buffer((50,), "int32"),
        offset: T.Buffer((5,), "int32"),
        out: T.Buffer((4, 8)),
    ):
        for b in range(4):
            with T.sblock("row"):
                row = T.axis.spatial(4, b)
                for d in range(8):
                    out[row, d] = T.float32(0)
                for j in range(offset[row], offset[row + 1]):
                    for d in range(8):
                        out[row, d] = out[row, d] + table[index[j], d]

    return bag


def bag_inputs(ends=(3, 3, 10, 30)):
    table = np.random.default_rng(0).standard_normal((100, 8), np.float32)
    return [table, np.arange(50, dtype="int32") * 2, np.array([0, *ends], "int32")]


def bag_sums(table, index, offset):
    return np.stack([table[rows].sum(0) for rows in np.split(index, offset[1:])[:-1]])


def in_groups(sch, knobs):
    sch.split(sch.get_loops("row")[0], [None, knobs.choice("rows", [1, 2])])

"""NaN goes through a maximum, a minimum and their reductions, as in NumPy.

TVM's `max(a, b)` is `a > b ? a : b`, which gives `b` whenever either one is NaN.
"""

from collections.abc import Collection
from typing import Any

import ml_dtypes
import numpy as np
from tvm import ir, s_tir, tirx

from schedlib.analysis.edits import constant_like, rewrite, sequence, with_parts
from schedlib.analysis.ir import dtype_of, find, is_float, op_name, same, static, variables
from schedlib.analysis.reducers import ArgReduction
from schedlib.base import marks


def keep_nans(body: tirx.Stmt, on_gpu: bool, constants: Collection[ir.Var] = ()) -> tirx.Stmt:
    """A clamp ahead of a cast to integers stays as it is, since no integer stands for NaN.

    Those of `constants` that hold one element, such as the bounds of a clip, are never NaN.
    """
    scalars = {buffer for buffer in constants if all(static(n) == 1 for n in buffer.ty.shape)}

    def is_number(value: ir.Expr) -> bool:
        return value.source in scalars if isinstance(value, ir.TensorLoad) else _is_number(value)

    casts = [c for c in find(body, tirx.Cast) if "int" in dtype_of(c) and is_float(c.value)]
    clamps = {node for cast in casts for node in find(cast, (tirx.Max, tirx.Min))}

    def keep(node: Any) -> ir.Expr:
        if not is_float(node) or node in clamps or "x" in dtype_of(node):
            return node
        beats = _beats(node)
        a, b = (node.b, node.a) if is_number(node.a) else (node.a, node.b)
        if is_number(b):  # This order of operands makes it free.
            return tirx.Select(beats(b, a), b, a)
        chosen = tirx.Select(beats(b, a), b, a)
        if on_gpu or dtype_of(node) not in ("float32", "float64"):
            return tirx.Select(_is_nan(b, on_gpu), b, chosen)
        # With `b` on both sides, LLVM would join the two tests, and lose its one instruction.
        return tirx.Select(b <= constant_like(b, np.inf), chosen, constant_like(b, np.nan))

    return rewrite(body, (tirx.Max, tirx.Min), keep)


def compare_nans(body: tirx.Stmt, on_gpu: bool) -> tirx.Stmt:
    """NaN is true, and unequal to all. To TVM, `x == x` holds and `not x < y` is `x >= y`."""

    def either_is_nan(node: Any) -> ir.Expr:
        unknown = [x for x in (node.a, node.b) if not _is_number(x)]
        return tirx.any(tirx.const(False), *(_is_nan(x, on_gpu) for x in unknown))

    def ordered(node: Any) -> ir.Expr:
        return tirx.And(node, tirx.Not(either_is_nan(node))) if _is_scalar_float(node.a) else node

    def mend(node: Any) -> ir.Expr:
        if isinstance(node, tirx.Not):
            return tirx.Not(rewrite(node.a, (tirx.EQ, tirx.LT, tirx.LE, tirx.GT, tirx.GE), ordered))
        if isinstance(node, tirx.Cast):
            is_truth = dtype_of(node) == "bool" and _is_scalar_float(node.value)
            return mend(tirx.NE(node.value, constant_like(node.value, 0))) if is_truth else node
        if isinstance(node, tirx.NE):
            return tirx.Or(node, either_is_nan(node)) if _is_scalar_float(node.a) else node
        return ordered(node) if same(node.a, node.b) else node

    return rewrite(body, (tirx.Not, tirx.Cast, tirx.NE, tirx.EQ, tirx.LE, tirx.GE), mend)


def find_nans_by_bits(body: tirx.Stmt) -> tirx.Stmt:
    """On a CPU, `isnan` would make its whole loop scalar."""

    def by_bits(call: ir.Call) -> ir.Expr:
        is_asked = op_name(call) == "isnan" and _is_scalar_float(call.args[0])
        return _is_nan(call.args[0]) if is_asked else call

    return rewrite(body, ir.Call, by_bits)


def spare_reducer_clamps(body: tirx.Stmt) -> tirx.Stmt:
    """A reducer of several outputs that clamps its own running values keeps TVM's meaning.

    One that starts from the lowest float, as a pool of Gaussians does, overflows in its first step
    and relies on the clamp to turn that NaN into a number.
    """

    def spare(block: s_tir.SBlock) -> s_tir.SBlock:
        running = {store.buffer for store in find(block.body, tirx.BufferStore)}
        if len(running) < 2 or not any(v.iter_type == v.CommReduce for v in block.iter_vars):
            return block
        for bind in find(block.body, tirx.Bind):
            running |= {bind.var} if variables(bind.value) & running else set()

        def as_in_tvm(node: Any) -> ir.Expr:
            if not (_is_number(node.b) and variables(node.a) & running):
                return node
            return tirx.Select(_beats(node)(node.a, node.b), node.a, node.b)

        return with_parts(block, body=rewrite(block.body, (tirx.Max, tirx.Min), as_in_tvm))

    return rewrite(body, s_tir.SBlock, spare)


def rank_nans_first(body: tirx.Stmt) -> tirx.Stmt:
    """argmax and argmin take NaN for the best value of all. `lanes` sees to its own loops."""
    for_lanes = [loop for loop in find(body, tirx.For) if marks.LANES in loop.annotations]
    skipped = set(find(for_lanes, tirx.SeqStmt))

    def ranked(step: tirx.SeqStmt) -> tirx.Stmt:
        found = None if step in skipped else ArgReduction.of(step)
        return sequence(ranked_step(found)) if found and is_float(found.value) else step

    return rewrite(body, tirx.SeqStmt, ranked)


def ranked_step(step: ArgReduction) -> list[tirx.Stmt]:
    if not is_float(step.value):
        return step.stores(step.keeps, step.is_better)
    was_nan, is_nan = _is_nan(step.best), _is_nan(step.value)
    keeps_nan = tirx.And(was_nan, tirx.Or(tirx.Not(is_nan), step.wins_a_tie))
    return step.stores(tirx.Or(keeps_nan, step.keeps), tirx.Or(was_nan, step.is_better))


def _beats(extremum: ir.Expr) -> type:
    return tirx.GT if isinstance(extremum, tirx.Max) else tirx.LT


def _is_scalar_float(value: ir.Expr) -> bool:
    return is_float(value) and "x" not in dtype_of(value)


def _is_number(value: ir.Expr) -> bool:
    return isinstance(value, tirx.FloatImm) and not np.isnan(value.value)


def _is_nan(value: ir.Expr, on_gpu: bool = False) -> ir.Expr:
    """By its bits, since TVM makes `isnan` scalar and takes `x != x` for false."""
    if dtype_of(value) not in ("float32", "float64"):
        value = value.astype("float32")
    if on_gpu:
        return tirx.isnan(value)
    bits = ml_dtypes.finfo(dtype_of(value)).bits
    word = f"int{bits}"
    infinity = np.array(np.inf, dtype_of(value)).view(word).item()
    magnitude = tirx.reinterpret(word, value) & tirx.const(2 ** (bits - 1) - 1, word)
    return magnitude > tirx.const(infinity, word)

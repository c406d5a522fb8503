"""What evaluating an expression can do besides giving its value: take long, fault, or write."""

import math
from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx

from schedlib.analysis.edits import rewrite
from schedlib.analysis.ir import dtype_of, find, op_name, static

DIVISIONS = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)
COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
BITWISE = (tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor, tirx.LShift, tirx.RShift)
BINARY = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, *DIVISIONS, *COMPARISONS, *BITWISE)
OPERATIONS = (
    *BINARY,
    tirx.And,
    tirx.Or,
    tirx.Not,
    tirx.BitwiseNot,
    tirx.Cast,
    tirx.Select,
    ir.Call,
)
_CHEAP_CALLS = ("if_then_else", "likely", "reinterpret", "fabs")
_TAKES_AN_ADDRESS = ("address_of", "buffer_data")
_PURE = 1  # TVM's CallEffectKind


def is_costly_call(node: ir.Expr) -> bool:
    """Whether it calls a function such as `exp`, which is not worth computing twice."""
    return isinstance(node, ir.Call) and op_name(node) not in _CHEAP_CALLS


def has_costly_call(node: Any) -> bool:
    return any(map(is_costly_call, find(node, ir.Call)))


def has_hidden_accesses(node: Any) -> bool:
    """Whether anything but its own loads and stores can touch memory."""

    def is_pure(call: ir.Call) -> bool:
        effect = call.op.get_attr("TCallEffectKind") if op_name(call) else None
        return effect is not None and effect <= _PURE and op_name(call) not in _TAKES_AN_ADDRESS

    return not all(map(is_pure, find(node, ir.Call)))


def may_trap(node: Any) -> bool:
    """Whether it divides by an integer that could be zero."""
    return any("int" in dtype_of(d) and not static(d.b) for d in find(node, DIVISIONS))


def branches(node: ir.Expr) -> tuple[ir.Expr, ir.Expr, ir.Expr] | None:
    """(condition, then, otherwise) of either kind of conditional expression."""
    if isinstance(node, tirx.Select):
        return node.condition, node.true_value, node.false_value
    return (node.args[0], node.args[1], node.args[2]) if op_name(node) == "if_then_else" else None


def guarded_load(value: ir.Expr) -> tuple[list[ir.Expr], ir.TensorLoad] | None:
    """(conditions, load), if a value is one load where its indices allow, and zero elsewhere."""
    conditions = []
    while op_name(value) == "if_then_else":
        condition, value, otherwise = value.args
        is_zero = isinstance(otherwise, tirx.IntImm | tirx.FloatImm) and otherwise.value == 0
        if not is_zero or math.copysign(1, otherwise.value) < 0 or find(condition, ir.TensorLoad):
            return None
        conditions.append(condition)
    is_load = isinstance(value, ir.TensorLoad) and not find(value.indices, ir.TensorLoad)
    return (conditions, value) if is_load else None


def unconditional_loads(expressions: Sequence[ir.Expr]) -> list[ir.TensorLoad]:
    def condition_alone(node: ir.Expr) -> ir.Expr:
        parts = branches(node)
        return node if parts is None else tirx.Cast(node.ty, parts[0])

    return find(rewrite(list(expressions), (tirx.Select, ir.Call), condition_alone), ir.TensorLoad)


class Speculation:
    """Which parts of some expressions may be evaluated whatever their conditions say.

    `analyzer` knows the ranges of their variables.
    """

    def __init__(self, expressions: Sequence[ir.Expr], analyzer: sym.Analyzer):
        self._is_safe = {tvm_ffi.StructuralKey(x): True for x in unconditional_loads(expressions)}
        self._analyzer = analyzer

    def allows(self, expr: ir.Expr) -> bool:
        return not may_trap(expr) and all(map(self._can_load, find(expr, ir.TensorLoad)))

    def _can_load(self, load: ir.TensorLoad) -> bool:
        key = tvm_ffi.StructuralKey(load)
        if key not in self._is_safe:
            self._is_safe[key] = is_in_bounds(load.indices, load.source.ty.shape, self._analyzer)
        return self._is_safe[key]


def is_in_bounds(
    indices: Sequence[ir.Expr], shape: Sequence[ir.Expr], analyzer: sym.Analyzer
) -> bool:
    return all(
        analyzer.can_prove(index >= 0, sym.ProofStrength.SYMBOLIC_BOUND)
        and analyzer.can_prove(index < extent, sym.ProofStrength.SYMBOLIC_BOUND)
        for index, extent in zip(indices, shape, strict=True)
    )

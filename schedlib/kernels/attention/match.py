"""A whole function seen as attention, however it is spelled.

    product = Σₖ query · key
    weight  = softmaxⱼ(score(product))
    mixed   = Σⱼ weight · value
    output  = result(mixed)

`score` holds the scale, masks and bias. Transposes, reshapes and repeated heads are in the indices.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.affine import Affine
from schedlib.analysis.edits import rewrite
from schedlib.analysis.effects import branches, has_hidden_accesses, may_trap
from schedlib.analysis.elements import Elements
from schedlib.analysis.ir import dtype_of, find, op_name, same, static, variables
from schedlib.analysis.reducers import is_own
from schedlib.analysis.stages import Stage
from schedlib.base.errors import DoesNotFit

REDUCTIONS = 4  # two products, and the softmax's maximum and sum


@dataclass(frozen=True)
class Index:
    var: ir.Var
    extent: ir.Expr


@dataclass(frozen=True)
class Attention:
    batch: list[Index]
    row: Index  # over the queries
    column: Index  # over the keys
    depth: Index  # of a query and a key
    channel: Index  # of a value
    query: ir.Expr
    key: ir.Expr
    value: ir.Expr
    product: ir.Var
    score: ir.Expr
    mixed: ir.Var
    output: tirx.BufferStore
    types: tuple[tuple[str, str], ...]  # that the factors of each product were rounded to
    zeroes_empty_rows: bool  # A row that sees no key has weights of 0, and not of NaN.
    zeroes_nan_rows: bool  # So has any other row whose weights would be NaN.

    @classmethod
    def of(cls, stages: Sequence[Stage], params: set[ir.Var]) -> "Attention":
        _require(sum(stage.is_reduction for stage in stages) == REDUCTIONS)
        outputs = [buffer for stage in stages for buffer in stage.outputs & params]
        _require(len(outputs) == 1)
        elements = Elements(stages)
        axes = [Index(elements.index("i", n), n) for n in outputs[0].ty.shape]
        at = [tirx.const(0, dtype_of(a.var)) if static(a.extent) == 1 else a.var for a in axes]
        result = elements.value(tirx.BufferLoad(outputs[0], at))

        mixing = _sole(elements.reductions(result))
        column, weight, value = _factors(elements, mixing, elements.reductions)
        score, zeroes_empty_rows, zeroes_nan_rows = _softmax_of(elements, weight, column)
        scoring = _sole(elements.reductions(score))
        depth, key, query = _factors(elements, scoring, lambda x: column.var in variables(x))
        _require(not elements.reductions([query, key]))
        _require(static(depth.extent) is not None)

        axes = [axis for axis in axes if static(axis.extent) != 1]
        channels = [a for a in axes if a.var not in variables([score, query, key])]
        _require(bool(channels) and static(channels[-1].extent) is not None)
        rows = [a for a in axes if a is not channels[-1] and a.var not in variables([key, value])]
        one = tirx.const(1, dtype_of(column.var))
        row = max(rows, key=_length, default=Index(elements.index("i", one), one))
        product, mixed = ir.Var("product", "float32"), ir.Var("mixed", "float32")
        score, result = _named(score, scoring, product), _named(result, mixing, mixed)
        # A vector evaluates both sides of a choice.
        _require(not may_trap([query, key, value, score, result]))
        _require(not has_hidden_accesses([query, key, value, score, result]))
        # Vectors run along these, so no index may divide them.
        inner = {column.var, depth.var, channels[-1].var}
        for load in find([query, key, value, score, result], ir.TensorLoad):
            _require(not any(Affine.of(i).nonlinear_variables() & inner for i in load.indices))
        return cls(
            [axis for axis in axes if axis is not row and axis is not channels[-1]],
            row,
            column,
            depth,
            channels[-1],
            query,
            key,
            value,
            product,
            score,
            mixed,
            tirx.BufferStore(outputs[0], result, at),
            tuple((_type_of(a), _type_of(b)) for a, b in ((query, key), (weight, value))),
            zeroes_empty_rows,
            zeroes_nan_rows,
        )

    @property
    def may_hide_keys(self) -> bool:
        """Whether a score can be bounded without its product, by trying the product's extremes."""
        return self.column.var in variables(self.score) and _is_monotone(self.score, self.product)


def _require(condition: bool) -> None:
    if not condition:
        raise DoesNotFit("it is not attention in float32")


def _sole(found: list[ir.TensorLoad]) -> ir.TensorLoad:
    _require(len(found) == 1)
    return found[0]


def _type_of(factor: ir.Expr) -> str:
    return dtype_of(factor.value if isinstance(factor, tirx.Cast) else factor)


def _length(axis: Index) -> float:
    return static(axis.extent) or math.inf


def _named(expr: ir.Expr, result: ir.TensorLoad, name: ir.Var) -> ir.Expr:
    return rewrite(expr, ir.TensorLoad, lambda x: name if x.source.same_as(result.source) else x)


def _extent(elements: Elements, result: Any, combiner: type) -> ir.Expr:
    """Of a float32 sum or maximum, along one axis and from TVM's usual start."""
    _require(isinstance(result, ir.TensorLoad) and bool(elements.reductions(result)))
    stage = elements.stage(result)
    step, start = stage.block.body, 0 if combiner is tirx.Add else tirx.min_value("float32").value
    _require(len(stage.reduced) == 1 and dtype_of(result) == "float32")
    _require(type(step.value) is combiner)
    _require(is_own(step.value.a, step))
    _require(result.source not in variables(step.value.b))
    _require(_is(stage.block.init.value, start))
    return stage.reduced[0].extent


def _factors(
    elements: Elements, result: ir.TensorLoad, is_first: Callable[[ir.Expr], Any]
) -> tuple[Index, ir.Expr, ir.Expr]:
    """The axis of a sum of products, and its two factors."""
    extent = _extent(elements, result, tirx.Add)
    term = elements.term(result, step := elements.index("k", extent))
    _require(isinstance(term, tirx.Mul))
    first, second = sorted([term.a, term.b], key=lambda factor: not is_first(factor))
    _require(bool(is_first(first)) and not is_first(second))
    return Index(step, extent), first, second


def _softmax_of(elements: Elements, weight: Any, column: Index) -> tuple[ir.Expr, bool, bool]:
    """(the score, whether empty rows are zeroed, whether NaN is)"""
    while isinstance(weight, tirx.Cast) and "float" in dtype_of(weight):
        weight = weight.value  # Weights that are never stored need not be rounded.
    is_guarded = False
    if (parts := branches(weight)) and _is(parts[1], 0):
        condition, _, weight = parts
        is_cast = isinstance(condition, tirx.LT) and isinstance(condition.b, tirx.Cast)
        condition = condition.b.value if is_cast and _is(condition.a, 0) else condition
        is_guarded = op_name(condition) == "isnan" and same(condition.args[0], weight)
        _require(is_guarded)
    _require(isinstance(weight, tirx.Div))
    power, total = weight.a, weight.b
    if is_clamped := isinstance(total, tirx.Max) and _is(total.b, 1):
        total = total.a
    _require_over(elements, total, tirx.Add, column, power)

    is_seen = None  # TVM's own causal attention masks the powers, and not the scores.
    if (parts := branches(power)) and _is(parts[2], 0):
        is_seen, power, _ = parts
        _require(not is_clamped and not elements.reductions(is_seen))
    _require(op_name(power) == "exp" and isinstance(power.args[0], tirx.Sub))
    score = power.args[0].a
    _require_over(elements, power.args[0].b, tirx.Max, column, score)
    if is_seen is not None:
        score = tirx.Select(is_seen, score, tirx.const(-math.inf, "float32"))
    return score, is_guarded or is_clamped, is_guarded


def _require_over(
    elements: Elements, result: ir.Expr, combiner: type, column: Index, term: ir.Expr
) -> None:
    _require(same(_extent(elements, result, combiner), column.extent))
    _require(column.var not in variables(result) and same(elements.term(result, column.var), term))


def _is(expr: ir.Expr, number: float) -> bool:
    return isinstance(expr, tirx.IntImm | tirx.FloatImm) and expr.value == number


def _is_monotone(expr: Any, x: ir.Var) -> bool:
    if expr.same_as(x) or x not in variables(expr):
        return True
    if parts := branches(expr):
        return x not in variables(parts[0]) and all(_is_monotone(side, x) for side in parts[1:])
    if isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul | tirx.Div | tirx.Max | tirx.Min):
        if x not in variables(expr.b):
            return _is_monotone(expr.a, x)
        is_alone = x not in variables(expr.a) and not isinstance(expr, tirx.Div)
        return is_alone and _is_monotone(expr.b, x)
    return op_name(expr) == "tanh" and _is_monotone(expr.args[0], x)

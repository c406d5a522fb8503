"""Keeping named values in registers, where TVM cannot write them out again.

Its simplifier and its LLVM code generator each replace a bound variable by its value, so a chain
of reuse grows exponentially. Its vectorizer also loses a binding that it has to make scalar. A
value that is stored and loaded is safe from all three, and LLVM removes the store.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.edits import rewrite, sequence, substitute
from schedlib.analysis.effects import branches
from schedlib.analysis.ir import dtype_of, find, is_float, op_name, statements, static, variables
from schedlib.analysis.loops import registers, with_body
from schedlib.analysis.reducers import ArgReduction, split_updates
from schedlib.finishing.mends.narrow_floats import NARROW_FLOATS
from schedlib.finishing.steps.vector_math import INLINED

_EXPANDING = (ir.Call, tirx.Max, tirx.Min, tirx.Cast, tirx.Select)


@dataclass
class _Temporaries:
    """New registers: one for each lane of a vectorized loop, or else just one."""

    vector: tirx.For | None
    allocations: list[tirx.Stmt] = field(default_factory=list)

    def new(self, like: ir.Expr) -> tuple[Callable[[ir.Expr], tirx.Stmt], ir.Expr]:
        """(a maker of stores to it, its value)"""
        dtype = dtype_of(like)
        stored = "int8" if dtype == "bool" else dtype
        lanes, lane = (1, 0) if self.vector is None else (self.vector.extent, self.vector.loop_var)
        buffer = registers([lanes], stored, "term")
        self.allocations.append(tirx.AllocBuffer(buffer))
        value = tirx.BufferLoad(buffer, [lane])
        return (
            lambda x: tirx.BufferStore(buffer, x.astype(stored), [lane]),
            tirx.NE(value, tirx.const(0, stored)) if dtype == "bool" else value,
        )


Change = Callable[[list[tirx.Stmt], _Temporaries], list[tirx.Stmt]]


def hold_bindings(body: tirx.Stmt) -> tirx.Stmt:
    return _in_straight_code(body, _held) if find(body, tirx.Bind) else body


def hold_chained_bindings(body: tirx.Stmt) -> tirx.Stmt:
    """Only where a binding uses another or loads nothing. The usual reducers stay recognizable."""

    def change(run: list[tirx.Stmt], temporaries: _Temporaries) -> list[tirx.Stmt]:
        bound = {stmt.var: stmt.value for stmt in run if isinstance(stmt, tirx.Bind)}
        is_chained = any(
            variables(value) & bound.keys() or not find(value, ir.TensorLoad)
            for value in bound.values()
        )
        if not is_chained or split_updates(sequence(run)) or ArgReduction.of(sequence(run)):
            return run
        return _held(run, temporaries)

    return _in_straight_code(body, change) if find(body, tirx.Bind) else body


def has_nested_expansions(node: Any) -> bool:
    chained = (variables(bind.value) for bind in find(node, tirx.Bind))
    bound = {bind.var for bind in find(node, tirx.Bind)}
    return any(used & bound for used in chained) or any(map(_nests, find(node, _EXPANDING)))


def cut_nested_expansions(body: tirx.Stmt) -> tirx.Stmt:
    """Later steps use the operands of `exp`, `max` and their kind several times each."""

    def change(run: list[tirx.Stmt], temporaries: _Temporaries) -> list[tirx.Stmt]:
        result: list[tirx.Stmt] = []
        for stmt in run:
            if isinstance(stmt, tirx.BufferStore) and not find(stmt, tirx.Let):
                value = _cut(stmt.value, result, temporaries)
                stmt = tirx.BufferStore(stmt.buffer, value, stmt.indices)
            result.append(stmt)
        return result

    return _in_straight_code(body, change) if has_nested_expansions(body) else body


def _held(run: list[tirx.Stmt], temporaries: _Temporaries) -> list[tirx.Stmt]:
    held: dict[ir.Var, ir.Expr] = {}
    result = []
    for stmt in run:
        if isinstance(stmt, tirx.Bind):
            store, held[stmt.var] = temporaries.new(stmt.value)
            stmt = store(stmt.value)
        result.append(substitute(stmt, held))
    return result


def _cut(value: ir.Expr, ahead: list[tirx.Stmt], temporaries: _Temporaries) -> ir.Expr:
    def branch(call: ir.Call) -> ir.Expr:
        """What is cut out of one side must still run only on that side."""
        if (parts := branches(call)) is None or not has_nested_expansions(call):
            return call
        store, result = temporaries.new(call)
        condition, sides = _cut(parts[0], ahead, temporaries), []
        for side in parts[1:]:
            steps: list[tirx.Stmt] = []
            last = store(_cut(side, steps, temporaries))
            sides.append(sequence([*steps, last]))
        ahead.append(tirx.IfThenElse(condition, *sides))
        return result

    def held(operand: ir.Expr) -> ir.Expr:
        if not _is_large(operand):
            return operand
        store, result = temporaries.new(operand)
        ahead.append(store(operand))
        return result

    def cut(node: Any) -> ir.Expr:
        if not _nests(node):
            return node
        operands = [*map(held, _operands(node))]
        if isinstance(node, ir.Call):
            return ir.Call(node.op, operands, ret_ty=node.ty)
        if isinstance(node, tirx.Select):
            return tirx.Select(*operands, node.true_value, node.false_value)
        leading = [node.ty] if isinstance(node, tirx.Cast) else []
        return type(node)(*leading, *operands)

    return rewrite(rewrite(value, ir.Call, branch, outermost_first=True), _EXPANDING, cut)


def _growth(node: Any) -> int:
    """2 for a node that will use its operand many times, and 1 for one that will a few times."""
    if isinstance(node, ir.Call):
        return 2 * (op_name(node) in INLINED)
    if isinstance(node, tirx.Cast):
        return 2 * (dtype_of(node) in NARROW_FLOATS)
    if isinstance(node, tirx.Select):  # TVM's analyzer reads its condition again for each side.
        return bool(find(node.condition, ir.TensorLoad))
    return is_float(node)


def _is_large(operand: ir.Expr) -> bool:
    return sum(map(_growth, find(operand, _EXPANDING))) >= 2


def _nests(node: Any) -> bool:
    return _growth(node) > 0 and any(map(_is_large, _operands(node)))


def _operands(node: Any) -> list[ir.Expr]:
    if isinstance(node, ir.Call):
        return list(node.args)
    if isinstance(node, tirx.Select):
        return [node.condition]
    return [node.value] if isinstance(node, tirx.Cast) else [node.a, node.b]


def _in_straight_code(body: tirx.Stmt, change: Change) -> tirx.Stmt:
    """Apply `change` to each run of stores and bindings of single numbers."""
    done: set[tirx.Stmt] = set()

    def visit(stmt: tirx.Stmt, temporaries: _Temporaries) -> tirx.Stmt:
        run = statements(stmt)
        if stmt in done or not all(map(_is_scalar_step, run)):
            return stmt
        changed = change(run, temporaries)
        is_scalar = temporaries.vector is None
        result = sequence([*temporaries.allocations, *changed] if is_scalar else changed)
        done.update(find(result, (tirx.SeqStmt, tirx.BufferStore)))
        return result

    def enter(stmt: tirx.Stmt) -> tirx.Stmt:
        if not isinstance(stmt, tirx.For):
            return visit(stmt, _Temporaries(None))
        if stmt in done or stmt.kind != tirx.ForKind.VECTORIZED:
            return stmt
        lanes, inner = _Temporaries(stmt), stmt.body
        if static(stmt.min) == 0 and static(stmt.extent):
            kinds = (tirx.SeqStmt, tirx.BufferStore)
            inner = rewrite(inner, kinds, lambda x: visit(x, lanes), outermost_first=True)
        loop = with_body(stmt, inner)
        done.update(find(loop, (tirx.For, tirx.SeqStmt, tirx.BufferStore)))
        return sequence([*lanes.allocations, loop])

    return rewrite(body, (tirx.For, tirx.SeqStmt, tirx.BufferStore), enter, outermost_first=True)


def _is_scalar_step(stmt: tirx.Stmt) -> bool:
    if not isinstance(stmt, tirx.Bind | tirx.BufferStore):
        return False
    return isinstance(stmt.value.ty, ir.PrimType) and "x" not in dtype_of(stmt.value)

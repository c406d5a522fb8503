"""Building and walking the plain loops that the finishing step works on."""

from collections.abc import Callable
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.edits import constant_like, sequence


def with_body(loop: tirx.For, body: tirx.Stmt, extent: Any = None, drop: str = "") -> tirx.For:
    """A loop with another body, and optionally another extent or without one annotation."""
    if extent is None:
        extent = loop.extent
    elif isinstance(extent, int):
        extent = constant_like(loop.loop_var, extent)
    notes = {key: value for key, value in loop.annotations.items() if key != drop}
    return tirx.For(
        loop.loop_var, loop.min, extent, loop.kind, body, loop.thread_binding, notes, loop.step
    )


def new_loop(var: ir.Var, extent: int, kind: tirx.ForKind, body: tirx.Stmt) -> tirx.For:
    return tirx.For(var, constant_like(var, 0), constant_like(var, extent), kind, body)


def serial_nest(ranges: dict[ir.Var, ir.Range], body: tirx.Stmt) -> tirx.Stmt:
    for var, span in reversed(ranges.items()):
        body = tirx.For(var, span.min, span.extent, tirx.ForKind.SERIAL, body)
    return body


def only_if(condition: ir.Expr, body: tirx.Stmt) -> tirx.For:
    """A loop of one step or none. TVM puts no GPU barrier under an `if`, even one of the host's."""
    steps = tirx.Select(condition, tirx.const(1, "int32"), tirx.const(0, "int32"))
    return tirx.For(ir.Var("once", "int32"), 0, steps, tirx.ForKind.SERIAL, body)


def map_children(stmt: tirx.Stmt, change: Callable[[tirx.Stmt], tirx.Stmt]) -> tirx.Stmt:
    if isinstance(stmt, tirx.For):
        return with_body(stmt, change(stmt.body))
    if isinstance(stmt, tirx.SeqStmt):
        return sequence([change(child) for child in stmt.seq])
    if isinstance(stmt, tirx.IfThenElse):
        otherwise = None if stmt.else_case is None else change(stmt.else_case)
        return tirx.IfThenElse(stmt.condition, change(stmt.then_case), otherwise)
    if isinstance(stmt, tirx.AttrStmt):
        return tirx.AttrStmt(stmt.node, stmt.attr_key, stmt.value, change(stmt.body))
    return stmt


def let(value: ir.Expr, body: Callable[[ir.Var], ir.Expr]) -> ir.Expr:
    """`body` may use nothing else. TVM's common subexpressions would be used before they exist."""
    name = ir.Var("x", value.ty)
    return tirx.Let(name, value, body(name))


def registers(shape: list[int], dtype: str, name: str) -> ir.Var:
    """A small buffer that LLVM keeps in registers once every index into it is a constant."""
    return tirx.decl_buffer(shape, dtype, name, scope="local")

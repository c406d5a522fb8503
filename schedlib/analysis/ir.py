"""Small queries on TIR that this version of TVM does not expose."""

from collections.abc import Iterable
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, sym, tirx

ACCESSES = (ir.TensorLoad, tirx.BufferStore)


def find(node: Any, kind: type | tuple[type, ...]) -> list[Any]:
    """Every occurrence of a kind of node, innermost first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (kind, found.append))
    return found


def variables(node: Any) -> set[ir.Var]:
    return set(find(node, ir.Var))


def same(left: Any, right: Any) -> bool:
    return bool(tvm_ffi.structural_equal(left, right))


def distinct(nodes: Iterable[Any]) -> list[Any]:
    """The first of each that are the `same`."""
    return [key.key for key in dict.fromkeys(map(tvm_ffi.StructuralKey, nodes))]


def static(value: Any) -> int | None:
    """The value of a constant integer expression."""
    return int(value.value) if isinstance(value, tirx.IntImm) else None


def same_number(a: ir.Expr, b: ir.Expr) -> bool:
    """Constants may differ in their width."""
    return same(a, b) if static(a) is None else static(a) == static(b)


def ceil_div(total: Any, part: int) -> Any:
    """Of a number or of an expression."""
    return (total + (part - 1)) // part


def dtype_of(value: ir.Expr) -> str:
    """The element type of a buffer, or the type of a scalar expression."""
    return str(value.ty.dtype.dtype if tirx.is_buffer_var(value) else value.ty.dtype)


def is_float(value: ir.Expr) -> bool:
    return "float" in dtype_of(value)


def bytes_of(dtype: str) -> int:
    return int(tvm.DataType(dtype).itemsize)


def op_name(node: Any) -> str:
    """The name of the operator that a node calls, without its namespace; else ""."""
    is_op_call = isinstance(node, ir.Call) and isinstance(node.op, ir.Op)
    return str(node.op.name).partition(".")[2] if is_op_call else ""


def element_of(access: Any) -> ir.TensorLoad:
    """The element that a load reads, or that a store writes."""
    is_load = isinstance(access, ir.TensorLoad)
    return access if is_load else tirx.BufferLoad(access.buffer, access.indices)


def flat_offset(load: ir.TensorLoad) -> ir.Expr:
    """In elements, of a buffer without strides."""
    offset, *indices = load.indices
    for index, extent in zip(indices, list(load.source.ty.shape)[1:], strict=True):
        offset = offset * extent + index
    return offset


def chained_by(operator: Any, expr: Any) -> list[ir.Expr]:
    """The terms of a sum, the factors of a product, or the parts of an `And`."""
    if isinstance(expr, operator):
        return chained_by(operator, expr.a) + chained_by(operator, expr.b)
    return [expr]


def conjuncts(condition: ir.Expr) -> list[ir.Expr]:
    return chained_by(tirx.And, condition)


def statements(stmt: tirx.Stmt) -> list[tirx.Stmt]:
    return list(stmt.seq) if isinstance(stmt, tirx.SeqStmt) else [stmt]


def perfect_nest(stmt: tirx.Stmt) -> tuple[list[tirx.For], tirx.Stmt]:
    """(the loops that are directly nested, outermost first, and their body)"""
    loops = []
    while isinstance(stmt, tirx.For):
        loops.append(stmt)
        stmt = stmt.body
    return loops, stmt


def analyzer_for(block: s_tir.SBlock) -> sym.Analyzer:
    analyzer = sym.Analyzer()
    for iter_var in block.iter_vars:
        analyzer.bind(iter_var.var, iter_var.dom)
    return analyzer


def is_empty(stmt: tirx.Stmt) -> bool:
    return isinstance(stmt, tirx.Evaluate) and static(stmt.value) is not None


def is_scheduled(func: tirx.PrimFunc) -> bool:
    return bool(func.attrs.get("tirx.is_scheduled", False))


def written_parameters(func: tirx.PrimFunc) -> list[int]:
    written = {store.buffer for store in find(func.body, tirx.BufferStore)}
    written |= {r.source for block in find(func.body, s_tir.SBlock) for r in block.writes}
    return [position for position, param in enumerate(func.params) if param in written]


def is_only_indexed(body: tirx.Stmt, buffer: ir.Var) -> bool:
    """Whether its loads and stores are all the uses of a buffer, and none takes an address."""
    accesses = [x.source for x in find(body, (ir.TensorLoad, ir.TensorRegion))]
    accesses += [x.buffer for x in find(body, tirx.BufferStore)]
    addresses = [call for call in find(body, ir.Call) if op_name(call) == "address_of"]
    addresses += [block.match_buffers for block in find(body, s_tir.SBlock)]
    uses = sum(map(buffer.same_as, find(body, ir.Var)))
    return uses == sum(map(buffer.same_as, accesses)) and buffer not in variables(addresses)


def prim_funcs(mod: ir.IRModule) -> dict[str, tirx.PrimFunc]:
    """A module's PrimFuncs, in order of name."""
    functions = {str(variable.name_hint): func for variable, func in mod.functions_items()}
    items = {name: func for name, func in functions.items() if isinstance(func, tirx.PrimFunc)}
    return dict(sorted(items.items()))

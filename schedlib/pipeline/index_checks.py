"""The checks that `compile` puts before a CPU kernel, so that it stays inside its tensors.

No index may be out of range, and no integer divisor zero. The checks are cut from the function as
it was before its schedule. Only what computes an index or a divisor is kept, in only the loops that
it depends on, so an embedding is checked once a token.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

from tvm import ir, s_tir, sym, tirx
from tvm_ffi import StructuralKey

from schedlib.analysis.edits import constant_like, in_root_block, sequence, substitute
from schedlib.analysis.effects import DIVISIONS, has_hidden_accesses
from schedlib.analysis.ir import (
    ACCESSES,
    find,
    is_float,
    op_name,
    statements,
    static,
    variables,
    written_parameters,
)
from schedlib.analysis.polynomials import widened
from schedlib.finishing.lowering import to_plain_loops
from schedlib.pipeline.check_loops import quickened


def with_index_checks(func: tirx.PrimFunc, original: tirx.PrimFunc) -> tirx.PrimFunc:
    """`func` has the parameters of `original`, though its constants may have been packed."""
    is_opaque = has_hidden_accesses(original.body) or find(original.body, tirx.While)
    if is_opaque or not _may_stray(original):  # A slice of such code would not do as it does.
        return func
    plain = to_plain_loops(s_tir.renew_defs(original), compact=False)
    if not (steps := _Slicer(plain.body).checks()):
        return func
    names, used = {}, variables(steps)
    overwritten = used & {plain.params[position] for position in written_parameters(plain)}
    for old, new in zip(plain.params, func.params, strict=True):
        if not tirx.is_buffer_var(old):
            names[old] = new
        elif old in overwritten:
            return func  # It works in place on its own indices, so it cannot be rehearsed.
        elif list(map(static, old.ty.shape)) == list(map(static, new.ty.shape)):
            names |= dict(zip(_defined_by(old), _defined_by(new), strict=False))
        elif old in used:
            return func
    checks = substitute(sequence(map(quickened, steps)), names)
    return func.with_body(in_root_block(sequence([checks, func.body])))


def _defined_by(param: ir.Var) -> list[ir.Var]:
    return [param, *find([param.ty.shape, param.ty.strides, param.ty.elem_offset], ir.Var)]


def _buffer_of(access: Any) -> ir.Var:
    return access.source if isinstance(access, ir.TensorLoad) else access.buffer


def _may_stray(func: tirx.PrimFunc) -> bool:
    """A quick test, which spares most static functions the rest."""
    indices = [access.indices for access in find(func.body, ACCESSES)]
    bindings = [b.iter_values for b in find(func.body, s_tir.SBlockRealize)]
    bindings += [binding.value for binding in find(func.body, (tirx.Bind, tirx.Let))]
    bindings += [node.b for node in find(func.body, DIVISIONS) if not is_float(node)]
    is_open = any(static(loop.extent) is None for loop in find(func.body, tirx.For))
    return is_open or bool(find([indices, bindings], ir.TensorLoad))


class _Slicer:
    def __init__(self, body: tirx.Stmt):
        self._body, self._analyzer = body, sym.Analyzer()
        self._from_data: set[ir.Var] = set()  # variables whose values depend on a tensor's
        self._open: set[ir.Var] = set()  # loops whose length is known only at run time
        for binding in find(body, (tirx.Bind, tirx.Let)):
            if self._is_data(binding.value):
                self._from_data.add(binding.var)
        for loop in find(body, tirx.For):
            if static(loop.extent) is None:
                self._open.add(loop.loop_var)
            span = ir.Range.from_min_extent(loop.min, loop.extent)
            self._analyzer.bind(loop.loop_var, span, allow_override=True)
        self._needed: set[ir.Var] = set()

    def checks(self) -> list[tirx.Stmt]:
        """Slice again until every buffer that the slice reads is also filled in it."""
        while True:
            steps = self._slice(self._body)
            read = {load.source for load in find(steps, ir.TensorLoad)}
            if read <= self._needed:
                return steps
            self._needed |= read

    def _slice(self, body: tirx.Stmt) -> list[tirx.Stmt]:
        kept: list[tirx.Stmt] = []
        for stmt in reversed(statements(body)):
            if isinstance(stmt, tirx.AllocBuffer | tirx.DeclBuffer):
                kept = [stmt, *kept] if stmt.buffer in variables(kept) else kept
            elif isinstance(stmt, tirx.Bind):
                binding = [stmt] if stmt.var in variables(kept) else []
                kept = [*self._assertions(stmt.value), *binding, *kept]
            else:
                kept = [*self._sliced(stmt), *kept]
        return kept

    def _sliced(self, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if isinstance(stmt, tirx.BufferStore):
            return self._assertions(stmt) + ([stmt] if stmt.buffer in self._needed else [])
        if isinstance(stmt, tirx.SeqStmt):
            return self._slice(stmt)
        if isinstance(stmt, tirx.AttrStmt):
            return self._slice(stmt.body)
        if isinstance(stmt, tirx.IfThenElse):
            then = self._slice(stmt.then_case)
            other = [] if stmt.else_case is None else self._slice(stmt.else_case)
            branch = tirx.IfThenElse(stmt.condition, sequence(then), sequence(other))
            return self._assertions(stmt.condition) + ([branch] if then or other else [])
        if isinstance(stmt, tirx.For) and (inner := self._slice(stmt.body)):
            if find(inner, (tirx.BufferStore, tirx.Bind, tirx.AllocBuffer, tirx.DeclBuffer)):
                return [_around(stmt, sequence(inner))]
            # Apart, each check is in only its own loops. LLVM takes minutes over them together.
            return [_around(stmt, key.key) for key in dict.fromkeys(map(StructuralKey, inner))]
        return []

    def _assertions(self, node: Any) -> list[tirx.Stmt]:
        """Inner accesses come first, since an outer one's index makes them."""
        found = []
        for access, guards in _guarded_accesses(node, ()):
            for holds, kind, cause in self._conditions(access):
                if not self._analyzer.can_prove(holds):
                    # Its signature has the kind and the text swapped.
                    check = tirx.AssertStmt(holds, ir.StringImm(kind), [ir.StringImm(cause)])
                    found.append(reduce(lambda s, c: tirx.IfThenElse(c, s, None), guards, check))
        return found

    def _conditions(self, access: Any) -> Iterator[tuple[ir.Expr, str, str]]:
        if isinstance(access, DIVISIONS):
            if not is_float(access) and access.ty.dtype.lanes == 1 and self._is_data(access.b):
                is_divisor = tirx.NE(access.b, constant_like(access.b, 0))
                yield is_divisor, "ValueError", "An integer is divided by zero."
            return
        for index, extent in zip(access.indices, _buffer_of(access).ty.shape, strict=True):
            if cause := self._doubt(index, extent):
                # In int32 it could wrap into range, where a kernel that counts in int64 would not.
                index, extent = widened(index), extent.astype("int64")
                yield tirx.And(index >= 0, index < extent), "IndexError", cause

    def _doubt(self, index: ir.Expr, extent: ir.Expr) -> str | None:
        size = static(extent)
        if index.ty.dtype.lanes > 1:
            return None
        if self._is_data(index):
            axis = "its axis" if size is None else f"an axis of size {size}"
            return f"An index is out of range for {axis}."
        if size is not None and variables(index) & self._open:
            return f"A length is out of range for an axis of size {size}."
        return None

    def _is_data(self, value: ir.Expr) -> bool:
        return any(tirx.is_buffer_var(v) or v in self._from_data for v in variables(value))


def _around(loop: tirx.For, body: tirx.Stmt) -> tirx.Stmt:
    if loop.loop_var not in variables(body) and not find(body, tirx.BufferStore):
        return tirx.IfThenElse(loop.extent > 0, body, None)
    var = ir.Var(loop.loop_var.name, loop.loop_var.ty)
    body = substitute(body, {loop.loop_var: var})
    return tirx.For(var, loop.min, loop.extent, tirx.ForKind.SERIAL, body, step=loop.step)


def _guarded_accesses(node: Any, guards: tuple[ir.Expr, ...]) -> Iterator[tuple[Any, Any]]:
    """Each access and division, with the conditions under which it is made, innermost first."""
    if isinstance(node, tirx.Let):
        yield from _guarded_accesses(node.value, guards)
        yield from _guarded_accesses(substitute(node.body, {node.var: node.value}), guards)
    elif isinstance(node, tirx.Select) or op_name(node) == "if_then_else":
        is_select = isinstance(node, tirx.Select)
        test, yes, no = (
            (node.condition, node.true_value, node.false_value) if is_select else node.args
        )
        yield from _guarded_accesses(test, guards)
        yield from _guarded_accesses(yes, (test, *guards))
        yield from _guarded_accesses(no, (tirx.Not(test), *guards))
    elif op_name(node) != "address_of":
        for name in ("a", "b", "value", "args", "indices"):
            child = getattr(node, name, None)
            for part in child if name in ("args", "indices") and child is not None else [child]:
                if isinstance(part, ir.Expr):
                    yield from _guarded_accesses(part, guards)
        if isinstance(node, (*ACCESSES, *DIVISIONS)):
            yield node, guards

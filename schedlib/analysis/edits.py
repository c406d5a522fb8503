"""Making TIR, and changed copies of it, in ways that this version of TVM does not expose."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, sym, tirx
from tvm.target import codegen

from schedlib.analysis.ir import dtype_of, is_empty, op_name, same, statements

Place = Callable[..., tuple[ir.Var, list[Any]]]
_PREFETCH = codegen.llvm_lookup_intrinsic_id("llvm.prefetch")


def rewrite(
    node: Any,
    kind: type | tuple[type, ...],
    change: Callable[[Any], Any],
    outermost_first: bool = False,
) -> Any:
    """`node` with `change` applied to every occurrence of a kind of node, innermost first.

    With `outermost_first`, the walk goes on inside what `change` returns.
    """
    return tvm_ffi.structural_map(node, (kind, change), order="pre" if outermost_first else "post")


def substitute(node: Any, values: Mapping[ir.Var, Any]) -> Any:
    return rewrite(node, ir.Var, lambda var: values.get(var, var)) if values else node


def move_accesses(node: Any, places: Mapping[ir.Var, Place]) -> Any:
    """`node` with each load and store of some buffers sent to `place(*indices)`."""

    def move(access: Any) -> Any:
        is_load = isinstance(access, ir.TensorLoad)
        if (place := places.get(access.source if is_load else access.buffer)) is None:
            return access
        buffer, indices = place(*access.indices)
        if is_load:
            return tirx.BufferLoad(buffer, indices)
        return tirx.BufferStore(buffer, access.value, indices)

    return rewrite(node, (ir.TensorLoad, tirx.BufferStore), move)


def computed_in_place(node: Any, stores: Iterable[tirx.BufferStore]) -> Any:
    """`node` with each load of what some elementwise stages store replaced by its value."""
    by_buffer = {store.buffer: store for store in stores}

    def computed(load: ir.TensorLoad) -> ir.Expr:
        if (store := by_buffer.get(load.source)) is None:
            return load
        pairs = zip(store.indices, load.indices, strict=True)
        value = rewrite(store.value, ir.TensorLoad, computed)
        return substitute(value, {var: at.astype(dtype_of(var)) for var, at in pairs})

    return rewrite(node, ir.TensorLoad, computed)


def with_buffer_moved(
    func: tirx.PrimFunc, old: ir.Var, new: ir.Var, place: Callable[[list[Any]], list[Any]]
) -> tirx.PrimFunc:
    """`func` with one buffer's elements in another, at reordered or shifted indices."""

    def move(region: tirx.BufferRegion) -> tirx.BufferRegion:
        if not region.source.same_as(old):
            return region
        starts = place([span.min for span in region.region])
        ends = place([span.min + span.extent for span in region.region])
        sizes = [sym.Analyzer().simplify(b - a) for a, b in zip(starts, ends, strict=True)]
        return tirx.BufferRegion(new, [*map(ir.Range.from_min_extent, starts, sizes)])

    def declare(block: s_tir.SBlock) -> s_tir.SBlock:
        regions = {"reads": [*map(move, block.reads)], "writes": [*map(move, block.writes)]}
        scratch = [new if buffer.same_as(old) else buffer for buffer in block.alloc_buffers]
        return with_parts(block, alloc_buffers=scratch, **regions)

    body = move_accesses(func.body, {old: lambda *at: (new, place(list(at)))})
    params = [new if param.same_as(old) else param for param in func.params]
    return tirx.PrimFunc(params, rewrite(body, s_tir.SBlock, declare), func.ret_type, func.attrs)


def constant_like(expr: ir.Expr, value: float) -> ir.Expr:
    return tirx.const(value, dtype_of(expr))


def sequence(stmts: Iterable[tirx.Stmt]) -> tirx.Stmt:
    flat = [inner for stmt in stmts for inner in statements(stmt) if not is_empty(inner)]
    if len(flat) > 1:
        return tirx.SeqStmt(flat)
    return flat[0] if flat else tirx.Evaluate(0)


def without_empty(stmt: tirx.Stmt) -> tirx.Stmt:
    """Without the loops that have nothing left to do."""

    def tidy(node: Any) -> tirx.Stmt:
        if isinstance(node, tirx.SeqStmt):
            return sequence(list(node.seq))
        return node.body if is_empty(node.body) else node

    return rewrite(stmt, (tirx.For, tirx.SeqStmt), tidy)


def stored(element: ir.TensorLoad, value: ir.Expr) -> tirx.BufferStore:
    return tirx.BufferStore(element.source, value, element.indices)


def prefetch(address: ir.Expr, offset: Any, cache_level: int = 2) -> tirx.Stmt:
    """From so many bytes on. It never faults, so it may look past a buffer's end."""
    reading, locality, data = 0, 4 - cache_level, 1
    ahead = tirx.handle_add_byte_offset(address, offset)
    call = tirx.call_llvm_intrin("void", "llvm.prefetch", ahead, reading, locality, data)
    return tirx.Evaluate(call)


def without_prefetches(stmt: tirx.Stmt) -> tirx.Stmt:
    def drop(hint: tirx.Evaluate) -> tirx.Stmt:
        is_call = op_name(hint.value) == "call_llvm_intrin"
        return tirx.Evaluate(0) if is_call and int(hint.value.args[0]) == _PREFETCH else hint

    return rewrite(stmt, tirx.Evaluate, drop)


def region_at(buffer: ir.Var, indices: Sequence[ir.Expr]) -> ir.TensorRegion:
    return tirx.BufferRegion(buffer, [ir.Range.from_min_extent(index, 1) for index in indices])


def with_parts(block: s_tir.SBlock, **changes: Any) -> s_tir.SBlock:
    """A block with some of its fields changed."""
    names = "iter_vars reads writes name_hint body init alloc_buffers match_buffers annotations"
    return s_tir.SBlock(**{name: getattr(block, name) for name in names.split()} | changes)


def in_root_block(body: tirx.Stmt, scratch: Sequence[ir.Var] = ()) -> tirx.Stmt:
    """Schedules, and Relax's analyses, expect one."""
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body, None, [*scratch]))


def with_stage(
    func: tirx.PrimFunc, position: int, inner: tirx.PrimFunc, buffers: Sequence[ir.Var]
) -> tirx.PrimFunc:
    """`func` with one stage replaced by those of `inner`, whose parameters stand for `buffers`.

    Where `inner` takes another shape, so does the result.
    """
    pairs = dict(zip(buffers, inner.params, strict=True))
    reshaped = {old: new for old, new in pairs.items() if not same(old.ty.shape, new.ty.shape)}
    root = func.body.block
    stages = substitute(inner.body, {pairs[old]: old for old in pairs.keys() - reshaped}).block
    nests = statements(root.body)
    nests[position] = stages.body
    body = in_root_block(sequence(nests), [*root.alloc_buffers, *stages.alloc_buffers])
    return tirx.PrimFunc([reshaped.get(p, p) for p in func.params], body, func.ret_type, func.attrs)

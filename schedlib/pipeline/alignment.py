"""Letting kernels read a model's inputs wherever they lie.

TVM's kernels want 64 bytes of alignment, and NumPy gives 16. A copy would take longer than a gather
or a sum does, and leave the whole input in one core's cache.
"""

from collections import defaultdict
from typing import Any

from tvm import ir, relax, tirx

from schedlib.analysis.edits import rewrite, substitute, without_prefetches
from schedlib.analysis.ir import (
    bytes_of,
    dtype_of,
    find,
    is_only_indexed,
    op_name,
    variables,
    written_parameters,
)
from schedlib.graph.regions import is_plain_call
from schedlib.pipeline.modules import with_functions

Reader = tuple[str, int]  # a PrimFunc, and the position of its parameter


def with_unaligned_inputs(mod: ir.IRModule) -> tuple[ir.IRModule, list[int]]:
    """And the positions of the inputs that now need only their elements' alignment."""
    readers = [_readers(mod, mod["main"], param) for param in mod["main"].params]
    positions: dict[str, set[int]] = defaultdict(set)
    for name, position in (reader for own in readers for reader in own or []):
        positions[name].add(position)
    loosened = {name: _loosened(mod[name], own) for name, own in positions.items()}
    return with_functions(mod, loosened), [i for i, own in enumerate(readers) if own is not None]


def _readers(mod: ir.IRModule, graph: relax.Function, tensor: ir.Var) -> list[Reader] | None:
    """None if its memory may go anywhere else, as to the caller or to a user's intrinsic."""
    views, found = {tensor}, []
    for binding in find(graph.body, relax.Binding):
        value = binding.value
        if isinstance(value, relax.If) or views.isdisjoint(variables(value)):
            continue
        if isinstance(value, ir.Var) or op_name(value) == "reshape":
            views.add(binding.var)
        elif (own := _passed_to(mod, value, views)) is not None:
            found += own
        else:
            return None
    results = variables([sequence.body for sequence in find(graph.body, relax.SeqExpr)])
    return found if views.isdisjoint(results) else None


def _passed_to(mod: ir.IRModule, call: Any, views: set[ir.Var]) -> list[Reader] | None:
    if op_name(call) == "shape_of":
        return []
    if is_plain_call(call) or op_name(call) == "call_tir_inplace":
        name, operands = call.args[0].name_hint, call.args[1].fields
        given = [position for position, operand in enumerate(operands) if operand in views]
        updated = call.attrs.inplace_indices if op_name(call) == "call_tir_inplace" else []
        is_plain = {*map(int, updated)}.isdisjoint(given) and all(
            _is_plainly_read(mod[name], position) for position in given
        )
        return [(name, position) for position in given] if is_plain else None
    if not (isinstance(call, ir.Call) and isinstance(call.op, ir.GlobalVar)):
        return None
    branch = mod[call.op]
    is_loop = any(call.op in cycle for cycle in relax.analysis.detect_recursion(mod))
    if is_loop or not isinstance(branch, relax.Function):
        return None
    pairs = zip(branch.params, call.args, strict=True)
    inner = [_readers(mod, branch, param) for param, x in pairs if views & variables(x)]
    return None if None in inner else [reader for own in inner for reader in own or []]


def _is_plainly_read(func: Any, position: int) -> bool:
    if not isinstance(func, tirx.PrimFunc) or relax.analysis.has_reshape_pattern(func):
        return False  # TVM makes a view of that.

    def unmasked(call: ir.Call) -> ir.Expr:
        is_masked = op_name(call) == "masked_load"
        return tirx.BufferLoad(call.args[0], list(call.args)[1:-1]) if is_masked else call

    body = rewrite(without_prefetches(func.body), ir.Call, unmasked)
    return position not in written_parameters(func) and is_only_indexed(body, func.params[position])


def _loosened(func: tirx.PrimFunc, positions: set[int]) -> tirx.PrimFunc:
    def loose(buffer: ir.Var) -> ir.Var:
        ty, dtype = buffer.ty, dtype_of(buffer)
        return tirx.decl_buffer(
            ty.shape,
            dtype,
            buffer.name,
            strides=ty.strides,
            elem_offset=ty.elem_offset,
            scope=buffer.scope(),
            data_alignment=bytes_of(dtype),
            layout=ty.layout,
        )

    return substitute(func, {func.params[i]: loose(func.params[i]) for i in positions})

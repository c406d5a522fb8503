"""Taking large constants out of a module, so that its bytecode asks for them by number."""

import tempfile
import uuid
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, tirx
from tvm.runtime import Module, Tensor

from schedlib.analysis.edits import substitute
from schedlib.analysis.ir import op_name, variables
from schedlib.base import ffi
from schedlib.base.tensors import memory_of, size_in_bytes
from schedlib.graph.rewriter import Graph, is_constant, rewrite_graph, with_arguments

# A weight is `ONE_WEIGHT(ALL_WEIGHTS(), number)`. The first name is TVM's.
ALL_WEIGHTS, ONE_WEIGHT = "get_params", "schedlib_weight"
_LEAST_BYTES = 2**14  # Asking takes a fraction of a microsecond on each call.
_MOST_WEIGHTS = 65_000  # Each is a section of an object file.
_SAMPLES = 256

tvm.register_global_func(ONE_WEIGHT, tvm.get_global_func(ffi.TUPLE_ITEM), override=True)


class _Weights:
    """Equal ones share a number, as in TVM's pool. A few bytes tell most of them apart."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._alike: dict[Any, list[int]] = defaultdict(list)

    def number(self, tensor: Tensor) -> int:
        memory = memory_of(tensor)
        sample = memory[:: len(memory) // _SAMPLES | 1].tobytes()
        alike = self._alike[tuple(tensor.shape), str(tensor.dtype), sample]
        for number in alike:
            if tvm_ffi.structural_equal(self.tensors[number], tensor):
                return number
        alike.append(len(self.tensors))
        self.tensors.append(tensor)
        return alike[-1]


def without_weights(mod: ir.IRModule) -> tuple[ir.IRModule, list[Tensor]]:
    """Only kernels' operands go: a file lends its memory, which no result may outlive."""
    weights, table = _Weights(), relax.Var("weights", relax.AnyType())

    def looked_up(graph: Graph, operand: ir.Expr) -> ir.Expr:
        if not _is_large(operand) or len(weights.tensors) == _MOST_WEIGHTS:
            return operand
        number = tirx.IntImm("int64", weights.number(operand.value))
        return graph.emit(relax.call_pure_packed(ONE_WEIGHT, table, number, ty_args=operand.ty))

    def pass_looked_up(graph: Graph, call: Any) -> ir.Expr | None:
        if op_name(call) not in ("call_tir", "call_tir_inplace"):
            return None
        callee, operands, *rest = call.args
        if not isinstance(operands, ir.Tuple) or not any(map(_is_large, operands.fields)):
            return None
        if _becomes_a_view(mod[callee]) or _is_written(call):
            return None
        fields = [looked_up(graph, operand) for operand in operands.fields]
        return with_arguments(call, [callee, ir.Tuple(fields), *rest])

    if ALL_WEIGHTS in mod or ONE_WEIGHT in mod:
        return mod, []
    changed = rewrite_graph(mod, pass_looked_up)
    for name, func in list(changed.functions_items()):
        if isinstance(func, relax.Function) and table in variables(func):
            changed[name] = _with_table(func, table)
    return changed if weights.tensors else mod, weights.tensors


def _with_table(func: relax.Function, placeholder: relax.Var) -> relax.Function:
    """It asks for all the weights once, ahead of its first kernel."""
    builder, table = relax.BlockBuilder(), relax.Var("weights", placeholder.ty)
    asked = builder.normalize(relax.call_pure_packed(ALL_WEIGHTS, ty_args=table.ty))
    old = substitute(func.body, {placeholder: table})
    blocks = [relax.BindingBlock([relax.VarBinding(table, asked)]), *old.blocks]
    body = builder.normalize(relax.SeqExpr(blocks, old.body))
    return relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)


def with_weights_attached(code: Module, weights: Sequence[Tensor]) -> Module:
    """A copy of the bytecode, with the same kernels, that runs in this process."""
    with tempfile.TemporaryDirectory() as folder:
        code.write_to_file(str(path := Path(folder, "bytecode")))
        attached = tvm.get_global_func(ffi.READ_BYTECODE)(str(path))
    for module in (*code.imports, _holder(weights)):
        attached.import_module(module)
    return attached


def _holder(weights: Sequence[Tensor]) -> Module:
    """TVM makes one only from the tensors in its global cache."""
    names = [uuid.uuid4().hex for _ in weights]
    put, drop, hold = map(tvm.get_global_func, (ffi.PUT_TENSOR, ffi.DROP_TENSOR, ffi.HOLD_TENSORS))
    try:
        for name, weight in zip(names, weights, strict=True):
            put(name, weight, False)
        return hold(names)
    finally:
        for name in names:
            drop(name)


def _is_large(value: ir.Expr) -> bool:
    return (
        is_constant(value) and size_in_bytes(value.value.shape, value.value.dtype) >= _LEAST_BYTES
    )


def _becomes_a_view(func: Any) -> bool:
    return isinstance(func, tirx.PrimFunc) and relax.analysis.has_reshape_pattern(func)


def _is_written(call: ir.Call) -> bool:
    written = call.attrs.inplace_indices if op_name(call) == "call_tir_inplace" else []
    return any(int(at) >= 0 and is_constant(call.args[1].fields[int(at)]) for at in written)

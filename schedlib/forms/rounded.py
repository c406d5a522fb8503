"""Under `precision="bfloat16"`: rounding each activation once, where it is made.

`prepare` rounds an operand for each product that reads it, and on a CPU with only a matrix unit
leaves it float32. Here a rounding moves up through views and scalings, into the epilogue of the
product before it, and all the products that read one value share it.
"""

from typing import Any

from tvm import ir, relax

from schedlib import graph
from schedlib.analysis.ir import find, op_name
from schedlib.graph.form import BFLOAT16_ROUGHNESS, Context, Form, Level, Rewrite
from schedlib.graph.halves import in_bfloat16
from schedlib.graph.rewriter import Graph, constant, rewrite_graph, with_arguments
from schedlib.intrinsics.micro_kernels import bfloat16, has_matrix_unit, multiplies_bfloat16
from schedlib.target.cpu import cpu_of

_VIEWS = ("reshape", "permute_dims")


def _rewrite(mod: ir.IRModule, context: Context) -> Rewrite | None:
    cpu = cpu_of(context.target)
    is_prepared_so = multiplies_bfloat16(cpu)
    if not is_prepared_so and not has_matrix_unit(cpu, bfloat16.TYPES[0]):
        return None
    source = graph.simplify(mod)
    rounded = rewrite_graph(source, in_bfloat16(has_instruction=True))
    mover = _Mover(rounded)
    moved = rewrite_graph(rounded, mover.visit)
    is_new = mover.has_saved if is_prepared_so else bool(mover.roundings)
    return Rewrite(moved, source=source) if is_new else None


ROUNDED_ONCE = Form(
    "rounded once",
    "bfloat16 between its products",
    Level.OPERATORS,
    _rewrite,
    precisions=("bfloat16",),
    roughness=BFLOAT16_ROUGHNESS,
)


class _Mover:
    def __init__(self, mod: ir.IRModule):
        blocks = enumerate(find(list(mod.functions.values()), relax.BindingBlock))
        # A rounding is not seen outside its block.
        self._block_of = {b.var: number for number, block in blocks for b in block.bindings}
        self.roundings: dict[tuple[int, ir.Expr], ir.Expr] = {}
        self.has_saved = False

    def visit(self, graph: Graph, call: Any) -> ir.Expr | None:
        is_rounding = op_name(call) == "astype" and str(call.ty.dtype) == "bfloat16"
        if not is_rounding or str(call.args[0].ty.dtype) != "float32":
            return None
        return self._rounded(graph, call.args[0])

    def _rounded(self, graph: Graph, value: ir.Expr) -> ir.Expr:
        if (key := (self._block_of[graph.binding], value)) in self.roundings:
            self.has_saved = True
            return self.roundings[key]
        source, scale, views = value, None, []
        if (product := graph.producer(value, "multiply")) and _is_number(product.args[1]):
            source, scale = product.args
        while view := next(filter(None, (graph.producer(source, name) for name in _VIEWS)), None):
            views.append(view)
            source = view.args[0]
        if not views:
            result = graph.emit(relax.op.astype(value, "bfloat16"))
        else:
            self.has_saved = True
            result = self._rounded(graph, source if scale is None else graph.emit(source * scale))
        for view in reversed(views):
            result = graph.emit(with_arguments(view, [result, *view.args[1:]]))
        return self.roundings.setdefault(key, result)


def _is_number(value: ir.Expr) -> bool:
    return (array := constant(value)) is not None and array.ndim == 0

"""The least integer divided by -1 wraps around. The instruction for it would end the process."""

from typing import Any

from tvm import ir, tirx

from schedlib.analysis.edits import constant_like, rewrite
from schedlib.analysis.effects import DIVISIONS
from schedlib.analysis.ir import dtype_of, find


def wrap_quotients(body: tirx.Stmt) -> tirx.Stmt:
    def wrapped(node: Any) -> ir.Expr:
        if not dtype_of(node).startswith("int") or not find(node.b, ir.TensorLoad):
            return node
        negates = tirx.EQ(node.b, constant_like(node.b, -1))
        result = type(node)(node.a, tirx.Select(negates, constant_like(node.b, 1), node.b))
        is_remainder = isinstance(node, tirx.Mod | tirx.FloorMod)
        return result if is_remainder else tirx.Select(negates, -node.a, result)

    return rewrite(body, DIVISIONS, wrapped)

"""Computing both sides of a condition where that is safe, and only there.

`Select` computes both, and so vectorizes. `if_then_else` computes one, lane by lane. TVM's scalar
code also spares a `Select`'s loads, so a function may rely on that to stay within an array.
"""

from tvm import ir, s_tir, tirx

from schedlib.analysis.edits import constant_like, rewrite, with_parts
from schedlib.analysis.effects import Speculation, branches, has_hidden_accesses
from schedlib.analysis.ir import analyzer_for, dtype_of, find, static, variables


def settle_conditionals(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite(rewrite(body, tirx.LT, _truth), s_tir.SBlock, _settled)


def _truth(test: tirx.LT) -> ir.Expr:
    """TOPI's `where` casts a condition to a number, and compares that with zero."""
    is_cast = isinstance(test.b, tirx.Cast) and dtype_of(test.b.value) == "bool"
    return test.b.value if is_cast and static(test.a) == 0 else test


def _settled(block: s_tir.SBlock) -> s_tir.SBlock:
    steps = find(block.body, (tirx.BufferStore, tirx.Bind))
    values = [step.value for step in steps]
    if not any(map(branches, find(values, (tirx.Select, ir.Call)))):
        return block
    if find(block.body, (tirx.For, tirx.IfThenElse, s_tir.SBlock)) or has_hidden_accesses(values):
        return block
    speculation = Speculation(values, analyzer_for(block))
    named = {step.var for step in steps if isinstance(step, tirx.Bind)}

    def settle(node: ir.Expr) -> ir.Expr:
        if (parts := branches(node)) is None:
            return node
        condition, *sides = parts
        # One on indices alone is a border, which the simplifier can often take out of the loop.
        is_on_data = find(condition, ir.TensorLoad) or variables(condition) & named
        if not (is_on_data or isinstance(node, tirx.Select)):
            return node
        return (tirx.Select if all(map(speculation.allows, sides)) else tirx.if_then_else)(*parts)

    return with_parts(block, body=rewrite(block.body, (tirx.Select, ir.Call), settle))


def select_for_truth(body: tirx.Stmt) -> tirx.Stmt:
    """TVM fails to bound a vector of comparisons that is cast to numbers, once it has a name."""

    def select(cast: tirx.Cast) -> ir.Expr:
        if dtype_of(cast.value) != "bool":
            return cast
        return tirx.Select(cast.value, constant_like(cast, 1), constant_like(cast, 0))

    return rewrite(body, tirx.Cast, select)

"""Cutting an axis where conditions on it change, as between the parts of a concatenation."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from tvm import ir, sym, tirx

from schedlib.analysis.affine import Affine
from schedlib.analysis.edits import constant_like, rewrite, substitute
from schedlib.analysis.effects import COMPARISONS
from schedlib.analysis.ir import find, op_name, static, variables


@dataclass(frozen=True)
class Piece:
    start: int
    end: int
    node: Any  # with no condition on the axis left in it


def pieces_of(node: Any, var: ir.Var, extent: int) -> list[Piece]:
    """Empty unless every such condition compares `var` with a number."""
    conditions = [c.args[0] for c in find(node, ir.Call) if op_name(c) == "if_then_else"]
    tests = [test for test in find(conditions, COMPARISONS) if var in variables(test)]
    cuts, analyzer = {0, extent}, sym.Analyzer()

    def at(test: ir.Expr, place: int) -> ir.Expr:
        return analyzer.simplify(substitute(test, {var: constant_like(var, place)}))

    for test in tests:
        form = Affine.of(tirx.Sub(test.a, test.b))
        if form.others or form.coefficients not in ({var: 1}, {var: -1}):
            return []
        root = -form.constant * form.coefficients[var]
        changes = (n for n in (root, root + 1) if 0 < n < extent)
        cuts |= {n for n in changes if static(at(test, n - 1)) != static(at(test, n))}

    def settled(start: int) -> Any:
        def decide(call: ir.Call) -> ir.Expr:
            if op_name(call) != "if_then_else" or var not in variables(call.args[0]):
                return call
            condition = rewrite(
                call.args[0], COMPARISONS, lambda t: at(t, start) if var in variables(t) else t
            )
            truth = static(condition := analyzer.simplify(condition))
            if truth is None:
                return tirx.if_then_else(condition, call.args[1], call.args[2])
            return call.args[1 if truth else 2]

        return rewrite(node, ir.Call, decide)

    edges = sorted(cuts)
    return [Piece(a, b, settled(a)) for a, b in pairwise(edges)]

"""Integer expressions as sums of terms, which is how strides and bounds are read."""

from dataclasses import dataclass

from tvm import ir, tirx

from schedlib.analysis.ir import static, variables


@dataclass(frozen=True)
class Affine:
    """Σ coefficient·variable + Σ coefficient·(anything else) + constant."""

    coefficients: dict[ir.Var, int]
    others: list[tuple[ir.Expr, int]]
    constant: int

    @classmethod
    def of(cls, expr: ir.Expr) -> "Affine":
        coefficients: dict[ir.Var, int] = {}
        others = []
        constant = 0
        pending = [(expr, 1)]
        while pending:
            node, scale = pending.pop()
            if isinstance(node, tirx.IntImm):
                constant += scale * node.value
            elif isinstance(node, ir.Var):
                coefficients[node] = coefficients.get(node, 0) + scale
            elif isinstance(node, tirx.Add):
                pending += [(node.b, scale), (node.a, scale)]
            elif isinstance(node, tirx.Sub):
                pending += [(node.b, -scale), (node.a, scale)]
            elif isinstance(node, tirx.Mul) and (factor := static(node.b)) is not None:
                pending.append((node.a, scale * factor))
            elif isinstance(node, tirx.Mul) and (factor := static(node.a)) is not None:
                pending.append((node.b, scale * factor))
            else:
                others.append((node, scale))
        return cls({var: c for var, c in coefficients.items() if c}, others, constant)

    def nonlinear_variables(self) -> set[ir.Var]:
        return variables([node for node, _ in self.others]) if self.others else set()

    def coefficient(self, var: ir.Var) -> int | None:
        """How far the value moves when `var` grows by one, if that is a constant."""
        return None if var in self.nonlinear_variables() else self.coefficients.get(var, 0)

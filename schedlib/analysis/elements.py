"""Any element of a function's buffers as one expression, with elementwise stages written out."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from tvm import ir, sym, tirx

from schedlib.analysis.edits import constant_like, rewrite, substitute
from schedlib.analysis.ir import chained_by, distinct, dtype_of, find, same, static
from schedlib.analysis.stages import Stage
from schedlib.base.errors import DoesNotFit

_MOST_LOADS = 256  # A chain of reuse grows exponentially when it is written out.


class Elements:
    """What is left in its expressions are loads of inputs, and of the results of reductions."""

    def __init__(self, stages: Sequence[Stage]):
        if not all(isinstance(stage.block.body, tirx.BufferStore) for stage in stages):
            raise DoesNotFit("one of its stages is more than one store")
        self._stages = {stage.block.body.buffer: stage for stage in stages}
        self._analyzer = sym.Analyzer()

    def index(self, name: str, extent: ir.Expr) -> ir.Var:
        var = ir.Var(name, dtype_of(extent))
        self._analyzer.bind(var, ir.Range(extent))
        return var

    def value(self, load: ir.TensorLoad) -> ir.Expr:
        indices = [self._simplified(index) for index in load.indices]
        stage = self._stages.get(load.source)
        if stage is None or stage.is_reduction:
            return tirx.BufferLoad(load.source, indices)
        return self._written_out(stage, stage.block.body.value, indices)

    def reductions(self, expr: ir.Expr) -> list[ir.TensorLoad]:
        """The different results of reductions that an expression reads."""
        return distinct(load for load in find(expr, ir.TensorLoad) if load.source in self._stages)

    def stage(self, load: ir.TensorLoad) -> Stage:
        return self._stages[load.source]

    def term(self, load: ir.TensorLoad, step: ir.Var) -> ir.Expr:
        """What one step adds to a reduction that has one axis."""
        stage = self.stage(load)
        term = substitute(stage.block.body.value.b, {stage.reduced[0].var: step})
        return self._written_out(stage, term, load.indices)

    def _written_out(self, stage: Stage, value: ir.Expr, indices: Sequence[ir.Expr]) -> ir.Expr:
        units = [v.var for v in stage.block.iter_vars if static(v.dom.extent) == 1]
        places = {var: constant_like(var, 0) for var in units}
        for var, index in zip(stage.writes[0].indices, indices, strict=True):
            if isinstance(var, ir.Var):
                places[var] = index.astype(dtype_of(var))
        value = rewrite(substitute(value, places), ir.TensorLoad, self.value)
        if len(find(value, ir.TensorLoad)) > _MOST_LOADS:
            raise DoesNotFit("its elementwise stages are too long to write out")
        return value

    def _simplified(self, index: ir.Expr) -> ir.Expr:
        if isinstance(index, ir.Var | tirx.IntImm):
            return index
        index = rewrite(index, (tirx.FloorDiv, tirx.FloorMod), self._divided)
        return self._analyzer.simplify(index)

    def _divided(self, division: Any) -> ir.Expr:
        """A reshape spells `i` as `(b·n + i) % n`, which TVM cannot undo if `n` is a symbol."""
        divisor, zero = division.b, constant_like(division, 0)
        if static(divisor) is not None:
            return division
        whole, rest = zero, zero
        for addend in chained_by(tirx.Add, division.a):
            factors = chained_by(tirx.Mul, addend)
            for own in chained_by(tirx.Mul, divisor):
                at = next((n for n, factor in enumerate(factors) if same(factor, own)), None)
                if at is None:
                    rest += addend
                    break
                factors[at] = constant_like(own, 1)
            else:
                whole += reduce(lambda a, b: a * b, factors)
        rest = self._analyzer.simplify(rest)
        tests = (rest >= 0, rest < divisor)
        if all(self._analyzer.can_prove(t, sym.ProofStrength.SYMBOLIC_BOUND) for t in tests):
            return whole if isinstance(division, tirx.FloorDiv) else rest
        return division

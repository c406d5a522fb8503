"""The regions in which a rewritten graph differs from the graph that it was made from.

A rewrite keeps the variable of each value that it still computes. A region runs from such values to
the next one that is computed in another way. So no rewrite has to say what it replaces.
"""

import math
from dataclasses import dataclass
from typing import Any

from tvm import ir, relax
from tvm_ffi import StructuralKey

from schedlib.analysis.edits import rewrite, substitute
from schedlib.analysis.ir import find, op_name, same
from schedlib.analysis.stages import guess
from schedlib.graph.rewriter import shape_of


@dataclass(eq=False)
class Region:
    """Two modules whose `main` should give the same results for the same inputs."""

    before: ir.IRModule
    after: ir.IRModule
    name: str  # of the last call that it replaces
    elements: int  # of the tensors that it reads and makes
    count: int = 1  # of the regions that differ from it only in their constants


def changed_regions(before: ir.IRModule, after: ir.IRModule) -> list[Region]:
    """Largest first."""
    found: dict[StructuralKey, Region] = {}
    for variable, func in before.functions_items():
        if not isinstance(func, relax.Function) or variable.name_hint not in after:
            continue
        result = relax.Var("result", func.ret_ty)
        old, new = (_Side(mod, variable.name_hint, result) for mod in (before, after))
        for end in (var for var in old.values if var in new.values and _differs(var, old, new)):
            region = _region(end, old, new)
            mains = [region.before["main"], region.after["main"]]
            key = StructuralKey(rewrite(mains, ir.GenericConst, lambda c: ir.StringImm(str(c.ty))))
            if found.setdefault(key, region) is not region:
                found[key].count += 1
    return sorted(found.values(), key=lambda region: -region.elements * region.count)


class _Side:
    def __init__(self, mod: ir.IRModule, name: str, result: ir.Var):
        body = mod[name].body
        self.mod, bindings = mod, find(body, relax.VarBinding)
        self.values = {b.var: b.value for b in bindings if not find(b.value, relax.SeqExpr)}
        self.values[result] = body.body
        self.places = {b.var: place for place, b in enumerate(find(body, relax.Binding))}

    def callees(self, values: Any) -> dict[ir.GlobalVar, Any]:
        return {callee: self.mod[callee] for callee in find(values, ir.GlobalVar)}

    def slice(self, end: ir.Var, inner: set[ir.Var]) -> tuple[list[ir.Var], list[ir.Var]]:
        """What leads to `end` through `inner` variables, in order, and what that starts from."""
        steps, starts = [end], dict[ir.Var, None]()
        for step in steps:
            for var in find(self.values[step], ir.Var):
                if var in self.values and var in inner:
                    steps += [] if any(map(var.same_as, steps)) else [var]
                elif not isinstance(var.ty, ir.PrimType):
                    starts[var] = None
        return [*sorted(steps[1:], key=self.places.__getitem__), end], [*starts]

    def module(self, steps: list[ir.Var], inputs: list[ir.Var]) -> ir.IRModule:
        names = {var: relax.Var("x", var.ty) for var in inputs}
        values = [self.values[step] for step in steps]
        builder = relax.BlockBuilder(ir.IRModule(self.callees(values)))
        with builder.function("main", [*names.values()]):
            with builder.dataflow():
                for step, value in zip(steps, values, strict=True):
                    names[step] = builder.emit(substitute(value, names))
                result = builder.emit_output(names[steps[-1]])
            builder.emit_func_output(result)
        return builder.get()


def _differs(var: ir.Var, old: _Side, new: _Side) -> bool:
    mine, theirs = ([s.values[var], *s.callees(s.values[var]).values()] for s in (old, new))
    return not same(mine, theirs)


def _region(end: ir.Var, old: _Side, new: _Side) -> Region:
    """If one side reads a value and the other what it is made from, both start from that."""
    inner = old.values.keys() ^ new.values.keys()

    def place(var: ir.Var) -> int:
        return old.places.get(var, -1)

    while True:
        (steps, starts), (new_steps, new_starts) = old.slice(end, inner), new.slice(end, inner)
        inputs, odd = [*dict.fromkeys(starts + new_starts)], set(starts) ^ set(new_starts)
        made = [var for var in inputs if var in old.values]
        later = [var for var in made if odd and place(var) > min(map(place, odd))]
        choices = (
            [v for v in made if shape_of(v) is None] or [v for v in later if v in odd] or later
        )
        if not choices:
            break
        inner.add(max(choices, key=place))
    values = [old.values[step] for step in steps]
    tensors = [*inputs, *steps, *find(values, ir.GenericConst)]
    shapes = [shape_of(tensor) or [] for tensor in tensors]
    # An extent such as 4·n defines no symbol, so each gets an input of its own.
    numbers = [x for t in find(values, ir.Tuple) for x in t.fields if isinstance(x.ty, ir.PrimType)]
    symbols = [
        var for var in dict.fromkeys(find([shapes, numbers], ir.Var)) if var not in old.values
    ]
    inputs = [*(relax.Var("size", relax.TensorType([n], "bool")) for n in symbols), *inputs]
    names = [callee.name_hint for callee in old.callees(values)] or [*map(op_name, values)]
    elements = sum(math.prod(map(guess, shape)) for shape in shapes)
    return Region(old.module(steps, inputs), new.module(new_steps, inputs), names[-1], elements)

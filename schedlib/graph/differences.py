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
from schedlib.analysis.ir import find, op_name, same, variables
from schedlib.analysis.stages import guess
from schedlib.graph.rewriter import shape_of

SIZE = "size"  # the name of each input that only gives a symbol its value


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
        self.batches = variables([(shape_of(param) or [])[:1] for param in mod[name].params])
        self.places = {b.var: place for place, b in enumerate(find(body, relax.Binding))}

    def callees(self, values: Any) -> dict[ir.GlobalVar, Any]:
        return {callee: self.mod[callee] for callee in find(values, ir.GlobalVar)}

    def slice(self, end: ir.Var, inner: set[ir.Var]) -> tuple[list[ir.Var], list[ir.Var]]:
        """What leads to `end` through `inner` variables, in order, and what that starts from."""
        steps, starts, pending = set[ir.Var](), dict[ir.Var, None](), [end]
        while pending:
            for var in find(self.values[pending.pop()], ir.Var):
                if var in self.values and var in inner:
                    pending += [] if var in steps else [var]
                    steps.add(var)
                elif not isinstance(var.ty, ir.PrimType):
                    starts[var] = None
        return [*sorted(steps, key=self.places.__getitem__), end], [*starts]

    def module(self, steps: list[ir.Var], inputs: list[ir.Var], sizes: list[Any]) -> ir.IRModule:
        names = {var: relax.Var("x", var.ty) for var in inputs}
        values = [self.values[step] for step in steps]
        builder = relax.BlockBuilder(ir.IRModule(self.callees(values)))
        with builder.function("main", [*(relax.Var(SIZE, ty) for ty in sizes), *names.values()]):
            with builder.dataflow():
                for step, value in zip(steps, values, strict=True):
                    names[step] = builder.emit(substitute(value, names))
                result = builder.emit_output(names[steps[-1]])
            builder.emit_func_output(result)
        return builder.get()


def _differs(var: ir.Var, old: _Side, new: _Side) -> bool:
    mine, theirs = ([s.values[var], *s.callees(s.values[var]).values()] for s in (old, new))
    return not same(mine, theirs)


def _to_look_past(starts: list[ir.Var], new_starts: list[ir.Var], old: _Side) -> ir.Var | None:
    """Inputs are made up one by one, so neither side may get a value that the other works out."""
    made = sorted({*starts, *new_starts} & old.values.keys(), key=old.places.__getitem__)
    if shapeless := [var for var in made if shape_of(var) is None]:
        return shapeless[-1]
    dropped, added = set(starts) - set(new_starts), set(new_starts) - set(starts)
    if not dropped.isdisjoint(made):
        return [var for var in made if var in dropped | added][-1]
    between = old.values.keys() - added
    return next((v for v in made if added and added & {*old.slice(v, between)[1]}), None)


def _region(end: ir.Var, old: _Side, new: _Side) -> Region:
    inner = old.values.keys() ^ new.values.keys()
    while True:
        (steps, starts), (new_steps, new_starts) = old.slice(end, inner), new.slice(end, inner)
        if (passed := _to_look_past(starts, new_starts, old)) is None:
            break
        inner.add(passed)
    values = [old.values[step] for step in steps]
    inputs = [*dict.fromkeys(starts + new_starts)]
    shapes = [shape_of(x) or [] for x in [*inputs, *steps, *find(values, ir.GenericConst)]]
    numbers = [x for t in find(values, ir.Tuple) for x in t.fields if isinstance(x.ty, ir.PrimType)]
    symbols = [v for v in dict.fromkeys(find([shapes, numbers], ir.Var)) if v not in old.values]
    # An extent such as 4·n defines no symbol, so each gets an input, where only a batch is first.
    sizes = [relax.TensorType([n] if n in old.batches else [1, n], "bool") for n in symbols]
    sides = old.module(steps, inputs, sizes), new.module(new_steps, inputs, sizes)
    names = [callee.name_hint for callee in old.callees(values)] or [*map(op_name, values)]
    elements = sum(math.prod(map(guess, shape)) for shape in shapes)
    return Region(*sides, names[-1], elements)

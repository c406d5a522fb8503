"""Putting each `match_cast` back ahead of the kernels that rely on it.

TVM's fusion sorts a block by its tensors alone. A kernel can then come before the cast that gives
one of its sizes a value, or that checks one.
"""

from tvm import ir, relax

from schedlib.analysis.ir import find, variables


def casts_first(mod: ir.IRModule) -> ir.IRModule:
    mod = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function) and find(func.body, relax.MatchCast):
            known = variables([param.ty for param in func.params])
            body = relax.SeqExpr([_sorted(b, known) for b in func.body.blocks], func.body.body)
            body = relax.BlockBuilder().normalize(body)
            mod[name] = relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)
    return mod


def _sorted(block: relax.BindingBlock, known: set[ir.Var]) -> relax.BindingBlock:
    """`known` gains the sizes that the block defines."""
    bindings = list(block.bindings)
    source = {binding.var: i for i, binding in enumerate(bindings)}
    casts = [i for i, binding in enumerate(bindings) if isinstance(binding, relax.MatchCast)]
    for i in casts:
        for symbol in _matched(bindings[i].ty) - known - variables(bindings[i].value.ty):
            source.setdefault(symbol, i)
    known |= source.keys()
    if not isinstance(block, relax.DataflowBlock):
        return block
    needs = [
        sorted({source[v] for v in variables([b.value, b.var.ty]) if v in source} - {i})
        for i, b in enumerate(bindings)
    ]
    order: dict[int, None] = {}
    for first in [*sorted(casts, key=lambda i: len(needs[i]) > 0), *range(len(bindings))]:
        path = [first]
        while path:
            earlier = next((i for i in needs[path[-1]] if i not in order and i not in path), None)
            if earlier is None:
                order[path.pop()] = None
            else:
                path.append(earlier)
    return relax.DataflowBlock([bindings[i] for i in order])


def _matched(ty: ir.Type) -> set[ir.Var]:
    """The sizes that stand alone in a type, which are those that a cast can define."""
    if isinstance(ty, relax.TupleType):
        return set().union(*map(_matched, ty.fields))
    extents = getattr(getattr(ty, "shape", ty), "values", None)
    return {extent for extent in extents or [] if isinstance(extent, ir.Var)}

"""Giving each branch of an `If` a function of its own, since TVM fuses nothing that is nested."""

from typing import Any

from tvm import ir, relax

from schedlib.analysis.edits import rewrite
from schedlib.analysis.ir import find


def with_branches_lifted(mod: ir.IRModule) -> ir.IRModule:
    functions = {name: f for name, f in mod.functions_items() if _has_branches(f)}
    if not functions:
        return mod
    builder = relax.BlockBuilder(mod)
    for name, func in functions.items():
        builder.update_func(name, _lifted(builder, func))
    return builder.get()


def with_plain_branches(mod: ir.IRModule) -> ir.IRModule:
    """`ConvertToDataflow` makes a dataflow block even of a branch's one call."""

    def plain(choice: relax.If) -> relax.If:
        return rewrite(
            choice, relax.DataflowBlock, lambda block: relax.BindingBlock(block.bindings)
        )

    for name, func in list(mod.functions_items()):
        if _has_branches(func):
            (mod := mod.clone())[name] = rewrite(func, relax.If, plain)
    return mod


def _has_branches(func: Any) -> bool:
    return isinstance(func, relax.Function) and bool(find(func.body, relax.If))


def _lifted(builder: relax.BlockBuilder, func: relax.Function) -> relax.Function:
    known, blocks = set(_symbols([param.ty for param in func.params])), []
    for block in func.body.blocks:
        bindings = []
        for binding in block.bindings:
            if isinstance(choice := binding.value, relax.If):
                sides = (
                    _as_call(builder, x, known) for x in (choice.true_branch, choice.false_branch)
                )
                binding = relax.VarBinding(binding.var, relax.If(choice.cond, *sides))
            known.update(_symbols(binding.var.ty))
            bindings.append(binding)
        blocks.append(type(block)(bindings))
    body = relax.SeqExpr(blocks, func.body.body)
    return builder.normalize(
        relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)
    )


def _as_call(builder: relax.BlockBuilder, branch: relax.SeqExpr, known: set[ir.Var]) -> ir.Expr:
    calls = [
        call
        for call in find(branch, ir.Call)
        if isinstance(call.ty, relax.TensorType | relax.TupleType)
    ]
    if len(find(branch, relax.Binding)) <= 1 and all(isinstance(c.op, ir.GlobalVar) for c in calls):
        return branch
    sizes, values = [s for s in _symbols(branch) if s in known], relax.analysis.free_vars(branch)
    values = [value for value in values if not isinstance(value.ty, ir.PrimType)]
    params = [relax.Var("sizes", relax.ShapeType(sizes)), *values]
    is_pure = not relax.analysis.contains_impure_call(branch)
    func = relax.utils.copy_with_new_vars(relax.Function(params, branch, branch.ty, is_pure))
    name = builder.add_func(_lifted(builder, func), "branch")
    return name(relax.ShapeExpr(sizes), *values)


def _symbols(node: Any) -> list[ir.Var]:
    return [var for var in dict.fromkeys(find(node, ir.Var)) if isinstance(var.ty, ir.PrimType)]

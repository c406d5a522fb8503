"""Giving a language model's key-value cache a fixed capacity, so that it grows in place."""

from typing import Any

from tvm import ir, relax, te, tirx

from schedlib.analysis.edits import in_root_block, sequence, substitute
from schedlib.analysis.ir import find, op_name, variables
from schedlib.base import marks, signature
from schedlib.base.errors import SchedlibError
from schedlib.graph.rewriter import Graph, rewrite_graph, shape_of

LENGTH = "cache_length"
_TO_SHAPE = "vm.builtin.tensor_to_shape"  # The operator would give the length a second symbol.


def with_fixed_cache(mod: ir.IRModule, capacity: int) -> ir.IRModule:
    mod = relax.transform.ConvertToDataflow(min_size=1)(mod)
    mod = relax.transform.CanonicalizeBindings()(mod)
    main = mod["main"]
    results = _results(main)
    grown = _growing_inputs(main, results)
    lengths = list(dict.fromkeys((shape_of(cache) or [])[axis] for cache, axis in grown.values()))
    if len(lengths) > 1:  # `Dim.DYNAMIC` gives each cache a symbol of its own.
        mod["main"] = substitute(main, dict.fromkeys(lengths[1:], lengths[0]))
        return with_fixed_cache(relax.transform.Normalize()(mod), capacity)
    if not lengths:
        raise SchedlibError(
            "The model has no key-value cache: no input of open length is only concatenated "
            "with new entries, and then returned. Export it with its past keys and values."
        )
    (past,), axes = lengths, dict(grown.values())
    params = {param: _retyped(param, past, axes.get(param), capacity) for param in main.params}
    updated: dict[ir.Var, ir.Expr] = {}

    def in_place(graph: Graph, call: Any) -> ir.Expr | None:
        if graph.binding not in grown:
            return None
        (old, axis), new = grown[graph.binding], call.args[0].fields[1]
        cache = params[old]
        append = graph.builder.add_func(_appending(cache, new, axis), "append_to_cache")
        update = relax.call_tir_inplace(append, [cache, new, past], 0, cache.ty)
        updated[graph.binding] = graph.keep(graph.emit(update))
        return graph.builder.call_te(
            lambda x, shape: te.compute(shape, lambda *at: x(*at), "filled"),
            updated[graph.binding],
            shape_of(call),
            primfunc_name_hint="filled_cache",
        )

    mod = rewrite_graph(
        mod, in_place, "main", lambda: relax.Tuple([updated.get(v, r) for r, v in results])
    )
    builder, length = relax.BlockBuilder(mod), relax.Var(LENGTH, relax.TensorType([1], "int64"))
    attrs = dict(main.attrs.items())
    if names := attrs.get(signature.INPUT_NAMES):
        attrs[signature.INPUT_NAMES] = [*names, LENGTH]
    inputs = [old.same_as for old in main.params]
    attrs[signature.IN_PLACE] = [
        [[is_it(grown[var][0]) for is_it in inputs].index(True), position]
        for position, (_, var) in enumerate(results)
        if var in grown
    ]
    check = builder.add_func(_checking(capacity), "check_cache_length")
    checked = builder.normalize(relax.call_tir(check, [length], length.ty))
    sizes = [relax.Var("checked", length.ty), relax.Var("sizes", relax.ShapeType(ndim=1))]
    start = [
        relax.VarBinding(sizes[0], checked),
        relax.VarBinding(
            sizes[1],
            builder.normalize(relax.call_pure_packed(_TO_SHAPE, sizes[0], ty_args=sizes[1].ty)),
        ),
        relax.MatchCast(relax.Var("past", ty := relax.ShapeType([past])), sizes[1], ty),
        *(
            relax.MatchCast(old, new, old.ty)
            for old, new in params.items()
            if old not in axes and not old.same_as(new)
        ),
    ]
    body = mod["main"].body
    body = builder.normalize(relax.SeqExpr([relax.BindingBlock(start), *body.blocks], body.body))
    func = relax.Function(
        [*params.values(), length], body, None, main.is_pure, ir.make_node("ir.DictAttrs", **attrs)
    )
    builder.update_func(mod.get_global_var("main"), func)
    return builder.get()


def _results(main: relax.Function) -> list[tuple[ir.Expr, ir.Expr]]:
    """Each output, and the variable that holds it once aliases and casts are seen through."""
    bound = {binding.var: binding.value for binding in find(main.body, relax.Binding)}

    def source(value: ir.Expr) -> ir.Expr:
        return source(bound[value]) if isinstance(bound.get(value), ir.Var) else value

    whole = bound.get(source(main.body.body), main.body.body)
    return [(x, source(x)) for x in (whole.fields if isinstance(whole, ir.Tuple) else [])]


def _growing_inputs(
    main: relax.Function, results: list[tuple[ir.Expr, ir.Expr]]
) -> dict[ir.Var, tuple[ir.Var, int]]:
    """By the concatenation that grows it: an input, and its axis of length."""
    bindings, found = find(main.body, relax.Binding), {}
    uses = [var for binding in bindings for var in find(binding.value, ir.Var)]
    for binding in bindings:
        call = binding.value
        if op_name(call) != "concat" or not any(binding.var.same_as(v) for _, v in results):
            continue
        first, *others = getattr(call.args[0], "fields", [None])
        if len(others) != 1 or first not in set(main.params) or shape_of(call) is None:
            continue
        axis = call.attrs.axis % call.ty.ndim
        is_open = isinstance((shape_of(first) or [])[axis], ir.Var)
        if is_open and sum(map(first.same_as, uses)) == 1:
            found[binding.var] = first, axis
    return found


def _retyped(param: ir.Var, past: ir.Var, axis: int | None, capacity: int) -> ir.Var:
    """No input's shape says the length any more. One that follows from it is checked later."""
    if past not in variables(shape := shape_of(param) or []):
        return param
    shape = [
        ir.Var(f"{param.name}_{d}", "int64") if past in variables(n) else n
        for d, n in enumerate(shape)
    ]
    if axis is not None:
        shape[axis] = capacity
    return relax.Var(param.name, relax.TensorType(shape, param.ty.dtype))


def _appending(cache: ir.Var, new: ir.Expr, axis: int) -> tirx.PrimFunc:
    shape = [n if isinstance(n, tirx.IntImm) else ir.Var("n", "int64") for n in shape_of(new) or []]
    capacity, past = (shape_of(cache) or [])[axis], ir.Var("past", "int64")
    whole, added = (
        tirx.decl_buffer(extents, str(new.ty.dtype), name, layout=None)
        for name, extents in (
            ("cache", [*shape[:axis], capacity, *shape[axis + 1 :]]),
            ("new", shape),
        )
    )
    at = [ir.Var("i", "int64") for _ in shape]
    copy = tirx.BufferStore(whole, added[tuple(at)], [*at[:axis], past + at[axis], *at[axis + 1 :]])
    for var, extent in zip(at[::-1], shape[::-1], strict=True):
        copy = tirx.For(var, tirx.const(0, "int64"), extent, tirx.ForKind.SERIAL, copy)
    fits = _asserted(
        past + shape[axis] <= capacity, f"The cache is full: it holds {capacity.value} tokens."
    )
    return _finished([whole, added, past], sequence([fits, copy]))


def _checking(capacity: int) -> tirx.PrimFunc:
    given, checked = (
        tirx.decl_buffer([tirx.const(1, "int64")], "int64", "x", layout=None) for _ in range(2)
    )
    fits = _asserted(
        tirx.And(given[0] >= 0, given[0] <= capacity), f"{LENGTH} must be from 0 to {capacity}."
    )
    return _finished([given, checked], sequence([fits, tirx.BufferStore(checked, given[0], [0])]))


def _asserted(condition: ir.Expr, message: str) -> tirx.Stmt:
    return tirx.AssertStmt(condition, ir.StringImm("IndexError"), [ir.StringImm(message)])


def _finished(params: list[ir.Var], body: tirx.Stmt) -> tirx.PrimFunc:
    attrs = {"tirx.is_scheduled": True, "tirx.noalias": True, "op_pattern": marks.OPAQUE_PATTERN}
    return tirx.PrimFunc(params, in_root_block(body)).with_attr(attrs | {"s_tir": True})

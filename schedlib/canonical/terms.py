"""Finding the terms that a compute repeats, and naming them so that each is computed once."""

from collections import Counter
from dataclasses import replace

from tvm import ir, tirx
from tvm_ffi import StructuralKey

from schedlib.analysis.edits import rewrite, substitute
from schedlib.analysis.effects import OPERATIONS, Speculation, has_costly_call, is_costly_call
from schedlib.analysis.ir import distinct, find, variables
from schedlib.analysis.reducers import split_updates
from schedlib.analysis.stages import Stage
from schedlib.canonical.computes import Compute, Values

# TVM's passes recurse, and some take time that is more than linear in an expression's depth.
_MAX_DEPTH = 24


def repeats_a_call(stage: Stage) -> bool:
    """Whether the outputs of a reducer, other than sums and maxima, share an `exp` or the like."""
    if len(stage.writes) < 2 or not stage.is_costly or split_updates(stage.block.body):
        return False
    calls = [*filter(is_costly_call, find(stage.block.body, ir.Call))]
    return len(distinct(calls)) < len(calls)


def share_terms(compute: Compute) -> Compute:
    """Its terms are exactly those that are used twice, or that cut a deep expression."""
    terms, values = _numbered(compute)
    # TVM, and the steps that vectorize reductions, know the usual reducers only when written out.
    is_cheap = not has_costly_call([*terms.values()])
    is_usual = compute.reduced and (is_cheap or split_updates(compute.update()))
    uses = Counter(find([*values.values()], ir.Var))
    for name in reversed(terms):
        if uses[name]:
            uses.update(find(terms[name], ir.Var))
    kept: Values = {}
    inlined: Values = {}
    depths: dict[ir.Var, int] = {}
    for name, term in terms.items():
        depth = 1 + max((depths.get(var, 0) for var in variables(term)), default=0)
        if is_usual or (uses[name] == 1 and depth < _MAX_DEPTH):
            inlined[name], depths[name] = substitute(term, inlined), depth
        elif uses[name]:
            kept[name] = substitute(term, inlined)
    values = {buffer: substitute(value, inlined) for buffer, value in values.items()}
    return replace(compute, terms=kept, values=values)


def _numbered(compute: Compute) -> tuple[Values, Values]:
    """(terms, values), with one term for each distinct operation on data.

    Indices stay written out, since they are what the analysis reads. So does what may be computed
    only under its condition.
    """
    expressions = [*compute.terms.values(), *compute.values.values()]
    speculation = Speculation(expressions, compute.analyzer())
    let_bound = {let.var for let in find(expressions, tirx.Let)}
    terms: Values = {}
    names: dict[StructuralKey, ir.Var] = {}
    aliases: Values = {}

    def named(term: ir.Expr) -> ir.Var:
        name = names.setdefault(StructuralKey(term), ir.Var("term", term.ty))
        terms[name] = term
        return name

    def is_on_data(node: ir.Expr) -> bool:
        reads = any(var in terms or tirx.is_buffer_var(var) for var in variables(node))
        return reads or is_costly_call(node)

    def written_out(index: ir.Expr) -> ir.Expr:
        return rewrite(index, ir.Var, lambda v: written_out(terms[v]) if v in terms else v)

    def number(node: ir.Expr) -> ir.Expr:
        if isinstance(node, ir.Var):
            return aliases.get(node, node)
        if isinstance(node, ir.TensorLoad):
            return tirx.BufferLoad(node.source, [*map(written_out, node.indices)])
        is_free = is_on_data(node) and not variables(node) & let_bound
        return named(node) if is_free and speculation.allows(node) else node

    kinds = (ir.Var, ir.TensorLoad, *OPERATIONS)
    for name, term in compute.terms.items():
        term = rewrite(term, kinds, number)
        aliases[name] = named(term) if isinstance(term, OPERATIONS) and is_on_data(term) else term
    values = {buffer: rewrite(value, kinds, number) for buffer, value in compute.values.items()}
    return terms, values

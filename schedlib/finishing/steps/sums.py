"""Adding a term's products to its accumulator one at a time, so that each is a single FMA."""

from tvm import ir, tirx

from schedlib.analysis.edits import rewrite, sequence, stored
from schedlib.analysis.ir import dtype_of, element_of, is_float
from schedlib.analysis.reducers import split_updates, updates


def chain_products(body: tirx.Stmt) -> tirx.Stmt:
    """`sum + (a·b + c·d)` becomes `(sum + a·b) + c·d`, in reductions with several outputs."""

    def chain(block: tirx.SeqStmt) -> tirx.Stmt:
        parts = split_updates(block) if isinstance(block.seq[0], tirx.Bind) else None
        if not parts or any(op is not tirx.Add or not is_float(t) for op, t in parts):
            return block
        pairs = zip(map(element_of, updates(block) or []), parts, strict=True)
        return sequence([stored(total, chained(total, term)) for total, (_, term) in pairs])

    return rewrite(body, tirx.SeqStmt, chain)


def chained(total: ir.Expr, term: ir.Expr) -> ir.Expr:
    if isinstance(term, tirx.Add):
        return chained(chained(total, term.a), term.b)
    if isinstance(term, tirx.Sub) and isinstance(term.b, tirx.Mul):
        negated = term.b.a * tirx.const(-1, dtype_of(term))
        return tirx.Add(chained(total, term.a), tirx.Mul(negated, term.b.b))
    return tirx.Add(total, term)

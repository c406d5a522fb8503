"""What a reduction's update does, and so whether its steps may be taken in another order."""

from dataclasses import dataclass

from tvm import ir, tirx

from schedlib.analysis.edits import rewrite, stored, substitute
from schedlib.analysis.ir import find, same, statements, variables

Combiner = type[tirx.Add] | type[tirx.Max] | type[tirx.Min]
# Written out, bindings that use each other can double in size with each one.
_MAX_CHAINED_BINDINGS = 8


def updates(body: tirx.Stmt) -> list[tirx.BufferStore] | None:
    """The stores of a block's body, with the bindings of a several-output reducer written out.

    None unless they all happen at once: nothing reads what an earlier statement has stored.
    """
    bound: dict[ir.Var, ir.Expr] = {}
    stores: list[tirx.BufferStore] = []
    for stmt in statements(body):
        if not isinstance(stmt, tirx.Bind | tirx.BufferStore):
            return None
        if variables(stmt) & {store.buffer for store in stores}:
            return None
        if isinstance(stmt, tirx.BufferStore):
            stores.append(substitute(stmt, bound))
        elif variables(stmt.value) & bound.keys() and len(bound) > _MAX_CHAINED_BINDINGS:
            return None
        else:
            bound[stmt.var] = substitute(stmt.value, bound)
    return stores


def split_updates(body: tirx.Stmt) -> list[tuple[Combiner, ir.Expr]] | None:
    """(combiner, term) for each store, if each is `out[i] = combiner(out[i], term)`, alone."""
    if not (stores := updates(body)):
        return None
    accumulators = {store.buffer for store in stores}
    parts = []
    for store in stores:
        value = store.value
        if not isinstance(value, tirx.Add | tirx.Max | tirx.Min):
            return None
        own, term = (value.b, value.a) if is_own(value.b, store) else (value.a, value.b)
        while isinstance(value, tirx.Add) and isinstance(own, tirx.Add):  # (out + a) + b
            own, term = own.a, tirx.Add(own.b, term)
        if not is_own(own, store) or variables([term, store.indices]) & accumulators:
            return None
        parts.append((type(value), term))
    return parts


def is_own(expr: ir.Expr, store: tirx.BufferStore) -> bool:
    """Whether an expression loads the very element that a store writes."""
    is_load = isinstance(expr, ir.TensorLoad) and expr.source.same_as(store.buffer)
    return bool(is_load) and same(expr.indices, store.indices)


def adds_to_own(stmt: tirx.Stmt) -> bool:
    """Whether it is exactly `out[i] = out[i] + term`."""
    is_sum = isinstance(stmt, tirx.BufferStore) and isinstance(stmt.value, tirx.Add)
    return is_sum and is_own(stmt.value.a, stmt)


@dataclass(frozen=True)
class ArgReduction:
    """argmax or argmin. Ties go by index, so all steps are ranked and their order is free."""

    index: ir.TensorLoad  # of the best so far
    best: ir.TensorLoad
    position: ir.Expr  # of this step
    value: ir.Expr
    greatest: bool
    first: bool

    @classmethod
    def of(cls, body: tirx.Stmt) -> "ArgReduction | None":
        """None unless every comparison is exactly theirs."""
        stores = updates(body) or []
        if len(stores) != 2 or not all(isinstance(store.value, tirx.Select) for store in stores):
            return None
        if not all(is_own(store.value.true_value, store) for store in stores):
            return None
        accumulators = {store.buffer for store in stores}
        for index, best in (stores, stores[::-1]):
            old = index.value.true_value, best.value.true_value
            new = index.value.false_value, best.value.false_value
            if find(new[0], ir.TensorLoad) or variables(new[1]) & accumulators:
                continue
            conditions = [_leftwards(store.value.condition) for store in (index, best)]
            for greatest, first in ((True, True), (True, False), (False, True), (False, False)):
                found = cls(*old, *new, greatest, first)
                keeps, is_better = _leftwards(found.keeps), _leftwards(found.is_better)
                if same(conditions, [keeps, is_better]) or same(conditions, [keeps, keeps]):
                    return found
        return None

    @property
    def is_better(self) -> ir.Expr:
        """Whether the best so far beats this step's value."""
        return (tirx.GT if self.greatest else tirx.LT)(self.best, self.value)

    @property
    def wins_a_tie(self) -> ir.Expr:
        return (tirx.LT if self.first else tirx.GT)(self.index, self.position)

    @property
    def keeps(self) -> ir.Expr:
        return tirx.Or(self.is_better, tirx.And(tirx.EQ(self.best, self.value), self.wins_a_tie))

    def stores(self, keeps_index: ir.Expr, keeps_best: ir.Expr) -> list[tirx.Stmt]:
        """The index goes first, since its condition reads the best value from before this step."""
        cases = (self.index, keeps_index, self.position), (self.best, keeps_best, self.value)
        return [stored(old, tirx.Select(keeps, old, new)) for old, keeps, new in cases]


def _leftwards(condition: ir.Expr) -> ir.Expr:
    """With `b < a` for each `a > b`, as TVM's simplifier leaves it."""
    return rewrite(condition, tirx.GT, lambda greater: tirx.LT(greater.b, greater.a))

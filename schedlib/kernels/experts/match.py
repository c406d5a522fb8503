"""Finding Σ left(row, k) · right(expert(row), k, column) in a nest."""

from dataclasses import dataclass
from functools import reduce

from tvm import ir, tirx

from schedlib.analysis.edits import rewrite
from schedlib.analysis.effects import branches, may_trap
from schedlib.analysis.ir import (
    ceil_div,
    chained_by,
    dtype_of,
    find,
    perfect_nest,
    same,
    static,
    variables,
)
from schedlib.analysis.nests import Loops, Nest, stores_in_loops, written
from schedlib.analysis.polynomials import Polynomial
from schedlib.analysis.reducers import split_updates
from schedlib.base.errors import DoesNotFit


@dataclass(frozen=True)
class Routed:
    store: tirx.BufferStore
    rows: list[tirx.For]
    column: tirx.For
    depth: tirx.For
    choice: ir.Expr  # of the rows
    expert: ir.Var  # stands for the choice
    experts: int
    left: ir.Expr  # of the rows and the depth
    right: ir.Expr  # of the expert, the depth and the column

    @property
    def is_grouped(self) -> bool:
        """Whether its rows are two loops: over the experts, and from one offset to the next."""
        return isinstance(self.choice, ir.Var)

    @classmethod
    def of(cls, nest: Nest) -> "Routed":
        found = (_read(store, loops, nest) for store, loops in stores_in_loops(nest.body))
        routed = next(filter(None, found), None)
        if routed is None or find(nest.body, tirx.IfThenElse):
            raise DoesNotFit("it is no product of float32 whose weights an index chooses")
        return routed


def _read(store: tirx.BufferStore, loops: Loops, nest: Nest) -> Routed | None:
    parts = split_updates(store)
    if not parts or parts[0][0] is not tirx.Add or dtype_of(store.value) != "float32":
        return None
    term = parts[0][1]
    ragged = [loop for loop in loops if not nest.ranges.is_size(loop.extent)]
    if variables([term, *(loop.extent for loop in loops)]) & written(nest.body):
        return None
    for weight in find(term, ir.TensorLoad):
        if (chosen := _group(ragged, loops, weight) if ragged else _chosen(weight)) is None:
            continue
        (choice, experts), expert = chosen, ir.Var("expert", "int64")
        factors = chained_by(tirx.Mul, _renamed(term, choice, expert))
        own = [f for f in loops if f.loop_var in variables(_renamed(weight, choice, expert))]
        columns = [loop for loop in own if loop.loop_var in variables(store.indices)]
        depths = [loop for loop in own if loop not in columns]
        rows = [loop for loop in loops if loop not in own]
        if len(columns) != 1 or len(depths) != 1 or not all(static(f.extent) for f in own):
            continue
        (column,), (depth,) = columns, depths
        right = [x for x in factors if column.loop_var in variables(x)]
        left = [x for x in factors if column.loop_var not in variables(x)]
        is_apart = not variables(right) & {loop.loop_var for loop in rows}
        is_by_row = not variables(choice) & {column.loop_var, depth.loop_var}
        is_by_row &= not ragged or len(rows) == 2  # a group, and a row in it
        is_alone = perfect_nest(depth)[1].same_as(store)
        # Vectors would compute both sides of a condition.
        is_total = not any(map(branches, find(factors, (tirx.Select, ir.Call)))) and not may_trap(
            term
        )
        if left and rows and is_apart and is_by_row and is_alone and is_total:
            sides = (reduce(tirx.Mul, side) for side in (left, right))
            return Routed(store, rows, column, depth, choice, expert, experts, *sides)
    return None


def _chosen(weight: ir.TensorLoad) -> tuple[ir.Expr, int] | None:
    """(the one part of its indices that is loaded, how many values that can have)"""
    found = []
    for index, extent in zip(weight.indices, weight.source.ty.shape, strict=True):
        for factors, stride in Polynomial.of(index).terms.items():
            if find([factor.key for factor in factors], ir.TensorLoad):
                has_start = () in Polynomial.of(index).terms
                is_plain = len(factors) == 1 and stride > 0 and static(extent) and not has_start
                found.append((factors[0].key, ceil_div(int(extent), stride)) if is_plain else None)
    return found[0] if len(found) == 1 else None


def _group(
    ragged: list[tirx.For], loops: Loops, weight: ir.TensorLoad
) -> tuple[ir.Expr, int] | None:
    """The same for rows that are in order already: the loop over their groups, and its extent."""
    outer = [loop for loop in loops if loop.loop_var in variables(ragged[0].extent)]
    if len(ragged) != 1 or len(outer) != 1 or not find(ragged[0].extent, ir.TensorLoad):
        return None
    is_chosen = outer[0].loop_var in variables(weight) and not find(weight.indices, ir.TensorLoad)
    count = static(outer[0].extent)
    return (
        (outer[0].loop_var, count)
        if is_chosen and count and not may_trap(ragged[0].extent)
        else None
    )


def _renamed(node: ir.Expr, choice: ir.Expr, expert: ir.Var) -> ir.Expr:
    return rewrite(node, type(choice), lambda x: expert if same(x, choice) else x)

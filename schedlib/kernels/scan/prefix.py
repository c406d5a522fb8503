"""A running sum along one row, a vector of steps at a time.

    terms += terms shifted by 1, 2, 4 … lanes       # no step waits for the vector before
    sums = total + terms
    total += the last lane of terms

Like any schedule of a sum, this adds in another order.
"""

from typing import Any

from tvm import ir, sym, tirx

from schedlib.analysis.dependence import is_independent
from schedlib.analysis.edits import rewrite, sequence, substitute
from schedlib.analysis.effects import branches
from schedlib.analysis.ir import bytes_of, dtype_of, element_of, find, same, statements, variables
from schedlib.analysis.loops import with_body
from schedlib.analysis.nests import accesses, written
from schedlib.analysis.polynomials import Ranges, stride_of
from schedlib.analysis.reducers import split_updates
from schedlib.analysis.stages import guess
from schedlib.schedules.writing import Writer, wide

_TYPES = ("float32", "float64", "int32", "int64")


def write_prefix_sum(w: Writer, loop: tirx.For, ranges: Ranges) -> bool:
    """False, with nothing written, unless one sum is all that the loop carries."""
    var, steps = loop.loop_var, statements(later := _after_first_step(loop))
    if (
        not all(isinstance(step, tirx.BufferStore) for step in steps)
        or guess(loop.extent) < 2 * w.lanes
    ):
        return False
    sums = [i for i, step in enumerate(steps) if var not in variables(step.indices)]
    parts = split_updates(steps[sums[0]]) if len(sums) == 1 else None
    if not parts or parts[0][0] is not tirx.Add or dtype_of(term := parts[0][1]) not in _TYPES:
        return False
    total, others = element_of(steps[sums[0]]), steps[: sums[0]] + steps[sums[0] + 1 :]
    if not others or variables([term, total.indices, loop.extent]) & written(later):
        return False
    is_plain = all(same(x, total) for x in accesses(later, total.source))
    is_in_runs = all(stride_of(x, var) in (0, 1, -1) for x in accesses(later))
    has_branches = any(map(branches, find(later, (tirx.Select, ir.Call))))
    if has_branches or not (
        is_plain and is_in_runs and is_independent(with_body(loop, sequence(others)), ranges)
    ):
        return False

    lanes, first = max(w.lanes * 4 // bytes_of(dtype_of(term)), 2), int(not same(later, loop.body))
    lanes = min(lanes, w.lanes)
    for _ in w.only_if(bool(first) and loop.extent > 0):
        w.add(substitute(loop.body, {var: wide(0)}))
    count = tirx.max(loop.extent - first, 0)
    running, terms, before, after = (
        w.scratch("sums", lanes, dtype=dtype_of(term), scope="local") for _ in range(4)
    )
    whole, zeros = (
        tirx.Ramp(wide(0), wide(1), lanes),
        tirx.Broadcast(tirx.const(0, dtype_of(term)), lanes),
    )

    def shifted(by: int) -> ir.Expr:
        return tirx.Shuffle([zeros, terms[whole]], list(range(lanes - by, 2 * lanes - by)))

    with w.when(count > 0):
        w.add(tirx.BufferStore(running, tirx.Broadcast(total, lanes), [whole]))
        with w.loop(count // lanes) as block:
            with w.vector(lanes) as lane:
                w.store(terms[lane], substitute(term, {var: block * lanes + lane + first}))
            for by in (1 << shift for shift in range(lanes.bit_length() - 1)):
                w.add(tirx.BufferStore(terms, terms[whole] + shifted(by), [whole]))
            w.add(tirx.BufferStore(before, running[whole] + shifted(1), [whole]))
            w.add(tirx.BufferStore(after, running[whole] + terms[whole], [whole]))
            last = tirx.Shuffle([terms[whole]], [lanes - 1] * lanes)
            w.add(tirx.BufferStore(running, running[whole] + last, [whole]))
            with w.vector(lanes) as lane:
                for position, step in enumerate(others):
                    seen = (before if position < sums[0] else after)[lane]
                    step = _reading(step, total, seen)
                    w.add(substitute(step, {var: block * lanes + lane + first}))
        w.store(total, running[0])
    with w.loop(count % lanes) as rest:
        w.add(substitute(later, {var: count // lanes * lanes + rest + first}))
    return True


def _reading(step: tirx.Stmt, total: ir.TensorLoad, value: Any) -> tirx.Stmt:
    return rewrite(step, ir.TensorLoad, lambda load: value if same(load, total) else load)


def _after_first_step(loop: tirx.For) -> tirx.Stmt:
    """Its body, without the conditions that only tell the first step from the others."""
    analyzer = sym.Analyzer()
    analyzer.bind(loop.loop_var, ir.Range(wide(1), wide(2**62)))

    def settle(node: ir.Expr) -> ir.Expr:
        if (parts := branches(node)) is None or variables(parts[0]) != {loop.loop_var}:
            return node
        if analyzer.can_prove(parts[0]):
            return parts[1]
        return parts[2] if analyzer.can_prove(tirx.Not(parts[0])) else node

    return rewrite(loop.body, (tirx.Select, ir.Call), settle)

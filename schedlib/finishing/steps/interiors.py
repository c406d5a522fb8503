"""One test for a whole register tile, in place of a test for the border at each of its loads.

Loads behind tests are not shared between taps, and LLVM spills around the branches. So the tile's
update is compiled once more, without them. Edge tiles are too few to repay that code.
"""

import math
from functools import reduce

from tvm import ir, tirx

from schedlib.analysis.affine import Affine
from schedlib.analysis.edits import constant_like, rewrite, substitute
from schedlib.analysis.ir import (
    conjuncts,
    distinct,
    dtype_of,
    find,
    op_name,
    perfect_nest,
    static,
    variables,
)

_IN_ORDER = (tirx.ForKind.SERIAL, tirx.ForKind.UNROLLED)


def spare_interiors(body: tirx.Stmt) -> tirx.Stmt:
    if all(static(loop.extent) is not None for loop in find(body, tirx.For)):
        return body  # LLVM does better by itself where it knows the sizes.
    largest = max(map(_tested_loads, find(body, tirx.For)), default=0)

    def versioned(nest: tirx.For) -> tirx.Stmt:
        if _tested_loads(nest) < largest or not (inside := _is_inside(nest)):
            return nest
        bare = rewrite(nest, ir.Call, lambda call: call.args[1] if _is_test(call) else call)
        return tirx.IfThenElse(reduce(tirx.And, inside), bare, nest)

    return rewrite(body, tirx.For, versioned) if largest else body


def _tested_loads(nest: tirx.For) -> int:
    """The steps of a static nest that sums into a register tile, if they hold a test. Else 0."""
    loops, store = perfect_nest(nest)
    if not (isinstance(store, tirx.BufferStore) and store.buffer.scope() == "local"):
        return 0
    is_sum = nest.loop_var not in variables(store.indices) and nest.kind in _IN_ORDER
    is_tested = any(map(_is_test, find(store, ir.Call))) and all(static(x.min) == 0 for x in loops)
    is_plain = loops[-1].kind == tirx.ForKind.VECTORIZED and not any(x.annotations for x in loops)
    return math.prod(static(x.extent) or 0 for x in loops) * (is_sum and is_tested and is_plain)


def _is_inside(nest: tirx.For) -> list[ir.Expr]:
    """Each test at the corner of the nest where it would fail first. None if that is unknown."""
    loops, store = perfect_nest(nest)
    last = {x.loop_var: x.extent.value - 1 for x in loops}
    tests = [t for call in find(store, ir.Call) if _is_test(call) for t in conjuncts(call.args[0])]
    corners = []
    for test in tests:
        is_bound = isinstance(test, tirx.LT | tirx.LE) and dtype_of(test.a).startswith("int")
        if not is_bound or find(test, (ir.TensorLoad, ir.Call)):
            return []
        excess = Affine.of(test.a - test.b)
        if excess.nonlinear_variables() & last.keys():
            return []
        worst = {var: end * (excess.coefficients.get(var, 0) > 0) for var, end in last.items()}
        corners.append(substitute(test, {var: constant_like(var, n) for var, n in worst.items()}))
    return distinct(corners) if variables(tests) & last.keys() and not find(store, tirx.Let) else []


def _is_test(call: ir.Call) -> bool:
    return op_name(call) == "if_then_else"

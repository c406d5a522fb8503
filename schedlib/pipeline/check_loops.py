"""The loops of index checks, made to cost little beside the kernel that they guard.

A loop that may leave at any step is not vectorized, and LLVM takes minutes over a long one.
"""

from collections.abc import Callable

from tvm import ir, tirx

from schedlib.analysis.edits import constant_like, rewrite, sequence, stored, substitute
from schedlib.analysis.effects import may_trap
from schedlib.analysis.ir import conjuncts, dtype_of, find, perfect_nest, same, static, variables
from schedlib.analysis.loops import registers
from schedlib.analysis.polynomials import Polynomial, widened


def quickened(check: tirx.Stmt) -> tirx.Stmt:
    """Of a nest around one assertion, whose own loads earlier checks have shown to be safe."""
    assertions = find(check, tirx.AssertStmt)
    if (
        not find(check, tirx.For)
        or len(assertions) != 1
        or find(check, (tirx.SeqStmt, tirx.BufferStore))
    ):
        return check
    (assertion,) = assertions
    check = rewrite(check, tirx.IfThenElse, lambda b: b.then_case if static(b.condition) else b)
    check = rewrite(check, tirx.For, _at_its_ends)
    if not any(find(loop.extent, ir.TensorLoad) for loop in find(check, tirx.For)):
        return _after_all(check, lambda holds: _asserting(assertion, holds))
    # A loop whose length comes from data might never end, so it still leaves at the first fault.
    whole = _of_whole_array(check)
    if whole is None:
        return check
    return _after_all(whole, lambda holds: tirx.IfThenElse(tirx.Not(holds), check, None))


def _at_its_ends(loop: tirx.For) -> tirx.Stmt:
    """An index that moves one place at each step is in range if its first and last are."""
    if not isinstance(assertion := loop.body, tirx.AssertStmt):
        return loop
    for bound in conjuncts(assertion.condition):
        if not isinstance(bound, tirx.GE | tirx.LT) or loop.loop_var in variables(bound.b):
            return loop
        if not _moves_by_one(bound.a, loop.loop_var) or loop.step is not None:
            return loop
    ends = (loop.min, loop.min + loop.extent - 1)
    both = tirx.And(*(substitute(assertion.condition, {loop.loop_var: end}) for end in ends))
    # A kernel may work its length out in 64 bits, where a difference of offsets does not wrap.
    runs = tirx.Or(loop.extent > 0, widened(loop.extent) > 0)
    return tirx.IfThenElse(runs, _asserting(assertion, both), None)


def _moves_by_one(index: ir.Expr, var: ir.Var) -> bool:
    counter = ir.Var("counter", "int64")
    index = rewrite(
        index, tirx.Cast, lambda cast: counter if same(cast, var.astype("int64")) else cast
    )
    if var in variables(index) and dtype_of(var) != "int64":
        return False
    stride = Polynomial.of(substitute(index, {var: counter})).stride(counter)
    return stride is not None and stride.number in (1, -1)


def _of_whole_array(check: tirx.Stmt) -> tirx.Stmt | None:
    """The same assertion on every element of an array, if it is about just one of those."""
    assertion = perfect_nest(check)[1]
    loads = (
        find(assertion.condition, ir.TensorLoad) if isinstance(assertion, tirx.AssertStmt) else []
    )
    counters = {loop.loop_var for loop in find(check, tirx.For)}
    for load in (load for load in loads if len(load.indices) == 1):
        (extent,) = load.source.ty.shape
        each = load.source[var := ir.Var("i", extent.ty)]
        general = rewrite(assertion, ir.TensorLoad, lambda x: each if same(x, load) else x)  # noqa: B023
        is_alone = all(same(x, each) for x in find(general, ir.TensorLoad))
        if is_alone and not variables(general) & counters and not may_trap(general):
            return tirx.For(var, constant_like(var, 0), extent, tirx.ForKind.SERIAL, general)
    return None


def _after_all(check: tirx.Stmt, then: Callable[[ir.Expr], tirx.Stmt]) -> tirx.Stmt:
    """Its loops only note a fault. `then` is given whether there was none."""
    fault = registers([1], "int32", "fault")[0]
    zero, one = (constant_like(fault, n) for n in (0, 1))

    def noted(assertion: tirx.AssertStmt) -> tirx.Stmt:
        return stored(fault, fault | tirx.Select(assertion.condition, zero, one))

    steps = [
        tirx.AllocBuffer(fault.source),
        stored(fault, zero),
        rewrite(check, tirx.AssertStmt, noted),
    ]
    return sequence([*steps, then(tirx.EQ(fault, zero))])


def _asserting(assertion: tirx.AssertStmt, condition: ir.Expr) -> tirx.Stmt:
    return tirx.AssertStmt(condition, assertion.error_kind, assertion.message_parts)

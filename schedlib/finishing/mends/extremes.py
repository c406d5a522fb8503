"""A maximum, a minimum and their places are right for a row that holds only the worst value.

TVM starts them from the worst finite number, which beats an infinity, and from the index -1,
which wins every tie.
"""

import math

from tvm import ir, s_tir, tirx
from tvm.target import Target

from schedlib.analysis.edits import constant_like, rewrite
from schedlib.analysis.ir import dtype_of, find, is_float, op_name, same, static, variables
from schedlib.analysis.reducers import ArgReduction, split_updates
from schedlib.target.resolve import is_cpu


def start_from_infinity(
    func: tirx.PrimFunc, target: Target, is_lowered: bool = False
) -> tirx.PrimFunc:
    """A reduction that a GPU's threads share must start as TVM's does, until it `is_lowered`."""
    signs: dict[ir.Var, int] = {}  # of the infinity that each accumulator starts from
    places: set[ir.Var] = set()
    # Beside exponentials a maximum is a shift, which must be finite.
    keeps_start = not (is_cpu(target) or is_lowered) or any(
        op_name(call) == "exp" for call in find(func.body, ir.Call)
    )
    for block in find(func.body, s_tir.SBlock):
        if not any(v.iter_type == v.CommReduce for v in block.iter_vars):
            continue
        if ranking := ArgReduction.of(block.body):
            signs[ranking.best.source] = -1 if ranking.greatest else 1
            places.add(ranking.index.source)
        elif not keeps_start:
            combiners = [combiner for combiner, _ in split_updates(block.body) or []]
            if combiners in ([tirx.Max], [tirx.Min]):
                signs[block.writes[0].source] = -1 if combiners == [tirx.Max] else 1
    if not signs:
        return func
    signs |= _operands(func, signs)
    has_infinity = (
        target.kind.name != "webgpu"
    )  # Its language cannot spell one, nor can an "fn" type.

    def mend(store: tirx.BufferStore) -> tirx.Stmt:
        value = store.value
        if store.buffer in places and static(value) == -1:
            value = constant_like(value, 0)
        elif (
            store.buffer in signs
            and is_float(value)
            and has_infinity
            and "fn" not in dtype_of(value)
        ):
            value = _with_infinity(value, signs[store.buffer])
        return (
            store
            if value.same_as(store.value)
            else tirx.BufferStore(store.buffer, value, store.indices)
        )

    return func.with_body(rewrite(func.body, tirx.BufferStore, mend))


def _operands(func: tirx.PrimFunc, signs: dict[ir.Var, int]) -> dict[ir.Var, int]:
    """The scratch buffers that only these reductions read, such as a pool's padded input."""
    stores, found = find(func.body, tirx.BufferStore), dict(signs)
    for store in reversed(stores):
        readers = {found.get(s.buffer) for s in stores if store.buffer in variables(s.value)}
        is_scratch = store.buffer not in set(func.params)
        if is_scratch and len(readers) == 1 and (sign := readers.pop()):
            found.setdefault(store.buffer, sign)
    return found


def _with_infinity(value: ir.Expr, sign: int) -> ir.Expr:
    """In place of a starting value, and of padding: what a condition on indices alone chooses."""
    worst = (tirx.min_value if sign < 0 else tirx.max_value)(dtype_of(value))
    if same(value, worst):
        return constant_like(value, sign * math.inf)
    if isinstance(value, tirx.Max | tirx.Min) and op_name(value.b) == "if_then_else":
        return type(value)(value.a, _with_infinity(value.b, sign))
    if op_name(value) == "if_then_else" and not find(value.args[0], ir.TensorLoad):
        sides = (_with_infinity(side, sign) for side in value.args[1:])
        return tirx.if_then_else(value.args[0], *sides)
    return value

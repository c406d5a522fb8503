"""What kind of reduction a stage is: a contraction, a convolution, or something else."""

from functools import partial

from tvm import ir, tirx

from schedlib.analysis.ir import dtype_of, find, same, statements
from schedlib.analysis.reducers import ArgReduction, adds_to_own, is_own, split_updates, updates
from schedlib.analysis.stages import Access, Axis, Stage


def can_spread_over_lanes(stage: Stage) -> bool:
    """Whether a reduction may keep one partial result in each vector lane."""
    if stage.conditioned_axes & set(stage.reduced):
        return False
    if split_updates(stage.block.body) is not None:
        return True
    return len(stage.reduced) == 1 and ArgReduction.of(stage.block.body) is not None


def can_share_among_threads(stage: Stage) -> bool:
    """For other types TVM shuffles no registers, and assumes that a warp runs in lock step."""
    is_shuffled = all(w.element_bytes >= 4 or "float16" in w.dtype for w in stage.writes)
    return is_shuffled and has_known_reducer(stage)


def has_known_reducer(stage: Stage) -> bool:
    """TVM knows one sum, maximum or minimum, or two sums, each from its identity."""
    parts, starts = split_updates(stage.block.body) or [], statements(stage.block.init)
    steps = updates(stage.block.body) or []
    if not all(is_own(step.value.a, step) for step in steps[: len(parts)]):
        return False
    if len(statements(stage.block.body)) != (1 if len(parts) == 1 else 4):
        return False
    identities = {tirx.Add: partial(tirx.const, 0)}
    identities |= {tirx.Max: tirx.min_value, tirx.Min: tirx.max_value} if len(parts) == 1 else {}
    return bool(parts) and all(
        op in identities and same(start.value, identities[op](dtype_of(start.value)))
        for (op, _), start in zip(parts, starts, strict=True)
    )


def is_contraction(stage: Stage) -> bool:
    """Whether a stage sums products of two or more operands, and reuses at least one of them."""
    parts = split_updates(stage.block.body) if stage.is_reduction else None
    if not parts or stage.is_irregular or stage.is_costly:
        return False
    if not all(combiner is tirx.Add and _products(term) for combiner, term in parts):
        return False
    if all(same(product.a, product.b) for _, term in parts for product in _products(term)):
        return False  # A sum of squares, as in a norm.
    summed = set(stage.reduced)
    operands = [read for read in stage.reads if read.axes & summed or not summed]
    reused = any(set(stage.spatial) - operand.axes for operand in operands)
    # A batch of dot products is still a matmul if it has the unit rows and columns of one.
    has_unit_axis = any(axis.guessed_size == 1 for axis in stage.axes) or not stage.spatial
    return len(operands) >= 2 and (reused or has_unit_axis)


def slides(stage: Stage, access: Access, along: Axis | None = None) -> bool:
    """Whether an operand is read through a window: one index has an output and a summed axis."""
    summed = {d for axis in stage.reduced for d in access.dimensions(axis)}
    return any(summed & set(access.dimensions(a)) for a in ([along] if along else stage.spatial))


def families_of(stage: Stage) -> tuple[str, ...]:
    """A convolution whose window has extent 1 is a matrix product first."""
    if not is_contraction(stage):
        return ("reduction",) if stage.is_reduction else ("elementwise",)
    if any(slides(stage, read) for read in stage.reads):
        return ("conv",)
    is_pointwise = sum(axis.is_reduction for axis in stage.axes) > max(len(stage.reduced), 1)
    return ("dense", "conv") if is_pointwise else ("dense",)


def sums_from_zero(stage: Stage) -> bool:
    """Whether a stage is exactly `sum + term`, from zero."""
    start = stage.block.init.value if _is_sum(stage) else None
    return isinstance(start, tirx.IntImm | tirx.FloatImm) and start.value == 0


def _is_sum(stage: Stage) -> bool:
    return adds_to_own(stage.block.body) and isinstance(stage.block.init, tirx.BufferStore)


def product_types(stage: Stage, from_zero: bool = True) -> tuple[str, str, str] | None:
    """(left, right, sum), if a stage is exactly `sum + cast(left) * cast(right)`."""
    body, is_sum = stage.block.body, sums_from_zero if from_zero else _is_sum
    if not is_sum(stage) or not isinstance(body.value.b, tirx.Mul):
        return None
    factors = [body.value.b.a, body.value.b.b]
    loads = [factor.value if isinstance(factor, tirx.Cast) else factor for factor in factors]
    if not all(isinstance(load, ir.TensorLoad) for load in loads):
        return None
    return dtype_of(loads[0]), dtype_of(loads[1]), dtype_of(body.buffer)


def multiplications(stage: Stage) -> int:
    """Vector instructions that one step of a reduction costs, taking each product as an FMA."""
    parts = split_updates(stage.block.body)
    if parts is None:
        return 2 * len(stage.writes)
    return sum(_addends(term) for _, term in parts)


def _addends(term: ir.Expr) -> int:
    """What a term computes from one operand alone is shared by a whole row or column."""
    return _addends(term.a) + _addends(term.b) if isinstance(term, tirx.Add | tirx.Sub) else 1


def _products(term: ir.Expr) -> list[ir.Expr]:
    """The multiplications of data, as against those in indices."""
    return [product for product in find(term, tirx.Mul) if find(product, ir.TensorLoad)]

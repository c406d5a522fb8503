"""What no trace can carry. The same for applying, measuring and loading, and never a choice.

`steps/` end the schedules: edge tiles stay vectorized, reductions use vector lanes, transposes
happen in registers, and `exp` is not a call per lane. `mends/` put right what TVM's own build gets
wrong: NaN in a maximum, a sum of nothing, and the narrow float types.

Each step checks what it assumes, and leaves other code as it is. docs/assumptions.md lists both.
"""

from collections.abc import Collection

from tvm import s_tir, tirx
from tvm.target import Target

from schedlib.analysis.edits import in_root_block
from schedlib.analysis.ir import find
from schedlib.base import marks
from schedlib.base.options import Options
from schedlib.finishing import gpu
from schedlib.finishing.lowering import run_passes, to_plain_loops
from schedlib.finishing.mends.conditionals import select_for_truth, settle_conditionals
from schedlib.finishing.mends.empty_sums import start_empty_sums
from schedlib.finishing.mends.extremes import start_from_infinity
from schedlib.finishing.mends.float_indices import hide_float_indices
from schedlib.finishing.mends.gpu.math_functions import mend_math
from schedlib.finishing.mends.nans import (
    compare_nans,
    find_nans_by_bits,
    keep_nans,
    rank_nans_first,
    spare_reducer_clamps,
)
from schedlib.finishing.mends.narrow_floats import compute_in_float32, has_narrow_floats
from schedlib.finishing.mends.quotients import wrap_quotients
from schedlib.finishing.mends.round_trips import drop_round_trips
from schedlib.finishing.mends.stack import move_to_stack
from schedlib.finishing.mends.temporaries import (
    cut_nested_expansions,
    has_nested_expansions,
    hold_bindings,
    hold_chained_bindings,
)
from schedlib.finishing.steps import overlap
from schedlib.finishing.steps.accumulators import hold_in_registers
from schedlib.finishing.steps.conversions import convert_in_vectors
from schedlib.finishing.steps.interiors import spare_interiors
from schedlib.finishing.steps.lanes import spread_over_lanes
from schedlib.finishing.steps.masks import mask_borders
from schedlib.finishing.steps.pieces import vectorize_by_piece
from schedlib.finishing.steps.prefetch import prefetch_panels
from schedlib.finishing.steps.short_rows import join_short_rows
from schedlib.finishing.steps.strides import shuffle_strided_loads
from schedlib.finishing.steps.sums import chain_products
from schedlib.finishing.steps.tails import peel_tails
from schedlib.finishing.steps.tasks import collapse_tasks
from schedlib.finishing.steps.tiles import use_micro_kernels, with_needs
from schedlib.finishing.steps.transposes import transpose_in_registers
from schedlib.finishing.steps.vector_math import call_lane_by_lane, inline_math
from schedlib.kernels import with_written_groups, with_written_nest
from schedlib.schedules.nest_rule import with_groups_gathered
from schedlib.target.cpu import cpu_of
from schedlib.target.resolve import is_cpu

_LOOP_MARKS = (marks.TILE, marks.LANES, marks.COLLAPSE)


def finish(func: tirx.PrimFunc, options: Options, constants: Collection[int]) -> tirx.PrimFunc:
    func = with_groups_gathered(with_written_nest(_exact(func, target := options.target)))
    func = with_written_groups(_mended(overlap.read_earlier_in_place(func)))
    func = _for_cpu(func, options, constants) if is_cpu(target) else gpu.finish(func, options)
    return func.with_attr("tirx.is_scheduled", True)


def safe_from_overlap(
    func: tirx.PrimFunc, original: tirx.PrimFunc, target: Target
) -> tirx.PrimFunc:
    """`original` is the function before its schedule. If its arguments may overlap, calls check."""
    if not overlap.may_overlap(original):
        return func.with_attr("tirx.noalias", True)
    # Every GPU kernel is compiled as if nothing overlapped, so the original is of no use there.
    safe = as_written(original, target) if is_cpu(target) else overlap.on_copies(func, original)
    return overlap.unless_overlapping(func, original, safe)


def as_written(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """A function in its own order of steps, with only TVM's faults mended."""
    func = _mended(_exact(func, target))
    if is_cpu(target) and has_narrow_floats(func):
        body = cut_nested_expansions(hold_bindings(to_plain_loops(func).body))
        body = compute_in_float32(body, func.params)
        return func.with_body(in_root_block(keep_nans(body, on_gpu=False)))
    if is_cpu(target) and has_nested_expansions(func.body):
        func = func.with_body(in_root_block(cut_nested_expansions(to_plain_loops(func).body)))
    body = keep_nans(func.body, on_gpu=not is_cpu(target))
    return func.with_body(body if is_cpu(target) else mend_math(body, target, fast_exp=False))


def _exact(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """The mends for NaN, infinities and the ends of a type, before TVM simplifies anything."""
    on_gpu = not is_cpu(target)
    body = compare_nans(start_from_infinity(func, target).body, on_gpu)
    return func.with_body(body if on_gpu else wrap_quotients(body))


def _mended(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The steps that must see each reduction as a block."""
    return start_empty_sums(func.with_body(spare_reducer_clamps(rank_nans_first(func.body))))


def _for_cpu(func: tirx.PrimFunc, options: Options, constants: Collection[int]) -> tirx.PrimFunc:
    func = with_needs(func.with_body(settle_conditionals(chain_products(func.body))))
    is_marked = any(m in loop.annotations for loop in find(func, tirx.For) for m in _LOOP_MARKS)
    if is_marked or has_narrow_floats(func) or has_nested_expansions(func.body):
        body = in_root_block(_finish_loops(to_plain_loops(func), options))
    else:  # A user's own schedule keeps its blocks.
        body = func.body
    body = find_nans_by_bits(hide_float_indices(body))
    body = keep_nans(body, on_gpu=False, constants=[func.params[i] for i in constants])
    body = convert_in_vectors(body, cpu_of(options.target))
    return func.with_body(call_lane_by_lane(inline_math(body) if options.vector_math else body))


def _finish_loops(func: tirx.PrimFunc, options: Options) -> tirx.Stmt:
    func = func.with_body(hold_chained_bindings(drop_round_trips(func.body)))
    body = hold_in_registers(run_passes(func, s_tir.transform.StmtSimplify()).body)
    body = prefetch_panels(body, {func.params[int(i)] for i in func.attrs.get(marks.PACKED, [])})
    cpu = cpu_of(options.target)
    maskable = () if has_narrow_floats(func) else cpu.maskable
    body = spare_interiors(peel_tails(body, maskable))
    body = spread_over_lanes(vectorize_by_piece(body, maskable), maskable)
    if not has_narrow_floats(func):  # Those must stay single numbers until they are widened.
        has_cheap_masks = "avx512f" in cpu.features  # AVX's masked stores are slow on AMD's cores.
        body = join_short_rows(body, cpu.lanes(), maskable if has_cheap_masks else ())
    body = compute_in_float32(cut_nested_expansions(hold_bindings(body)), func.params)
    body = mask_borders(transpose_in_registers(select_for_truth(body)), maskable)
    body = shuffle_strided_loads(use_micro_kernels(collapse_tasks(body), cpu, options.portable))
    return move_to_stack(run_passes(func.with_body(body), s_tir.transform.ConvertSSA()).body)

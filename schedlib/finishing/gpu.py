"""The finishing steps for GPUs."""

from tvm import ir, s_tir, tirx

from schedlib.analysis.edits import in_root_block
from schedlib.analysis.ir import dtype_of, find
from schedlib.base import marks
from schedlib.base.options import Options
from schedlib.finishing.lowering import run_passes, to_plain_loops
from schedlib.finishing.mends.extremes import start_from_infinity
from schedlib.finishing.mends.gpu.math_functions import mend_math
from schedlib.finishing.mends.gpu.threads import lower_shared_reductions, skip_empty_grids
from schedlib.finishing.mends.gpu.vectors import compute_between_vectors, restore_wide_vectors
from schedlib.finishing.mends.gpu.wide_sums import widen_sums
from schedlib.finishing.mends.nans import keep_nans
from schedlib.finishing.mends.narrow_floats import compute_in_float32, has_narrow_floats
from schedlib.finishing.mends.temporaries import cut_nested_expansions, hold_bindings
from schedlib.finishing.steps.gpu.addresses import addresses_as_pointers, pointers_as_addresses
from schedlib.finishing.steps.gpu.arena import place_in_arena
from schedlib.finishing.steps.gpu.banks import lay_out_tiles
from schedlib.finishing.steps.gpu.pipelines import build_pipelines
from schedlib.finishing.steps.sums import chain_products


def finish(func: tirx.PrimFunc, options: Options) -> tirx.PrimFunc:
    func = start_from_infinity(lower_shared_reductions(func), options.target, is_lowered=True)
    func = func.with_body(skip_empty_grids(hold_bindings(widen_sums(chain_products(func.body)))))
    if _has_float8(func) or any(marks.STAGES in f.annotations for f in find(func, tirx.For)):
        func = _finish_kernels(func)
    body = keep_nans(cut_nested_expansions(func.body), on_gpu=True)
    body = mend_math(body, options.target, fast_exp=options.vector_math)
    # For a GPU, `tvm.compile` fuses a module again, and can crash on a scheduled function.
    return func.with_body(body).with_attr("op_pattern", marks.OPAQUE_PATTERN)


def _finish_kernels(func: tirx.PrimFunc) -> tirx.PrimFunc:
    body = pointers_as_addresses(to_plain_loops(func, on_gpu=True).body)
    body = run_passes(func.with_body(body), s_tir.transform.StmtSimplify()).body
    # TVM's own float32 stand-ins are wrong for float8's zero, subnormals and NaN.
    if _has_float8(func) and has_narrow_floats(func):
        body = compute_in_float32(cut_nested_expansions(body), func.params)
    body = build_pipelines(lay_out_tiles(restore_wide_vectors(body)))
    body = place_in_arena(compute_between_vectors(body))
    body = run_passes(func.with_body(body), s_tir.transform.ConvertSSA()).body
    return func.with_body(in_root_block(addresses_as_pointers(body)))


def _has_float8(func: tirx.PrimFunc) -> bool:
    values = find(func.body, (ir.TensorLoad, tirx.Cast, tirx.FloatImm))
    return any(dtype_of(value).startswith("float8") for value in values)

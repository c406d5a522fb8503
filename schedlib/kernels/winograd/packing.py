"""Transformed weights in panels, in the order that a block of tiles reads them.

As the form leaves them, each step of a register tile is a whole row of channels further on. No
prefetcher follows that, and the steps fall in a few sets of the cache.
"""

from collections.abc import Collection
from dataclasses import replace

from tvm import s_tir, tirx

from schedlib.analysis.edits import sequence
from schedlib.graph.form import convertible
from schedlib.intrinsics.micro_kernels.kernel import PLAIN
from schedlib.kernels.winograd.rule import WinogradBlocks
from schedlib.schedules.writing import Writer, wide


def with_weights_in_panels(
    func: tirx.PrimFunc, constants: Collection[int]
) -> tuple[tirx.PrimFunc, dict[int, tirx.PrimFunc]]:
    """The function with its loops written, and its weights' packer, by their position."""
    if not constants or not (noted := WinogradBlocks.noted(func)):
        return func, {}
    view, tiling = noted
    side, outs, width = view.transform.side, view.shape[3], tiling.tile_vectors * tiling.lanes
    position = convertible(func, constants).get(view.weights)
    is_in_panels = view.transform.columns > 1 or outs == width
    if position is None or is_in_panels or outs // tiling.blocks_across % width:
        return func, {}
    shape = [*map(wide, (outs // width, side, side, view.ins, width))]
    packed, w = tirx.decl_buffer(shape, "float32", "weights"), Writer(tiling.lanes, PLAIN)
    with w.nest(shape) as (panel, a, b, k, o):
        w.store(packed[panel, a, b, k, o], view.weight(a, b, k, panel * width, o))
    packer = s_tir.renew_defs(tirx.PrimFunc([view.weights, packed], sequence(w.statements)))
    params = [packed if i == position else param for i, param in enumerate(func.params)]
    func = tirx.PrimFunc(params, func.body, func.ret_type, func.attrs)
    view = replace(view, weights=packed, panel=width)
    return WinogradBlocks.written(func, view, tiling), {position: packer}

"""Putting a product's written loops in the place of the stages that its trace has marked."""

from collections.abc import Collection

import msgspec
from tvm import ir, s_tir, tirx

from schedlib.analysis.dataflow import epilogue_of
from schedlib.analysis.edits import sequence, with_parts
from schedlib.analysis.ir import find, statements, variables
from schedlib.analysis.stages import notes_on, read_stage
from schedlib.base import marks
from schedlib.graph.form import convertible
from schedlib.intrinsics.micro_kernels import MICRO_KERNELS
from schedlib.kernels.whole_tiles.loops import Epilogue, pack_weights, write_product
from schedlib.kernels.whole_tiles.match import Product
from schedlib.kernels.whole_tiles.tiling import WholeTiling
from schedlib.schedules.writing import Writer

Packers = dict[int, tirx.PrimFunc]  # by parameter: (original, packed)


def with_products_written(
    func: tirx.PrimFunc, constants: Collection[int] = ()
) -> tuple[tirx.PrimFunc, Packers]:
    """The result takes packed those `constants` that have a packer."""
    packers: Packers = {}
    for block in find(func.body, s_tir.SBlock):
        if marks.WHOLE_TILES in block.annotations:
            func = _written(func, block, convertible(func, constants), packers)
    return func, packers


def _written(
    func: tirx.PrimFunc, product: s_tir.SBlock, fixed: dict[ir.Var, int], packers: Packers
) -> tirx.PrimFunc:
    root, params = func.body.block, list(func.params)
    nests = statements(root.body)
    own = {i: read_stage(nest) for i, nest in enumerate(nests) if _joins(nest, product)}
    (position,) = (i for i, stage in own.items() if stage.block.same_as(product))
    before = [stage for i, stage in own.items() if i < position]
    after = [stage for i, stage in own.items() if i >= position]
    seen = variables([nest for i, nest in enumerate(nests) if i not in own]) | {*params}
    private = {buffer for stage in own.values() for buffer in stage.outputs} - seen

    tiling = msgspec.json.decode(str(product.annotations[marks.WHOLE_TILES]), type=WholeTiling)
    view, kernel = Product.of(own[position], before), MICRO_KERNELS[tiling.instruction]
    packed = None
    if view.weights in fixed:
        packed = pack_weights(w := Writer(tiling.lanes, kernel), view, tiling)
        packer = tirx.PrimFunc([view.weights, packed], sequence(w.statements))
        packers[fixed[view.weights]], params[fixed[view.weights]] = s_tir.renew_defs(packer), packed
    epilogue = Epilogue(epilogue_of(after, own[position]), private)
    write_product(w := Writer(tiling.lanes, kernel), view, tiling, epilogue, packed)

    nests[position] = sequence(w.statements)
    body = sequence(nest for i, nest in enumerate(nests) if i == position or i not in own)
    scratch = [buffer for buffer in root.alloc_buffers if buffer not in private]
    root = with_parts(root, body=body, alloc_buffers=scratch)
    return tirx.PrimFunc(params, s_tir.SBlockRealize([], True, root), func.ret_type, func.attrs)


def _joins(nest: tirx.Stmt, product: s_tir.SBlock) -> bool:
    notes, group = notes_on(nest), int(product.annotations[marks.LEADS])
    roles = marks.LEADS, marks.FEEDS, marks.JOINS
    return any(role in notes and int(notes[role]) == group for role in roles)

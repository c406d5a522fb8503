"""Taking the packing of constant operands out of a function, so that it is done once."""

from collections.abc import Collection
from dataclasses import dataclass

from tvm import ir, s_tir, tirx

from schedlib.analysis.edits import rewrite, sequence, without_empty
from schedlib.analysis.ir import dtype_of, find, static
from schedlib.analysis.loops import serial_nest
from schedlib.base import marks
from schedlib.finishing.mends.narrow_floats import compute_in_float32
from schedlib.kernels.whole_tiles.stages import with_products_written
from schedlib.kernels.winograd.packing import with_weights_in_panels


@dataclass(frozen=True)
class Hoisted:
    func: tirx.PrimFunc  # which now takes those parameters packed
    packers: dict[int, tirx.PrimFunc]  # by parameter: (original, packed)

    def packed_type(self, position: int) -> tuple[list[int], str]:
        packed = self.func.params[position]
        return [int(extent) for extent in packed.ty.shape], dtype_of(packed)


def hoist_packing(func: tirx.PrimFunc, constants: Collection[int]) -> Hoisted:
    func, packers = with_products_written(func, constants)
    packers = {i: f.with_body(compute_in_float32(f.body, f.params)) for i, f in packers.items()}
    func, in_panels = with_weights_in_panels(func, constants)
    packers |= in_panels
    for position in constants:
        param = func.params[position]
        loads = [load for load in find(func.body, ir.TensorLoad) if load.source.same_as(param)]
        packs = [b for b in find(func.body, s_tir.SBlock) if marks.PACK in b.annotations]
        readers = [block for block in packs if block.reads[0].source.same_as(param)]
        if len(loads) == len(readers) == 1 and _is_static(readers[0].body.buffer):
            packers[position] = _packer(readers[0])
            func = _without(func, readers[0], position)
    return Hoisted(func.with_attr(marks.PACKED, list(packers)) if packers else func, packers)


def _is_static(buffer: ir.Var) -> bool:
    return all(static(extent) is not None for extent in buffer.ty.shape)


def _packer(block: s_tir.SBlock) -> tirx.PrimFunc:
    """The block over its whole domain, as plain loops."""
    body = serial_nest({v.var: v.dom for v in block.iter_vars}, block.body)
    return s_tir.renew_defs(tirx.PrimFunc([block.reads[0].source, block.body.buffer], body))


def _without(func: tirx.PrimFunc, pack: s_tir.SBlock, position: int) -> tirx.PrimFunc:
    packed = pack.body.buffer

    def drop(realize: s_tir.SBlockRealize) -> tirx.Stmt:
        return sequence([]) if realize.block.same_as(pack) else realize

    root = without_empty(rewrite(func.body, s_tir.SBlockRealize, drop)).block
    scratch = [buffer for buffer in root.alloc_buffers if not buffer.same_as(packed)]
    root = s_tir.SBlock([], [], [], root.name_hint, root.body, None, scratch, [], root.annotations)
    params = [packed if i == position else param for i, param in enumerate(func.params)]
    return tirx.PrimFunc(params, s_tir.SBlockRealize([], True, root), func.ret_type, func.attrs)

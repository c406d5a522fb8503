"""Rewriting a contraction as C[b, m, n] += A[b, m, k] · B[b, n, k], padded to whole tiles.

The copies that this makes are inlined again into the fetches and the write-back, so they cost
only index arithmetic. That is what makes a convolution an implicit GEMM.
"""

from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx
from tvm.s_tir.schedule import SBlockRV

from schedlib.analysis.contraction import Contraction
from schedlib.analysis.dataflow import Member, consumers, takes_each_once
from schedlib.analysis.ir import dtype_of
from schedlib.analysis.stages import Access, Axis, Stage
from schedlib.kernels.gpu_gemm.tiling import Fetch
from schedlib.schedules.epilogue import output_access
from schedlib.schedules.program import Program


@dataclass(frozen=True)
class NormalForm:
    block: SBlockRV
    inputs: list[list[SBlockRV]]  # for each read, the copies that lead to it, nearest first
    outputs: list[list[SBlockRV]]  # for each write, the blocks that follow it, nearest first
    epilogue: list[SBlockRV]  # what is too much to inline into the write-back, over [b, m, n]


def normalize(
    program: Program, gemm: Contraction, tile: tuple[int, int, int], fetches: list[Fetch]
) -> NormalForm:
    sch, stage = program.sch, gemm.stage
    block, depth, (batch, rows, columns) = program.take(stage), stage.reduced, gemm.fused

    def fuse_dimensions(kind: str, index: int, groups: list[list[Axis]]) -> None:
        now = sch.get(block)
        region = (now.reads if kind == "read" else now.writes)[index].region
        by_var = {now.iter_vars[axis.position].var: axis for axis in stage.axes}
        axes = [by_var.get(dimension.min) for dimension in region]
        sch.transform_layout(block, (kind, index), _fusing(axes, groups))

    inputs = []
    for index, fetch in enumerate(fetches):
        own, prologue = (rows, columns)[fetch.source.side], fetch.source.prologue
        inputs.append([sch.reindex(block, ("read", index))])
        inputs[-1] += [program.take(prologue)] if prologue else []
        groups = [batch, own, depth] if fetch.depth_last else [batch, depth, own]
        fuse_dimensions("read", index, groups)
    inlined, followers = written_back(program, stage)
    outputs = []
    for index, region in enumerate(stage.block.writes):
        outputs.append([sch.reindex(block, ("write", index))])
        if program.is_private(region.source, [stage]):  # Else the kernel would allocate it, unread.
            sch.set_scope(outputs[-1][0], 0, "local")
        fuse_dimensions("write", index, [batch, rows, columns])
    by_position = {axis.position: axis for axis in stage.axes}
    variables = [by_position.get(i) for i in range(len(stage.block.iter_vars))]
    sch.transform_block_layout(block, _fusing(variables, [batch, rows, columns, depth]))

    before = sch.get(block)
    sch.pad_einsum(block, [1, *tile])
    after = sch.get(block)
    for index, chain in enumerate(inputs):
        if not after.reads[index].source.same_as(before.reads[index].source):
            chain.insert(0, _writer(program, block, after.reads[index].source))
    for index, chain in enumerate(outputs):
        if not after.writes[index].source.same_as(before.writes[index].source):
            chain.insert(0, sch.get_producers(chain[0])[0])
    for index, chain in enumerate(outputs if followers else []):
        sch.compute_inline(chain.pop())  # The followers now read it by [b, m, n].
        sch.set_scope(*((chain[0], 0) if chain else (block, index)), "local")
    epilogue = _in_registers(program, gemm, followers)
    if inlined:
        outputs[0].append(program.take(inlined))
    return NormalForm(block, inputs, outputs, epilogue)


def _fusing(axes: list[Axis | None], groups: list[list[Axis]]) -> tirx.IndexMap:
    """From one index for each of `axes` to one for each group. None is an index that stays 0."""
    dtype = dtype_of(groups[-1][0].var)
    indices = [ir.Var("i", dtype) for _ in axes]
    fused = []
    for group in groups:
        total = tirx.const(0, dtype)
        for axis in group:
            total = total * axis.extent + indices[axes.index(axis)]
        fused.append(total)
    return tirx.IndexMap(indices, fused, None)


def written_back(program: Program, stage: Stage) -> tuple[Stage | None, list[Member]]:
    """(a lone reader to inline into the write-back, or else an epilogue to run on its registers)"""
    members, readers = program.epilogue(stage), consumers(program.stages, stage)
    if stage.outputs & program.params or not set(readers) <= set(program.pending):
        return None, []
    if len(readers) == 1 and takes_each_once(program.stages, stage, readers[0]):
        return readers[0], []
    is_private = set(readers) <= {member.stage for member in members}
    return None, members if is_private and all(axis.is_static for axis in stage.spatial) else []


def _in_registers(program: Program, gemm: Contraction, followers: list[Member]) -> list[SBlockRV]:
    """Give `followers` the product's loops, and registers for all that passes between them."""
    sch, groups = program.sch, list(gemm.fused)

    def dimensions(write: Access, axes: dict[Axis, Axis]) -> list[Axis | None]:
        shared = {write.dimensions(own)[0]: axis for axis, own in axes.items()}
        return [shared.get(dimension) for dimension in range(len(write.indices))]

    group, blocks, copies = [member.stage for member in followers], [], []
    for member in followers:
        stage, block = member.stage, program.take(member.stage)
        for index in range(len(stage.block.writes)):
            write = output_access(stage, index)
            is_private = program.is_private(write.buffer, group)
            if not is_private and not any(write.buffer in reader.inputs for reader in group):
                continue
            if not is_private:
                readers = [program.blocks[s] for s in group if write.buffer in s.inputs]
                copy = sch.cache_write(block, index, "local", readers)
                copies.append((copy, dimensions(write, member.axes)))
            sch.set_scope(block, index, "local")
            layout = _fusing(dimensions(write, member.axes), groups)
            sch.transform_layout(block, ("write", index), layout)
        shared = {own.position: axis for axis, own in member.axes.items()}
        blocks.append((block, [shared.get(i) for i in range(len(stage.block.iter_vars))]))
    for block, axes in blocks + copies:
        sch.transform_block_layout(block, _fusing(axes, groups))
    return [block for block, _ in blocks + copies]


def _writer(program: Program, reader: SBlockRV, buffer: Any) -> SBlockRV:
    producers = program.sch.get_producers(reader)
    return next(p for p in producers if program.sch.get(p).writes[0].source.same_as(buffer))

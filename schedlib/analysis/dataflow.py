"""Which stages belong together: those to inline, a reduction's epilogue, and stages of one row."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvm import ir, sym, tirx
from tvm.s_tir.schedule import SBlockRV, Schedule

from schedlib.analysis.ir import dtype_of, find, same_number, variables
from schedlib.analysis.reductions import is_contraction, slides
from schedlib.analysis.stages import Access, Axis, Stage

# Inlining copies an expression into each use, so a long chain of reuse grows exponentially.
_MAX_INLINED_COPIES = 8


@dataclass(frozen=True)
class Member:
    """A stage that runs inside another's loops, with its axis for each axis of that one."""

    stage: Stage
    axes: dict[Axis, Axis]


def consumers(stages: Sequence[Stage], producer: Stage) -> list[Stage]:
    return [stage for stage in stages if stage.inputs & producer.outputs]


def inline_stages(
    sch: Schedule, blocks: Mapping[Stage, SBlockRV], params: set[ir.Var]
) -> list[SBlockRV]:
    """Put a function in normal form, and return the blocks that are left."""
    for stage in (inlined := worth_inlining([*blocks], params)):
        sch.compute_inline(blocks[stage])
    return [block for stage, block in blocks.items() if stage not in inlined]


def worth_inlining(stages: Sequence[Stage], params: set[ir.Var]) -> list[Stage]:
    """The elementwise stages that are better recomputed where they are used than stored."""
    readers = {stage: consumers(stages, stage) for stage in stages}
    stores = [stage for stage in stages if readers[stage] and is_one_store(stage)]
    inlinable = [stage for stage in stores if not stage.is_reduction and not stage.outputs & params]
    # A costly stage that is used once moves into its user, which then is as costly.
    costly = {stage for stage in stages if stage.is_costly}
    for stage in inlinable:
        if stage in costly and sum(_count_loads(user, stage) for user in readers[stage]) == 1:
            costly.update(readers[stage])

    hosts: dict[Stage, list[Stage]] = {}  # where an inlined stage's expression ends up
    copies: dict[Stage, int] = {}
    for stage in reversed(inlinable):
        users = readers[stage]
        landing = list(dict.fromkeys(host for user in users for host in hosts.get(user, [user])))
        uses = [(u, read) for u in users for read in u.reads if read.buffer in stage.outputs]
        count = sum(copies.get(user, 1) * _count_loads(user, stage) for user in users)
        if stage in costly and (len(landing) > 1 or len(uses) > len(users)):
            continue
        if count > _MAX_INLINED_COPIES and not _only_moves_data(stage):
            continue
        # TVM would compare gathered indices with the stage's own bounds, whatever their widths.
        gathered = {dtype_of(i) for _, read in uses for i in read.indices if find(i, ir.TensorLoad)}
        if gathered - {dtype_of(axis.var) for axis in stage.axes}:
            continue
        if all(_can_host(host, stage) for host in landing):
            hosts[stage], copies[stage] = landing, count
    return [stage for stage in stages if stage in hosts]


def epilogue_of(stages: Sequence[Stage], anchor: Stage) -> list[Member]:
    """The elementwise stages that can finish each of `anchor`'s elements as soon as it is ready."""
    later = stages[stages.index(anchor) + 1 :]
    members = [Member(anchor, {axis: axis for axis in anchor.spatial})]
    # TVM moves a block into a loop only if all of its producers are there.
    elsewhere = {buffer for stage in stages[: stages.index(anchor)] for buffer in stage.outputs}
    for stage in later:
        can_follow = not stage.is_reduction and not stage.inputs & elsewhere
        axes = _aligned_axes(members, stage) if can_follow else None
        if axes is not None and len(axes) == len(anchor.spatial) == len(stage.spatial):
            members.append(Member(stage, axes))
        else:
            elsewhere |= stage.outputs
    return members[1:]


def takes_each_once(stages: Sequence[Stage], producer: Stage, reader: Stage) -> bool:
    """Whether `reader` stores each of the producer's elements once, and awaits no other stage."""
    reads = [read for read in reader.reads if any(read.buffer in s.outputs for s in stages)]
    if len(producer.writes) != 1 or len(reads) != 1 or reader.is_reduction:
        return False
    ranges = {axis.var: ir.Range(axis.extent) for axis in reader.spatial}
    mapped = sym.detect_iter_map(reads[0].indices, ranges, check_level="bijective").indices
    counts = (math.prod(a.extent.astype("int64") for a in s.spatial) for s in (reader, producer))
    return len(mapped) > 0 and sym.Analyzer().can_prove_equal(*counts) and is_one_store(reader)


def row_group(stages: Sequence[Stage]) -> list[Member]:
    """All the stages, mapped onto the first reduction's rows, if no row needs another's results."""
    first = next((stage for stage in stages if stage.is_reduction), None)
    if first is None or not first.spatial or any(stage.is_irregular for stage in stages):
        return []
    made = {buffer for stage in stages for buffer in stage.outputs}
    if any(r.buffer in made and find(r.indices, ir.TensorLoad) for s in stages for r in s.reads):
        return []  # TVM cannot bound what a gather needs of a row.
    members = {first: Member(first, {axis: axis for axis in first.spatial})}
    for stage in reversed(stages[: stages.index(first)]):
        users = [members[user] for user in consumers(stages, stage) if user in members]
        if users and (axes := _producer_axes(users[0], stage)) is not None:
            members[stage] = Member(stage, axes)
    for stage in stages:
        earlier = [m for m in members.values() if m.stage.outputs & stage.inputs]
        if earlier or stage not in members:
            axes = _aligned_axes(earlier, stage)
            if axes is None or (stage in members and axes != members[stage].axes):
                return []
            members[stage] = Member(stage, axes)
    return [members[stage] for stage in stages]


def is_one_store(stage: Stage) -> bool:
    body = stage.block.body
    if not isinstance(body, tirx.BufferStore):
        return False
    # TVM inlines a store only if its indices are its block's variables.
    indexed = {index for index in body.indices if isinstance(index, ir.Var)}
    free = {axis.var for axis in stage.axes} & variables(body.value)
    return len(indexed) == len(body.indices) and free <= indexed


def _count_loads(user: Stage, producer: Stage) -> int:
    loads = find(user.block.body, ir.TensorLoad)
    return sum(load.source in producer.outputs for load in loads)


def _only_moves_data(stage: Stage) -> bool:
    value = stage.block.body.value
    if isinstance(value, tirx.Cast) and "int" in dtype_of(value):
        value = value.value  # Widening an integer is part of the multiply instruction.
    return isinstance(value, ir.TensorLoad)


def _can_host(host: Stage, stage: Stage) -> bool:
    """Operands of a register tile are read many times, so only free work may move into it."""
    if host.is_irregular or not host.is_reduction:
        return not host.is_irregular
    if is_contraction(host):
        return _only_moves_data(stage) or _is_foreign_packing(host, stage)
    windowed = any(slides(host, read) for read in host.reads)
    return _only_moves_data(stage) or not (windowed or stage.conditioned_axes)


def _is_foreign_packing(host: Stage, stage: Stage) -> bool:
    """Whether the user packs an operand with `//` and `%`. Inlined, that cancels out."""
    reads = [read for read in host.reads if read.buffer in stage.outputs]
    return bool(reads) and all(find(read.indices, tirx.FloorMod) for read in reads)


def _aligned_axes(members: Sequence[Member], stage: Stage) -> dict[Axis, Axis] | None:
    """`stage`'s axis for each shared axis, if it reads members' outputs only at its own place."""
    found: dict[Axis, Axis] = {}
    writes = [(member, write) for member in members for write in member.stage.writes]
    pairs = [(m, w, r) for m, w in writes for r in stage.reads if r.buffer.same_as(w.buffer)]
    for member, write, read in pairs:
        for shared, own in member.axes.items():
            axis = _axis_at(stage, read, write.dimensions(own)[0])
            if axis is None or not same_number(axis.extent, shared.extent):
                return None
            if found.setdefault(shared, axis) is not axis:
                return None
    return found if pairs and len(set(found.values())) == len(found) else None


def _producer_axes(user: Member, producer: Stage) -> dict[Axis, Axis] | None:
    write = producer.writes[0]
    read = next((r for r in user.stage.reads if r.buffer.same_as(write.buffer)), None)
    axes = {}
    for shared, own in user.axes.items():
        dimension = read.plain_dimension(own) if read else None
        axis = None if dimension is None else _axis_at(producer, write, dimension)
        if axis is None or not same_number(axis.extent, shared.extent):
            return None
        axes[shared] = axis
    return axes


def _axis_at(stage: Stage, access: Access, dimension: int) -> Axis | None:
    return next((a for a in stage.spatial if access.indices[dimension].same_as(a.var)), None)

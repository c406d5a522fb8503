"""A function as a list of stages: perfect loop nests around one block each."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tvm import DataType, ir, s_tir, sym, tirx
from tvm_ffi import StructuralKey

from schedlib.analysis.affine import Affine
from schedlib.analysis.edits import constant_like, substitute
from schedlib.analysis.effects import has_costly_call, has_hidden_accesses
from schedlib.analysis.ir import (
    analyzer_for,
    bytes_of,
    dtype_of,
    find,
    is_empty,
    op_name,
    perfect_nest,
    same,
    statements,
    static,
    variables,
)
from schedlib.base import marks
from schedlib.base.errors import DoesNotFit

# What defaults guess of an extent that is known only at run time. A result may never rest on it.
GUESSED_EXTENT = 128
_guessed_extent = ContextVar("guessed_extent", default=GUESSED_EXTENT)


@dataclass(frozen=True, eq=False)
class Axis:
    var: ir.Var
    extent: ir.Expr
    is_reduction: bool
    depth: int  # of its loop, in the stage's nest
    position: int  # among the block's variables

    @cached_property
    def is_static(self) -> bool:
        return static(self.extent) is not None

    @cached_property
    def size(self) -> int:
        """Only of a static axis."""
        return int(self.extent.value)

    @cached_property
    def guessed_size(self) -> int:
        return guess(self.extent)


@dataclass(frozen=True, eq=False)
class Access:
    """One load or store. Its indices are simplified, and axes of extent 1 read as 0."""

    buffer: ir.Var
    indices: tuple[ir.Expr, ...]
    axes: frozenset[Axis]

    @cached_property
    def dtype(self) -> str:
        return dtype_of(self.buffer)

    @cached_property
    def element_bytes(self) -> int:
        return bytes_of(self.dtype)

    @property
    def guessed_bytes(self) -> int:
        return guessed_volume(self.axes) * self.element_bytes

    @cached_property
    def _forms(self) -> list[Affine]:
        return [Affine.of(index) for index in self.indices]

    def stride(self, axis: Axis) -> int | None:
        """Elements between neighbours along an axis, or None. Open dimensions are guessed."""
        total = 0
        for form, extent in zip(self._forms, self.buffer.ty.shape, strict=True):
            step = form.coefficient(axis.var)
            if step is None:
                return None
            total = total * guess(extent) + step
        return total

    def dimensions(self, axis: Axis) -> list[int]:
        """The buffer's dimensions whose index uses an axis."""
        return [d for d, form in enumerate(self._forms) if form.coefficient(axis.var) != 0]

    def plain_dimension(self, axis: Axis) -> int | None:
        """The one dimension that uses an axis, if its index is just that axis."""
        found = self.dimensions(axis)
        return found[0] if len(found) == 1 and self.indices[found[0]].same_as(axis.var) else None

    def spans(self, axes: Sequence[Axis]) -> bool:
        """Whether nested loops over `axes` step through neighbours, or stay in one place."""
        if not self.axes & set(axes):
            return True
        return all(self.stride(a) == guessed_volume(axes[i + 1 :]) for i, a in enumerate(axes))

    @cached_property
    def is_plain(self) -> bool:
        """Whether each index is its own axis, or 0."""
        moving = [index for index in self.indices if static(index) != 0]
        has_each = all(self.plain_dimension(axis) is not None for axis in self.axes)
        return has_each and len(moving) == len(self.axes)


@dataclass(frozen=True, eq=False)
class Stage:
    block: s_tir.SBlock
    axes: tuple[Axis, ...]  # in loop order
    reads: tuple[Access, ...]  # without repeats, and without a reduction's own accumulators
    writes: tuple[Access, ...]

    @property
    def is_irregular(self) -> bool:
        """Whether it scans, scatters or loops by its data. Only its buffers are then known."""
        return marks.IRREGULAR in self.block.annotations

    @property
    def spatial(self) -> list[Axis]:
        """The output's axes, without those of extent 1."""
        return [axis for axis in self.axes if not axis.is_reduction and axis.guessed_size > 1]

    @property
    def reduced(self) -> list[Axis]:
        """The axes that are summed over, without those of extent 1."""
        return [axis for axis in self.axes if axis.is_reduction and axis.guessed_size > 1]

    @property
    def is_reduction(self) -> bool:
        return self.is_irregular or any(axis.is_reduction for axis in self.axes)

    @property
    def is_static(self) -> bool:
        return all(axis.is_static for axis in self.axes)

    @property
    def guessed_iterations(self) -> int:
        if self.is_irregular:
            return max(math.prod(map(guess, a.buffer.ty.shape)) for a in self.reads + self.writes)
        return guessed_volume(self.axes)

    @cached_property
    def inputs(self) -> set[ir.Var]:
        return {access.buffer for access in self.reads}

    @cached_property
    def outputs(self) -> set[ir.Var]:
        return {access.buffer for access in self.writes}

    @cached_property
    def is_costly(self) -> bool:
        """Whether it calls a function such as `exp`, which is not worth computing twice."""
        return has_costly_call(self.block.body)

    @cached_property
    def conditioned_axes(self) -> set[Axis]:
        """Axes that decide whether a load happens at all, as in padding or concatenation."""
        calls = find(self.block.body, ir.Call)
        conditions = [call.args[0] for call in calls if op_name(call) == "if_then_else"]
        used = variables([c for c in conditions if not find(c, ir.TensorLoad)])
        return {axis for axis in self.axes if axis.var in used}


def guess(extent: ir.Expr) -> int:
    size = static(extent)
    return _guessed_extent.get() if size is None else size


@contextmanager
def guessing(size: int) -> Iterator[None]:
    """Another guess, for the stages that are read meanwhile. An open axis never counts as 1."""
    token = _guessed_extent.set(max(size, 2))
    try:
        yield
    finally:
        _guessed_extent.reset(token)


def guessed_volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.guessed_size for axis in axes)


def obstacle_to_scheduling(func: tirx.PrimFunc) -> str | None:
    if find(func.body, tirx.While):
        return "it has a while loop"
    for call in find(func.body, ir.Call):
        if not op_name(call) or op_name(call).startswith(("call_extern", "tvm_call")):
            return "it calls an external function"
    if not isinstance(func.body, s_tir.SBlockRealize):
        return "it has no blocks to schedule"
    return None


def notes_on(nest: tirx.Stmt) -> Mapping[str, Any]:
    """The annotations of a perfect nest's block."""
    realize = perfect_nest(nest)[1]
    return realize.block.annotations if isinstance(realize, s_tir.SBlockRealize) else {}


def nests_of(func: tirx.PrimFunc) -> list[tirx.Stmt]:
    """One for each stage."""
    nests = statements(func.body.block.body)
    return [nest for nest in nests if not is_empty(nest) and marks.STAND_IN not in notes_on(nest)]


def read_stages(func: tirx.PrimFunc, irregular: bool = False) -> list[Stage]:
    """The stages of an unscheduled function, in order. Raises `DoesNotFit` for any other form."""
    if obstacle := obstacle_to_scheduling(func):
        raise DoesNotFit(obstacle)
    root = func.body.block
    if root.match_buffers or root.iter_vars or root.init is not None:
        raise DoesNotFit("its outermost block is more than a list of loops")
    stages = [*map(read_stage, nests_of(func))]
    if not irregular and any(stage.is_irregular for stage in stages):
        raise DoesNotFit("it scans, scatters or has a loop whose length depends on its data")
    used: set[ir.Var] = set()
    for stage in stages:
        used |= stage.inputs
        if stage.outputs & used:
            raise DoesNotFit("it updates a buffer in place")
        used |= stage.outputs
    return stages


def stages_if_any(func: tirx.PrimFunc) -> list[Stage]:
    try:
        return read_stages(func)
    except DoesNotFit:
        return []


def check_plain_loop(loop: tirx.For) -> None:
    if loop.kind != tirx.ForKind.SERIAL or loop.annotations:
        raise DoesNotFit("its loops are already scheduled")
    if loop.step is not None and static(loop.step) != 1:
        raise DoesNotFit("its loops are already split, fused or shifted")


def check_plain_block(realize: tirx.Stmt) -> None:
    """It must be bindings and stores of single elements, and show every access that it makes."""
    if not isinstance(realize, s_tir.SBlockRealize) or static(realize.predicate) != 1:
        raise DoesNotFit("its loops are not perfect nests around one block each")
    block = realize.block
    body = statements(block.body) + ([] if block.init is None else statements(block.init))
    owns_buffers = block.match_buffers or block.alloc_buffers
    if owns_buffers or not all(isinstance(s, tirx.BufferStore | tirx.Bind) for s in body):
        raise DoesNotFit("one of its blocks is more than a list of stores")
    if any(v.iter_type not in (v.DataPar, v.CommReduce) for v in block.iter_vars):
        raise DoesNotFit("it has a scan or opaque axis")
    if has_hidden_accesses(body):
        raise DoesNotFit("it calls an intrinsic that may touch memory")
    stored = [stmt.value for stmt in body if isinstance(stmt, tirx.BufferStore)]
    for dtype in map(DataType, {dtype_of(x) for x in stored + find(body, ir.TensorLoad)}):
        if dtype.lanes != 1 or dtype.bits < 8:
            raise DoesNotFit(f"its elements are {dtype}, and not single numbers of whole bytes")


def read_stage(nest: tirx.Stmt) -> Stage:
    if marks.IRREGULAR in notes_on(nest):
        return _read_irregular(nest.block)
    loops, nest = perfect_nest(nest)
    for loop in loops:
        check_plain_loop(loop)
    check_plain_block(nest)
    block, body = nest.block, statements(nest.block.body)

    axes, analyzer = _read_axes(loops, nest), analyzer_for(block)
    units = {v.var: constant_like(v.var, 0) for v in block.iter_vars if static(v.dom.extent) == 1}

    def access(buffer: ir.Var, indices: list[ir.Expr]) -> Access:
        simple = [
            units.get(i, i) if isinstance(i, ir.Var) else analyzer.simplify(substitute(i, units))
            for i in indices
        ]
        used = variables(simple)
        return Access(buffer, tuple(simple), frozenset(a for a in axes if a.var in used))

    writes = [access(s.buffer, s.indices) for s in body if isinstance(s, tirx.BufferStore)]
    loads = [access(load.source, load.indices) for load in find(block.body, ir.TensorLoad)]
    if variables([x.indices for x in loads]) & {s.var for s in body if isinstance(s, tirx.Bind)}:
        raise DoesNotFit("it indexes with a bound variable")
    accumulators = set() if block.init is None else set(map(_identity, writes))
    loads = [load for load in loads if _identity(load) not in accumulators]
    # What an initial value reads is an input, even where that is the output's own element.
    loads += [access(load.source, load.indices) for load in find(block.init, ir.TensorLoad)]
    reads: dict[StructuralKey, Access] = {}
    for load in loads:
        reads.setdefault(_identity(load), load)

    stage = Stage(block, tuple(axes), tuple(reads.values()), tuple(writes))
    if not writes or not all(w.is_plain and w.axes == set(stage.spatial) for w in writes):
        raise DoesNotFit("it scatters its output, so the order of its loops matters")
    if len(stage.outputs) < len(writes):
        raise DoesNotFit("it updates a buffer in place")
    started = {_identity(access(s.buffer, s.indices)) for s in find(block.init, tirx.BufferStore)}
    if started != (set(map(_identity, writes)) if stage.is_reduction else set()):
        raise DoesNotFit("it accumulates into a buffer that it does not initialize")
    if variables(block.init) & {axis.var for axis in axes if axis.is_reduction}:
        raise DoesNotFit("its initial value depends on an axis that it reduces")
    return stage


def _read_irregular(block: s_tir.SBlock) -> Stage:
    own = [allocation.buffer for allocation in find(block, tirx.AllocBuffer)]
    own += [buffer for inner in find(block, s_tir.SBlock) for buffer in inner.alloc_buffers]
    stored = dict.fromkeys(store.buffer for store in find(block, tirx.BufferStore))
    reads = [Access(region.source, (), frozenset()) for region in block.reads]
    writes = [Access(buffer, (), frozenset()) for buffer in stored if buffer not in set(own)]
    return Stage(block, (), tuple(reads), tuple(writes))


def _read_axes(loops: list[tirx.For], realize: s_tir.SBlockRealize) -> list[Axis]:
    depths = {loop.loop_var: depth for depth, loop in enumerate(loops)}
    axes = []
    for position, iter_var in enumerate(realize.block.iter_vars):
        value, extent = realize.iter_values[position], iter_var.dom.extent
        if static(extent) is not None and extent.value <= 0:
            raise DoesNotFit("it has a zero extent")
        if static(extent) == 1 and static(value) == 0:
            continue
        depth = depths.pop(value, None) if isinstance(value, ir.Var) else None
        if depth is None or not _covers(loops[depth], iter_var.dom):
            raise DoesNotFit("its loops are already split, fused or shifted")
        if variables(extent) & {loop.loop_var for loop in loops} or find(extent, ir.TensorLoad):
            raise DoesNotFit("its loop bounds are not rectangular")
        is_reduction = iter_var.iter_type == tirx.IterVar.CommReduce
        axes.append(Axis(iter_var.var, extent, is_reduction, depth, position))
    if any(static(loops[depth].extent) != 1 for depth in depths.values()):
        raise DoesNotFit("it has a loop that no block axis follows")
    return sorted(axes, key=lambda axis: axis.depth)


def _covers(loop: tirx.For, domain: ir.Range) -> bool:
    starts_at_zero = static(loop.min) == 0 and static(domain.min) == 0
    extents = loop.extent, domain.extent
    equal = same(*extents) or sym.Analyzer().can_prove_equal(*extents)
    return starts_at_zero and bool(equal)


def _identity(access: Access) -> StructuralKey:
    return StructuralKey([access.buffer, *access.indices])

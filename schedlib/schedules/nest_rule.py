"""The base of the rules for scans, scatters and loops whose bounds come from data.

The trace notes a layout on one stage, and marks the neighbours that join it. Finishing gathers
those into one nest, and has the rule write its loops.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import msgspec
from tvm import ir, s_tir, tirx

from schedlib.analysis.dataflow import is_one_store
from schedlib.analysis.dependence import Free, free_axes
from schedlib.analysis.edits import computed_in_place, sequence, with_parts
from schedlib.analysis.effects import has_costly_call
from schedlib.analysis.ir import (
    bytes_of,
    dtype_of,
    find,
    statements,
    variables,
)
from schedlib.analysis.nests import (
    Nest,
    accesses,
    guessed_steps,
    opaque_block,
    read_nest,
    stores_in_loops,
)
from schedlib.analysis.stages import Stage, guess, nests_of, notes_on
from schedlib.base import marks
from schedlib.base.errors import DoesNotFit
from schedlib.intrinsics.micro_kernels.kernel import PLAIN
from schedlib.schedules.cpu_rule import CpuRule
from schedlib.schedules.jamming import Direction, Jammer, Layout, keeping_whole
from schedlib.schedules.program import Program
from schedlib.schedules.writing import Writer

_ENOUGH_POINTS = 16  # A reader may cost a nest some independent axes, if it leaves so many points.
_OPEN_LENGTHS = 8  # An open number of entries or steps is seldom as small as the usual guess.


@dataclass(frozen=True)
class Group:
    lead: Stage
    makers: list[Stage]  # elementwise stages that are computed where it loads their results
    readers: list[Stage]  # stages that run inside its loops
    nest: Nest


class NestRule(CpuRule[Group]):
    families, takes_irregular_stages = ("dense", "reduction"), True
    mark: ClassVar[str]  # of the note
    layout_type: ClassVar[type[Any]] = Layout
    writer: ClassVar[type[Jammer]] = Jammer
    fuses: ClassVar[bool] = True

    @classmethod
    def unmasked(cls, nest: Nest) -> Nest:
        """A plain reduction may spell this rule's kind of loop with a condition."""
        return nest

    @classmethod
    def check(cls, nest: Nest, is_plain: bool) -> None:
        """Raises `DoesNotFit` to decline. A stage `is_plain` if other rules could take it."""
        raise NotImplementedError

    def layout(self, **shared: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def match(cls, program: Program, stage: Stage) -> Group:
        if not stage.is_irregular and not cls.may_take(stage):
            raise DoesNotFit("it is a plain stage")

        def group(makers: list[Stage], readers: list[Stage]) -> Group:
            members = [*makers, stage, *readers]
            own = [b for s in members for b in s.outputs if program.is_private(b, members)]
            body = _joined(
                *([program.nests[s] for s in part] for part in (makers, [stage, *readers]))
            )
            return Group(stage, makers, readers, cls.unmasked(read_nest(body, program.func, own)))

        found = group([], [])
        cls.check(found.nest, not stage.is_irregular)
        for reader in program.stages[program.stages.index(stage) + 1 :] if cls.fuses else ():
            if not _can_follow(program, found, reader):
                break
            larger = group([], [*found.readers, reader])
            if _points(larger.nest) < min(_points(found.nest), _ENOUGH_POINTS):
                break
            found = larger
        makers = [s for s in program.pending if cls.fuses and _can_inline(program, found, s)]
        return group(makers, found.readers) if makers else found

    @classmethod
    def may_take(cls, stage: Stage) -> bool:
        """A quick test of a plain stage, which spares most of them the analysis."""
        return False

    def apply(self) -> None:
        program, group = self.program, self.view
        shared = {"threads": self.threads, "unroll": self.unroll}
        note = msgspec.json.encode(self.layout(lanes=self.lanes if self.vectorize else 1, **shared))
        program.sch.annotate(program.blocks[group.lead], self.mark, note.decode())
        program.gather(group.lead, group.makers, group.readers)

    @classmethod
    def finish(cls, func: tirx.PrimFunc) -> tirx.PrimFunc:
        """Of a function that has been through `with_groups_gathered`."""
        steps = statements(func.body.block.body)
        marked = [i for i, step in enumerate(steps) if cls.mark in notes_on(step)]
        for i in marked:
            steps[i] = cls._written(steps[i].block, func, variables(steps[:i] + steps[i + 1 :]))
        return _with_steps(func, steps) if marked else func

    @classmethod
    def _written(cls, group: s_tir.SBlock, func: tirx.PrimFunc, elsewhere: set[ir.Var]) -> Any:
        scratch = [b for b in func.body.block.alloc_buffers if b in variables(group)]
        own = [buffer for buffer in scratch if buffer not in elsewhere]
        layout = msgspec.json.decode(str(group.annotations[cls.mark]), type=cls.layout_type)
        w = Writer(layout.lanes, PLAIN)
        with w.tasks([1], parallel=False):  # Finishing knows its own loops by their marks.
            w.add(sequence(keeping_whole(buffer) for buffer in scratch if buffer in elsewhere))
            cls.writer(w, layout).run(cls.unmasked(read_nest(group.body, func, own)))
        shared = {*func.params, *scratch} - set(own)
        return opaque_block(sequence(w.statements), shared, group.name_hint, {})

    @cached_property
    def free(self) -> tuple[list[Free], Nest]:
        return free_axes(self.main_nest)

    @cached_property
    def main_nest(self) -> Nest:
        return self.view.nest

    @cached_property
    def direction(self) -> Direction | None:
        return self.writer.direction(*self.free)

    @cached_property
    def width(self) -> int:
        """Of the axis that tiles run along."""
        return guess(self.direction.axis.extent) if self.direction else 1

    @cached_property
    def element_bytes(self) -> int:
        """Indices and wide running sums are not what fills the vectors."""
        nest = self.view.nest
        stored = {store.buffer for store in find(nest.body, tirx.BufferStore)} - set(nest.scratch)
        return max([4, *(bytes_of(dtype_of(buffer)) for buffer in stored)])

    @cached_property
    def lanes(self) -> int:
        return self.cpu.lanes(self.element_bytes)

    @cached_property
    def threads(self) -> int:
        return max(self.cpu.cores, 2) if self.parallel else 1

    def cycles_per_waking(self) -> float:
        chip, lanes = self.cpu.chip, self.lanes if self.direction else 1
        cycles = 0.0
        for store, loops in stores_in_loops(self.view.nest.body):
            step = len(accesses(store)) + chip.call_cycles * has_costly_call(store)
            cycles += guessed_steps(loops) * step / lanes
        is_open = any(
            self.view.nest.ranges.sizes & variables(f.extent)
            for f in find(self.view.nest.body, tirx.For)
        )
        return cycles * (_OPEN_LENGTHS if is_open and self.direction else 1)


def with_groups_gathered(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Each group of stages as one block, with its note, where its lead was."""
    if not any(marks.LEADS in block.annotations for block in find(func.body, s_tir.SBlock)):
        return func
    notes = [*map(notes_on, steps := nests_of(func))]

    def members(role: str, group: int) -> list[tirx.Stmt]:
        pairs = zip(steps, notes, strict=True)
        return [step for step, note in pairs if role in note and int(note[role]) == group]

    gathered = []
    for step, note in zip(steps, notes, strict=True):
        if marks.LEADS in note:
            group = int(note[marks.LEADS])
            body = _joined(members(marks.FEEDS, group), [step, *members(marks.JOINS, group)])
            shared = {*func.params, *func.body.block.alloc_buffers}
            gathered.append(opaque_block(body, shared, f"group_{group}", note))
        elif marks.FEEDS not in note and marks.JOINS not in note:
            gathered.append(step)
    return _with_steps(func, gathered)


def _with_steps(func: tirx.PrimFunc, steps: list[tirx.Stmt]) -> tirx.PrimFunc:
    root, used = func.body.block, variables(steps)
    scratch = [buffer for buffer in root.alloc_buffers if buffer in used]
    root = with_parts(root, body=sequence(steps), alloc_buffers=scratch)
    return func.with_body(s_tir.SBlockRealize([], True, root))


def _joined(makers: list[tirx.Stmt], nests: list[tirx.Stmt]) -> tirx.Stmt:
    return computed_in_place(sequence(nests), find(makers, tirx.BufferStore))


def _points(nest: Nest) -> int:
    return math.prod(guess(axis.extent) for axis in free_axes(nest)[0])


def _can_follow(program: Program, group: Group, reader: Stage) -> bool:
    """Whether it goes once over a result that need then not be stored."""
    made = {buffer for stage in [group.lead, *group.readers] for buffer in stage.outputs}
    reads = [read for read in reader.reads if read.buffer in made - program.params]
    is_once = all(set(reader.spatial + reader.reduced) <= read.axes for read in reads)
    is_direct = not find([read.indices for read in reads], ir.TensorLoad)
    # A nest that a user has scheduled may lie between them.
    places = [nests_of(program.func).index(program.nests[s]) for s in (group.lead, reader)]
    is_next = places[1] - places[0] == len(group.readers) + 1
    is_free = reader in program.pending and not reader.is_irregular
    return is_free and is_next and bool(reads) and is_once and is_direct


def _can_inline(program: Program, group: Group, maker: Stage) -> bool:
    """Whether a stage's one result is for the group alone, which would compute it no more often."""
    members = [group.lead, *group.readers]
    if maker in members or maker.is_reduction or not is_one_store(maker):
        return False
    (buffer,) = maker.outputs
    loads = [(x, f) for s, f in stores_in_loops(group.nest.body) for x in accesses(s, buffer)]
    if not loads or len(loads) < len(accesses(group.nest.body, buffer)):
        return False
    is_cheaper = sum(guessed_steps(loops) for _, loops in loads) <= maker.guessed_iterations
    is_direct = not find([load.indices for load, _ in loads], ir.TensorLoad)
    is_earlier = program.stages.index(maker) < program.stages.index(group.lead)
    return program.is_private(buffer, members) and is_earlier and is_cheaper and is_direct

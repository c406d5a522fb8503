"""A schedule in progress, with a handle for each stage of its function."""

from functools import cached_property

from tvm import ir, tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV
from tvm.target import Target

from schedlib.analysis.dataflow import Member, consumers, epilogue_of, inline_stages, is_one_store
from schedlib.analysis.reductions import is_contraction
from schedlib.analysis.stages import Access, Axis, Stage, nests_of, read_stage, read_stages
from schedlib.base import marks
from schedlib.target.resolve import is_cpu


class Program:
    """Blocks are found by position, so their names never matter."""

    def __init__(self, sch: Schedule, target: Target):
        self.sch, self.target = sch, target
        func = function_of(sch)
        self.params: set[ir.Var] = set(func.params)
        self.constants = {func.params[int(i)] for i in func.attrs.get(marks.CONSTANTS, [])}
        self._read_stages()
        self.root = root_block(sch)
        blocks = sch.get_child_blocks(self.root)
        blocks = [block for block in blocks if marks.STAND_IN not in sch.get(block).annotations]
        self.blocks = dict(zip(self.stages, blocks, strict=True))

    def _read_stages(self) -> None:
        self.func = function_of(self.sch)
        self.stages = read_stages(self.func, irregular=is_cpu(self.target))
        self.nests = dict(zip(self.stages, nests_of(self.func), strict=True))
        self.pending = list(self.stages)

    def inline(self) -> None:
        """Put the function in normal form, by inlining what is not worth storing."""
        if len(kept := inline_stages(self.sch, self.blocks, self.params)) < len(self.blocks):
            self._read_stages()
            self.blocks = dict(zip(self.stages, kept, strict=True))

    @property
    def heaviest(self) -> Stage:
        return max(self.stages, key=heaviness)

    def prologue(self, stage: Stage, operand: Access) -> Stage | None:
        """The elementwise stage that makes an operand for `stage` alone, if it is still pending."""
        maker = self.producers.get(operand.buffer)
        if maker is None or maker not in self.pending or maker.is_reduction:
            return None
        return maker if is_one_store(maker) and self.is_private(operand.buffer, [stage]) else None

    def epilogue(self, stage: Stage) -> list[Member]:
        return [m for m in epilogue_of(self.stages, stage) if m.stage in self.pending]

    def take(self, stage: Stage) -> SBlockRV:
        """A stage's block. The caller now answers for scheduling it."""
        self.pending.remove(stage)
        return self.blocks[stage]

    def gather(self, lead: Stage, makers: list[Stage], readers: list[Stage]) -> None:
        """Take stages whose loops the finishing step is to write as one nest, and mark them so."""
        for role, stages in {
            marks.LEADS: [lead],
            marks.FEEDS: makers,
            marks.JOINS: readers,
        }.items():
            for stage in stages:
                self.sch.annotate(self.take(stage), role, self.stages.index(lead))

    def adopt(self, block: SBlockRV) -> Stage:
        """The stage of a copy block that a primitive has just added at the root."""
        stage = read_stage(self.sch.get(self.sch.get_loops(block)[0]))
        self.blocks[stage] = block
        self.pending.append(stage)
        return stage

    def loops(self, stage: Stage) -> dict[Axis, LoopRV]:
        """The loop of each axis of a stage that has not been touched."""
        loops = self.sch.get_loops(self.blocks[stage])
        return self._tidied({axis: loops[axis.depth] for axis in stage.axes})

    def moved_loops(self, stage: Stage) -> dict[Axis, LoopRV]:
        """The same after `compute_at` with unit loops kept, which makes one for each variable."""
        own = self.sch.get_loops(self.blocks[stage])[-len(stage.block.iter_vars) :]
        axes = sorted(stage.axes, key=lambda axis: axis.position)
        return self._tidied({axis: own[axis.position] for axis in axes})

    def _tidied(self, loops: dict[Axis, LoopRV]) -> dict[Axis, LoopRV]:
        """Output loops first, and loops of extent 1 ahead of their kind, out of a fuse's way."""
        order = sorted(loops, key=lambda axis: (axis.is_reduction, axis.guessed_size > 1))
        if order != list(loops):
            self.sch.reorder(*(loops[axis] for axis in order))
        return {axis: loops[axis] for axis in order}

    @cached_property
    def producers(self) -> dict[ir.Var, Stage]:
        return {buffer: stage for stage in self.stages for buffer in stage.outputs}

    def is_private(self, buffer: ir.Var, group: list[Stage]) -> bool:
        """Whether nothing outside a group of stages sees a buffer."""
        if buffer in self.params or buffer not in self.producers:
            return False
        readers = consumers(self.stages, self.producers[buffer])
        return all(reader in group for reader in readers if buffer in reader.inputs)

    def read_index(self, block: SBlockRV, buffer: ir.Var) -> int:
        return [region.source.same_as(buffer) for region in self.sch.get(block).reads].index(True)


def heaviness(stage: Stage) -> tuple[bool, bool, int]:
    return is_contraction(stage) or stage.is_irregular, stage.is_reduction, stage.guessed_iterations


def function_of(sch: Schedule) -> tirx.PrimFunc:
    return sch.mod[sch.func_working_on]


def root_block(sch: Schedule) -> SBlockRV:
    return sch.get_sblock(function_of(sch).body.block.name_hint)

"""`schedule_rest`: the built-in rules, on the stages that a user's schedule has left alone."""

from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext, suppress

from tvm import ir, s_tir, tirx
from tvm.s_tir import Schedule, ScheduleError
from tvm.target import Target

from schedlib.analysis.dataflow import Member
from schedlib.analysis.ir import find, perfect_nest, statements, variables
from schedlib.analysis.stages import Stage, read_stage
from schedlib.base import marks
from schedlib.base.errors import TVM_ERRORS, DoesNotFit, SchedlibError
from schedlib.kernels import RULES
from schedlib.rules.families import apply_family, apply_rules, family_knobs
from schedlib.rules.recipe import new_schedule
from schedlib.schedules.knobs import Knobs, chosen, for_stage, pin
from schedlib.schedules.program import Program, function_of, root_block


def schedule_rest(sch: Schedule, knobs: Knobs) -> None:
    """In your own schedule: give each stage whose loops you have left alone to the built-in rules.

    Their knobs are searched with yours.
    """
    if not isinstance(sch, Schedule) or not isinstance(knobs, Knobs):
        raise SchedlibError("schedule_rest takes the sch and knobs that your schedule was given.")
    if sch.func_working_on is None:
        raise SchedlibError("The schedule has several functions. Choose one with sch.work_on.")
    program = _Rest(sch, knobs.target)
    has_clash = knobs.answers.keys() & family_knobs(knobs.target, None).keys()
    with for_stage(knobs, 0) if has_clash else nullcontext(knobs) as own:
        if program.is_whole or knobs.target.kind.name not in RULES:
            apply_family(sch, own, None)
        elif program.stages:
            if program.reads_what_two_blocks_write and not _can_pack(program, own):
                pin(own, "packed", False)
            program.apply(own)


def _can_pack(program: "_Rest", knobs: Knobs) -> bool:
    """TVM copies no buffer that two blocks write, as a sum and its start do. So it is rehearsed."""
    try:
        _Rest(new_schedule(program.func), program.target).apply(
            Knobs(knobs.target, {}, chosen(knobs))
        )
    except ScheduleError:
        return False
    return True


class _Rest(Program):
    """Only the stages that are left. Buffers that the other nests use count as parameters."""

    def __init__(self, sch: Schedule, target: Target):
        self.sch, self.target, self.root = sch, target, root_block(sch)
        self._reordered = set(_reordered_loops(sch))
        self._read_stages()
        handles = {sch.get(block): block for block in sch.get_child_blocks(self.root)}
        self.blocks = {stage: handles[stage.block] for stage in self.stages}
        positions = self.func.attrs.get(marks.CONSTANTS, [])
        self.constants = {self.func.params[int(position)] for position in positions}

    def _read_stages(self) -> None:
        self.func = function_of(self.sch)
        nests = statements(self.func.body.block.body)
        found = {position: self._left_alone(nests, position) for position in range(len(nests))}
        self.nests = {stage: nests[position] for position, stage in found.items() if stage}
        self.stages, self.pending = list(self.nests), list(self.nests)
        others = [nests[position] for position, stage in found.items() if not stage]
        self.is_whole = not others
        self.params = {*self.func.params, *filter(tirx.is_buffer_var, variables(others))}
        self._made_elsewhere = _written(others)

    @property
    def reads_what_two_blocks_write(self) -> bool:
        blocks = [b for b in find(self.func.body, s_tir.SBlock) if b.iter_vars]
        writers = Counter(region.source for block in blocks for region in block.writes)
        return any(writers[b] > 1 for s in self.stages if s.is_reduction for b in s.inputs)

    def apply(self, knobs: Knobs) -> None:
        self.inline()
        rules = RULES[self.target.kind.name]
        apply_rules([rule for rule in rules if not rule.takes_whole_function], self, knobs)

    def epilogue(self, stage: Stage) -> list[Member]:
        """TVM moves a block into a loop only if all of its producers are there."""
        members, elsewhere = [], set(self._made_elsewhere)
        for member in super().epilogue(stage):
            if member.stage.inputs & elsewhere:
                elsewhere |= member.stage.outputs
            else:
                members.append(member)
        return members

    def _left_alone(self, nests: list[tirx.Stmt], position: int) -> Stage | None:
        """If its loops are plain, and no other nest could tell that it has moved."""
        try:
            stage = read_stage(nest := nests[position])
        except DoesNotFit:
            return None
        is_touched = any(loop.loop_var in self._reordered for loop in perfect_nest(nest)[0])
        is_touched |= any(b.scope() != "global" for b in stage.inputs | stage.outputs)
        earlier, later = variables(nests[:position]), _written(nests[position + 1 :])
        is_bound = stage.outputs & (earlier | later | stage.inputs) or stage.inputs & later
        return None if is_touched or is_bound else stage


def _reordered_loops(sch: Schedule) -> Iterator[ir.Var]:
    """Any other step shows in the loops themselves."""
    for step in sch.trace.insts:
        for loop in step.inputs if step.kind.name == "Reorder" else ():
            with suppress(*TVM_ERRORS):  # It has since been split or fused.
                yield sch.get(loop).loop_var


def _written(nests: list[tirx.Stmt]) -> set[ir.Var]:
    regions = [region for block in find(nests, s_tir.SBlock) for region in block.writes]
    return {r.source for r in regions} | {s.buffer for s in find(nests, tirx.BufferStore)}

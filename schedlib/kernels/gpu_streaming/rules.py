"""The rules for all but matrix products: a block for each row, or a thread for each element."""

from typing import ClassVar

from schedlib.analysis.dataflow import Member, row_group
from schedlib.analysis.reductions import can_share_among_threads, has_known_reducer
from schedlib.analysis.stages import Access, Axis, Stage, guessed_volume
from schedlib.base.errors import DoesNotFit, SchedlibError
from schedlib.kernels.gpu_streaming.loops import (
    schedule_by_column,
    schedule_by_element,
    schedule_by_row,
)
from schedlib.schedules.program import Program, heaviness
from schedlib.schedules.rule import Rule, Sizes, knob
from schedlib.target.gpu import SECTOR_BYTES, WARP, gpu_of

_STATIC_SHARED_BYTES = 32 * 1024
_ENOUGH_THREADS = 2**16  # to fill any chip
_LEAST_SLICE = 4  # steps of a reduction


class ThreadPerElement(Rule[list[Member]]):
    families: ClassVar[tuple[str, ...]] = ("dense", "conv", "reduction", "elementwise")

    @classmethod
    def match(cls, program: Program, stage: Stage) -> list[Member]:
        return [Member(stage, {axis: axis for axis in stage.spatial})]

    def wanted_threads(self) -> int:
        return 256

    @knob(int)
    def threads(self) -> Sizes:
        most = gpu_of(self.knobs.target).max_threads
        return min(self.wanted_threads(), most), [2**n for n in range(5, 11) if 2**n <= most]

    def allowed_threads(self) -> int:
        if self.threads > (most := gpu_of(self.knobs.target).max_threads):
            raise SchedlibError(f"A block has {self.threads} threads, and the limit is {most}.")
        return int(self.threads)

    def apply(self) -> None:
        schedule_by_element(self.program, self.view[0].stage, self.allowed_threads(), True)


class Plain(ThreadPerElement):
    def apply(self) -> None:
        schedule_by_element(self.program, self.view[0].stage, self.allowed_threads(), False)


class BlockPerRow(ThreadPerElement):
    families = ("dense", "conv", "reduction")

    @classmethod
    def match(cls, program: Program, stage: Stage) -> list[Member]:
        return _in_one_block(ThreadPerElement.match(program, stage), program)

    def wanted_threads(self) -> int:
        length = guessed_volume(max((m.stage for m in self.view), key=heaviness).reduced)
        return 32 if length <= 128 else 128 if length <= 2048 else 256

    def apply(self) -> None:
        # TVM reduces safely only over whole warps, or over a power of two within one.
        count, warp = self.allowed_threads(), max(gpu_of(self.knobs.target).warp, WARP)
        count = count - count % warp or 1 << (count.bit_length() - 1)
        schedule_by_row(self.program, self.view, count)


class FusedRows(BlockPerRow):
    @classmethod
    def match(cls, program: Program, stage: Stage) -> list[Member]:
        is_whole = stage is program.heaviest and program.pending == program.stages
        if not is_whole or not (members := row_group(program.stages)):
            raise DoesNotFit("its function is no chain of stages on the same rows")
        return _in_one_block(members, program)


class BlockPerColumns(ThreadPerElement):
    """A row against a [K, N] matrix, or a pool over channels-last pixels."""

    families = ("dense", "conv", "reduction")

    @classmethod
    def match(cls, program: Program, stage: Stage) -> list[Member]:
        if not stage.is_reduction or not all(axis.is_static for axis in stage.reduced):
            raise DoesNotFit("it is no reduction of a known length")
        is_short = guessed_volume(stage.reduced) < WARP
        if is_short or len(stage.writes) > 1 or not has_known_reducer(stage):
            raise DoesNotFit("threads cannot share its reduction")
        if guessed_volume(stage.spatial) > _ENOUGH_THREADS or not _column(stage):
            raise DoesNotFit("it has outputs enough, or reads no neighbours along them")
        return ThreadPerElement.match(program, stage)

    def wanted_threads(self) -> int:
        return 512

    def apply(self) -> None:
        stage, gpu, threads = self.view[0].stage, gpu_of(self.knobs.target), self.allowed_threads()
        column = _column(stage)
        assert column is not None
        # Fewer lanes make more blocks, down to one sector of memory for each row.
        sector = SECTOR_BYTES // min(read.element_bytes for read in _largest_reads(stage))
        each = guessed_volume(stage.spatial) // gpu.multiprocessors
        lanes = max(min(each, WARP) // sector, 1) * sector
        lanes = min(lanes, threads, column.size)
        slices = min(threads // lanes, guessed_volume(stage.reduced) // _LEAST_SLICE)
        schedule_by_column(self.program, stage, column, lanes, slices)


def _largest_reads(stage: Stage) -> list[Access]:
    most = max((guessed_volume(read.axes) for read in stage.reads), default=0)
    return [read for read in stage.reads if guessed_volume(read.axes) == most]


def _column(stage: Stage) -> Axis | None:
    reads = _largest_reads(stage)
    known = (axis for axis in stage.spatial if axis.is_static)
    return next((axis for axis in known if any(read.stride(axis) == 1 for read in reads)), None)


def _in_one_block(members: list[Member], program: Program) -> list[Member]:
    for stage, axes in ((m.stage, m.axes) for m in members if m.stage.is_reduction):
        if guessed_volume(stage.reduced) < WARP or not can_share_among_threads(stage):
            raise DoesNotFit("threads cannot share its reduction")
        is_contiguous = any(read.stride(stage.reduced[-1]) == 1 for read in _largest_reads(stage))
        if len(stage.spatial) > len(axes) or not is_contiguous:
            raise DoesNotFit("it does not reduce one contiguous row")
    held = 0
    for member in members[:-1]:
        within = [axis for axis in member.stage.spatial if axis not in member.axes.values()]
        held += guessed_volume(within) * sum(write.element_bytes for write in member.stage.writes)
        is_static = all(axis.is_static for axis in within)
        if member.stage.outputs & program.params or not is_static or held > _STATIC_SHARED_BYTES:
            raise DoesNotFit("what passes between its stages cannot stay in shared memory")
    return members

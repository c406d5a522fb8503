"""The shape of a GPU's matrix product: its tiles, its workers, and how each operand is fetched."""

import math
from dataclasses import dataclass

from schedlib.analysis.contraction import Contraction
from schedlib.intrinsics import cuda
from schedlib.intrinsics.gpu_instructions import Instruction
from schedlib.kernels.gpu_gemm.sources import Source
from schedlib.target.gpu import Gpu

_WORD_BYTES = 4


@dataclass(frozen=True)
class Fetch:
    """How an operand reaches shared memory."""

    source: Source
    depth_last: bool  # in shared memory
    shape: tuple[int, int]  # there
    width: int  # neighbours in memory that a thread loads at once
    height: int  # such loads in a thread's patch, which it turns in its registers
    method: str  # as `marks.FETCH` lists them

    @property
    def is_turned(self) -> bool:
        return self.depth_last != self.source.along_depth


@dataclass(frozen=True)
class Tiling:
    gemm: Contraction
    sources: list[Source]
    gpu: Gpu
    instruction: Instruction
    block: tuple[int, int, int]
    workers: tuple[int, int]  # threads, warps or warpgroups, down and across
    virtual: tuple[int, int]  # A thread's tile is so many runs, with its neighbours' between them.
    splits: int  # blocks that share one tile's depth
    stages: int
    turn: bool  # Under FMAs, shared memory has the depth first, however an operand is stored.
    swizzle: bool
    pad: bool
    unroll: int
    group: int  # rows of blocks that run side by side, and share B's panels in L2

    @property
    def threads(self) -> int:
        return self.workers[0] * self.workers[1] * self.instruction.lanes

    @property
    def tile(self) -> tuple[int, int]:
        """What one instruction computes. `wgmma` takes as many columns as it can."""
        rows, columns = self.instruction.tile
        if self.instruction.reads_shared_memory:
            columns = math.gcd(self.share(1), cuda.WARPGROUP_COLUMNS[-1])
        return rows, columns

    def load_depth(self, dtype: str) -> int:
        """Steps of k in one load into registers. A thread takes four instructions' worth."""
        depth = self.instruction.depth(dtype)
        return depth if self.instruction.on_tensor_cores else math.gcd(self.block[2], 4 * depth)

    def share(self, side: int) -> int:
        """A worker's rows, or its columns."""
        return self.block[side] // self.workers[side]

    @property
    def fetches(self) -> list[Fetch]:
        return [*map(self._fetch, self.sources)]

    def _fetch(self, source: Source) -> Fetch:
        size, depth_last = source.operand.element_bytes, source.along_depth
        if self.instruction.groups_depth(source.operand.dtype):
            depth_last = True
        elif self.turn:
            depth_last = False
        own, depth = self.block[source.side], self.block[2]
        along, across = (depth, own) if source.along_depth else (own, depth)
        most = self.gpu.most_lanes(source.operand.dtype)
        most = most if source.is_copy else min(most, 4)  # A prologue may read wider types.
        width, is_turned = math.gcd(most, source.run, along), depth_last != source.along_depth
        height = math.gcd(max(_WORD_BYTES // size, 1), across, most) if is_turned else 1
        method = "copy" if source.is_copy else "compute"
        is_direct = source.is_copy and width * size >= _WORD_BYTES and (not is_turned or width == 1)
        if is_direct and self.gpu.copies_asynchronously:
            method = "async"
        shape = (own, depth) if depth_last else (depth, own)
        return Fetch(source, depth_last, shape, width, height, method)

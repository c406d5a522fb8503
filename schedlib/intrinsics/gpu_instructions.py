"""What one step of a GPU's matrix product executes. Each is a row of data under one loop nest."""

from collections.abc import Callable
from dataclasses import dataclass

from schedlib.analysis.ir import bytes_of
from schedlib.intrinsics import cuda
from schedlib.target.gpu import HOPPER, WARP, Gpu


@dataclass(frozen=True)
class Instruction:
    name: str
    types: tuple[tuple[str, str, str], ...] | None  # (left, right, sum). None is any.
    runs_on: Callable[[Gpu], bool]
    lanes: int  # the threads of a worker, which execute it together
    tile: tuple[int, int]  # the fewest rows and columns that it computes
    rate: int  # bytes of either operand that a multiprocessor multiplies in a cycle, on an H100

    @property
    def on_tensor_cores(self) -> bool:
        return self.lanes > 1

    @property
    def reads_shared_memory(self) -> bool:
        """Else its operands are loaded into registers first."""
        return self.lanes > WARP

    def depth(self, dtype: str) -> int:
        """Steps of k that it takes at once."""
        return cuda.tensor_depth(dtype) if self.on_tensor_cores else 4 if self.types else 1

    def groups_depth(self, dtype: str) -> bool:
        """Whether it takes four bytes along k as one word, whichever way they are stored."""
        return self.types is not None and bytes_of(dtype) == 1


FMA = Instruction("fma", None, lambda gpu: True, 1, (1, 1), 512)
DP4A = Instruction("dp4a", cuda.INTEGER_TYPES, lambda gpu: gpu.capability >= 61, 1, (1, 1), 256)
MMA = Instruction("mma", cuda.TENSOR_TYPES, lambda gpu: gpu.capability >= 80, 32, (16, 16), 2300)
WGMMA = Instruction("wgmma", cuda.TENSOR_TYPES, lambda gpu: gpu.name == HOPPER, 128, (64, 16), 3700)
# WGMMA joins them once `make bench-gpu`, which adds it, finds it right and faster on a Hopper.
INSTRUCTIONS = {instruction.name: instruction for instruction in (FMA, DP4A, MMA)}

"""The facts about a GPU that defaults and limits are reasoned from."""

import re
from dataclasses import dataclass

from tvm import DataType
from tvm.target import Target

from schedlib.base.errors import SchedlibError

GPU_KINDS = ("cuda", "opencl", "metal", "webgpu", "rocm")
KIB = 1024
WARP = 32  # NVIDIA's. Elsewhere it only sizes blocks, and nothing relies on it.
SECTOR_BYTES = 32  # the least that memory sends
COPY_BYTES = 16  # the most that a thread loads at once
DYNAMIC_SHARED = "shared.dyn"
HOPPER = "sm_90a"  # Without the "a", the compiler refuses `wgmma`.
# By compute capability: (the shared memory that a block may opt in to, multiprocessors of a
# typical chip). Any other chip takes the entry before it.
_CHIPS = {
    0: (48 * KIB, 20),
    70: (96 * KIB, 80),
    72: (96 * KIB, 8),
    75: (64 * KIB, 40),
    80: (163 * KIB, 108),
    86: (99 * KIB, 72),
    87: (163 * KIB, 16),
    89: (99 * KIB, 128),
    90: (227 * KIB, 132),
    120: (99 * KIB, 128),
}
_ASSUMED_MULTIPROCESSORS = 32  # where a target names no chip
_WEBGPU_SHARED_BYTES = 16 * KIB  # what every browser grants. TVM's default is twice that.


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 0 for all but CUDA
    shared_bytes: int
    multiprocessors: int
    max_threads: int
    warp: int  # the threads that TVM takes to run together when it shares a reduction
    registers_per_block: int = 65536
    registers_per_thread: int = 255

    @property
    def shared_scope(self) -> str:
        """CUDA gives more than 48 KiB only to dynamic allocations, which the others lack."""
        return DYNAMIC_SHARED if self.capability else "shared"

    def most_lanes(self, dtype: str) -> int:
        """Of a vector. Types that are computed in float32 have none."""
        if dtype.startswith("float8") or (dtype == "bfloat16" and self.capability < 80):
            return 1
        return min(COPY_BYTES // DataType(dtype).itemsize, COPY_BYTES if self.capability else 4)

    @property
    def copies_asynchronously(self) -> bool:
        return self.capability >= 80


def gpu_of(target: Target) -> Gpu:
    """The facts of a resolved target."""
    attrs, kind = target.attrs, target.kind.name
    stated, warp = int(attrs.get("max_shared_memory_per_block", 0)), int(attrs["thread_warp_size"])
    if kind != "cuda":
        max_threads = int(attrs.get("max_threads_per_block", attrs["max_num_threads"]))
        shared_bytes = _WEBGPU_SHARED_BYTES if (kind, stated) == ("webgpu", 32 * KIB) else stated
        return Gpu(kind, 0, shared_bytes, _ASSUMED_MULTIPROCESSORS, max_threads, warp)
    capability = capability_of(arch := str(attrs["arch"]))
    shared_bytes, multiprocessors = _CHIPS[max(known for known in _CHIPS if known <= capability)]
    # TVM's tags state 48 KiB for every chip, which is the limit before opting in.
    shared_bytes = shared_bytes if stated in (0, 48 * KIB) else stated
    max_threads = int(attrs["max_threads_per_block"])
    return Gpu(arch, capability, shared_bytes, multiprocessors, max_threads, warp)


def capability_of(arch: str) -> int:
    if not (match := re.fullmatch(r"sm_(\d+)[af]?", arch)):
        raise SchedlibError(f"A CUDA arch looks like sm_80, not {arch!r}.")
    return int(match[1])

"""What a tiling needs of a GPU, and whether the chip has it."""

import math

from schedlib.kernels.gpu_gemm.copies import STAGING_PADDING
from schedlib.kernels.gpu_gemm.tiling import Tiling
from schedlib.target.gpu import COPY_BYTES

_SPARE_REGISTERS = 32  # for addresses and counters


def broken_limit(tiling: Tiling) -> str | None:
    instruction, gpu = tiling.instruction, tiling.gpu
    shares = zip("mn", tiling.block, tiling.workers, tiling.virtual, instruction.tile, strict=False)
    for name, side, workers, virtual, least in shares:
        if side % (multiple := workers * virtual * least):
            return f"block_{name} must be a multiple of {multiple}, not {side}"
    if tiling.block[2] % (depth := instruction.depth(tiling.sources[0].operand.dtype)):
        return f"block_k must be a multiple of {depth}, not {tiling.block[2]}"
    if instruction.reads_shared_memory and (tiling.pad or not tiling.swizzle):
        return f"{instruction.name} reads only swizzled tiles"
    if tiling.threads > gpu.max_threads:
        return f"a block has {tiling.threads} threads, and the limit is {gpu.max_threads}"
    if (shared := shared_bytes(tiling)) > gpu.shared_bytes:
        return f"a block needs {shared} bytes of shared memory, and the limit is {gpu.shared_bytes}"
    if (needed := registers(tiling)) > (limit := register_limit(tiling)):
        return f"a thread needs about {needed} registers, and the limit is {limit}"
    return None


def shared_bytes(tiling: Tiling) -> int:
    stage = sum(
        rows * (columns * fetch.source.operand.element_bytes + COPY_BYTES * tiling.pad)
        for fetch in tiling.fetches
        for rows, columns in [fetch.shape]
    )
    # The write-back's staging reuses the operands' memory.
    (m, n, _), padding = tiling.block, STAGING_PADDING * (tiling.pad or tiling.swizzle)
    staging = (m * n + max(m, n) * padding) * tiling.gemm.stage.writes[0].element_bytes
    return max(tiling.stages * stage, staging * tiling.instruction.on_tensor_cores)


def registers(tiling: Tiling) -> int:
    """For a thread's sums, and for one instruction's operands."""
    instruction = tiling.instruction
    sum_bytes = sum(write.element_bytes for write in tiling.gemm.stage.writes)
    sum_bytes = 4 if instruction.on_tensor_cores else sum_bytes
    held = tiling.share(0) * tiling.share(1) * sum_bytes
    for source in [] if instruction.reads_shared_memory else tiling.sources:
        depth = instruction.depth(source.operand.dtype)
        held += tiling.share(source.side) * depth * source.operand.element_bytes
    return held // instruction.lanes // 4 + _SPARE_REGISTERS


def fetch_registers(tiling: Tiling) -> int:
    """For what a thread has loaded, and not yet stored in shared memory."""
    total = 0
    for fetch in (fetch for fetch in tiling.fetches if fetch.method != "async"):
        loads = math.prod(fetch.shape) // fetch.width // tiling.threads
        total += loads * max(fetch.width * fetch.source.operand.element_bytes // 4, 1)
    return total


def register_limit(tiling: Tiling) -> int:
    return min(tiling.gpu.registers_per_thread, tiling.gpu.registers_per_block // tiling.threads)

"""An estimate of the cycles that a tiling takes, by which the default is chosen.

The constants are reasoned from an H100's rates, and have not been fitted to these kernels.
"""

import math

from schedlib.analysis.ir import ceil_div
from schedlib.analysis.stages import guessed_volume
from schedlib.kernels.gpu_gemm import limits
from schedlib.kernels.gpu_gemm.tiling import Tiling
from schedlib.target.gpu import COPY_BYTES, WARP

_SCHEDULERS = 4  # of a multiprocessor, each for its own warps
# Bytes a cycle for one multiprocessor: from shared memory, from L2, and to the output.
_SHARED_RATE = 150
_FETCH_RATE = 50
_WRITE_RATE = 14
# Cycles: for a load from L2, a step's barrier, and a second kernel.
_LATENCY = 600
_BARRIER = 100
_LAUNCH = 3000
# Cycles that a warp spends on a copy into shared memory, a load from it, and a step's counters.
_COPY = 2
_LOAD = 3
_STEP = 30
_LONE_WARP = 1.3  # how much longer a warp takes with no other to fill its gaps
_SPILLING = 3


def cycles(tiling: Tiling) -> float:
    (batch, rows, columns), (m, n, k) = map(guessed_volume, tiling.gemm.fused), tiling.block
    blocks = batch * ceil_div(rows, m) * ceil_div(columns, n) * tiling.splits
    each = ceil_div(blocks, tiling.gpu.multiprocessors)
    steps = ceil_div(tiling.gemm.depth, k * tiling.splits)
    shared = limits.shared_bytes(tiling)
    registers = limits.registers(tiling) + limits.fetch_registers(tiling)
    by_registers = tiling.gpu.registers_per_block // (tiling.threads * registers)
    together = max(min(each, tiling.gpu.shared_bytes // shared, by_registers), 1)

    fetched = sum(tiling.block[s.side] * k * s.operand.element_bytes for s in tiling.sources)
    compute, fetch = _computing(tiling), fetched / _FETCH_RATE
    # A block alone uses a scheduler for each warp, and waits for what is not fetched far ahead.
    ahead = tiling.stages - 1 if all(f.method == "async" for f in tiling.fetches) else 1
    idle = _SCHEDULERS / min(ceil_div(tiling.threads, WARP), _SCHEDULERS)
    alone = _either(compute * idle * _LONE_WARP + _BARRIER, _LATENCY / max(ahead, 1))
    step = _either(together * _either(compute, fetch), alone)
    written = m * n * sum(write.element_bytes for write in tiling.gemm.stage.writes)
    total = each / together * (steps * step + _LATENCY) + each * written / _WRITE_RATE
    if tiling.splits > 1:
        total += _LAUNCH + blocks * written / _WRITE_RATE / tiling.gpu.multiprocessors
    return total * (_SPILLING if registers > limits.register_limit(tiling) else 1)


def _computing(tiling: Tiling) -> float:
    """Of one block in one step, with the whole multiprocessor."""
    unit, (m, n, k), workers = tiling.instruction, tiling.block, math.prod(tiling.workers)
    size = max(*(s.operand.element_bytes for s in tiling.sources), 0 if unit.types else 4)
    shares = sum(tiling.share(s.side) * s.operand.element_bytes for s in tiling.sources)
    loaded = workers * k * shares
    # Threads share their addresses in pairs, and are served twice as fast.
    reading = loaded / _SHARED_RATE / (1 if unit.on_tensor_cores else 2)
    copies = sum(
        math.prod(fetch.shape) / fetch.width * (1 if fetch.method == "async" else 1 + fetch.width)
        for fetch in tiling.fetches
    )
    loads = 0 if unit.reads_shared_memory else loaded / COPY_BYTES
    others = (_COPY * copies + _LOAD * loads + _STEP * tiling.threads) / WARP / _SCHEDULERS
    return _either(m * n * k * size / unit.rate + others, reading)


def _either(first: float, second: float) -> float:
    """Of two things that overlap, though never perfectly."""
    return float((first**3 + second**3) ** (1 / 3))

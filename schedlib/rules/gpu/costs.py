"""An estimate of the cycles that a tiling takes, by which the default is chosen."""

from schedlib.analysis.contraction import Contraction
from schedlib.analysis.stages import volume
from schedlib.rules.gpu import limits
from schedlib.schedules.gpu.sources import Source
from schedlib.schedules.gpu.tiling import Tiling


def cycles(gemm: Contraction, sources: list[Source], tiling: Tiling) -> float:
    (batch, rows, columns), (m, n, k) = map(volume, gemm.fused), tiling.block
    blocks = batch * -(-rows // m) * -(-columns // n) * tiling.splits
    steps = -(-gemm.depth // (k * tiling.splits))
    size = max(source.operand.element_bytes for source in sources)
    if tiling.instruction.types is None:
        size = max(size, 4)
    multiply = m * n * k * size / tiling.instruction.rate
    fetch = sum(tiling.block[s.side] * k * s.operand.element_bytes for s in sources) / 48
    each = -(-blocks // tiling.gpu.multiprocessors)
    total = each * (steps * (multiply + fetch) + m * n / 16) + steps * 200
    if limits.registers(gemm, sources, tiling) + limits.fetch_registers(
        sources, tiling
    ) > limits.register_limit(tiling):
        total *= 3
    return total + (tiling.splits > 1) * (4000 + blocks * m * n / 500)

"""Whether Winograd's fewer multiplies repay its larger weights and its two passes over memory."""

from schedlib.rules.cpu.costs import MEMORY_BYTES, PORTS, STREAM_BYTES
from schedlib.target import Cpu

_FLOAT_BYTES = 4
# Transformed activations larger than this leave a typical last-level cache.
_CACHED_BYTES = 16 * 2**20
# More cores than this share the memory's bandwidth, and do not add to it.
_CORES_TO_FILL_MEMORY = 4
_MARGIN = 0.9


def winograd_pays(cpu: Cpu, pixels: int, tiles: int, ins: int, outs: int) -> bool:
    memory = MEMORY_BYTES * min(_CORES_TO_FILL_MEMORY / cpu.cores, 1)

    def products(rows: int, matrices: int) -> float:
        """Weights are prefetched, so the slower of arithmetic and memory sets the pace."""
        arithmetic = rows / (PORTS * cpu.lanes(_FLOAT_BYTES))
        return matrices * ins * outs * max(arithmetic, _FLOAT_BYTES / memory)

    transformed = 16 * tiles * (ins + outs) * _FLOAT_BYTES
    passes = 2 * transformed / (STREAM_BYTES if transformed <= _CACHED_BYTES else memory)
    return products(tiles, 16) + passes < _MARGIN * products(pixels, 9)

"""What the cost model knows about each processor core, and where each number comes from.

A row's `source` covers its ports, latency and caches. "Nominal" is the figure that is commonly
given for the core, which has been neither measured nor checked against its maker's manual. Ports
count instructions on the core's widest vectors, so one that takes two cycles over such a vector
has half as many. The numbers only rank choices: a wrong one costs speed, and never a result.
"""

import math
import re
from dataclasses import dataclass, replace
from functools import cache

from tvm.target import Target, codegen

from schedlib.target.features import features_of, is_instruction_set

KIB, MIB = 2**10, 2**20
LINE_BYTES = 64
_AMD_ONLY = "sse4a"  # Every AMD core has it, and none of Intel's. A masked name may hide the maker.


@dataclass(frozen=True)
class Microarchitecture:
    name: str
    models: tuple[str, ...]  # how LLVM's names for it begin
    source: str
    fma_ports: float  # vector multiply-adds that start in a cycle
    load_ports: float  # the same for vector loads
    fma_latency: int  # cycles from one addition to a sum until the next
    l1_bytes: int
    l1_ways: int
    l2_bytes: int  # for each core: a shared cache is divided
    l3_bytes: int  # that one core can reach, in a common part; 0 if there is none
    in_order: bool = False  # Loads then add to the arithmetic, and do not hide behind it.
    bfloat16_pays: bool = False  # Nominal: only Zen starts `vdpbf16ps` as often as an FMA.

    # Fitted by hand on two Zen 3 cores, against the timings of benchmarks/dense.py, pfp.py and
    # models.py. A row that does not name one borrows it, unmeasured.
    issue_width: float = 3.4  # multiply-adds and loads together, in a cycle
    vector_load_cycles: float = 0.25  # even when a port is free, since panels come from L2
    scalar_load_cycles: float = 0.13  # the same from L1
    loop_cycles: float = 0.5  # for each step of an inner loop
    dot_stall: float = 1.2  # Both sides of a dot product come from L2, which does not keep up.
    conflict_stall: float = 1.3  # for a tile that evicts its own lines from L1
    run_cycles: float = 3  # for each piece of a row that a tile takes from a large array
    fold_cycles: float = 6  # to sum the lanes of one vector
    transpose_cycles: float = 0.7  # for each element
    call_cycles: float = 12  # for one vector of `exp` or its kind
    cache_bandwidth: float = 12  # bytes a cycle, for one core, from beyond its L2
    memory_bandwidth: float = 5  # the same from main memory
    cores_to_fill_memory: int = 4  # More than this share its bandwidth, and do not add to it.
    tile_streams: int = 8  # A tile this tall, with each row read once, outruns the prefetcher.
    streams: int = 16  # rows of an unpacked operand that the prefetcher follows side by side
    unpacked_bytes: int = 32 * KIB  # Panels up to this size gain nothing from being packed.
    seam_cycles: float = 100  # where two threads write parts of one row, and swap its lines
    wake_cycles: float = 12_000  # Less work than this is done before other threads could help.


def _row(
    name: str, models: str, source: str, units: tuple[float, float, int], caches: tuple[int, ...]
) -> Microarchitecture:
    l1_kib, l1_ways, l2_kib, l3_mib = caches
    sizes = (l1_kib * KIB, l1_ways, l2_kib * KIB, l3_mib * MIB)
    return Microarchitecture(name, tuple(models.split()), source, *units, *sizes)


def _arm(row: Microarchitecture, memory_bandwidth: float = 5) -> Microarchitecture:
    """NEON loads several rows' scalars as one, so issue is no limit. With no L3, memory is next."""
    beyond_l2 = row.cache_bandwidth if row.l3_bytes else memory_bandwidth
    return replace(
        row, issue_width=math.inf, memory_bandwidth=memory_bandwidth, cache_bandwidth=beyond_l2
    )


_MCA = "FMA ports and latency from llvm-mca 19; the rest nominal"
_ZEN_3 = "FMA ports and latency from llvm-mca 19; caches as Linux reports them; load ports nominal"
_XEON = "latency from llvm-mca 19, which lacks a Xeon's second 512-bit port; the rest nominal"
_CORTEX = "latency from llvm-mca 19; L1's size from OpenBLAS's cpuid_arm64.c; the rest nominal"
_NEOVERSE = "ports and latency from llvm-mca 19; L1 and L2 from OpenBLAS; L3 nominal"
_NOMINAL = "nominal"
_CLIENTS = "skylake alderlake raptorlake meteorlake arrowlake lunarlake"
_RAPIDS = "sapphirerapids emeraldrapids graniterapids"
_SKYLAKE_X = "skylake-avx512 cascadelake cooperlake"

# The first row that matches counts. Its two groups of numbers are (FMA ports, load ports, FMA
# latency) and (L1 in KiB, L1's ways, L2 in KiB, L3 in MiB).
TABLE = (
    _row("Zen 2", "znver1 znver2", _MCA, (2, 2, 5), (32, 8, 512, 16)),
    _row("Zen 3", "znver3", _ZEN_3, (2, 2, 4), (32, 8, 512, 32)),
    replace(_row("Zen 4", "znver4", _MCA, (1, 1, 4), (32, 8, 1024, 32)), bfloat16_pays=True),
    replace(_row("Zen 5", "znver", _NOMINAL, (2, 2, 4), (48, 12, 1024, 32)), bfloat16_pays=True),
    _row("Haswell", "haswell broadwell core-avx2", _MCA, (2, 2, 5), (32, 8, 256, 8)),
    _row("Skylake-X", _SKYLAKE_X, _MCA, (2, 2, 4), (32, 8, 1024, 32)),
    _row("Skylake client", _CLIENTS, _MCA, (2, 2, 4), (32, 8, 256, 8)),
    _row("Ice Lake", "icelake-server", _XEON, (2, 2, 4), (48, 12, 1280, 48)),
    _row("Sapphire Rapids", _RAPIDS, _XEON, (2, 2, 4), (48, 12, 2048, 60)),
    # Shared caches are those of a Raspberry Pi 3, 4 and 5. Their memory's bandwidth is an
    # estimate: half of the board's nominal peak (3.6, 12.8 and 17 GB/s), by its clock.
    replace(
        _arm(_row("Cortex-A53", "cortex-a53", _CORTEX, (1, 0.5, 10), (32, 4, 128, 0)), 1.5),
        in_order=True,
    ),
    _arm(_row("Cortex-A72", "cortex-a72", _CORTEX, (1, 1, 4), (32, 2, 256, 0)), 4.3),
    _arm(_row("Cortex-A76", "cortex-a76", _CORTEX, (2, 2, 4), (64, 4, 512, 2)), 3.5),
    _arm(_row("Neoverse V", "neoverse-v", _NEOVERSE, (4, 3, 4), (64, 4, 1024, 32))),
    _arm(_row("Neoverse N", "neoverse", _NEOVERSE, (2, 2, 4), (64, 4, 1024, 32))),
    _arm(_row("Apple", "apple", _NOMINAL, (4, 3, 4), (128, 8, 3072, 8))),
)
# For an architecture with no row: small caches and a long latency, which cost a better core little.
UNKNOWN = _row("unknown", "", "none: a cautious guess", (2, 2, 5), (32, 8, 256, 4))


def row_named(model: str) -> Microarchitecture | None:
    return next((row for row in TABLE if model.startswith(row.models)), None)


@cache
def microarchitecture_of(
    triple: str, model: str, features: frozenset[str], l2_bytes: int | None = None
) -> Microarchitecture:
    """The row of a CPU's name. If it has none, or its features belie that name, the nearest."""
    row, own = row_named(model), set(filter(is_instruction_set, features))
    gained = own - features_of(triple, model)
    if row is None or any(name.startswith(("avx", "amx", _AMD_ONLY)) for name in gained):
        row = _nearest(triple, own, l2_bytes)
    return replace(row, l2_bytes=l2_bytes or row.l2_bytes)


def _nearest(triple: str, own: set[str], l2_bytes: int | None) -> Microarchitecture:
    known = codegen.llvm_get_cpu_archlist(Target({"kind": "llvm", "mtriple": triple}))
    # LLVM names every core of Apple's, so one with no name is not theirs.
    rows = {m: row for m in map(str, known) if (row := row_named(m)) and row.name != "Apple"}

    def distance(model: str) -> tuple[float, ...]:
        row = rows[model]
        differing = own ^ set(filter(is_instruction_set, features_of(triple, model)))
        other_maker = _AMD_ONLY in differing
        caches = abs(math.log((l2_bytes or row.l2_bytes) / row.l2_bytes))
        return other_maker, len(differing), caches, row.in_order, TABLE.index(row)

    return rows[min(rows, key=distance)] if rows else UNKNOWN


def label_of(chip: Microarchitecture) -> str:
    """For a target's `model`: a row and its L2, where the CPU's name would give others."""
    return f"{(chip.models or ('unknown',))[0]}-l2-{chip.l2_bytes // KIB}k"


def from_label(label: str) -> Microarchitecture | None:
    if not (match := re.fullmatch(r"(.+)-l2-([1-9]\d*)k", label)):
        return None
    return replace(row_named(match[1]) or UNKNOWN, l2_bytes=int(match[2]) * KIB)

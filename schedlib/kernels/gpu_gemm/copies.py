"""How a GPU's matrix product moves its tiles: into shared memory, into registers, and back out."""

import math

from tvm import tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV

from schedlib.analysis.ir import bytes_of, dtype_of, find, variables
from schedlib.base import marks
from schedlib.intrinsics import cuda, require
from schedlib.kernels.gpu_gemm.normal_form import NormalForm
from schedlib.kernels.gpu_gemm.tiling import Fetch, Tiling
from schedlib.target.gpu import COPY_BYTES, SECTOR_BYTES

STAGING_PADDING = 8  # elements, at most
_LANES = 4  # the most that TVM can compute on
_OUTPUT_UNROLL = 8


def fetch_tile(sch: Schedule, block: SBlockRV, fetch: Fetch, tiling: Tiling) -> None:
    """All threads copy a tile into shared memory, with neighbouring lanes on neighbouring bytes."""
    rows, row = sch.get_loops(block)[-2:]
    size = fetch.source.operand.element_bytes
    if fetch.is_turned:
        # Lanes cover whole sectors of memory, and beyond that, different banks of shared memory.
        in_sector = max(SECTOR_BYTES // size // fetch.width, 1)
        sector = math.gcd(in_sector, fetch.shape[0] // fetch.width)
        rows, within_sector, vector = sch.split(rows, [None, sector, fetch.width])
        row, patch = sch.split(row, [None, fetch.height])
        sch.reorder(*(shared := [rows, row, within_sector]), patch, vector)
        sch.unroll(patch)
        sch.annotate(patch, marks.PATCH, 1)
    else:
        row, vector = sch.split(row, [None, fetch.width])
        shared = [rows, row]
    if fetch.width <= _LANES:
        sch.vectorize(vector)
    else:
        sch.annotate(vector, marks.WIDE_VECTOR, 1)
    sch.unroll(steps := _cooperate(sch, shared, tiling))
    sch.annotate(steps, marks.FETCH, fetch.method)
    # Threads read a row's neighbours without conflict, but not its column's.
    crosses_rows = fetch.depth_last or fetch.is_turned or tiling.instruction.on_tensor_cores
    if tiling.pad:
        sch.annotate(steps, marks.PADDING, COPY_BYTES // size)
    elif tiling.swizzle and crosses_rows:
        sch.annotate(steps, marks.SWIZZLE, 1)


def load_registers(sch: Schedule, block: SBlockRV, fetch: Fetch, tiling: Tiling) -> None:
    rows, row = sch.get_loops(block)[-2:]
    dtype, side = fetch.source.operand.dtype, fetch.source.side
    if not tiling.instruction.on_tensor_cores:
        _vectorize_rows(sch, rows, row, tiling.gpu.most_lanes(dtype))
        return
    if not fetch.depth_last:
        sch.transform_layout(block, ("write", 0), _transposed)
    load = cuda.name("load_fragment", dtype, side, not fetch.depth_last)
    _tensorize_tiles(sch, rows, row, (cuda.TILE, cuda.tensor_depth(dtype)), load)


def write_back(
    sch: Schedule, form: NormalForm, tiling: Tiling, worker: LoopRV, grid: LoopRV
) -> None:
    """Gives the product its accumulators."""
    if tiling.instruction.on_tensor_cores:
        _write_through_shared(sch, form, tiling, worker, grid)
        return
    sums = [sch.cache_write(form.block, index, "local") for index in range(len(form.outputs))]
    for block, followers in zip(sums, form.outputs, strict=True):
        sch.reverse_compute_at(block, worker, preserve_unit_loops=True)
        rows, row, _ = _along_output(sch, block, followers)
        _vectorize_rows(sch, rows, row, _LANES)
    _finish_elements(sch, form.epilogue, worker)


def _write_through_shared(
    sch: Schedule, form: NormalForm, tiling: Tiling, worker: LoopRV, grid: LoopRV
) -> None:
    """There any thread can finish any element, so that lanes write neighbours in the output."""
    staged = sch.cache_write(form.block, 0, tiling.gpu.shared_scope)
    sums = sch.cache_write(form.block, 0, "local")
    sch.reverse_compute_at(sums, worker, preserve_unit_loops=True)
    sch.reverse_compute_at(staged, grid, preserve_unit_loops=True)
    rows, row, is_turned = _along_output(sch, staged, form.outputs[0])
    if is_turned:
        sch.transform_layout(sums, ("write", 0), _transposed)
    dtype = dtype_of(sch.get(sums).writes[0].source)
    store = cuda.name("store_sums", dtype, *tiling.tile, is_turned)
    down, across = sch.get_loops(sums)[-2:]
    stores = _tensorize_tiles(sch, down, across, tiling.tile, store)
    sch.annotate(stores, marks.EXCHANGE, 1)
    if tiling.pad or tiling.swizzle:
        # Lanes store two neighbours of each of eight rows; turned, eight of every other row.
        padding = COPY_BYTES // bytes_of(dtype) if is_turned else STAGING_PADDING
        sch.annotate(stores, marks.PADDING, padding)

    row, vector = sch.split(row, [None, _LANES])
    _finish_elements(sch, form.epilogue, row)
    sch.vectorize(vector)
    steps = _cooperate(sch, [rows, row], tiling)
    sch.unroll(sch.split(steps, [None, math.gcd(int(sch.get(steps).extent), _OUTPUT_UNROLL)])[1])


def _along_output(
    sch: Schedule, block: SBlockRV, followers: list[SBlockRV]
) -> tuple[LoopRV, LoopRV, bool]:
    """Inline `followers`. Gives the tile's loops, along the output last, and if that swaps them."""
    down, across = sch.get_loops(block)[-2:]
    for follower in followers:
        sch.reverse_compute_inline(follower)
    copy = sch.get(block)
    (store,), (m, n) = find(copy.body, tirx.BufferStore), (v.var for v in copy.iter_vars[-2:])
    last = next(filter(None, map(variables, reversed(store.indices))), set())
    if n in last or m not in last:
        return down, across, False
    sch.reorder(across, down)
    return across, down, True


def _finish_elements(sch: Schedule, epilogue: list[SBlockRV], loop: LoopRV) -> None:
    """Unrolled, since an array stays in registers only if every index into it is a constant."""
    for block in epilogue:
        sch.reverse_compute_at(block, loop, preserve_unit_loops=True)
        for own in sch.get_loops(block)[-2:]:
            sch.unroll(own)


def _cooperate(sch: Schedule, loops: list[LoopRV], tiling: Tiling) -> LoopRV:
    """Share loops among a block's threads, and return the loop of each thread's steps."""
    steps, threads = sch.split(sch.fuse(*loops), [None, tiling.threads])
    if tiling.instruction.on_tensor_cores:
        workers, threads = sch.split(threads, [None, tiling.instruction.lanes])
        sch.bind(workers, "threadIdx.y")
    sch.bind(threads, "threadIdx.x")
    return steps


def _vectorize_rows(sch: Schedule, rows: LoopRV, row: LoopRV, most: int) -> None:
    row, vector = sch.split(row, [None, math.gcd(int(sch.get(row).extent), most)])
    sch.unroll(rows)
    sch.unroll(row)
    sch.vectorize(vector)


def _tensorize_tiles(
    sch: Schedule, rows: LoopRV, row: LoopRV, tile: tuple[int, int], intrinsic: str
) -> LoopRV:
    down, tile_rows = sch.split(rows, [None, tile[0]])
    across, tile_row = sch.split(row, [None, tile[1]])
    sch.reorder(down, across, tile_rows, tile_row)
    sch.unroll(down)
    sch.unroll(across)
    sch.tensorize(tile_rows, require(intrinsic))
    return down


def _transposed(*index: object) -> list[object]:
    return [*index[:-2], index[-1], index[-2]]

"""One tiling skeleton for every GPU matrix product. The instruction is an argument.

for each block_m × block_n tile, and each split of the depth, a thread block:
    for k0:                             # pipelined `stages` deep
        all threads fetch A and B's next block_k into shared memory
        for each worker's tile, a thread's, a warp's or a warpgroup's:
            for k1:
                load A and B from shared memory into registers
                accumulate, by the instruction
    write back through the epilogue
"""

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV

from schedlib.analysis.ir import static
from schedlib.base import marks
from schedlib.intrinsics import cuda, require
from schedlib.kernels.gpu_gemm.copies import fetch_tile, load_registers, write_back
from schedlib.kernels.gpu_gemm.normal_form import NormalForm, normalize
from schedlib.kernels.gpu_gemm.tiling import Tiling
from schedlib.schedules.program import Program

_SUMMING_THREADS = 128


def schedule_gemm(program: Program, tiling: Tiling) -> None:
    sch, instruction, (block_m, block_n, block_k) = program.sch, tiling.instruction, tiling.block
    gemm, fetches, types = tiling.gemm, tiling.fetches, [s.operand.dtype for s in tiling.sources]
    depth, loaded = instruction.depth(types[0]), tiling.load_depth(types[0])
    form = normalize(program, gemm, (block_m, block_n, block_k * tiling.splits), fetches)
    form = _split_depth(sch, form, tiling) if tiling.splits > 1 else form
    block, (tile_m, tile_n) = form.block, tiling.tile

    *batch, m, n, k = sch.get_loops(block)
    m0, m_virtual, m_worker, m_step, m_in = _split(sch, m, tiling, 0)
    n0, n_virtual, n_worker, n_step, n_in = _split(sch, n, tiling, 1)
    k0, k1, k_step, k_in = sch.split(k, [None, block_k // loaded, loaded // depth, depth])
    rows = static(sch.get(m0).extent) or 1
    m0, m_group = sch.split(m0, [None, max(g for g in range(1, tiling.group + 1) if rows % g == 0)])
    steps = [k_step, m_step, n_step]
    inner = [*steps, m_in, n_in, k_in]
    sch.reorder(m0, n0, m_group, m_virtual, n_virtual, m_worker, n_worker, k0, k1, *inner)

    sch.bind(grid := sch.fuse(*batch, m0, n0, m_group), "blockIdx.x")
    if instruction.on_tensor_cores:
        sch.bind(worker := sch.fuse(m_virtual, n_virtual, m_worker, n_worker), "threadIdx.y")
    else:
        sch.bind(m_virtual, "vthread.y")
        sch.bind(n_virtual, "vthread.x")
        sch.bind(worker := _number_threads(sch, m_worker, n_worker, tiling), "threadIdx.x")

    write_back(sch, form, tiling, worker, grid)
    for index, (fetch, copies) in enumerate(zip(fetches, form.inputs, strict=True)):
        shared = sch.cache_read(block, index, tiling.gpu.shared_scope)
        if not instruction.reads_shared_memory:
            sch.compute_at(registers := sch.cache_read(block, index, "local"), k1, True)
        sch.compute_at(shared, k0, preserve_unit_loops=True)
        for copy in copies:
            sch.compute_inline(copy)
        fetch_tile(sch, shared, fetch, tiling)
        if not instruction.reads_shared_memory:
            load_registers(sch, registers, fetch, tiling)

    for loop in steps:
        sch.unroll(loop)
    zero = sch.decompose_reduction(block, k0)
    if instruction.on_tensor_cores:
        clear = cuda.name("clear_sums", gemm.stage.writes[0].dtype, tile_m, tile_n)
        sch.tensorize(sch.get_loops(zero)[-2], require(clear))
        sch.tensorize(m_in, require(_product(tiling)))
        sch.unroll(k1)
    else:
        if instruction.types:
            sch.tensorize(k_in, require(cuda.name("dp4a", *types)))
        sch.unroll(sch.split(k1, [None, min(tiling.unroll, block_k // loaded)])[1])

    sch.annotate(k0, marks.STAGES, tiling.stages)
    if instruction.reads_shared_memory:
        sch.annotate(k0, marks.BACKGROUND, 1)
    elif instruction.on_tensor_cores:
        sch.annotate(k1, marks.LOAD_AHEAD, 1)


def _split(sch: Schedule, loop: LoopRV, tiling: Tiling, side: int) -> list[LoopRV]:
    """(block, virtual thread, worker, step, within an instruction)"""
    virtual, within = tiling.virtual[side], tiling.tile[side]
    steps = tiling.share(side) // virtual // within
    return list(sch.split(loop, [None, virtual, tiling.workers[side], steps, within]))


def _number_threads(sch: Schedule, down: LoopRV, across: LoopRV, tiling: Tiling) -> LoopRV:
    """A warp covers 4×8 threads' tiles, and every four lanes cover 2×2.

    Shared memory serves a 16-byte load in half the cycles if lanes share their addresses in pairs.
    """
    if tiling.workers[0] % 4 or tiling.workers[1] % 8:
        return sch.fuse(down, across)
    warp_row, pair, member = sch.split(down, [None, 2, 2])
    warp_column, column = sch.split(across, [None, 8])
    sch.reorder(*(order := [warp_row, warp_column, pair, column, member]))
    return sch.fuse(*order)


def _product(tiling: Tiling) -> str:
    types = [*(s.operand.dtype for s in tiling.sources), tiling.gemm.stage.writes[0].dtype]
    saturate = types[2] == "int32" and marks.SATURATE in tiling.gemm.stage.block.annotations
    if not tiling.instruction.reads_shared_memory:
        return cuda.name("warp_product", *types, saturate)
    transposed = (not fetch.depth_last for fetch in tiling.fetches)
    return cuda.name("warpgroup_product", *types, saturate, tiling.tile[1], *transposed)


def _split_depth(sch: Schedule, form: NormalForm, tiling: Tiling) -> NormalForm:
    """Blocks write partial sums. A second kernel adds them in order, and runs the epilogue."""
    _, m, n, k = sch.get_loops(form.block)
    part, _ = sch.split(k, [tiling.splits, None])
    sch.reorder(part, m, n)
    partial = sch.rfactor(part, 0)

    ((last, *followers),) = form.outputs
    for follower in followers:
        sch.reverse_compute_inline(follower)
    threads = min(_SUMMING_THREADS, tiling.gpu.max_threads)
    blocks, lanes = sch.split(sch.fuse(*sch.get_loops(last)), [None, threads])
    sch.bind(blocks, "blockIdx.x")
    sch.bind(lanes, "threadIdx.x")
    sch.compute_at(form.block, lanes)
    sch.set_scope(form.block, 0, "local")
    sch.unroll(sch.get_loops(form.block)[-1])
    return NormalForm(partial, form.inputs, [[]], [])

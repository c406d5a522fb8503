import numpy as np
import pytest
import tvm
from gpu_cases import (
    BFLOAT16,
    CUTLASS,
    FLOAT16,
    INT8,
    gemm_relu_add,
    int8_case,
    product,
    random_knobs,
)
from gpu_kernels import Kernels
from simt import emulate
from support import (
    assert_close,
    check,
    long_after,
    matmul,
    module,
    pick,
    random_inputs,
    scheduled,
    seeds,
)
from tvm import te, topi

import schedlib
from schedlib import SchedlibError, ops
from schedlib.base import ffi
from schedlib.base.options import Options
from schedlib.database.records import encode_body
from schedlib.database.work_dir import WorkDir
from schedlib.database.workloads import Workload
from schedlib.pipeline import Pipeline
from schedlib.rules.recipe import first_fit
from schedlib.rules.registry import find_schedulers
from schedlib.tuning.plan import Plan
from schedlib.tuning.search import KnobSearch, Proposal

SM80 = schedlib.resolve_target("cuda -arch=sm_80")
HOPPER = schedlib.resolve_target("cuda -arch=sm_90a")
TEXTBOOK = {"block_m": 64, "block_n": 64, "block_k": 64, "threads_m": 16, "threads_n": 16}


@pytest.mark.parametrize(
    ("shape", "knobs"),
    [
        ((128, 64, 128), {**TEXTBOOK, "split_k": 1, "stages": 1, "vthreads_m": 1, "vthreads_n": 1}),
        ((128, 256, 80), {"block_m": 128, "block_n": 128, "split_k": 1}),
        ((64, 32, 64), {"stages": 2, "pad": False}),
        ((67, 45, 53), {}),
        ((70, 48, 64), {}),
    ],
)
def test_float32_with_its_epilogue_is_one_kernel(check_cuda, shape, knobs):
    a, b, c = inputs = random_inputs(func := gemm_relu_add(*shape), 3)
    kernels = check_cuda(func, "dense", inputs, np.maximum(np.float64(a) @ b, 0) + c, **knobs)
    assert len(kernels.launches) == 1


@pytest.mark.parametrize("divides", [True, False])
@pytest.mark.parametrize(("layouts", "out_dtype", "tile", "stages"), long_after(2, CUTLASS))
def test_the_cutlass_configurations_are_exact(
    check_cuda, layouts, out_dtype, tile, stages, divides
):
    sizes = (tile, tile, tile * (stages + 1)) if divides else (tile + 9, 96, tile * stages + 32)
    factors = {"int8": [(2**-9, 0.5), (0.0013, -1.25)], "int32": [(1, 0), (9000, -3)]}[out_dtype]
    func, inputs, wanted = int8_case(
        sizes, layouts, out_dtype, *factors[divides], saturate=tile == 64
    )
    knobs = dict.fromkeys(("block_m", "block_n", "block_k"), tile) | {"split_k": 1}
    kernels = check_cuda(
        func, "dense", inputs, wanted, warps_m=2, warps_n=2, stages=stages, **knobs
    )
    assert len(kernels.launches) == 1
    assert kernels.shared_bytes <= stages * 2 * tile * tile
    assert (".satfinite" in kernels.source) == (tile == 64)
    assert "cp.async.cg" in kernels.source and "fetched" not in kernels.source


KINDS = [
    ("fma", [("float32",) * 3, ("float64",) * 3, ("float16", "float16", "float32"), INT8]),
    ("dp4a", [INT8, ("uint8", "int8", "int32")]),
    *(
        (instruction, types)
        for instruction in ("mma", "wgmma")
        for types in (
            [INT8, ("uint8", "int8", "int32"), ("int8", "uint8", "int32")],
            [
                FLOAT16,
                BFLOAT16,
                ("float16", "float16", "float32"),
                ("bfloat16",) * 2 + ("float32",),
            ],
        )
    ),
]


def fitting_knobs(rng, func, instruction):
    while True:
        knobs = random_knobs(rng, instruction) | {"instruction": instruction}
        try:
            schedlib.apply_schedule(func, target="cuda -arch=sm_90a", **knobs)
            return knobs
        except SchedlibError as error:
            assert "cannot run on" in str(error)


@pytest.mark.parametrize("seed", seeds(len(KINDS)))
def test_random_products(check_cuda, seed):
    rng, (instruction, types) = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    sizes = pick(rng, [64, 37, 136]), pick(rng, [64, 50, 144]), pick(rng, [192, 75, 328, 20]), 2
    layouts = pick(rng, ["bik", "bki"]), pick(rng, ["jk", "kj", "bkj"]), pick(rng, ["bij", "bji"])
    func, inputs, wanted = product(
        sizes, *layouts, pick(rng, types), pick(rng, ["", "", "i", "ijk"])
    )
    check_cuda(
        func, "dense", inputs, wanted, arch="sm_90a", **fitting_knobs(rng, func, instruction)
    )


@pytest.mark.parametrize("seed", seeds(6))
def test_a_trace_is_right_in_stock_tvm_with_no_finishing(seed):
    rng, (instruction, types) = np.random.default_rng(seed), KINDS[seed % 4]
    sizes = pick(rng, [64, 37]), pick(rng, [64, 48]), pick(rng, [192, 80])
    layouts = pick(rng, ["ik", "ki"]), pick(rng, ["jk", "kj"]), pick(rng, ["ij", "ji"])
    func, inputs, wanted = product(sizes, *layouts, pick(rng, types))
    knobs = fitting_knobs(rng, func, instruction)
    sch = first_fit(find_schedulers("dense", HOPPER, knobs), func, HOPPER, knobs).sch
    for (got,) in emulate(Kernels(sch.mod, HOPPER), inputs):
        assert_close(got, wanted)


def test_a_space_for_stock_tvm_offers_no_wgmma():
    func = product((2048, 2048, 256), "ik", "jk", types=INT8)[0]
    space = schedlib.space(target=HOPPER)
    context = ffi.tune_context(tvm.IRModule({"main": func}), HOPPER, space, None, 1)
    (sch,) = context.generate_design_space()
    assert "mma.sync" in Kernels(sch.mod, HOPPER).source


@pytest.mark.parametrize("seed", seeds(6))
def test_random_convolutions(check_cuda, seed):
    rng, (instruction, types) = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    types, ins, stride = pick(rng, types), pick(rng, [3, 16, 40]), pick(rng, [1, 2])
    image, kernel = pick(rng, [("NHWC", "HWIO"), ("NHWC", "OHWI"), ("NCHW", "OIHW")])
    sizes = {"N": 2, "C": ins, "I": ins, "O": 24}
    x = te.placeholder([sizes.get(axis, 8) for axis in image], types[0])
    w = te.placeholder([sizes.get(axis, 3) for axis in kernel], types[1])
    func = te.create_prim_func([x, w, topi.nn.conv(x, w, stride, 1, 1, 1, image, kernel, types[2])])
    inputs = random_inputs(func, 2, seed)
    pixels = np.pad(
        np.float64(np.einsum(f"{image}->NHWC", inputs[0])), [(0, 0), (1, 1), (1, 1), (0, 0)]
    )
    windows = np.lib.stride_tricks.sliding_window_view(pixels, (3, 3), (1, 2))[
        :, ::stride, ::stride
    ]
    output = image.replace("H", "y").replace("W", "x").replace("C", "O")
    wanted = np.einsum(f"NyxIHW,{kernel}->{output}", windows, np.float64(inputs[1]))
    check_cuda(func, "conv", inputs, wanted, arch="sm_90a", **fitting_knobs(rng, func, instruction))


@pytest.mark.parametrize("types", [FLOAT16, BFLOAT16], ids=["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("instruction", "rows", "right"),
    [("fma", 16, "jk"), ("mma", 16, "jk"), ("wgmma", 16, "jk"), ("fma", 1, "jk"), ("fma", 1, "kj")],
)
def test_sixteen_bit_products_are_summed_in_float32(check_cuda, types, instruction, rows, right):
    func, (a, b), _ = product((rows, 16, 4096), "ik", right, types=types)
    ones, wanted = [np.ones_like(a), np.ones_like(b)], np.full((rows, 16), 4096)
    check_cuda(func, "dense", ones, wanted, arch="sm_90a", instruction=instruction, tolerance=1e-9)


def test_a_small_output_with_a_long_depth_is_split(check_cuda):
    a, b, c = inputs = random_inputs(func := gemm_relu_add(20, 30, 4099), 3)
    kernels = check_cuda(func, "dense", inputs, np.maximum(np.float64(a) @ b, 0) + c)
    product_, _sum = kernels.launches_on(kernels.arrays(inputs))
    assert product_.blocks >= 16


@pytest.mark.parametrize(
    ("knobs", "old", "new"),
    [
        ({"instruction": "fma", "turn": False}, "__syncthreads();", ""),
        ({"instruction": "mma"}, "  schedlib_await_copies_2();", ""),
        ({"instruction": "wgmma"}, "  schedlib_await_products_1();", ""),
    ],
)
def test_the_emulator_sees_a_missing_barrier_or_wait(knobs, old, new):
    func, inputs, wanted = product((64, 32, 512), types=("float16", "float16", "float32"))
    tile = {"block_m": 64, "block_n": 32, "block_k": 32, "stages": 4, "split_k": 1}
    kernels = Kernels(scheduled(func, "dense", HOPPER, **knobs, **tile), HOPPER)
    assert old in kernels.source
    kernels.source = kernels.source.replace(old, new)
    assert not all(np.allclose(d, wanted, atol=1e-2) for (d,) in emulate(kernels, inputs))


@pytest.mark.parametrize("instruction", long_after(1, ["mma", "fma", "dp4a", "wgmma"]))
def test_every_knob_changes_the_code(instruction):
    func = product((1024, 256, 1024), "ik", "jk", types=INT8)[0]
    pinned = {"instruction": instruction, "block_m": 128, "block_n": 128, "block_k": 64}
    pinned |= {"split_k": 1}
    pinned |= {"turn": False} if instruction == "fma" else {}
    default = scheduled(func, "dense", HOPPER, **pinned)
    knobs, source = schedlib.explain(default)[0].knobs, Kernels(default, HOPPER).source
    for name in knobs.keys() - {"instruction"}:
        value, others = (
            knobs[name],
            {n: v for n, v in knobs.items() if n == name or n != f"vthreads{name[-2:]}"},
        )
        for other in [not value] if isinstance(value, bool) else [value // 2 or 2, value * 2]:
            try:
                mod = scheduled(func, "dense", HOPPER, **others | {name: other})
            except SchedlibError:
                continue
            assert Kernels(mod, HOPPER).source != source, name
            break
        else:
            assert instruction == "wgmma" and name in ("pad", "swizzle"), name


def test_users_are_not_offered_wgmma(monkeypatch):
    monkeypatch.undo()
    func = product((2048, 2048, 256), "ik", "jk", types=INT8)[0]
    assert schedlib.explain(scheduled(func, "dense", HOPPER))[0].knobs["instruction"] == "mma"
    with pytest.raises(SchedlibError, match="must be one of 'fma', 'dp4a', 'mma', not 'wgmma'"):
        schedlib.apply_schedule(func, target=HOPPER, instruction="wgmma")


def test_knobs_that_wgmma_cannot_take_get_mma():
    func = product((2048, 2048, 256), "ik", "jk", types=INT8)[0]
    for knobs in ({"warps_m": 2, "warps_n": 2}, {"pad": True}, {"block_m": 32}):
        mod = scheduled(func, "dense", HOPPER, **knobs)
        assert schedlib.explain(mod)[0].knobs["instruction"] == "mma"


@pytest.mark.parametrize(
    ("arch", "instruction"),
    [(60, "fma"), (61, "dp4a"), (72, "dp4a"), (86, "mma"), (90, "mma"), ("90a", "wgmma")],
)
def test_the_default_instruction_follows_the_chip(arch, instruction):
    func = product((2048, 2048, 256), "ik", "jk", types=INT8)[0]
    mod = scheduled(func, "dense", target := schedlib.resolve_target(f"cuda -arch=sm_{arch}"))
    assert schedlib.explain(mod)[0].knobs["instruction"] == instruction
    assert ("cp.async" in Kernels(mod, target).source) == (instruction.endswith("mma"))


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"threads_m": 64, "threads_n": 32, "block_m": 128, "block_n": 128}, "2048 threads.*1024"),
        ({"block_m": 128, "block_n": 128, "block_k": 128, "stages": 4}, "shared memory.*166912"),
        ({"block_m": 128, "block_n": 128, "threads_m": 4, "threads_n": 8}, "registers.*255"),
        ({"block_m": 50, "threads_m": 16}, "block_m must be a multiple of 16"),
    ],
)
def test_pinned_knobs_past_a_limit_name_it(knobs, message):
    with pytest.raises(SchedlibError, match=message):
        schedlib.apply_schedule(matmul(1024, 1024, 1024), target=SM80, **knobs)


def test_a_space_stays_within_the_limits_and_its_records_reload(tmp_path):

    target, func = schedlib.resolve_target("cuda -arch=sm_86"), matmul(512, 512, 1024, "float16")
    default = first_fit(find_schedulers("dense", target, {}), func, target, {})
    for proposal in KnobSearch(default.space, target, seed=1).propose():
        kernels = Kernels(scheduled(func, "dense", target, **proposal.values), target)
        assert kernels.shared_bytes <= 99 * 1024

    workload = Workload.of(func)
    with WorkDir(tmp_path, create=True) as work_dir:
        work_dir.add_record(workload, encode_body(default.sch.trace, [1e-5], target, workload))
    assert "mma.sync" in Kernels(schedlib.load_tuning(func, tmp_path, strict=True), target).source
    schedlib.register_intrinsics()
    assert len(tvm.s_tir.meta_schedule.database.JSONDatabase(work_dir=str(tmp_path))) == 1


def test_a_warm_start_that_does_not_fit_is_passed_over(tmp_path):
    with WorkDir(tmp_path, create=True) as work_dir:
        (task,) = Plan(
            Pipeline(module(main=matmul(512, 512, 512)), Options(SM80)), work_dir, False, 0
        ).tasks()
        assert task._realize(Proposal({"block_m": 256, "block_n": 256, "block_k": 256})) is None
        assert task._realize(Proposal({"block_m": 64})) is not None


def test_a_saturating_sum_is_clamped():
    a, b = (te.placeholder((1, 140_000), "int8") for _ in range(2))
    func = te.create_prim_func([a, b, ops.gemm_int8(a, b, saturate=True)])
    x = np.full((1, 140_000), -128, "int8")
    check(schedlib.apply_schedule(func), [x, x], np.array([[2**31 - 1]]))

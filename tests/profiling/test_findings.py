"""Each finding, on a function that has the fault and on one that has not. Nothing is run."""

import pytest
from support import matmul
from tvm import te, topi

import schedlib
from schedlib.base.options import Options
from schedlib.intrinsics.micro_kernels import MICRO_KERNELS
from schedlib.pipeline.fallbacks import finish_or_fall_back
from schedlib.profiling.assembly import loops_in
from schedlib.profiling.code import Code
from schedlib.profiling.runs import Call
from schedlib.tuning.peak import peak_product

FAULTS = ("scalar", "spills", "one thread", "library call")
ZEN_5, HASWELL = (
    f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu} -num-cores 2" for cpu in ("znver5", "haswell")
)
on_each_cpu = pytest.mark.parametrize("target", [ZEN_5, "pi5"])


def code_of(func, target):
    return Code(func, Call("main", [], 0), Options(schedlib.resolve_target(target)))


def faults(func, target, schedule="auto", **settings):
    mod = schedlib.apply_schedule(func, schedule, target=target, **settings)
    findings = code_of(mod["main"], target).findings
    return [fault for fault in FAULTS if any(fault in finding for finding in findings)]


def mapped(operator):
    x = te.placeholder((512, 512))
    return te.create_prim_func([x, operator(x)])


def threads_alone(sch):
    sch.parallel(sch.get_loops(sch.get_child_blocks(sch.get_sblock("root"))[-1])[0])


@on_each_cpu
@pytest.mark.long
def test_default_schedules_have_none(target):
    assert faults(matmul(128, 130, 128), target) == []
    assert faults(mapped(topi.nn.softmax), target) == []
    assert faults(matmul(128, 128, 128).without_attr("tirx.noalias"), target) == []


@on_each_cpu
def test_a_scalar_inner_loop(target):
    assert faults(matmul(128, 128, 512), target, threads_alone) == ["scalar"]
    assert faults(mapped(lambda x: x * 3.0), target, threads_alone) == []  # LLVM vectorizes it.


@on_each_cpu
def test_spills(target):
    width = 8 * (16 if target == ZEN_5 else 4)
    assert faults(matmul(48, 256, 256), target, tile_m=6, tile_n=width) == ["spills"]
    assert faults(matmul(48, 256, 256), target, tile_m=2, tile_n=width) == []


def test_one_thread():
    assert faults(matmul(256, 256, 256), HASWELL, parallel=False) == ["one thread"]
    assert faults(matmul(256, 256, 256), HASWELL.replace("cores 2", "cores 1")) == []
    assert faults(matmul(32, 32, 32), HASWELL, parallel=False) == []  # Waking would cost more.


@on_each_cpu
def test_a_library_call_for_each_element(target):
    assert faults(mapped(topi.exp), target, vector_math=False) == ["library call"]
    assert faults(mapped(topi.exp), target) == []


@pytest.mark.parametrize(("target", "sums"), [(ZEN_5, 24), (HASWELL, 12), ("pi5", 24)])
def test_the_peak_is_measured_with_independent_sums_in_registers(target, sums):
    options = Options(schedlib.resolve_target(target), builds=True)
    product, _ = peak_product(options.target, ("float32",) * 3)
    assembly = code_of(finish_or_fall_back(product, options, False).hoisted.func, target).assembly
    loops = [loop for routine in assembly.split("\n\n") for loop in loops_in(routine.splitlines())]
    hot = max((x for x in loops if x.is_innermost), key=lambda x: x.vector_arithmetic["mul"])
    products = [line.split() for line in hot.instructions if line.startswith(("vfmadd", "fmla"))]
    written = {words[1 if target == "pi5" else -1] for words in products}
    assert len(written) >= sums and not hot.spills


@pytest.mark.parametrize("types", [("uint8", "int8", "int32"), ("bfloat16", "bfloat16", "float32")])
def test_the_peak_of_a_cpu_with_a_matrix_unit_is_measured_on_it(types):
    target = schedlib.resolve_target(ZEN_5.replace("znver5", "sapphirerapids"))
    assert MICRO_KERNELS[peak_product(target, types)[0].row.knobs["instruction"]].is_matrix_unit

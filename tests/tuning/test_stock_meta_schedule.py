"""`schedlib.space` and our loader with TVM's own tuner, runner, search and database."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tvm
from faults import doubler, faulty
from onnx_models import Net, reference
from support import HOST, assert_close, check_matmul, forget_log_handlers, matmul, module, run_model
from tvm import te, topi
from tvm.relax.frontend.onnx import from_onnx
from tvm.s_tir import meta_schedule as ms

import schedlib
from schedlib.base import ffi


@pytest.mark.long
@pytest.mark.xdist_group("stock")
def test_tune_tir_with_our_space_and_its_own_builder(tmp_path):
    forget_log_handlers()
    func, builder = matmul(24, 32, 16), ms.builder.LocalBuilder(max_workers=1, timeout_sec=300)
    strategy = ms.search_strategy.EvolutionarySearch(population_size=16, init_min_unmeasured=4)
    space = schedlib.space("dense", HOST, packed=True)
    database = ms.tune_tir(
        func, HOST, str(tmp_path), 3, space=space, builder=builder, strategy=strategy
    )

    found = database.get_all_tuning_records()
    assert len({str(record.trace) for record in found}) == 3
    assert all(float(record.run_secs[0]) < 1 for record in found)
    check_matmul(ms.tir_integration.compile_tir(database, func, HOST).mod)

    loaded = schedlib.load_tuning(func, tmp_path, strict=True)
    (row,) = schedlib.explain(loaded)
    assert (row.origin, row.schedule, row.knobs["packed"]) == ("tuned", "dense", True)
    check_matmul(loaded)


def test_replaying_a_trace_of_our_space_leaves_the_module_alone():
    def split_an_inner_loop(sch):
        sch.split(sch.get_loops(sch.get_child_blocks(sch.get_sblock("root"))[1])[1], [None, 2])

    def two_stages():
        x = te.placeholder((24, 24))
        return module(main=te.create_prim_func([x, topi.exp(x), topi.transpose(x)]))

    context = ffi.tune_context(
        two_stages(), HOST, schedlib.space(split_an_inner_loop, HOST), None, 1
    )
    trace, mod = context.generate_design_space()[0].trace, two_stages()
    before = mod.script()
    trace.apply_to_schedule(tvm.s_tir.Schedule(mod), remove_postproc=False)
    assert mod.script() == before


@pytest.mark.long
@pytest.mark.xdist_group("stock")
def test_our_runner_fails_what_is_wrong_and_goes_on(tmp_path):
    def candidate(behaviour):
        space = schedlib.space(faulty(behaviour), HOST)
        context = ffi.tune_context(tvm.IRModule({"main": doubler()}), HOST, space, None, 1)
        return ms.builder.BuilderInput(context.generate_design_space()[0].mod, HOST)

    built = schedlib.builder().build([*map(candidate, ["wrong", "crash", "right"])])
    (unbuilt,) = schedlib.builder(cross_compiler="false").build([candidate("right")])
    assert unbuilt.error_msg and not unbuilt.artifact_path
    runner, paths = schedlib.runner(), [result.artifact_path for result in built]
    futures = runner.run([ms.runner.RunnerInput(path, "llvm", []) for path in paths])
    wrong, crashed, right = (future.result() for future in futures)
    assert "63 of 64 values" in wrong.error_msg and "SIGABRT" in crashed.error_msg
    assert 0 < float(right.run_secs[0]) < 1 and not right.error_msg
    for path in paths:
        shutil.rmtree(Path(path).parent)
    with pytest.raises(schedlib.SchedlibError, match=r"needs schedlib.builder\(\)"):
        runner.run([ms.runner.RunnerInput(str(tmp_path / "stock.tar"), "llvm", [])])


@pytest.mark.long
@pytest.mark.xdist_group("stock")
@pytest.mark.parametrize("family", ["generic", "dense"])
def test_load_what_tune_relax_wrote(tmp_path, family):
    forget_log_handlers()
    n = Net(12, 20)
    model = n.model(n("Relu", n("MatMul", "x", n.weight(20, 24))))
    mod, work_dir = schedlib.prepare(from_onnx(model)), str(tmp_path / "work")
    parts = {"builder": schedlib.builder(), "runner": schedlib.runner(), "strategy": "replay-trace"}
    parts |= {"space": schedlib.space(target=HOST)} if family == "dense" else {}
    ms.relax_integration.tune_relax(mod, {}, HOST, work_dir, 2, **parts)
    (row,) = schedlib.explain(schedlib.load_tuning(from_onnx(model), work_dir, strict=True))
    assert (row.origin, row.schedule) == ("tuned", family)
    x = np.random.default_rng(0).standard_normal(n.shape, np.float32)
    assert_close(run_model(schedlib.compile(mod, work_dir=work_dir), x), reference(model, x)[0])


@pytest.mark.long
@pytest.mark.xdist_group("stock")
def test_tune_relax_tunes_fused_attention(tmp_path):
    forget_log_handlers()
    n = Net(2, 12, 16)
    scores = n("MatMul", "x", n("Transpose", "x", perm=[0, 2, 1]))
    model = n.model(n("MatMul", n("Softmax", scores, axis=-1), "x"))
    mod, space = from_onnx(model), schedlib.space(target=HOST)
    parts = {"builder": schedlib.builder(), "runner": schedlib.runner(), "strategy": "replay-trace"}
    prepared = schedlib.prepare(mod, HOST, forms=True)
    ms.relax_integration.tune_relax(prepared, {}, HOST, str(tmp_path), 2, space=space, **parts)
    (row,) = schedlib.explain(loaded := schedlib.load_tuning(mod, tmp_path, strict=True))
    assert (row.function, row.origin) == ("fused_attention", "tuned")
    x = np.random.default_rng(0).standard_normal(n.shape, np.float32)
    assert_close(run_model(loaded, x), reference(model, x)[0])

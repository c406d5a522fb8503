"""NVRTC, the chip that it compiles for, and work dirs that released versions wrote for CUDA."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tvm
from gpu_cases import INT8, gemm_relu_add, product
from gpu_kernels import Kernels, run_on_gpu
from machine_code import compiled
from released_models import cuda_products
from simt import emulate
from support import assert_close, module
from tvm.target import Target

import schedlib
from schedlib.cli import main
from schedlib.finishing.steps.constants import Hoisted
from schedlib.tuning.builder import Toolchain, link

RELEASED = Path(__file__).parents[1] / "database/models-1/cuda"
needs_gpu = pytest.mark.skipif(not tvm.cuda().exist, reason="there is no GPU")


@pytest.fixture
def with_a_gpu(monkeypatch):
    pytest.importorskip("cuda.bindings")
    gpu = SimpleNamespace(exist=True, compute_version="9.0", device_name="H100")
    monkeypatch.setattr(tvm, "cuda", lambda *_: gpu)


def test_the_targets_chip_reaches_the_compiler(monkeypatch):
    seen, build, func = [], tvm.compile, gemm_relu_add(8, 8, 8)

    def spy(mod, target):
        seen.extend([Target.current().attrs["arch"]] if target.kind.name == "cuda" else [])
        return build(mod, target)

    monkeypatch.setattr(tvm, "compile", spy)
    schedlib.compile(func, "cuda -arch=sm_86")
    target = schedlib.resolve_target("cuda -arch=sm_89")
    scheduled = schedlib.apply_schedule(func, target=target)["main"]
    link(Hoisted(scheduled, {}), Toolchain(str(target), None, True, False, {}))
    assert seen == ["sm_86", "sm_89"]


def test_a_chip_that_cuda_has_dropped_is_named(with_a_gpu, capsys):
    with pytest.raises(
        schedlib.SchedlibError, match=r"CUDA 1\d.\d+ cannot compile for sm_35.*older"
    ):
        schedlib.compile(gemm_relu_add(8, 8, 8), "cuda -arch=sm_35")
    main(["doctor", "--target", "cuda -arch=sm_35"])
    assert "cannot compile for sm_35" in capsys.readouterr().out


def test_a_missing_compiler_is_named(with_a_gpu, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(schedlib.SchedlibError, match="cuda-bindings is not installed.*`gpu` extra"):
        schedlib.compile(gemm_relu_add(8, 8, 8), "cuda -arch=sm_80")
    main(["doctor"])
    assert "cuda-bindings is not installed" in capsys.readouterr().out


def test_products_of_different_types_compile_in_one_module():
    types = {
        "main": INT8,
        "other": ("float32",) * 3,
        "emulated": ("bfloat16", "bfloat16", "float32"),
    }
    functions = {name: product((40, 48, 96), types=t)[0] for name, t in types.items()}
    target = schedlib.resolve_target("cuda -arch=sm_75")
    assert compiled(Kernels(schedlib.apply_schedule(module(**functions), target=target), target))


def test_a_hopper_gets_its_own_instructions(with_a_gpu):
    assert schedlib.resolve_target("cuda").attrs["arch"] == "sm_90a"


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=[pytest.mark.gpu, needs_gpu])])
@pytest.mark.parametrize("name", cuda_products())
def test_released_records_load_and_are_right(name, on_gpu):
    """They were written for "sm_90", as format 1 called this chip. Their times are made up."""
    (func, inputs, wanted), target = (
        cuda_products()[name],
        schedlib.resolve_target("cuda -arch=sm_90a"),
    )
    if on_gpu and tvm.cuda().compute_version != "9.0":
        pytest.skip("this GPU is no Hopper")
    mod = schedlib.load_tuning(func, RELEASED, target=target, strict=True)
    assert schedlib.explain(mod)[0].origin == "tuned"
    kernels = Kernels(mod, target)
    for (got,) in [run_on_gpu(kernels, inputs)] if on_gpu else emulate(kernels, inputs):
        assert_close(got, wanted)
    assert name != "float16" or compiled(kernels)


@pytest.mark.gpu
@needs_gpu
def test_tuning_and_reloading_on_the_device(tmp_path):
    pytest.importorskip("xgboost")
    target = schedlib.resolve_target("cuda")
    for func, inputs, wanted in (
        product((200, 136, 1000)),
        product((256, 256, 512), "ik", "jk", types=INT8),
    ):
        tuned = schedlib.tune(
            func, target, work_dir=tmp_path, max_trials=12, seed=0, progress=False
        )
        loaded = schedlib.load_tuning(func, tmp_path, strict=True)
        assert schedlib.explain(loaded)[0] == schedlib.explain(tuned)[0]
        assert schedlib.explain(loaded)[0].origin == "tuned"
        assert_close(run_on_gpu(Kernels(loaded, target), inputs)[0], wanted)

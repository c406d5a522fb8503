import pytest
import tvm
from gpu_kernels import Kernels, run_on_gpu, run_serially
from simt import emulate
from support import assert_close, scheduled

import schedlib
from schedlib.intrinsics.gpu_instructions import INSTRUCTIONS, WGMMA


@pytest.fixture(autouse=True)
def with_wgmma(monkeypatch):
    monkeypatch.setitem(INSTRUCTIONS, WGMMA.name, WGMMA)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def check_cuda(request):
    """Schedule a function for CUDA, compare its outputs with `wanted`, and return its kernels."""
    on_gpu = request.param == "gpu"
    if on_gpu and not tvm.cuda().exist:
        pytest.skip("there is no GPU")

    def check(func, family, inputs, *wanted, arch="sm_80", tolerance=None, **knobs):
        target = schedlib.resolve_target("cuda" if on_gpu else f"cuda -arch={arch}")
        if knobs.get("instruction") == "wgmma" and target.attrs["arch"] != "sm_90a":
            pytest.skip("this GPU is no Hopper")
        mod = scheduled(func, family, target, **knobs)
        kernels = Kernels(mod, target)
        if on_gpu:
            runs = [run_on_gpu(kernels, inputs)]
        else:
            runs = [*emulate(kernels, inputs)]
            if "float16" not in str(func.params[-1].ty.dtype):  # Finishing widens such sums.
                runs.append(run_serially(func, target, knobs, inputs))
        for outputs in runs:
            for got, expected in zip(outputs, wanted, strict=True):
                assert_close(got, expected, tolerance)
        return kernels

    return check

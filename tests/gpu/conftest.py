import pytest
import tvm
from cuda_checks import Kernels, run_on_gpu, run_serially
from support import assert_close, scheduled

import schedlib


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def check_cuda(request):
    """Schedule a function for CUDA, compare its outputs with `wanted`, and return its kernels."""
    on_gpu = request.param == "gpu"
    if on_gpu and not tvm.cuda().exist:
        pytest.skip("there is no GPU")
    target = schedlib.resolve_target("cuda" if on_gpu else "cuda -arch=sm_80")

    def check(func, family, inputs, *wanted, **knobs):
        mod = scheduled(func, family, target, **knobs)
        kernels = Kernels(mod, target)
        if on_gpu:
            runs = [run_on_gpu(mod, target, inputs)]
        else:
            runs = [run_serially(func, target, knobs, inputs), *kernels.emulate(inputs)]
        for outputs in runs:
            for got, expected in zip(outputs, wanted, strict=True):
                assert_close(got, expected)
        return kernels

    return check

"""Our matrix products: building, checking, timing and tuning one. Called in a worker."""

import os
import pickle
import uuid
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from statistics import median
from unittest.mock import patch

import common
import ml_dtypes
import numpy as np
import threadpoolctl
import tvm
from tvm import te

import schedlib
from schedlib.base.errors import OverLimit
from schedlib.building.whole import build_module
from schedlib.intrinsics.gpu_instructions import INSTRUCTIONS, WGMMA

_RUNS_CHECKED = 3  # A race may show in only some.
# In units of the output's rounding, against its largest value. TF32 would be past 1,000.
_TOLERANCES = {"float32": 256, "float16": 2, "bfloat16": 2, "int32": 0}


@dataclass(frozen=True)
class Product:
    """relu(A·B) + C in float32. In the other types A·Bᵀ, as a linear layer has it."""

    dtype: str
    shape: tuple
    scratch: Path

    @property
    def is_fused(self):
        return self.dtype == "float32"

    @property
    def out_dtype(self):
        return "int32" if self.dtype == "int8" else self.dtype

    def function(self):
        m, n, k = self.shape
        if not self.is_fused:
            return common.matmul(m, n, k, "NT", (self.dtype, self.dtype, self.out_dtype))
        a, b, c = (te.placeholder(shape) for shape in ((m, k), (k, n), (m, n)))
        return te.create_prim_func([a, b, c, schedlib.ops.gemm_relu_add(a, b, c)])

    @property
    def inputs(self):
        return _data(self)[0]

    def verdict(self, output, with_epilogue=True):
        inputs, exact = _data(self)
        exact = np.maximum(exact, 0) + inputs[2] if self.is_fused and with_epilogue else exact
        rounding = 1 if self.dtype == "int8" else float(ml_dtypes.finfo(self.dtype).eps)
        errors = np.abs(output.astype("float64") - exact) / np.abs(exact).max() / rounding
        if not (wrong := ~(errors <= _TOLERANCES[self.out_dtype])).any():
            return {"status": "ok", "error": float(errors.max())}
        at = tuple(np.argwhere(wrong)[0].tolist())
        why = f"{wrong.sum()} of {wrong.size} values, such as {output[at]} for {exact[at]} at {at}"
        return {"status": "wrong", "why": why}


@lru_cache(1)
def _data(product):
    """(the inputs, their bare product in float64), made once for all workers."""
    (m, n, k), dtype = product.shape, product.dtype
    if (path := product.scratch / f"{dtype}-{m}-{n}-{k}").exists():
        return pickle.loads(path.read_bytes())
    random = np.random.default_rng(0)
    inputs = [
        random.integers(-128, 128, shape, "int8")
        if dtype == "int8"
        else random.standard_normal(shape, "float32").astype(dtype)
        for shape in ([(m, k), (k, n), (m, n)] if product.is_fused else [(m, k), (n, k)])
    ]
    a, b = (x.astype("float64") for x in inputs[:2])
    with threadpoolctl.threadpool_limits(1):  # The other cores have workers of their own.
        data = inputs, a @ (b if product.is_fused else b.T)
    (own := path.with_suffix(f".{os.getpid()}")).write_bytes(pickle.dumps(data))
    own.replace(path)
    return data


class Loaded:
    """A library on the GPU, with its arguments."""

    def __init__(self, product, library):
        self.product, self.module = product, tvm.runtime.load_module(library)
        poison = np.full(product.shape[:2], 2**31 - 1 if product.dtype == "int8" else np.nan)
        arrays = [*product.inputs, poison.astype(product.out_dtype)]
        self.arguments = [tvm.runtime.tensor(array, tvm.cuda()) for array in arrays]

    def verdict(self):
        self.module["main"](*self.arguments)
        tvm.cuda().sync()
        return self.product.verdict(self.arguments[-1].numpy())

    def timer(self, sizes):
        """Seconds a call, between CUDA events. C++ launches them, so Python's time is not in it."""
        settings = {"number": 1, "min_repeat_ms": sizes.milliseconds}
        evaluate = self.module.time_evaluator("main", tvm.cuda(), **settings)
        return lambda: evaluate(*self.arguments).mean


def build(product, target, knobs):
    try:
        with patch.dict(INSTRUCTIONS, {WGMMA.name: WGMMA}):
            mod = schedlib.apply_schedule(product.function(), target=target, **knobs)
    except OverLimit as error:
        return {"status": "refused", "why": str(error)}
    return _exported(product, target, mod)


def tune(product, target, work_dir, seconds, trials):
    budget = {"time_budget": seconds, "max_trials": trials}
    mod = schedlib.tune(product.function(), target, work_dir=work_dir, progress=False, **budget)
    (row,) = schedlib.explain(mod)
    if row.origin != "tuned":
        return {"status": "failed", "why": f"it is {row.origin}: {row.reason}"}
    return {"knobs": row.knobs, "the tuner's µs": 1e6 * row.seconds}


def load_tuning(product, target, work_dir):
    mod = schedlib.load_tuning(product.function(), work_dir, target=target, strict=True)
    return _exported(product, target, mod)


def _exported(product, target, mod):
    _data(product)  # Now, so that a check which takes long is one that hangs.
    library = str(product.scratch / f"{uuid.uuid4().hex}.so")
    build_module(mod, schedlib.resolve_target(target), vector_math=True).export_library(library)
    return {"knobs": schedlib.explain(mod)[0].knobs, "library": library}


def check(product, library):
    verdicts = [Loaded(product, library).verdict() for _ in range(_RUNS_CHECKED)]
    return max(verdicts, key=lambda verdict: verdict.get("error", np.inf))


def measure(product, library, sizes, default=None):
    """`default` is a library to take turns with."""
    timers = [Loaded(product, path).timer(sizes) for path in (library, default) if path]
    ours, *others = in_turns(timers, sizes)
    row = {"µs": 1e6 * median(ours), "TOPS": 2e-12 * int(np.prod(product.shape)) / median(ours)}
    return row | ({"against the default": ratio(ours, others[0])} if others else {})


def in_turns(timers, sizes):
    """Each one's seconds in each round."""
    return list(zip(*([timer() for timer in timers] for _ in range(sizes.rounds)), strict=True))


def ratio(ours, theirs):
    return median(b / a for a, b in zip(ours, theirs, strict=True))

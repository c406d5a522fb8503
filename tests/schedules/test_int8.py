import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import tvm
from support import (
    FEATURES,
    HOST,
    IS_X86,
    TARGETS,
    check,
    conv_3x3,
    int8_matmul,
    long_after,
    pick,
    random_dense_knobs,
    random_inputs,
    run,
    run_model,
    seeds,
)
from tvm import relax

import schedlib

AVX_VNNI = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell -mattr=+avxvnni -num-cores 2"
RUNNABLE = TARGETS + [schedlib.resolve_target(AVX_VNNI)] * ("avxvnni" in FEATURES)


@pytest.mark.parametrize("seed", long_after(12, seeds(24)))
def test_exact_on_random_and_extreme_values(seed):
    rng = np.random.default_rng(seed)
    dtype, target = pick(rng, ["int8", "uint8"]), pick(rng, RUNNABLE)
    if seed % 2:
        sizes = [pick(rng, [1, 5, 16, 37, 64, 130]) for _ in range(3)]
        func, reference = int8_matmul(*sizes, dtype, transposed=bool(rng.integers(2)))
    else:
        func, reference = conv_3x3(pick(rng, [3, 8, 18]), pick(rng, [10, 32, 50]), dtype)
    knobs = random_dense_knobs(rng) if seed % 4 > 1 else {}
    mod = schedlib.apply_schedule(func, target=target, **knobs)
    assert schedlib.explain(mod)[0].reason in ("", "in the offset form")
    x, w = random_inputs(func, 2, seed)
    if seed % 5 == 0:
        x[:], w[:] = 255 if dtype == "uint8" else -128, -128
    check(mod, [x, w], reference(x, w), target=target)


@pytest.mark.parametrize(
    ("cpu", "dtype", "instruction", "register"),
    [
        ("haswell", "int8", "pmaddwd", "ymm"),
        ("haswell", "uint8", "pmaddwd", "ymm"),
        ("alderlake", "uint8", "vpdpbusd", "ymm"),
        ("znver4", "int8", "vpdpbusd", "zmm"),
        ("cascadelake", "uint8", "vpdpbusd", "zmm"),
    ],
)
def test_explain_names_the_instruction_that_is_in_the_code(cpu, dtype, instruction, register):
    target = schedlib.resolve_target(f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}")
    for (func, _), family in (
        (int8_matmul(99, 100, 101, dtype), "dense"),
        (conv_3x3(32, 64, dtype), "conv"),
    ):
        mod = schedlib.apply_schedule(func, family, target=target)
        assert schedlib.explain(mod)[0].knobs["instruction"] == instruction
        assembly = tvm.compile(mod, target).mod.inspect_source("s")
        assert re.search(rf"{instruction}\s.*%{register}", assembly)
        assert "pmaddubsw" not in assembly


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_target_that_names_no_cpu_builds_for_any(dtype):
    func, reference = int8_matmul(30, 70, 64, dtype)
    x, w = random_inputs(func, 2)
    mod = schedlib.apply_schedule(func, target="llvm")
    for target in ("llvm", HOST):
        check(mod, [x, w], reference(x, w), target=target)


@pytest.mark.skipif(not IS_X86, reason="It reads x86's assembly.")
def test_the_builds_target_chooses_the_instruction(tmp_path):
    func, _ = int8_matmul(30, 70, 64, "uint8")

    def instructions(mod, target):
        assembly = tvm.compile(mod, target).mod.inspect_source("s")
        return Counter(re.findall(r"v?p(?:dp|madd|mul)\w+", assembly))

    wanted = instructions(schedlib.apply_schedule(func, target=HOST), HOST)
    tuned = schedlib.tune(func, work_dir=tmp_path, max_trials=1, progress=False)
    for mod in (schedlib.apply_schedule(func), tuned, schedlib.load_tuning(func, tmp_path)):
        assert instructions(mod, HOST) == wanted
    for generic in ("llvm", None):
        assert not [name for name in instructions(mod, generic) if name.startswith("v")]
    tvm.compile(mod, schedlib.resolve_target("pi4"))


@pytest.mark.long
def test_tvm_alone_builds_a_module_that_names_no_cpu(tmp_path):
    func, reference = int8_matmul(30, 70, 64, "uint8")
    (tmp_path / "mod.json").write_text(tvm.ir.save_json(schedlib.apply_schedule(func)))
    code = (
        "import tvm; tvm.compile(tvm.ir.load_json(open('mod.json').read())).export_library('m.so')"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    x, w = random_inputs(func, 2)
    (got,) = run(
        tvm.runtime.load_module(str(tmp_path / "m.so"))["main"], [x, w], [((30, 70), "int32")]
    )
    np.testing.assert_array_equal(got, reference(x, w))


def test_a_relax_matmul_with_constant_weights():
    func, reference = int8_matmul(30, 70, 66, "uint8")
    x, w = random_inputs(func, 2)
    builder, data = relax.BlockBuilder(), relax.Var("x", relax.TensorType(x.shape, "uint8"))
    with builder.function("main", [data]):
        builder.emit_func_output(relax.op.matmul(data, relax.const(w), out_dtype="int32"))
    np.testing.assert_array_equal(run_model(schedlib.compile(builder.get()), x), reference(x, w))
    assert (
        schedlib.explain(schedlib.apply_schedule(builder.get()))[0].knobs["instruction"] != "plain"
    )

"""AMX, on any x86 CPU: what is chosen, what the code looks like, and what it computes."""

import re

import numpy as np
import pytest
import tvm
from amx_support import HAS_AMX, NARROW, WIDEST, XEON, run_on_amx
from support import IS_X86, check, half_matmul, int8_matmul, matmul, random_inputs, relax_model
from tvm import relax

import schedlib
from schedlib.api import planned

pytestmark = pytest.mark.skipif(not IS_X86, reason="It needs x86's instructions.")
without_amx = pytest.mark.skipif(HAS_AMX, reason="It needs a CPU that has none.")


def test_on_the_unit(tmp_path):
    run_on_amx(tmp_path)


@pytest.mark.long
def test_at_length_on_the_unit(tmp_path):
    run_on_amx(tmp_path, "-m", "long")


def layer(m, n, k):
    weights = relax.const(np.ones((k, n), "float32"))
    return relax_model(lambda x: relax.op.matmul(x, weights), np.ones((m, k), "float32"))


def instruction_of(func, target=XEON, **settings):
    (row,) = schedlib.explain(schedlib.apply_schedule(func, target=target, **settings))
    return row.knobs.get("instruction")


def test_defaults_take_the_unit_unless_the_product_is_skinny_or_float32():
    assert instruction_of(int8_matmul(64, 256, 256)[0]) == "tdpbssd"
    assert instruction_of(half_matmul(16, 256, 256, "bfloat16")[0]) == "tdpbf16ps"
    assert instruction_of(matmul(64, 256, 256), precision="high") == "tdpbf16ps_x2"
    assert instruction_of(matmul(64, 256, 256)) == "plain"
    for shape in ((1, 1024, 1024), (1024, 2, 1024)):
        assert not instruction_of(int8_matmul(*shape, "uint8")[0]).startswith("tdp")


@pytest.mark.parametrize("knobs", [{"variant": "outer"}, {"tile_m": 6}, {"packed": True}])
def test_a_knob_of_the_vectors_keeps_a_product_on_them(knobs):
    assert instruction_of(int8_matmul(64, 256, 256, "uint8")[0], **knobs) == "vpdpbusd"


@pytest.mark.parametrize("shape", [(128, 768, 768), (192, 768, 3072), (3136, 256, 64)])
def test_the_inner_loop_only_loads_multiplies_and_prefetches(shape):
    mod = planned(layer(*shape), XEON, precision="bfloat16", builds=True).result()
    (func,) = (mod[row.function] for row in schedlib.explain(mod) if "instruction" in row.knobs)
    assembly = tvm.compile(func.with_attr("global_symbol", "main"), XEON).mod.inspect_source("s")
    blocks = [block for block in re.split(r"\.LBB\w+:", assembly) if "tdpbf16ps" in block]
    assert blocks
    for block in blocks:
        steps = block[block.index("tileloadd") : block.rindex("tdpbf16ps") + len("tdpbf16ps")]
        assert steps.count("tileloadd") <= steps.count("tdpbf16ps")
        assert not re.search(r"call|[xyz]mm|mov\w*\s+%\w+, -?\d*\(", steps)


@without_amx
def test_a_cpu_with_none_refuses_only_the_libraries_that_use_it():
    with pytest.raises(schedlib.SchedlibError, match="amx-bf16, amx-tile"):
        schedlib.load(schedlib.compile(layer(64, 64, 256), NARROW, precision="high"))
    model = schedlib.load(schedlib.compile(layer(64, 64, 256), NARROW))
    np.testing.assert_array_equal(model(np.ones((64, 256), "float32"))[0], 256)


@without_amx
def test_a_bare_call_on_such_a_cpu_is_an_error_and_no_crash():
    func, reference = int8_matmul(64, 64, 256)
    mod, inputs = schedlib.apply_schedule(func, target=NARROW), random_inputs(func, 2)
    with pytest.raises(RuntimeError, match="uses AMX"):
        check(mod, inputs, reference(*inputs), target=NARROW)


@pytest.mark.parametrize("instruction", ["tdpbssd", "tdpbf16ps_x3"])
def test_a_module_for_no_named_cpu_also_runs_without(monkeypatch, instruction):
    monkeypatch.setattr("schedlib.api.names_its_cpu", lambda _: False)
    func = int8_matmul(37, 40, 70)[0] if instruction == "tdpbssd" else matmul(37, 40, 70)
    mod = schedlib.apply_schedule(func, target=WIDEST, instruction=instruction)
    x, w = random_inputs(func, 2)
    check(mod, [x, w], np.float64(x) @ w, target=tvm.target.Target("llvm"))
    assert "tileloadd" in tvm.compile(mod, WIDEST).mod.inspect_source("s")

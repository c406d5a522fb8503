"""Machines that are not what their names say, and masks that change."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tvm
from support import HOST, IS_X86, check_matmul, matmul, relax_model
from tvm import relax
from tvm.target import codegen

import schedlib
from schedlib.base import ffi
from schedlib.cli import main
from schedlib.runtime.threads import run_on
from schedlib.target import host, resolve
from schedlib.target.cpu import cpu_of
from schedlib.target.features import features_of, is_instruction_set
from schedlib.target.resolve import target_key

X86, ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"
on_x86 = pytest.mark.skipif(not IS_X86, reason="It needs x86's features.")
two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="It needs two CPUs.")
CPUID = list(ffi.host_cpu_features())


@pytest.fixture
def pretend(monkeypatch):
    """LLVM calls this machine `name`, and it shows the features of `like` without `hidden`."""

    def pretend(name, like=None, hidden=(), l2_kib=None, arm_flags=""):
        shown = set() if arm_flags else features_of(X86, like or name)
        cpuid = {f: f in shown and not f.startswith(tuple(hidden)) for f in CPUID}
        monkeypatch.setattr(codegen, "llvm_get_system_cpu", lambda: name)
        monkeypatch.setattr(codegen, "llvm_get_system_triple", lambda: ARM if arm_flags else X86)
        monkeypatch.setattr(ffi, "host_cpu_features", lambda: {} if arm_flags else cpuid)
        monkeypatch.setattr(host, "_arm_flags", arm_flags.split)
        monkeypatch.setattr(host, "_l2_bytes", lambda: l2_kib and l2_kib * 1024)
        resolve._own_keys.cache_clear()
        return schedlib.resolve_target(f"llvm -mtriple={ARM}" if arm_flags else None)

    yield pretend
    resolve._own_keys.cache_clear()


def instruction_sets(features):
    return set(filter(is_instruction_set, features))


@on_x86
@pytest.mark.parametrize(
    ("name", "like", "l2_kib", "row"),
    [
        ("rocketlake", "emeraldrapids", 2048, "Sapphire Rapids"),
        ("cascadelake", "sapphirerapids", 2048, "Sapphire Rapids"),
        ("generic", "haswell", 256, "Haswell"),
        ("generic", "znver4", 1024, "Zen 4"),
        ("haswell", "znver2", 512, "Zen 2"),
        ("icelake-server", "haswell", 1280, "Ice Lake"),
        ("znver3", "znver3", 1024, "Zen 3"),
    ],
)
def test_the_target_has_what_the_machine_shows(pretend, name, like, l2_kib, row):
    cpu = cpu_of(target := pretend(name, like, l2_kib=l2_kib))
    assert instruction_sets(cpu.features) == instruction_sets(features_of(X86, like))
    assert (cpu.chip.name, cpu.chip.l2_bytes) == (row, l2_kib * 1024)
    assert target_key(schedlib.resolve_target("llvm -mcpu=native")) == target_key(target)
    pretend("znver2", l2_kib=64)
    assert cpu_of(schedlib.resolve_target(target_key(target))) == cpu


@on_x86
def test_a_machine_that_is_what_its_name_says_has_a_plain_target(pretend):
    assert not {"mattr", "model"} & set(pretend("znver3", l2_kib=512).attrs)
    pretend("znver3", l2_kib=4096)
    assert cpu_of(schedlib.resolve_target("llvm -mcpu=znver3")).chip.l2_bytes == 512 * 1024


@on_x86
def test_a_hidden_feature_takes_with_it_what_is_built_on_it(pretend):
    assert "avx512bf16" not in cpu_of(pretend("znver4", hidden=["avx512bf16"])).features
    cpu = cpu_of(pretend("haswell", like="znver4", hidden=["avx512f"]))
    assert cpu.vector_bytes == 32 and not [f for f in cpu.features if f.startswith("avx512")]


def test_an_arm_machine_is_asked_too(pretend):
    cpu = cpu_of(pretend("neoverse-v1", arm_flags="fp asimd asimddp asimdhp i8mm"))
    assert {"dotprod", "i8mm"} <= cpu.features and not {"sve", "bf16"} & cpu.features
    cpu = cpu_of(pretend("generic", arm_flags="fp asimd asimddp asimdhp asimdrdm", l2_kib=512))
    assert {"dotprod", "fullfp16"} <= cpu.features and cpu.chip.name == "Cortex-A76"


def test_a_shared_l2_is_divided_among_cores(tmp_path):
    files = {"level": "2", "size": "2048K", "shared_cpu_map": "0000,00ff"}
    files = {f"cache/index2/{n}": x for n, x in files.items()} | {"topology/thread_siblings": "11"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host._l2_bytes(tmp_path) == 512 * 1024


@on_x86
def test_doctor_names_the_nearest_row(pretend, capsys):
    pretend("rocketlake", "emeraldrapids", l2_kib=2048)
    main(["doctor"])
    assert "taken for Sapphire Rapids" in capsys.readouterr().out


@on_x86
def test_a_masked_machine_runs_its_own_library(pretend):
    pretend("icelake-server", like="x86-64-v2")
    x = np.linspace(-2, 2, 40, dtype="f")
    (got,) = schedlib.load(schedlib.compile(relax_model(relax.op.exp, x)))(x)
    np.testing.assert_allclose(got, np.exp(x), rtol=1e-6)


@on_x86
def test_a_machine_finds_the_records_of_its_old_target(pretend, tmp_path):
    func, old = matmul(9, 20, 33), "llvm -mcpu=x86-64"
    schedlib.tune(func, old, work_dir=tmp_path, max_trials=1, progress=False)
    here = pretend("x86-64", like="x86-64-v2", l2_kib=96)
    assert target_key(here) != target_key(schedlib.resolve_target(old))
    for target in (None, here, old):
        mod = schedlib.load_tuning(func, tmp_path, target=target, strict=True)
        assert schedlib.explain(mod)[0].origin == "tuned"
    check_matmul(mod, target=HOST)


@two_cpus
def test_threads_follow_the_mask_of_each_call(monkeypatch):
    monkeypatch.delenv("TVM_NUM_THREADS")
    first, second = sorted(os.sched_getaffinity(0))[:2]

    def calls():
        found, others = [], {thread.id for thread in psutil.Process().threads()}
        for mask, count in [({first, second}, 2), ({second}, None), ({first}, 2), ({second}, 1)]:
            os.sched_setaffinity(0, mask)
            found.append(run_on(count, tvm.runtime.num_threads))
            workers = {thread.id for thread in psutil.Process().threads()} - others
            assert workers and all(os.sched_getaffinity(worker) <= mask for worker in workers)
            assert os.sched_getaffinity(0) == mask
        return found

    with ThreadPoolExecutor(1) as caller:
        assert caller.submit(calls).result() == [2, 1, 2, 1]


@two_cpus
def test_a_child_process_counts_its_own_cores(monkeypatch):
    monkeypatch.delenv("TVM_NUM_THREADS")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    schedlib.resolve_target()
    code = f"""
import os
os.sched_setaffinity(0, own := {{{max(os.sched_getaffinity(0))}}})
import schedlib, tvm
print(schedlib.resolve_target().attrs["num-cores"], tvm.runtime.num_threads(), os.sched_getaffinity(0) == own)
"""
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"1", b"1", b"True"]

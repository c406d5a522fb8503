import pytest
from tvm.target import Target

from schedlib import SchedlibError, resolve_target
from schedlib.target.cpu import cpu_of
from schedlib.target.resolve import resolve_remote_target, target_key

X86 = "-mtriple=x86_64-linux-gnu"


def test_every_spelling_of_a_target_means_the_same():
    config = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "znver3", "num-cores": 2}
    spellings = [
        config,
        Target(config),
        str(Target(config)),
        f"llvm {X86} -mcpu=znver3 -num-cores 2",
        "  llvm --mtriple x86_64-pc-linux-gnu --mcpu znver3 -num-cores=2 ",
    ]
    (key,) = {target_key(resolve_target(spelling)) for spelling in spellings}
    assert target_key(resolve_target(key)) == key
    with Target(config):
        assert target_key(resolve_target()) == key


def test_missing_facts_come_from_this_machine_only_for_a_local_target():
    assert {"mcpu", "num-cores"} <= set(resolve_target("llvm").attrs)
    assert resolve_remote_target("llvm -num-cores 3").attrs["mcpu"] == "generic"
    with pytest.raises(SchedlibError, match="num-cores"):
        resolve_remote_target("llvm")


@pytest.mark.parametrize(
    ("target", "vector_bytes", "registers"),
    [
        (f"llvm {X86} -mcpu=haswell", 32, 16),
        (f"llvm {X86} -mcpu=znver4", 64, 32),
        (f"llvm {X86} -mcpu=znver4 -mattr=-avx512f", 32, 16),
        ("aws/cpu/c5.4xlarge", 64, 32),
        ("pi3", 16, 16),
        ("pi4", 16, 32),
        ("pi5", 16, 32),
    ],
)
def test_vector_units(target, vector_bytes, registers):
    cpu = cpu_of(resolve_target(target))
    assert (cpu.vector_bytes, cpu.registers) == (vector_bytes, registers)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        *((f"znver{n}", f"Zen {n}") for n in range(2, 6)),
        ("broadwell", "Haswell"),
        ("skylake", "Skylake client"),
        ("skylake-avx512", "Skylake-X"),
        ("icelake-server", "Ice Lake"),
        ("emeraldrapids", "Sapphire Rapids"),
        ("x86-64-v3", "Haswell"),
        ("x86-64-v4", "Skylake-X"),
        ("rocketlake", "Ice Lake"),
        ("bdver4", "Zen 2"),
        ("cortex-a57", "Cortex-A72"),
        ("cortex-a78", "Cortex-A76"),
        ("cortex-a76", "Cortex-A76"),
        ("neoverse-n1", "Neoverse N"),
        ("neoverse-v2", "Neoverse V"),
        ("apple-m2", "Apple"),
    ],
)
def test_microarchitectures(model, name):
    is_arm = model.startswith(("cortex", "neoverse", "apple"))
    triple = "-mtriple=aarch64-linux-gnu" if is_arm else X86
    assert cpu_of(resolve_target(f"llvm {triple} -mcpu={model}")).chip.name == name


def test_a_pi_3_issues_in_order_and_has_no_l3():
    chip = cpu_of(resolve_target("pi3")).chip
    assert chip.in_order and not chip.l3_bytes and chip.cache_bandwidth == chip.memory_bandwidth

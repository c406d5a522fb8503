import pytest
from tvm.target import Target

from schedlib import SchedlibError, resolve_target
from schedlib.target import cpu_of, resolve_remote_target, target_key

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

"""What cannot be timed here is counted: bank conflicts, sectors, registers and instructions."""

from collections import Counter
from functools import partial

import pytest
from gpu_cases import BFLOAT16, CUTLASS, FLOAT16, INT8, gemm_relu_add, int8_case, product
from gpu_kernels import Kernels
from machine_code import count, machine_code
from simt import count_accesses
from support import long_after, random_inputs, scheduled

import schedlib

CUBE, AWKWARD = (2048, 2048, 2048), (1000, 1336, 1528)


def plain(types, right="jk"):
    return lambda *sizes: product(sizes, "ik", right, types=types, with_data=False)[0]


def cutlass(layouts, out_dtype, *sizes):
    return int8_case(sizes, layouts, out_dtype, 0.5, 1.5)[0]


# name: (a function of m, n and k; those; the chip; pinned knobs; the product in machine code)
DEFAULTS = {
    "float32": (gemm_relu_add, CUBE, "sm_90a", {}, "FFMA"),
    "float32 awkward": (gemm_relu_add, AWKWARD, "sm_80", {}, "FFMA"),
    "dp4a": (plain(INT8), CUBE, "sm_90a", {"instruction": "dp4a"}, "IDP"),
    "int8 mma": (plain(INT8), CUBE, "sm_80", {}, "IMMA"),
    "int8 wgmma": (plain(INT8), CUBE, "sm_90a", {}, "IGMMA"),
    "float16 mma": (plain(FLOAT16), CUBE, "sm_80", {}, "HMMA"),
    "float16 wgmma awkward": (plain(FLOAT16), AWKWARD, "sm_90a", {}, "HGMMA"),
    "bfloat16 mma [K, N]": (plain(BFLOAT16, "kj"), CUBE, "sm_86", {}, "HMMA"),
    "bfloat16 wgmma [K, N]": (plain(BFLOAT16, "kj"), CUBE, "sm_90a", {}, "HGMMA"),
    **{
        f"{' '.join(layouts)} {dtype}": (
            partial(cutlass, layouts, dtype),
            CUBE,
            "sm_80",
            {},
            "IMMA",
        )
        for layouts, dtype, *_ in CUTLASS
    },
}


def counted(make, sizes, arch, pinned):
    """The accesses of a default kernel, whose depth is cut short to keep the emulator quick."""
    target, (m, n, k) = schedlib.resolve_target(f"cuda -arch={arch}"), sizes
    knobs = schedlib.explain(scheduled(make(m, n, k), "dense", target, **pinned))[0].knobs
    depth = knobs.get("block_k", 64) * knobs.get("split_k", 1)
    func = make(m, n, 2 * depth + k % depth)
    kernels = Kernels(scheduled(func, "dense", target, **knobs), target)
    return count_accesses(kernels, random_inputs(func, len(func.params) - 1))


def conflicts(counts):
    return sum(totals["conflicts"] for totals in counts.values())


@pytest.mark.parametrize("name", long_after(5, DEFAULTS))
def test_defaults_have_no_bank_conflicts_and_fetch_whole_sectors(name):
    counts = counted(*DEFAULTS[name][:4])
    assert any(buffer == "shared" for buffer, *_ in counts) and not conflicts(counts), counts
    assert {key for key in counts if key[0] in (0, 1)} == {(0, "load", 16), (1, "load", 16)}
    for (buffer, *_), totals in counts.items():
        # An awkward row may start and end within a sector.
        allowance = 1.25 if "awkward" in name else 1
        assert buffer == "shared" or totals["moved"] <= allowance * totals["used"], counts


@pytest.mark.long
@pytest.mark.parametrize("name", DEFAULTS)
def test_defaults_do_not_spill_and_their_main_loop_multiplies(name):
    make, sizes, arch, pinned, multiply = DEFAULTS[name]
    target = schedlib.resolve_target(f"cuda -arch={arch}")
    code = machine_code(Kernels(scheduled(make(*sizes), "dense", target, **pinned), target))
    assert code.stack_bytes == 0 and code.registers <= 255
    assert f"sm_{arch[3:]}" in code.text and "TF32" not in code.text
    step, inner = code.loop_around("BAR"), code.loop_around(multiply)
    assert count(step, "BAR") == 1 and count(step, "LDGSTS") > 0
    assert all(".128" in name for name in step if name.startswith("LDG."))
    # A `wgmma` does the work of hundreds of the others.
    share = {"FFMA": 0.7, "IDP": 0.7, "HGMMA": 0.01, "IGMMA": 0.01}.get(multiply, 0.35)
    assert count(inner, multiply) >= share * len(inner), Counter(inner)


@pytest.mark.parametrize(
    ("knobs", "has_conflicts"),
    [({"swizzle": False}, True), ({"swizzle": False, "pad": True}, False)],
)
def test_padding_also_mends_conflicts_under_asynchronous_copies(knobs, has_conflicts):
    assert bool(conflicts(counted(plain(FLOAT16), CUBE, "sm_80", knobs))) == has_conflicts


@pytest.mark.parametrize("instruction", ["dp4a", "mma", "wgmma"])
def test_int8_in_k_by_n_is_fetched_in_vectors(instruction):
    counts = counted(plain(INT8, "kj"), CUBE, "sm_90a", {"instruction": instruction})
    assert min(size for *_, size in counts) == 4
    assert counts[1, "load", 16]["moved"] == counts[1, "load", 16]["used"]


@pytest.mark.parametrize("types", [("float32",) * 3, FLOAT16, INT8], ids=lambda types: types[0])
def test_one_row_against_k_by_n_is_coalesced(types):
    counts = counted(plain(types, "kj"), (1, 4096, 1024), "sm_80", {})
    ((_, weights),) = [item for item in counts.items() if item[0][0] == 1]
    assert weights["moved"] == weights["used"]

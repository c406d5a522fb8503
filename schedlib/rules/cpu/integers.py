"""Which int8 dot-product instructions a contraction can use."""

from collections import defaultdict
from dataclasses import replace

from schedlib.analysis.reductions import product_types
from schedlib.intrinsics.dot_products import dot_products
from schedlib.rules.cpu.costs import Kernel


def with_dot_products(kernels: dict[str, Kernel]) -> dict[str, dict[str, Kernel]]:
    """For each usable instruction, the variants that can use it."""
    found: dict[str, dict[str, Kernel]] = defaultdict(dict)
    for variant, kernel in kernels.items():
        view, types = kernel.view, product_types(kernel.view.stage)
        if kernel.dot or not types or types[2] != "int32" or len(view.operands) != 2:
            continue
        shared = [operand for operand in view.operands if not view.has_columns(operand)]
        if len(kernel.packable) != 1 or len(shared) != 1 or not view.stage.reduced:
            continue
        (strip,), (panel,), k = shared, kernel.packable, view.stage.reduced[-1]
        groupable = k.is_static and view.can_pack(panel, k)
        for dot in dot_products(kernel.cpu, strip.dtype, panel.dtype):
            in_place = strip.stride(k) == 1 and strip.dimensions(k) == [len(strip.indices) - 1]
            ready = view.can_pack(strip, k) or (in_place and not dot.widened)
            if dot.group == 1 or (groupable and ready and k.size >= dot.group):
                found[dot.name][variant] = replace(kernel, instruction=dot)
    return dict(found)

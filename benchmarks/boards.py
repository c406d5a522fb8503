"""Estimates, by llvm-mca, of the default inner loops on each Raspberry Pi. Nothing is measured.

llvm-mca takes every load for a hit in L1, and has only LLVM's model of each core.
"""

import argparse
import re
import subprocess

import common
import tvm
from tvm import te, topi

import schedlib
from schedlib import ops

_ITERATIONS = 200


def convolution(size, ins, outs, window, groups=1):
    image = te.placeholder((1, size, size, ins))
    weights = te.placeholder((window, window, ins // groups, outs))
    result = topi.nn.conv(image, weights, 1, window // 2, 1, groups, "NHWC", "HWIO")
    return te.create_prim_func([image, weights, result])


def pfp_convolution():
    x, w = ([te.placeholder(s) for _ in "mv"] for s in ((10, 6, 14, 14), (16, 6, 5, 5)))
    y = ops.pfp_conv2d(ops.MeanVariance(*x), ops.MeanVariance(*w))
    return te.create_prim_func([*x, *w, y.mean, y.variance])


FUNCTIONS = {
    "dense 512³": common.matmul(512, 512, 512),
    "dense 128×1536×384 NT": common.matmul(128, 1536, 384, "NT"),
    "conv 3×3, 56×56×64": convolution(56, 64, 64, 3),
    "conv 1×1, 14×14×256→1024": convolution(14, 256, 1024, 1),
    "PFP dense 256×784→100": common.pfp_dense(256, 784, 100),
    "PFP dense 10×784→100": common.pfp_dense(10, 784, 100),
    "PFP conv 5×5, 6→16": pfp_convolution(),
}
_PRODUCT = re.compile(r"\s(fml[as]\s.*\.4s|vfm[as]\.f32\s+q)")
# LLVM has no model of a 32-bit Cortex-A53 or of a Cortex-A76, so others stand in for them.
# Each with the vector multiply-adds that its model starts in a cycle.
MODELS = {"pi3": ("cortex-a57", 1), "pi4": ("cortex-a72", 1), "pi5": ("neoverse-n1", 2)}


def main_loop(assembly):
    """Of the loops that have no branch inside them, the one with the most vector products."""
    loops = re.finditer(
        r"^(\.LBB\w+):\n((?:(?!\.LBB).*\n)*?\s+(?:b\.?\w\w|cbn?z)\s.*\1\n)", assembly, re.M
    )
    bodies = [
        [x for x in loop[2].splitlines()[:-1] if not x.strip().startswith(".")] for loop in loops
    ]
    return max(bodies, key=lambda body: sum(map(bool, map(_PRODUCT.search, body))))


def estimate(board, func, tool, **knobs):
    target = schedlib.resolve_target(board)
    mod = schedlib.apply_schedule(func, target=target, **knobs)
    loop = main_loop(tvm.compile(mod, target).mod.inspect_source("asm"))
    model, peak = MODELS[board]
    command = [
        tool,
        f"-mtriple={target.attrs['mtriple']}",
        f"-mcpu={model}",
        f"-iterations={_ITERATIONS}",
    ]
    report = subprocess.check_output(command, input="\n".join(loop), text=True)
    cycles = int(re.search(r"Total Cycles:\s+(\d+)", report)[1]) / _ITERATIONS
    products, knobs = sum(map(bool, map(_PRODUCT.search, loop))), schedlib.explain(mod)[0].knobs
    return {
        "tile": "{variant} {tile_m}×{tile_n}×{tile_k}".format(**knobs),
        "products": products,
        "instructions": len(loop),
        "stack accesses": sum("[sp" in line for line in loop),
        "share of the peak": products / cycles / peak,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llvm-mca", default="llvm-mca-19")
    tool = parser.parse_args().llvm_mca
    rows = [
        {"board": board, "function": name, **estimate(board, func, tool)}
        for board in ("pi3", "pi4", "pi5")
        for name, func in FUNCTIONS.items()
    ]
    common.report("board-estimates", rows, ["share of the peak"], estimated_by=tool)
